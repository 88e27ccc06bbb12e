#pragma once

#include <memory>
#include <vector>

#include "cuda/libraries/library.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

/// The tactics that run a MatMul, Conv or Attention region through a library, at just these sizes.
///
/// The library does the body too where that is an Epilogue; otherwise a generated kernel follows
/// it. A generated kernel first copies an operand that is the caller's, or that the library cannot
/// take as it lies, and sums the moments that the body reads. Here `selection.name` is a tactic's
/// name.
std::vector<Tactic> library_tactics(const Library& library, const CanonicalRegion& canonical,
                                    const Point& point, const Gpu& gpu, const Selection& selection);

/// Whether the library of one of those does the body too.
bool fuses_body(const Tactic& tactic);

/// One like it, whose call of the library is planned for the sizes `padded`, and whose generated
/// kernels serve all sizes. It has the same algorithm if the library still offers that, and else
/// the likeliest. Null if there is none. See padding.h.
std::shared_ptr<Tactic> padded_like(const Tactic& tactic, const Library& library,
                                    const CanonicalRegion& canonical, const Point& point,
                                    const Point& padded, const Gpu& gpu, Selection selection);

}  // namespace quench::cuda
