#pragma once

#include <memory>

#include "cuda/run/compiled.h"
#include "runtime/device.h"

namespace quench::cuda {

/// Runs each bucket of shapes as one CUDA graph. `compiled` must outlive it.
std::unique_ptr<Executor> make_executor(const Compiled& compiled);

}  // namespace quench::cuda
