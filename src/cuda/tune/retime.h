#pragma once

#include "cuda/run/compiled.h"

namespace quench::cuda {

/// Times each region's closest rivals again, at their places in the model, and keeps the fastest.
/// The model must be complete but for its branches. Leaves the choices without rivals.
///
/// A kernel that starts early shares the GPU with its neighbours, and finds in the cache what they
/// left there. A race of one region shows neither.
void retime_in_model(Compiled& compiled, const CompileOptions& options);

}  // namespace quench::cuda
