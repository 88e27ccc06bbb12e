#pragma once

#include <functional>

#include "schedule/schedule.h"

namespace quench {

/// For back ends whose products can sum the columns of what they store.
///
/// A group or instance norm of a large image takes its statistics in two stages (see
/// passes/reductions.cpp), and the first is a pass over the whole tensor. Where a product writes
/// that tensor in half, it now gives ColumnSums, and the first stage goes. Plain sums of squares
/// cancel under a large mean, but less than rounding the tensor to half has lost already.
///
/// `has_kernel` says whether the back end can run a product with such a body.
void sum_columns_in_products(Schedule& schedule, int slots,
                             const std::function<bool(const Region&)>& has_kernel);

}  // namespace quench
