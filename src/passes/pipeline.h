#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/target.h"
#include "ir/graph.h"
#include "passes/requested_precision.h"

namespace quench {

/// Computes the outputs of a graph that has no inputs and no symbols, quickly: these are weights.
using Evaluator = std::function<std::vector<Tensor>(const Graph&)>;

struct PassOptions {
  Target target;
  Precisions precision;
  Evaluator evaluate;  ///< The reference evaluator, if empty.
  /// Called with the name of each pass when it has run.
  std::function<void(std::string_view pass, const Graph&)> observe;
  /// Told of each product of quantized values that cannot multiply bytes, and why.
  std::function<void(const Origin&, std::string_view reason)> stays_in_floats;
};

/// Runs every pass, in order.
void optimize(Graph& graph, const PassOptions& options);

}  // namespace quench
