#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cuda/lone_region.h"
#include "cuda/resources.h"
#include "cuda/tactic.h"

namespace quench::cuda {

/// How to run one region near one tuning point.
struct Choice {
  std::shared_ptr<const Tactic> best;       ///< At the point's own sizes.
  std::shared_ptr<const Tactic> generated;  ///< The best of those that serve all sizes.
  std::optional<double> microseconds;       ///< Of `best`, if it was timed.
  Digest key;                               ///< Covers all that the choice depends on.
  /// Generated tactics that came close, and need no more workspace. None if the cache chose.
  std::vector<std::shared_ptr<const Tactic>> rivals;

  double expected_microseconds() const { return microseconds.value_or(3); }
};

struct TuningRequest {
  const std::vector<LoneRegion>& regions;
  const std::vector<Point>& points;
  const CompileOptions& options;
  size_t weight_bytes = 0;
};

/// A choice for each point and region, with its kernels loaded. Equal regions at equal sizes
/// share one. Choices that the cache has are not timed again.
std::vector<std::vector<Choice>> tune(const TuningRequest& request, Resources& resources,
                                      KernelStore& kernels);

/// Puts final choices and their kernels in the cache, and so in the plan.
void remember(const std::vector<Choice>& choices, const CompileOptions& options,
              const Resources& resources, KernelStore& kernels);

}  // namespace quench::cuda
