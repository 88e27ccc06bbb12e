// The moves of a random graph that rearrange elements.

#include <algorithm>
#include <numeric>

#include "support/graph_grower.h"

namespace quench::testing {
namespace {

Shape with_size(Shape shape, int axis, const Expr& size) {
  shape[axis] = size;
  return shape;
}

Shape on_axis(Value x, int axis, const Expr& amount) {
  return with_size(Shape(x->rank()), axis, amount);
}

/// The value, with a border on one axis if that is needed for it to have `least` elements.
Value long_enough(Value x, int axis, int64_t least) {
  const int64_t missing = least - std::max<int64_t>(x->shape[axis].range().min, 0);
  return missing > 0 ? ir::pad(x, Shape(x->rank()), on_axis(x, axis, missing)) : x;
}

}  // namespace

Value GraphGrower::with_rank(Value x, int rank) {
  while (x->rank() < rank) x = ir::unsqueeze(x, dice_.one_in(2) ? 0 : any_axis(x));
  Shape shape(x->shape.end() - rank, x->shape.end());
  shape[0] = product(std::span(x->shape).first(x->rank() - rank + 1));
  return ir::reshape(x, shape);
}

/// The value with a fixed size on this axis, by a transpose or else by a cut.
Value GraphGrower::with_fixed_axis(Value x, int axis) {
  if (x->shape[axis].is_constant() && x->shape[axis] != 0) return x;
  for (int other = 0; other < x->rank(); ++other) {
    if (x->shape[other].is_constant() && x->shape[other] != 0) return ir::move_axis(x, other, axis);
  }
  const int64_t size = dice_.pick({3, 8});
  return ir::slice(long_enough(x, axis, size), axis, 0, size);
}

Value GraphGrower::transpose(Value x) {
  std::vector<int> order(x->rank());
  std::iota(order.begin(), order.end(), 0);
  for (int axis = 1; axis < x->rank(); ++axis) std::swap(order[axis], order[dice_.below(axis + 1)]);
  return ir::transpose(x, order);
}

Value GraphGrower::reshape(Value x) {
  Shape shape = x->shape;
  for (int changes = dice_.between(1, 3); changes > 0; --changes) {
    const int axis = dice_.below(std::ssize(shape));
    const int64_t factor = dice_.pick({1, 2, 2, 3, 4, 8});
    if (axis > 0 && dice_.one_in(2)) {
      shape[axis - 1] = shape[axis - 1] * shape[axis];
      shape.erase(shape.begin() + axis);
    } else if (const auto rest = exact_div(shape[axis], factor)) {
      shape[axis] = *rest;
      shape.insert(shape.begin() + axis + dice_.below(2), factor);
    }
  }
  return ir::reshape(x, shape);
}

Value GraphGrower::slice(Value x) {
  const int axis = any_axis(x);
  const Expr size = x->shape[axis];
  const Expr half = floor_div(size, 2);
  switch (dice_.below(6)) {
    case 0:
      return ir::slice(x, axis, size - 1, size, -1);
    case 1: {
      const int64_t step = dice_.between(2, 3);
      return ir::slice(x, axis, 0, ceil_div(size, step), step);
    }
    case 2:
      return ir::slice(x, axis, half, size - half);
    case 3:
      return ir::slice(x, axis, 0, quench::min(size, dice_.between(1, 8)));
    case 4:  // A gate.
      return ir::mul(ir::slice(x, axis, 0, half),
                     ir::apply(ScalarOp::sigmoid, ir::slice(x, axis, half, half)));
    default: {
      const Expr start = quench::min(size, 1);
      return ir::slice(x, axis, start, size - start);
    }
  }
}

Value GraphGrower::pad(Value x) {
  Shape before(x->rank());
  Shape after(x->rank());
  for (const int axis : some_axes(x)) {
    const Expr& size = x->shape[axis];
    before[axis] = dice_.between(size.range().min > 1 ? -1 : 0, 2);
    after[axis] = dice_.one_in(4) ? mod(-size, 4) : dice_.between(0, 3);
  }
  return ir::pad(x, before, after, dice_.pick({0.0, 0.0, -1.5}));
}

/// Views that read elements more than once.
Value GraphGrower::repeat(Value x) {
  const int axis = any_axis(x);
  const int style = dice_.below(4);
  if (style == 0) {
    const Value column = ir::unsqueeze(x, axis);
    const bool dynamic = !graph_.symbols.empty() && dice_.one_in(2);
    const Expr size = dynamic ? dice_.pick(graph_.symbols) : dice_.between(2, 4);
    return ir::broadcast_to(column, with_size(column->shape, axis, size));
  }
  x = long_enough(x, axis, 1);
  const Expr size = x->shape[axis];
  const Shape shape = with_size(x->shape, axis, style == 1 ? size + 3 : size * 2);
  Index index = variables_over(shape);
  index[axis] = style == 1   ? quench::min(quench::max(index[axis] - 1, 0), size - 1)
                : style == 2 ? floor_div(index[axis], 2)
                             : mod(index[axis], size);
  return ir::reindex(x, shape, index);
}

Value GraphGrower::concat(Value x) {
  const int axis = any_axis(x);
  if (dice_.one_in(4)) {  // A roll, or the half turn of a rotary embedding.
    const Expr cut = floor_div(x->shape[axis], dice_.between(2, 3));
    const Value tail = ir::slice(x, axis, cut, x->shape[axis] - cut);
    return ir::concat(
        {dice_.one_in(2) ? tail : ir::apply(ScalarOp::neg, tail), ir::slice(x, axis, 0, cut)},
        axis);
  }
  std::vector<Value> parts = {x};
  for (int more = dice_.between(1, 3); more > 0; --more) {
    const int style = dice_.below(3);
    const Value part = style == 0 ? unary(x)
                       : style == 1
                           ? ir::broadcast_to(partner(x->shape), x->shape)
                           : leaf(dtype_, with_size(x->shape, axis, dice_.pick({1, 3, 8})));
    parts.insert(parts.begin() + dice_.below(std::ssize(parts) + 1), part);
  }
  return ir::concat(parts, axis);
}

Value GraphGrower::gather(Value x) {
  if (dice_.one_in(4)) {  // An embedding.
    const Value table = weight({dice_.between(1, 12), dice_.pick({3, 8, 20})});
    Shape shape = x->shape;
    shape.back() = table->shape[1];
    const Value tokens = integers(with_size(x->shape, x->rank() - 1, 1));
    const Index index = {Expr::variable(x->rank(), table->shape[0]), variables_over(shape).back()};
    return ir::gather(table, shape, index, {tokens}, {table->shape[0]});
  }
  std::vector<int> axes = some_axes(x);
  for (const int axis : axes) x = long_enough(x, axis, 1);
  const Shape shape =
      dice_.one_in(2) ? x->shape : with_size(x->shape, axes[0], dice_.between(1, 9));
  Index index = variables_over(shape);
  std::vector<Value> positions;
  Shape extents;
  for (const int axis : axes) {
    index[axis] = Expr::variable(x->rank() + static_cast<int>(extents.size()), x->shape[axis]);
    positions.push_back(integers(shape));
    extents.push_back(x->shape[axis]);
  }
  return ir::gather(x, shape, index, positions, extents);
}

Value GraphGrower::scatter(Value x) {
  const int axis = any_axis(x);
  x = long_enough(x, axis, 1);
  const Expr extent = x->shape[axis];
  const auto combine = dice_.pick<std::optional<ReduceOp>>(
      {{}, {}, ReduceOp::sum, ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max});
  // Without a way to combine, no two updates may meet.
  const Shape shape = with_size(x->shape, axis, combine ? dice_.between(1, 4) : 1);
  Index index = variables_over(shape);
  index[axis] = Expr::variable(x->rank(), extent);
  const Value updates = ir::broadcast_to(ir::apply(ScalarOp::tanh, partner(shape)), shape);
  return ir::scatter(x, updates, index, {integers(shape)}, {extent}, combine);
}

/// Puts the value in the order of exact keys.
Value GraphGrower::sort(Value x) {
  const int axis = any_axis(x);
  x = long_enough(x, axis, 1);
  const Value keys = dice_.one_in(2) ? leaf(dtype_, x->shape) : integers(x->shape);
  const bool descending = dice_.one_in(2);
  const Expr count = dice_.one_in(2) ? x->shape[axis] : quench::min(x->shape[axis], 3);
  const Value top = ir::argsort(ir::broadcast_to(keys, x->shape), axis, descending, count);
  Index index = variables_over(top->shape);
  index[axis] = Expr::variable(x->rank(), x->shape[axis]);
  return ir::gather(x, top->shape, index, {top}, {x->shape[axis]});
}

}  // namespace quench::testing
