#pragma once

#include <memory>
#include <vector>

#include "cuda/lone_region.h"
#include "cuda/resources.h"
#include "cuda/tactic.h"

namespace quench::cuda {

/// How to run one region near one tuning point.
struct Choice {
  std::shared_ptr<const Tactic> best;       ///< At the point's own sizes.
  std::shared_ptr<const Tactic> generated;  ///< The best of those that serve all sizes.
  double microseconds = 3;                  ///< Of `best`; a guess if it had no rival.
  Digest key;                               ///< Covers all that the choice depends on.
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

}  // namespace quench::cuda
