// The builder's indexing, reductions and orderings, and rebuilding any node.

#include "ir/builder.h"

#include <algorithm>

#include "base/error.h"
#include "ir/folding.h"

namespace quench::ir {
namespace {

std::vector<Value> with_positions(std::vector<Value> operands, const std::vector<Value>& positions,
                                  const Shape& shape) {
  for (const Value position : positions) {
    if (!is_integer(position->dtype)) {
      fail("indices must be integers, not {}", dtype_name(position->dtype));
    }
    operands.push_back(broadcast_to(position, shape));
  }
  return operands;
}

/// Sums and exponentials overflow half types.
Value widen(Value x) { return is_half(x->dtype) ? cast(x, DType::f32) : x; }

template <typename Along>
Value along_last_axis(Value x, int axis, const Along& operation) {
  const int last = x->rank() - 1;
  return move_axis(operation(move_axis(x, axis, last)), last, axis);
}

}  // namespace

Value gather(Value data, const Shape& shape, Index index, const std::vector<Value>& positions,
             const Shape& extents) {
  // Positions that follow from the index become part of it. If all do, this is a view.
  Index variables = variables_over(shape);
  const Index own = variables;
  std::vector<Value> operands = {data};
  Shape loaded_extents;
  const std::vector<Value> broadcast = with_positions({}, positions, shape);
  for (size_t j = 0; j < broadcast.size(); ++j) {
    if (const auto element = symbolic_element(broadcast[j], own, false)) {
      variables.push_back(max(min(*element, extents[j] - 1), 0));
      continue;
    }
    const auto id = static_cast<int>(shape.size() + loaded_extents.size());
    variables.push_back(Expr::variable(id, extents[j]));
    operands.push_back(broadcast[j]);
    loaded_extents.push_back(extents[j]);
  }
  index = substitute(index, variables);
  data->graph->require_at_least(product(extents), min(product(shape), 1),
                                "a gather needs an element to take");
  if (loaded_extents.empty()) return reindex(data, shape, std::move(index));

  if (const auto* view = data->as<op::Reindex>(); view != nullptr && view->guard.empty()) {
    index = substitute(view->index, index);
    operands[0] = data->operands[0];
  }
  return make(op::Gather{std::move(index), std::move(loaded_extents)}, data->dtype, shape,
              std::move(operands));
}

Value scatter(Value data, Value updates, Index index, const std::vector<Value>& positions,
              const Shape& extents, std::optional<ReduceOp> combine) {
  if (updates->dtype != data->dtype) {
    fail("cannot scatter {} into {}", dtype_name(updates->dtype), dtype_name(data->dtype));
  }
  if (updates->size() == 0 || data->size() == 0) return data;
  return make(op::Scatter{std::move(index), extents, combine}, data->dtype, data->shape,
              with_positions({data, updates}, positions, updates->shape));
}

Value reduce(ReduceOp op, Value x, std::vector<int> axes, bool keep_axes) {
  std::ranges::sort(axes);
  Shape result;
  std::vector<int> kept;
  std::vector<int> reduced;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const bool is_reduced = std::ranges::binary_search(axes, axis);
    (is_reduced ? reduced : kept).push_back(axis);
    if (!is_reduced || keep_axes) result.push_back(is_reduced ? 1 : x->shape[axis]);
  }
  std::vector<int> order = kept;
  order.insert(order.end(), reduced.begin(), reduced.end());
  const Value source = transpose(x, order);
  const Shape rows(source->shape.begin(), source->shape.begin() + std::ssize(kept));
  const Expr count = product(std::span(source->shape).subspan(kept.size()));
  if (count == 1) return reshape(source, result);
  if (count == 0) return full(*x->graph, x->dtype, result, identity_of(op, x->dtype));
  return reshape(make(op::Reduce{op, static_cast<int>(reduced.size())}, x->dtype, rows, {source}),
                 result);
}

Value mean(Value x, const std::vector<int>& axes, bool keep_axes) {
  Expr count = 1;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (std::ranges::find(axes, axis) != axes.end()) count = count * x->shape[axis];
  }
  const Value sum = reduce(ReduceOp::sum, widen(x), axes, keep_axes);
  return cast(div(sum, cast(sizes(*x->graph, {count}, {}), sum->dtype)), x->dtype);
}

Value softmax(Value x, int axis) {
  const Value scores = widen(x);
  const Value powers =
      apply(ScalarOp::exp, sub(scores, reduce(ReduceOp::max, scores, {axis}, true)));
  return cast(div(powers, reduce(ReduceOp::sum, powers, {axis}, true)), x->dtype);
}

Value scan(ReduceOp op, Value x, int axis) {
  return along_last_axis(
      x, axis, [&](Value rows) { return make(op::Scan{op}, x->dtype, rows->shape, {rows}); });
}

Value argsort(Value x, int axis, bool descending) {
  return argsort(x, axis, descending, x->shape[axis]);
}

Value argsort(Value x, int axis, bool descending, const Expr& count) {
  return along_last_axis(x, axis, [&](Value rows) {
    Shape shape = rows->shape;
    shape.back() = count;
    return make(op::Sort{descending}, DType::i64, shape, {rows});
  });
}

Value nms(Value scores, Value boxes, const op::Nms& rule, int64_t count) {
  Shape each = scores->shape;
  each.emplace_back(4);
  return make(rule, DType::i64, {scores->shape[0], count},
              {cast(scores, DType::f32), broadcast_to(cast(boxes, DType::f32), each)});
}

Value rebuild(Value node, const std::vector<Value>& operands) {
  if (operands == node->operands) return node;
  if (const auto* pointwise = node->as<op::Pointwise>()) {
    if (pointwise->scalar == ScalarOp::cast) return cast(operands[0], node->dtype);
    return apply(pointwise->scalar, std::vector<Operand>(operands.begin(), operands.end()));
  }
  if (const auto* view = node->as<op::Reindex>()) {
    return reindex(operands[0], node->shape, view->index, view->guard, view->fill);
  }
  if (const auto* picks = node->as<op::Gather>()) {
    return gather(operands[0], node->shape, picks->index, {operands.begin() + 1, operands.end()},
                  picks->extents);
  }
  return make(node->op, node->dtype, node->shape, operands);
}

}  // namespace quench::ir
