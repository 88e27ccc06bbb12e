#pragma once

// What the builder works out at once, so that shape arithmetic never reaches a kernel.

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace quench::ir {

/// Adds a node whose operands have been checked, or what it folds to.
Value make(Op op, DType dtype, Shape shape, std::vector<Value> operands);

/// The element of an integer tensor, if it is a function of the index and the symbols alone.
/// With `through_floats`, float arithmetic on the way is taken to be exact, as exporters mean it
/// when they compute a size.
std::optional<Expr> symbolic_element(Value value, const Index& index, bool through_floats);

}  // namespace quench::ir
