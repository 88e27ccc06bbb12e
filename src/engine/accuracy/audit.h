#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/build/internals.h"
#include "passes/requested_precision.h"

namespace quench {

/// A step whose result is not what its own inputs call for.
struct BadStep {
  double magnitude = 0;  ///< The largest of the values that it rounds to half precision.
  double error = 0;
  StepInfo step;
  OriginPtr result;  ///< Where the value that is off comes from.

  /// If not, it is simply wrong.
  bool overflows() const { return magnitude > largest_half; }
};

/// Runs the engine's own kernels with a tap on everything that they store. Each step is then done
/// again by itself, on the CPU and in float32, from the very inputs that it had. Gives the first
/// that differs by more than rounding.
std::optional<BadStep> audit_steps(const Engine& engine, const Feeds& feeds,
                                   const LoadOptions& options);

}  // namespace quench
