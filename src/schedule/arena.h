#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace quench {

/// Memory that some steps use: a temporary buffer, or one step's scratch.
struct Allocation {
  size_t bytes = 0;
  std::vector<int> steps;  ///< Ascending.
};

struct ArenaPlan {
  std::vector<size_t> offsets;  ///< For each allocation; multiples of 256.
  size_t bytes = 0;
};

/// Whether step `earlier` is sure to have finished before step `later` starts.
using FinishesBefore = std::function<bool(int earlier, int later)>;

/// Packs allocations into one arena. Two share memory only if all the steps of one finish before
/// those of the other start. By default steps run one after another.
ArenaPlan plan_arena(const std::vector<Allocation>& allocations, const FinishesBefore& order = {});

}  // namespace quench
