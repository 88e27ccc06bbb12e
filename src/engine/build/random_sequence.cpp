#include "engine/build/random_sequence.h"

#include <random>

#include "base/fork.h"

namespace quench {
namespace {

/// Drawn again after a fork, or the children would repeat each other.
uint64_t fresh_seed() {
  thread_local int generation = 0;
  thread_local uint64_t seed = 0;
  if (generation != process_generation()) {
    std::random_device source;
    seed = std::uniform_int_distribution<uint64_t>()(source);
    generation = process_generation();
  }
  return ++seed;
}

}  // namespace

RandomState RandomSequence::next() {
  // The golden ratio's multiples stay evenly spread, however many are taken.
  constexpr uint64_t stride = 0x9e3779b97f4a7c15U;
  return {runs_++ * stride, seed_ ? *seed_ : fresh_seed()};
}

}  // namespace quench
