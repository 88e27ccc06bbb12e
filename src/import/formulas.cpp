#include "import/formulas.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace quench::importer {
namespace {

/// Assumes that a >= b if that holds for most sizes: those that break it need another variant.
bool usually_at_least(Graph& graph, const Expr& a, const Expr& b) {
  // A size without a given range can be this large, and then only its hint says what is usual.
  constexpr int64_t unbounded = int64_t{1} << 24;
  if (graph.requires_at_least(a, b)) return true;
  const auto [least, most] = (a - b).range();
  return (least <= -unbounded || least >= -(most / 4)) && graph.assume_at_least(a, b);
}

}  // namespace

Value as_float(Value x) {
  return is_float(x->dtype) ? x : cast(x, bit_width(x->dtype) <= 16 ? DType::f32 : DType::f64);
}

Value from_float(Value x, DType dtype) {
  if (is_float(dtype) || bit_width(dtype) == 64) return cast(is_float(dtype) ? x : round(x), dtype);
  const double least = to_double(identity_of(ReduceOp::max, dtype));
  return cast(clamp(round(x), least, to_double(identity_of(ReduceOp::min, dtype))), dtype);
}

// log(1 + e^x), arranged so that the exponential cannot overflow.
Value softplus(Value x) { return add(maximum(x, 0), log1p(exp(neg(abs(x))))); }

Value size_value(Graph& graph, const Expr& size, DType dtype) {
  return cast(sizes(graph, {size}, {}), dtype);
}

Value tabulate(Graph& graph, const Shape& shape, const Expr& element, DType dtype) {
  if (!element.has_variables()) return size_value(graph, element, dtype);
  return cast(iota(graph, shape, element), dtype);
}

Value count_up(Graph& graph, const Expr& count, DType dtype) {
  return cast(iota(graph, {count}, Expr::variable(0, count)), dtype);
}

Value wrap_negative(Value positions, const Expr& size) {
  if (!is_integer(positions->dtype)) {
    fail("indices must be integers, but they are {}", dtype_name(positions->dtype));
  }
  const Value length = size_value(*positions->graph, size, positions->dtype);
  return select(less(positions, 0), add(positions, length), positions);
}

Expr at_least(Graph& graph, const Expr& size, const Expr& low) {
  if (usually_at_least(graph, size, low)) return size;
  return max(size, low);
}

Expr at_most(Graph& graph, const Expr& size, const Expr& high) {
  if (usually_at_least(graph, high, size)) return size;
  return min(size, high);
}

Shape part_of(const Shape& list, int first, int last) {
  last = std::min(last, static_cast<int>(list.size()));
  return {list.begin() + std::min(first, last), list.begin() + last};
}

Shape joined(std::initializer_list<Shape> lists) {
  Shape all;
  for (const Shape& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<int> axes_between(int first, int last) {
  std::vector<int> axes(std::max(0, last - first));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Value with_shape(Value x, const Shape& shape, std::string_view what) {
  if (x->shape == shape) return x;
  if (x->shape.size() != shape.size()) {
    fail("{} must have the shape {}, not {}", what, to_string(shape), to_string(x->shape));
  }
  for (int axis = 0; axis < x->rank(); ++axis) {
    x->graph->require_equal(
        x->shape[axis], shape[axis],
        fmt::format("axis {} of {} and the size expected there must be equal", axis, what));
  }
  return reindex(x, shape, variables_over(shape));
}

Value along(Value vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape[axis] = vector->size();
  return reshape(vector, shape);
}

Value pick(Value x, int axis, const Expr& position) {
  const Shape shape = joined({part_of(x->shape, 0, axis), part_of(x->shape, axis + 1)});
  Index index = variables_over(shape);
  index.insert(index.begin() + axis, position);
  return reindex(x, shape, index);
}

Value flip(Value x, int axis) { return slice(x, axis, x->shape[axis] - 1, x->shape[axis], -1); }

Value stack(const std::vector<Value>& parts, int axis) {
  std::vector<Value> layers;
  for (const Value part : parts) {
    if (part->rank() != parts.front()->rank()) fail("the tensors to be joined differ in rank");
    layers.push_back(unsqueeze(part, axis));
  }
  return concat(layers, axis);
}

std::vector<Value> split(Value x, int axis, const Shape& sizes) {
  const Expr total = std::accumulate(sizes.begin(), sizes.end(), Expr(0));
  x->graph->require_equal(total, x->shape[axis], "the parts must add up to the size of the axis");
  std::vector<Value> parts;
  Expr start = 0;
  for (const Expr& size : sizes) {
    x->graph->require_at_least(size, 0, "the size of a part may not be negative");
    parts.push_back(slice(x, axis, start, size));
    start = start + size;
  }
  return parts;
}

Value split_axis(Value x, int axis, const Shape& sizes) {
  return reshape(x, joined({part_of(x->shape, 0, axis), sizes, part_of(x->shape, axis + 1)}));
}

Value merge_axes(Value x, int first, int last) {
  const Expr merged = product(part_of(x->shape, first, last));
  return reshape(x, joined({part_of(x->shape, 0, first), {merged}, part_of(x->shape, last)}));
}

Value take(Value x, int axis, Value positions) {
  const Shape after = part_of(x->shape, axis + 1);
  const Shape shape = joined({part_of(x->shape, 0, axis), positions->shape, after});
  const Index own = variables_over(shape);
  const Index index = joined({part_of(own, 0, axis),
                              variables_over({x->shape[axis]}, static_cast<int>(shape.size())),
                              part_of(own, axis + positions->rank())});
  const Value aligned = reshape(positions, joined({positions->shape, Shape(after.size(), 1)}));
  return gather(x, shape, index, {aligned}, {x->shape[axis]});
}

Value take_along(Value x, int axis, Value positions) {
  Index index = variables_over(positions->shape);
  index[axis] = Expr::variable(positions->rank(), x->shape[axis]);
  return gather(x, positions->shape, index, {positions}, {x->shape[axis]});
}

Value look_up(const std::vector<float>& table, Value codes) {
  return take(constant(*codes->graph, Tensor::of_floats({std::ssize(table)}, table)), 0, codes);
}

Value position_of(ReduceOp extreme, Value x, int axis, bool last) {
  Value found = equal(x, reduce(extreme, x, {axis}, true));
  if (is_float(x->dtype)) found = either(found, is_nan(x));
  const Value positions = along(count_up(*x->graph, x->shape[axis]), axis, x->rank());
  const Value none = size_value(*x->graph, last ? Expr(0) : x->shape[axis] - 1);
  return reduce(last ? ReduceOp::max : ReduceOp::min, select(found, positions, none), {axis}, true);
}

Value log_softmax(Value x, int axis) {
  const Value shifted = sub(x, reduce(ReduceOp::max, x, {axis}, true));
  // The greatest term, 1, is kept out of the sum, where it would absorb the small ones.
  const Value is_greatest = equal(shifted, 0);
  const Value ties = sub(sum(cast(is_greatest, x->dtype), {axis}, true), 1);
  const Value others = sum(select(is_greatest, 0, exp(shifted)), {axis}, true);
  return sub(shifted, log1p(add(others, ties)));
}

}  // namespace quench::importer
