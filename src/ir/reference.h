#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

/// The meaning of the primitives: plain, slow loops that accumulate in double.
namespace quench {

/// Any node but an input.
Tensor evaluate_node(const Node& node, std::span<const Tensor> operands,
                     std::span<const int64_t> symbols);

/// The graph's outputs. The symbols are read off the inputs' shapes.
std::vector<Tensor> evaluate_graph(const Graph& graph, const std::vector<Tensor>& inputs);

}  // namespace quench
