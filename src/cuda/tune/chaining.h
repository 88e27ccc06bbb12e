#pragma once

#include <span>
#include <vector>

#include "cuda/run/compiled.h"

namespace quench::cuda {

/// The pair of steps that a chain can replace.
struct ChainPlace {
  int first = 0;
  /// Whether the first is the other's prologue. The chain then runs as the second step.
  bool is_prologue = false;

  int running_step() const { return is_prologue ? first + 1 : first; }
};

/// Puts chains in the place of pairs of steps, wherever that saves the most time in all.
///
/// `choices` has one for each step, and then one for each chain; `places` has those of the
/// chains, ascending. It is left with one for each step. Gives those that it has taken out.
/// With `is_forced` every chain that fits is taken, timed or not.
std::vector<Choice> take_faster_chains(std::vector<Choice>& choices,
                                       std::span<const ChainPlace> places, bool is_forced);

}  // namespace quench::cuda
