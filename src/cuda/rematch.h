#pragma once

#include "cuda/compiled.h"

namespace quench::cuda {

/// Lets the close losers of the tuner's races try again in their places in the model, which must
/// be complete but for its branches. Leaves the choices without rivals.
///
/// A kernel that starts early shares the GPU with its neighbours, and finds in the cache what they
/// left there. A race of one region shows neither.
void hold_rematches(Compiled& compiled, const CompileOptions& options);

}  // namespace quench::cuda
