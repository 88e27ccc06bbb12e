#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "engine/accuracy/comparison.h"

namespace quench {

/// Of the finite elements of a tensor.
struct ValueRange {
  double low = INFINITY;
  double high = -INFINITY;

  double magnitude() const { return std::max({-low, high, 0.0}); }
};

/// By name.
using ValueRanges = std::map<std::string, ValueRange>;

/// Those of the float inputs and of the working nodes' float outputs, in the reference.
ValueRanges measure_ranges(const Comparison& comparison);

}  // namespace quench
