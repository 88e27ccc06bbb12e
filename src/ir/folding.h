#pragma once

// What the builder works out at once, so that shape arithmetic never reaches a kernel.

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace quench::ir {

/// Adds a node whose operands have been checked, or what it folds to.
Value make(Op op, DType dtype, Shape shape, std::vector<Value> operands);

/// As known_tensor, but pins no weights.
Tensor evaluate_fixed(Value value);

/// The element of an integer tensor, if it is a function of the index and the symbols alone.
/// It is what running would give, so there is none where rounding or wrapping could change it. The
/// graph may come to assume that sizes without a profile are too small for that. Floats on the way
/// are looked through only with `through_floats`.
std::optional<Expr> symbolic_element(Value value, const Index& index, bool through_floats);
/// The value of a float without axes, if it is the same at all sizes, as (n * 2) / n is.
std::optional<double> symbolic_constant(Value value);

}  // namespace quench::ir
