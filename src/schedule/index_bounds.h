#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "schedule/schedule.h"

namespace quench {

/// The most that a region with 32-bit indices counts to. Leaves room for a grid that runs past the
/// end.
inline constexpr int64_t largest_narrow_index = (int64_t{1} << 31) - (int64_t{1} << 26);

struct ExprHash {
  size_t operator()(const Expr& expr) const { return expr.hash(); }
};

/// Upper bounds, over the symbols alone, for the magnitudes of intermediate results in the region's
/// index arithmetic: the operands of divisions, minima and maxima, and the conditions of guards.
/// These can far exceed any tensor's size, as i * input_size does in a resize. `sizes` are the
/// counts that the region uses. Whatever fits 32 bits at all sizes is left out.
std::vector<Expr> intermediate_bounds(const Region& region, const std::vector<Expr>& sizes);

}  // namespace quench
