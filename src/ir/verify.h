#pragma once

#include "ir/graph.h"

namespace quench {

/// Throws Error at the first live node that breaks the rules in ir/graph.h. Sizes must agree
/// wherever they can be compared: they may not provably differ.
void verify(const Graph& graph);

}  // namespace quench
