#pragma once

#include <vector>

#include "cuda/codegen/kernel.h"

/// Planning what a chain of steps does to find its data in the L2 cache.
namespace quench::cuda {

struct DeviceRange {
  uint64_t start = 0;
  size_t bytes = 0;
};

/// What a step does with memory.
struct StepTraffic {
  std::vector<int> large_buffers;    ///< Those whose start may be gone when their end is reached.
  std::vector<DeviceRange> weights;  ///< Those that it reads whole.
  size_t bytes = 0;                  ///< Of all its buffers.
  double microseconds = 0;
  int64_t blocks = 0;  ///< That can prefetch.
  bool is_reversible = false;
};

/// A step starts on a large buffer where the last one ended, as that part is still in the cache.
void choose_directions(const std::vector<StepTraffic>& steps, std::vector<Hints>& hints);

/// Short steps leave the memory idle, so they fetch the weights of later ones, as far ahead as the
/// L2 cache will keep them.
void plan_prefetches(const std::vector<StepTraffic>& steps, const Gpu& gpu,
                     std::vector<Hints>& hints);

}  // namespace quench::cuda
