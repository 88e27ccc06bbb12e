#pragma once

#include <memory>
#include <optional>

#include "cuda/run/compiled.h"
#include "runtime/loop_executor.h"

/// Loops that stay on the GPU, in a graph's WHILE node.
namespace quench::cuda {

/// Those of kernels/looping.cuh, for one body.
struct LoopKernels {
  LoadedKernel advance;
  CUfunction start = nullptr;
  CUfunction resume = nullptr;
  CUfunction settle = nullptr;
};

/// Gives nothing if the driver or NVRTC is too old, or the body has too many inputs and outputs.
std::optional<LoopKernels> load_loop_kernels(const Compiled& body, const CompileOptions& options);

/// It refers to both.
std::unique_ptr<LoopExecutor> make_loop_executor(const Compiled& body, const LoopKernels& kernels);

}  // namespace quench::cuda
