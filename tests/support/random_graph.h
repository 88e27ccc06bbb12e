#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace quench::testing {

enum class Scale : std::uint8_t {
  small,  ///< For the reference evaluator, which is slow.
  large,  ///< As real layers are, so that kernels take many tiles and steps.
};

/// Fills an empty graph with a short model that follows from the seed. Over the seeds every
/// primitive appears, mostly with dynamic shapes. A few are large enough for reductions to be
/// split.
///
/// With inputs from Dice::tensor it is well conditioned: values stay near 1, and whatever jumps
/// (comparisons, rounding, sorting, indices) sees only values that every precision holds exactly.
void build_random_graph(Graph& graph, uint64_t seed, Scale scale = Scale::small);

}  // namespace quench::testing
