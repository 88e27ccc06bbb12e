#pragma once

#include <cuda.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/driver/shared_library.h"

namespace quench::cuda {

/// CUgraphEdgeData, which headers before CUDA 12.3 lack.
struct EdgeData {
  unsigned char from_port = 0;
  unsigned char to_port = 0;
  unsigned char type = 0;
  std::array<unsigned char, 5> reserved = {};
};

/// CUgraphConditionalHandle, and CUgraphNodeParams for a WHILE node. Those headers lack them too.
using GraphCondition = cuuint64_t;
struct WhileNodeParameters {
  int node_type = 13;
  std::array<int, 3> reserved = {};
  GraphCondition condition = 0;
  int conditional_type = 1;
  unsigned body_count = 1;
  CUgraph* bodies = nullptr;
  CUcontext context = nullptr;
  std::array<int64_t, 26> unused = {};
};
inline constexpr int first_release_with_while = 12040;

/// The functions of the driver API that Quench calls. All but the last five are in CUDA 12.0.
struct Driver {
  SharedLibrary library;
  QUENCH_FUNCTION(cuInit);
  QUENCH_FUNCTION(cuGetErrorName);
  QUENCH_FUNCTION(cuGetErrorString);

  QUENCH_FUNCTION(cuDeviceGet);
  QUENCH_FUNCTION(cuDeviceGetCount);
  QUENCH_FUNCTION(cuDeviceGetAttribute);
  QUENCH_FUNCTION(cuDeviceGetName);
  QUENCH_FUNCTION(cuDeviceTotalMem);
  QUENCH_FUNCTION(cuDevicePrimaryCtxRetain);
  QUENCH_FUNCTION(cuCtxGetCurrent);
  QUENCH_FUNCTION(cuCtxGetDevice);
  QUENCH_FUNCTION(cuPointerGetAttributes);
  QUENCH_FUNCTION(cuCtxPushCurrent);
  QUENCH_FUNCTION(cuCtxPopCurrent);

  QUENCH_FUNCTION(cuMemAlloc);
  QUENCH_FUNCTION(cuMemFree);
  QUENCH_FUNCTION(cuMemAllocHost);
  QUENCH_FUNCTION(cuMemFreeHost);
  QUENCH_FUNCTION(cuMemGetInfo);
  QUENCH_FUNCTION(cuMemcpyAsync);
  QUENCH_FUNCTION(cuMemcpy2DAsync);
  QUENCH_FUNCTION(cuMemsetD8Async);
  QUENCH_FUNCTION(cuMemGetAllocationGranularity);
  QUENCH_FUNCTION(cuMemAddressReserve);
  QUENCH_FUNCTION(cuMemAddressFree);
  QUENCH_FUNCTION(cuMemCreate);
  QUENCH_FUNCTION(cuMemRelease);
  QUENCH_FUNCTION(cuMemMap);
  QUENCH_FUNCTION(cuMemUnmap);
  QUENCH_FUNCTION(cuMemSetAccess);

  QUENCH_FUNCTION(cuModuleLoadData);
  QUENCH_FUNCTION(cuModuleUnload);
  QUENCH_FUNCTION(cuModuleGetFunction);
  QUENCH_FUNCTION(cuFuncGetAttribute);
  QUENCH_FUNCTION(cuFuncSetAttribute);
  QUENCH_FUNCTION(cuLaunchKernel);
  QUENCH_FUNCTION(cuTensorMapEncodeTiled);

  QUENCH_FUNCTION(cuStreamCreate);
  QUENCH_FUNCTION(cuStreamDestroy);
  QUENCH_FUNCTION(cuStreamSynchronize);
  QUENCH_FUNCTION(cuStreamWaitEvent);
  QUENCH_FUNCTION(cuEventCreate);
  QUENCH_FUNCTION(cuEventDestroy);
  QUENCH_FUNCTION(cuEventRecord);
  QUENCH_FUNCTION(cuEventSynchronize);

  QUENCH_FUNCTION(cuThreadExchangeStreamCaptureMode);
  QUENCH_FUNCTION(cuStreamBeginCapture);
  QUENCH_FUNCTION(cuStreamEndCapture);
  QUENCH_FUNCTION(cuStreamIsCapturing);
  QUENCH_FUNCTION(cuGraphDestroy);
  QUENCH_FUNCTION(cuGraphAddKernelNode);
  QUENCH_FUNCTION(cuGraphKernelNodeSetAttribute);
  QUENCH_FUNCTION(cuGraphGetNodes);
  QUENCH_FUNCTION(cuGraphNodeGetType);
  QUENCH_FUNCTION(cuGraphInstantiateWithFlags);
  QUENCH_FUNCTION(cuGraphExecDestroy);
  QUENCH_FUNCTION(cuGraphExecKernelNodeSetParams);
  QUENCH_FUNCTION(cuGraphLaunch);

  // Each release's header maps these names to other versions, so the version is spelled out.
  template <typename... Parameters>
  using Function = CUresult (*)(Parameters...);
  Function<float*, CUevent, CUevent> elapsed_time =
      reinterpret_cast<decltype(elapsed_time)>(library.require("cuEventElapsedTime"));
  Function<CUstream, CUgraphNode*, size_t, unsigned> update_capture =
      reinterpret_cast<decltype(update_capture)>(
          library.require("cuStreamUpdateCaptureDependencies"));
  Function<CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*>
      capture_info =
          reinterpret_cast<decltype(capture_info)>(library.require("cuStreamGetCaptureInfo_v2"));

  // These two may be called only if `has_edge_data`.
  bool has_edge_data = driver_version() >= 12030;
  Function<CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**,
           const EdgeData**, size_t*>
      capture_info_with_edges = reinterpret_cast<decltype(capture_info_with_edges)>(
          library.find("cuStreamGetCaptureInfo_v3"));
  Function<CUgraph, const CUgraphNode*, const CUgraphNode*, const EdgeData*, size_t> add_edges =
      reinterpret_cast<decltype(add_edges)>(library.find("cuGraphAddDependencies_v2"));

  // These three, only from `first_release_with_while` on.
  Function<GraphCondition*, CUgraph, CUcontext, unsigned, unsigned> create_condition =
      reinterpret_cast<decltype(create_condition)>(library.find("cuGraphConditionalHandleCreate"));
  Function<CUgraphNode*, CUgraph, const CUgraphNode*, size_t, WhileNodeParameters*> add_while_node =
      reinterpret_cast<decltype(add_while_node)>(library.find("cuGraphAddNode"));
  Function<CUstream, CUgraph, const CUgraphNode*, const EdgeData*, size_t, CUstreamCaptureMode>
      begin_capture_into = reinterpret_cast<decltype(begin_capture_into)>(
          library.find("cuStreamBeginCaptureToGraph"));
};

/// Why the driver cannot be used, or nothing if it has started.
const std::optional<std::string>& driver_problem();
/// Whether the user can be expected to have no GPU: there is no driver, or all GPUs were hidden.
bool lacks_gpu_by_design();

/// Throws Error if there is a problem.
const Driver& driver();

[[noreturn]] void fail_with(CUresult result, std::string_view action);

/// `action` completes "CUDA could not ...".
inline void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail_with(result, action);
}

}  // namespace quench::cuda
