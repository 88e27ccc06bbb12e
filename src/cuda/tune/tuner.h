#pragma once

#include <vector>

#include "cuda/libraries/libraries.h"
#include "cuda/run/compiled.h"
#include "schedule/canonical_region.h"

namespace quench::cuda {

struct TuningRequest {
  const std::vector<CanonicalRegion>& regions;
  const std::vector<Point>& points;
  const CompileOptions& options;
  Libraries& libraries;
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
