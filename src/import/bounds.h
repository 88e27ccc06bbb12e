#pragma once

#include "ir/graph.h"

namespace quench::importer {

/// Integers that enclose every element of a tensor but its NaNs, in terms of the symbols.
struct Bounds {
  /// Stands for no bound, as does its negative.
  static constexpr int64_t vast = int64_t{1} << 61U;

  Expr low = -vast;
  Expr high = vast;
};

/// By interval arithmetic, so they need not be tight.
Bounds bounds_of(Value value);

}  // namespace quench::importer
