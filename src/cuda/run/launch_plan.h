#pragma once

#include <vector>

#include "cuda/run/cache_hints.h"
#include "cuda/run/compiled.h"

namespace quench::cuda {

/// The tactics and the arena plan for one bucket.
class LaunchPlan {
 public:
  LaunchPlan(const Compiled& compiled, Bucket bucket, const Branches& branches);

  /// The arena's size, with the argument block.
  size_t bytes() const { return bytes_; }
  /// What lies where in the arena.
  std::vector<ProgramInfo::Block> blocks() const;

  /// The tactic must need no more workspace than the one that the plan was made with.
  void substitute(const std::vector<size_t>& steps, const Tactic& tactic);

  /// Records one step, for an arena at that address.
  Frontier record_step(GraphRecorder& recorder, Address arena, size_t step,
                       const Frontier& after) const;
  /// Records every step in its branch. `start` must have written the argument block.
  Frontier record_steps(GraphRecorder& recorder, Address arena, const Frontier& start) const;

 private:
  void plan_hints();
  StepTraffic traffic_of(size_t step) const;
  std::span<const int> buffers_of(size_t step) const;
  /// The buffer that has its memory: itself, unless it is an alias.
  int owner_of(int buffer) const;
  Address address_of_buffer(Address arena, int buffer) const;

  const Compiled& compiled_;
  Bucket bucket_;
  const Branches& branches_;
  std::vector<const Tactic*> tactics_;
  std::vector<size_t> offsets_;  ///< Of each buffer, and then of each step's workspace.
  std::vector<size_t> sizes_;    ///< Of each buffer, in bytes.
  std::vector<Hints> hints_;     ///< For each step.
  size_t bytes_ = 0;
};

}  // namespace quench::cuda
