#pragma once

#include "schedule/schedule.h"

namespace quench {

/// For back ends whose products can sum the rows of their first operand as they multiply.
///
/// Where the body of a small MatMul loads a statistic of those rows, such as the scale of a norm,
/// it now computes it from `moment` instructions. Regions that only made such statistics go.
void absorb_moments(Schedule& schedule);

bool has_moments(const Body& body);

}  // namespace quench
