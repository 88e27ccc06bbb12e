#pragma once

#include <optional>

#include "shape/expr.h"

namespace quench {

/// A bound that holds for all values of the variables, in terms of the symbols alone.
std::optional<Expr> extreme_over_variables(const Expr& a, bool greatest);

}  // namespace quench
