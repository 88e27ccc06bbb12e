#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "ir/random_state.h"

namespace quench {

/// Gives each of an engine's runs its random state, in the order in which they start. Thread-safe.
class RandomSequence {
 public:
  explicit RandomSequence(std::optional<uint64_t> seed) : seed_(seed) {}

  /// The counters lie far apart, since the replays of a captured run count on from the last one.
  RandomState next();

 private:
  std::optional<uint64_t> seed_;
  std::atomic<uint64_t> runs_ = 0;
};

}  // namespace quench
