#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>

#include "ir/graph.h"

namespace quench {

using Corners = std::array<float, 4>;

/// One row of an op::Nms, on the host. It fills `kept`, and asks only for the boxes that it
/// reaches.
void suppress_overlaps(const op::Nms& rule, std::span<const float> scores, int64_t classes,
                       const std::function<Corners(int64_t position)>& box_at,
                       std::span<int64_t> kept);

std::string to_string(const op::Nms& rule);

}  // namespace quench
