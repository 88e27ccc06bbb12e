#pragma once

#include "cuda/compiled.h"

namespace quench::cuda {

/// Sets each tuning's branches, in a program that is otherwise complete.
///
/// Branches side by side fill a GPU better, but a graph that is not a plain chain is slower to
/// launch. Which weighs more is found by timing whole runs, and cached.
void tune_lanes(Compiled& compiled, const CompileOptions& options);

}  // namespace quench::cuda
