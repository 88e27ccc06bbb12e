#pragma once

#include <optional>

#include "schedule/schedule.h"

namespace quench {

/// The product with the pointwise region as its Prologue, if that writes just its first operand.
/// Beside one element of one tensor, the region may read only what is the same for all pixels of an
/// image: a norm's statistics and weights, or the gates of a squeeze-and-excitation block.
///
/// The product then reads that tensor itself. It rounds each value as the region's store did.
std::optional<Region> with_prologue(const Schedule& schedule, const Region& pointwise,
                                    Region product);

}  // namespace quench
