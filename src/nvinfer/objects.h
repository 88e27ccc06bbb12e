#pragma once

#include "nvinfer/reporter.h"
// After the header that says how the library sees it.
#include <NvOnnxParser.h>

#include <cstddef>
#include <vector>

#include "tensorrt/engine.h"
#include "tensorrt/network.h"

// Each of these gives a new object, which the program deletes. They throw Error.
namespace quench::nvinfer {

nv::IBuilder* new_builder(const Reporter& reporter, tensorrt::Release release);
nv::INetworkDefinition* new_network(const Reporter& reporter, uint32_t flags,
                                    tensorrt::Release release);
nvonnxparser::IParser* new_parser(const Reporter& reporter, nv::INetworkDefinition& network);
nv::IRuntime* new_runtime(const Reporter& reporter);
nv::ICudaEngine* new_engine(const Reporter& reporter, tensorrt::CudaEngine engine);
nv::IExecutionContext* new_context(const Reporter& reporter, const tensorrt::CudaEngine& engine);
nv::IRefitter* new_refitter(const Reporter& reporter, const tensorrt::CudaEngine& engine);
nvonnxparser::IParserRefitter* new_parser_refitter(const Reporter& reporter,
                                                   nv::IRefitter& refitter);
nv::IHostMemory* new_host_memory(std::vector<std::byte> bytes);

const tensorrt::CudaEngine& engine_in(const nv::ICudaEngine& engine);

/// Empty for null.
GpuAllocator to_gpu_allocator(nv::IGpuAllocator* allocator);

/// A network and the handles of its parts. A parser shares it, and so may outlive the network.
class NetworkState;
std::shared_ptr<NetworkState> state_of(const nv::INetworkDefinition& network);
tensorrt::Network& network_in(NetworkState& state);
nv::ITensor* tensor_in(NetworkState& state, tensorrt::TensorId id);

}  // namespace quench::nvinfer
