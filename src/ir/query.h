#pragma once

// Small questions about nodes that passes and the scheduler both ask.

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "ir/graph.h"

namespace quench::ir {

inline bool is_op(Value value, ScalarOp scalar) {
  const auto* pointwise = value->as<op::Pointwise>();
  return pointwise != nullptr && pointwise->scalar == scalar;
}

inline bool is_any_op(Value value, std::initializer_list<ScalarOp> scalars) {
  return std::ranges::any_of(scalars, [&](ScalarOp scalar) { return is_op(value, scalar); });
}

/// A product whose operands must lie in memory.
inline bool is_gemm(Value value) {
  return value->is<op::MatMul>() || value->is<op::PackedMatMul>() || value->is<op::Conv>();
}

inline bool is_product(Value value) { return is_gemm(value) || value->is<op::Attention>(); }

/// What a view looks at, or the value itself.
inline Value source_of(Value value) {
  return value->is<op::Reindex>() ? value->operands[0] : value;
}

/// The value as a view of source_of(value).
inline op::Reindex view_of(Value value) {
  const auto* view = value->as<op::Reindex>();
  return view != nullptr ? *view : op::Reindex{variables_over(value->shape), {}, 0.0};
}

/// The row-major position in source_of(value), over variables_over(value->shape).
inline Expr address_of(Value value) {
  return flatten(view_of(value).index, source_of(value)->shape);
}

/// Whether the value has its source's elements in their order, perhaps with some masked.
inline bool keeps_order(Value value) {
  if (!value->is<op::Reindex>()) return true;
  return value->size() == value->operands[0]->size() &&
         address_of(value) == flatten(variables_over(value->shape), value->shape);
}

inline bool is_guarded(Value value) {
  return value->is<op::Reindex>() && !value->as<op::Reindex>()->guard.empty();
}

inline bool is_reshape(Value value) { return !is_guarded(value) && keeps_order(value); }

/// The number of elements at the hints, as a double since virtual tensors can be vast.
inline double typical_size(Value value) {
  double size = 1;
  for (const Expr& extent : value->shape) size *= static_cast<double>(extent.hint());
  return size;
}

/// Whether the value is a view that repeats its source all along some axis.
inline bool is_broadcast(Value value) {
  const auto* view = value->as<op::Reindex>();
  for (int axis = 0; view != nullptr && axis < value->rank(); ++axis) {
    const auto uses_axis = [&](const Expr& coordinate) { return coordinate.uses(axis); };
    if (value->shape[axis] != 1 && std::ranges::none_of(view->index, uses_axis)) return true;
  }
  return false;
}

/// Whether the value is a view that shows its source several times over, in any pattern.
inline bool repeats(Value value) {
  return is_broadcast(value) || typical_size(value) >= 2 * typical_size(source_of(value));
}

/// Something for each node of a graph.
template <typename T>
class NodeMap {
 public:
  explicit NodeMap(const Graph& graph) : cells_(graph.node_count()) {}
  T& operator[](Value value) { return cells_[value->id].item; }
  const T& operator[](Value value) const { return cells_[value->id].item; }

 private:
  struct Cell {  // Wrapped, so that bool has references.
    T item{};
  };
  std::vector<Cell> cells_;
};

}  // namespace quench::ir
