#pragma once

#include "schedule/schedule.h"

namespace quench {

/// What a `moment` instruction sums over a row. A body has at most one of the last two.
enum class Moment : std::uint8_t {
  elements = 1,
  squares,
  deviations,  ///< The squares of the elements less their mean.
};

/// For back ends whose products can sum the rows of their first operand as they multiply.
///
/// Where the body of a small MatMul loads a statistic of those rows, such as the scale of a norm,
/// it now computes it from `moment` instructions. It also stores those that later regions load.
/// Regions that only made such statistics go.
///
/// A product that writes the operand and `can_sum_rows` gives its RowSums too, and then a MatMul of
/// any size gets its moments from those.
void absorb_moments(Schedule& schedule,
                    const std::function<bool(const Region&)>& can_sum_rows = {});

/// The float instructions by which the moments reach the rest of the body. Each is a function of
/// moments and numbers alone.
std::vector<int> statistics_of(const Body& body);

bool has_moments(const Body& body);
bool has_moment(const std::vector<Instruction>& code, Moment moment);

}  // namespace quench
