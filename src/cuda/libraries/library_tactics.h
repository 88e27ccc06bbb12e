#pragma once

#include <vector>

#include "cuda/libraries/library.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

/// The tactics that run a MatMul or Conv region through a library, at just these sizes.
///
/// The library does the body too where that is an Epilogue; otherwise a generated kernel follows
/// it. A generated kernel first copies an operand that is the caller's, or that the library cannot
/// take as it lies. Here `selection.name` is a tactic's name.
std::vector<Tactic> library_tactics(const Library& library, const CanonicalRegion& canonical,
                                    const Point& point, const Gpu& gpu, const Selection& selection);

}  // namespace quench::cuda
