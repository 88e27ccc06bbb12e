#pragma once

#include <algorithm>

#include "ir/graph.h"

namespace quench {

/// Whether a convolution with these weights is of the depthwise kind that networks mostly have,
/// for which a GPU has a kernel: one filter for each channel, and a dense window in one or two
/// axes.
inline bool is_plain_depthwise(const op::Conv& conv, const Shape& weights) {
  constexpr int64_t longest_window = 32;
  const auto is_short = [](const Expr& size) { return size.constant() <= longest_window; };
  return conv.groups % 8 == 0 && weights.front() == conv.groups && weights.back() == 1 &&
         (weights.size() == 3 || weights.size() == 4) &&
         std::all_of(weights.begin() + 1, weights.end(), is_short) &&
         std::ranges::max(conv.dilations) == 1 && std::ranges::max(conv.strides) <= 2;
}

}  // namespace quench
