#pragma once

#include <span>

#include "cuda/libraries/library.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

/// Plans `tactic.padded`, for the buckets around `points[tuned]` in which the library's lead should
/// outweigh the rows that it computes in vain. It times nothing, so a load plans what the build
/// did.
///
/// There are none unless the sizes change only the number of rows, or of a convolution's images,
/// and further ones would lie behind the others in memory of their own.
void add_padded_tactics(Tactic& tactic, const Library& library, const CanonicalRegion& canonical,
                        std::span<const Point> points, size_t tuned, const Gpu& gpu,
                        const Selection& selection);

}  // namespace quench::cuda
