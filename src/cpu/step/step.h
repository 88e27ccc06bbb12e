#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/parallel.h"
#include "cpu/step/scratch.h"

namespace quench::cpu {

/// What the steps of one run work on.
struct Frame {
  std::span<const int64_t> symbols;
  std::span<std::byte* const> buffers;
  std::span<Scratch> scratch;  ///< For each worker.
  Scratch* shared = nullptr;   ///< For what a step's workers pass to one another. It clears it.

  /// Calls `work` on the pool for each item, with empty scratch.
  void for_each(int64_t items, const std::function<void(int64_t item, Scratch&)>& work) const {
    parallel_for(items, [&](int64_t item, int worker) {
      scratch[worker].clear();
      work(item, scratch[worker]);
    });
  }
};

/// How many items to cut work into: enough to keep the threads level, and none so small that
/// handing it over costs more than doing it. `work` counts operations on one lane.
inline int64_t item_count_for(double work) {
  constexpr double least_work = 1 << 16;
  constexpr int items_per_thread = 4;
  const int threads = thread_count();
  if (threads == 1) return 1;
  const auto items =
      static_cast<int64_t>(std::clamp<double>(work / least_work, 1, threads * items_per_thread));
  return items > threads ? items / threads * threads : items;
}

/// A piece of a program that runs after the one before. It serves all sizes and many threads.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(const Frame& frame) const = 0;
  /// Those that it reads or writes, in any order and maybe more than once.
  virtual std::vector<int> buffers() const = 0;
  virtual std::string_view tactic() const = 0;
};
using StepPtr = std::unique_ptr<const Step>;

}  // namespace quench::cpu
