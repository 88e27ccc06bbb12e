#pragma once

#include "cuda/run/compiled.h"

/// Choices that only timing whole runs can make. They are cached. The program must have its
/// tactics and weights.
namespace quench::cuda {

/// Prefetching hides the wait for later weights, but delays the loads of the step at hand.
void tune_prefetching(Compiled& compiled, const CompileOptions& options);

/// Branches side by side fill a GPU better, but a graph that is not a plain chain is slower to
/// launch.
void tune_branches(Compiled& compiled, const CompileOptions& options);

}  // namespace quench::cuda
