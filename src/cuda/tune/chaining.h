#pragma once

#include <span>
#include <vector>

#include "cuda/run/compiled.h"

namespace quench::cuda {

/// Puts chains in the place of pairs of steps, wherever that saves the most time in all.
///
/// `choices` has one for each step, and then one for each chain; `firsts` has each chain's first
/// step, ascending. It is left with one for each step. Gives those that it has taken out.
/// With `is_forced` every chain that fits is taken, timed or not.
std::vector<Choice> take_faster_chains(std::vector<Choice>& choices, std::span<const int> firsts,
                                       bool is_forced);

}  // namespace quench::cuda
