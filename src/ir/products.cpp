// The builder's matrix products, convolutions and attention.

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"

namespace quench::ir {
namespace {

bool has_product_kernels(DType dtype) { return dtype == DType::f32 || is_half(dtype); }

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Shape batch_of(Value matrix) { return {matrix->shape.begin(), matrix->shape.end() - 2}; }

void check_types(Value a, Value b) {
  if (a->dtype != b->dtype) {
    fail("cannot multiply {} by {}: the types must agree", dtype_name(a->dtype),
         dtype_name(b->dtype));
  }
}

/// Checks what both kinds of convolution ask of their operands, and gives the weight's sizes.
Dims check_conv(Value x, Value w, const Window& window, int64_t groups) {
  check_types(x, w);
  const auto dims = static_dims(w->shape);
  if (!dims) fail("the weight's shape must be fixed, but is {}", to_string(w->shape));
  if (x->rank() != w->rank() || x->rank() < 3) {
    fail("the input and the weight must have the same rank, of 3 or more, but have {} and {}",
         x->rank(), w->rank());
  }
  const size_t axes = x->rank() - 2;
  if (window.strides.size() != axes || window.dilations.size() != axes ||
      window.pads_before.size() != axes || window.pads_after.size() != axes) {
    fail("strides, dilations and pads must be given for all {} spatial axes", axes);
  }
  const auto positive = [](int64_t size) { return size > 0; };
  if (!std::ranges::all_of(*dims, positive) || !std::ranges::all_of(window.strides, positive) ||
      !std::ranges::all_of(window.dilations, positive)) {
    fail("the weight's sizes, the strides and the dilations must be positive");
  }
  if (groups < 1 || dims->front() % groups != 0) {
    fail("{} channels cannot be divided into {} groups", dims->front(), groups);
  }
  return *dims;
}

/// The input, with its channel count spelled as the fixed size that the weight demands.
Value with_channels(Value x, int64_t channels) {
  x->graph->require_equal(x->shape.back(), channels,
                          "the input must have as many channels as the weight expects");
  return slice(x, x->rank() - 1, 0, channels);
}

/// A stride of s gives s interleaved phases, each a plain convolution with every s-th tap. This
/// is the weight that computes them all, as channels ordered by group, phase and filter.
Value phase_weights(Value w, const Dims& dims, const Window& window, int64_t groups) {
  const size_t axes = window.strides.size();
  const int64_t inputs = dims.front() / groups;
  Shape taps;
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t span = (dims[axis + 1] - 1) * window.dilations[axis] + 1;
    taps.push_back(ceil_div(span, window.strides[axis]));
  }
  const Shape filters = joined(joined({groups}, to_shape(window.strides)), {dims.back()});
  const Shape shape = joined(joined(filters, taps), {inputs});
  const Index at = variables_over(shape);
  Index index = {at[0] * inputs + at.back()};
  Guard guard;
  for (size_t axis = 0; axis < axes; ++axis) {
    const Expr reach =
        (taps[axis] - 1 - at[filters.size() + axis]) * window.strides[axis] + at[axis + 1];
    index.push_back(floor_div(reach, window.dilations[axis]));
    add_condition(guard, -mod(reach, window.dilations[axis]));
    add_condition(guard, dims[axis + 1] - 1 - index.back());
  }
  index.push_back(at[axes + 1]);
  return reshape(reindex(w, shape, index, guard),
                 joined(joined({product(filters)}, taps), {inputs}));
}

}  // namespace

Value matmul_transposed(Value a, Value b) {
  check_types(a, b);
  Graph& graph = *a->graph;
  const Expr& m = a->shape[a->rank() - 2];
  const Expr& n = b->shape[b->rank() - 2];
  const Expr& k = b->shape.back().is_constant() ? b->shape.back() : a->shape.back();
  graph.require_equal(a->shape.back(), b->shape.back(), "the inner sizes of a product must agree");
  a = slice(a, a->rank() - 1, 0, k);
  b = slice(b, b->rank() - 1, 0, k);
  const Shape batch = broadcast_shapes(graph, batch_of(a), batch_of(b));
  const Shape result = joined(batch, {m, n});
  if (k == 0 || product(result) == 0) return full(graph, a->dtype, result, 0.0);

  if (!has_product_kernels(a->dtype)) {
    const Value terms = mul(unsqueeze(a, a->rank() - 1), unsqueeze(b, b->rank() - 2));
    return reduce(ReduceOp::sum, terms, {terms->rank() - 1}, false);
  }
  if (product(batch_of(b)) == 1) {
    const Expr rows = product(batch_of(a)) * m;
    const std::vector<Value> operands = {reshape(a, {rows, k}), reshape(b, {n, k})};
    return reshape(make(op::MatMul{}, a->dtype, {rows, n}, operands), result);
  }
  return make(op::MatMul{}, a->dtype, result,
              {broadcast_to(a, joined(batch, {m, k})), broadcast_to(b, joined(batch, {n, k}))});
}

Value matmul(Value a, Value b) {
  if (a->rank() == 0 || b->rank() == 0) fail("a matrix product cannot take a scalar");
  const Value result = matmul_transposed(
      a->rank() == 1 ? unsqueeze(a, 0) : a,
      b->rank() == 1 ? unsqueeze(b, 0) : move_axis(b, b->rank() - 1, b->rank() - 2));
  Shape shape = result->shape;
  if (a->rank() == 1) shape.erase(shape.end() - 2);
  if (b->rank() == 1) shape.pop_back();
  return reshape(result, shape);
}

Value conv_as_reduction(Value x, Value w, const op::Conv& conv, const Shape& shape) {
  const Shape domain = joined(shape, {w->shape.begin() + 1, w->shape.end()});
  const Index at = variables_over(domain);
  const Expr& filter = at[shape.size() - 1];
  Index input = {at[0]};
  Guard guard;
  for (size_t axis = 0; axis < conv.strides.size(); ++axis) {
    input.push_back(at[axis + 1] * conv.strides[axis] +
                    at[shape.size() + axis] * conv.dilations[axis] - conv.pads[axis]);
    add_bounds(guard, input.back(), x->shape[axis + 1]);
  }
  const Expr group = floor_div(filter, floor_div(shape.back(), conv.groups));
  input.push_back(group * w->shape.back() + at.back());
  const Value terms = mul(reindex(x, domain, input, guard), broadcast_to(w, domain));
  std::vector<int> axes(w->rank() - 1);
  std::iota(axes.begin(), axes.end(), static_cast<int>(shape.size()));
  return reduce(ReduceOp::sum, terms, axes, false);
}

Value conv(Value x, Value w, const op::Conv& conv, const Shape& shape) {
  if (!has_product_kernels(x->dtype)) return conv_as_reduction(x, w, conv, shape);
  return make(conv, x->dtype, shape, {x, w});
}

Value conv(Value x, Value w, const Window& window, int64_t groups) {
  const Dims dims = check_conv(x, w, window, groups);
  x = with_channels(x, dims.back() * groups);
  op::Conv attributes{window.strides, window.dilations, {}, groups};
  Shape shape = {x->shape[0]};
  Shape crop(x->rank());
  for (size_t axis = 0; axis < window.strides.size(); ++axis) {
    const Expr& before = window.pads_before[axis];
    const Expr padded = before + x->shape[axis + 1] + window.pads_after[axis];
    const int64_t span = (dims[axis + 1] - 1) * window.dilations[axis] + 1;
    x->graph->require_at_least(padded, span, "the padded input must be as large as the window");
    shape.push_back(floor_div(padded - span, window.strides[axis]) + 1);
    attributes.pads.push_back(max(before, 0));
    crop[axis + 1] = min(before, 0);
  }
  shape.emplace_back(dims.front());
  return conv(pad(x, crop, Shape(x->rank())), w, attributes, shape);
}

Value conv_transpose(Value x, Value w, const Window& window, int64_t groups) {
  const Dims dims = check_conv(x, w, window, groups);
  x = with_channels(x, dims.front());
  const size_t axes = window.strides.size();
  const Value weights = phase_weights(w, dims, window, groups);
  Window overlap{Dims(axes, 1), Dims(axes, 1), {}, {}};
  Shape shape = {x->shape[0]};
  for (size_t axis = 0; axis < axes; ++axis) {
    overlap.pads_before.push_back(weights->shape[axis + 1] - 1);
    shape.push_back((x->shape[axis + 1] - 1) * window.strides[axis] +
                    (dims[axis + 1] - 1) * window.dilations[axis] + 1 - window.pads_before[axis] -
                    window.pads_after[axis]);
    x->graph->require_at_least(shape.back(), 0, "the pads cannot remove more than there is");
  }
  shape.emplace_back(dims.back() * groups);
  overlap.pads_after = overlap.pads_before;
  const Value phases = conv(x, weights, overlap, groups);

  const Index at = variables_over(shape);
  Index index = {at[0]};
  Guard guard;
  Expr channel = floor_div(at.back(), dims.back());
  for (size_t axis = 0; axis < axes; ++axis) {
    const Expr place = at[axis + 1] + window.pads_before[axis];
    add_bounds(guard, place, phases->shape[axis + 1] * window.strides[axis]);
    index.push_back(floor_div(place, window.strides[axis]));
    channel = channel * window.strides[axis] + mod(place, window.strides[axis]);
  }
  index.push_back(channel * dims.back() + mod(at.back(), dims.back()));
  return reindex(phases, shape, index, guard);
}

Value attention(Value q, Value k, Value v, Value scale, Value bias, op::Attention attention) {
  check_types(q, k);
  Graph& graph = *q->graph;
  const auto rows = [](Value matrix) { return matrix->shape[matrix->rank() - 2]; };
  graph.require_equal(q->shape.back(), k->shape.back(), "queries and keys must be equally long");
  graph.require_equal(rows(k), rows(v), "there must be a value for each key");
  const Shape batch =
      broadcast_shapes(graph, broadcast_shapes(graph, batch_of(q), batch_of(k)), batch_of(v));
  const Shape scores = joined(batch, {rows(q), rows(k)});
  return make(attention, v->dtype, joined(batch, {rows(q), v->shape.back()}),
              {broadcast_to(q, joined(batch, {rows(q), q->shape.back()})),
               broadcast_to(k, joined(batch, {rows(k), q->shape.back()})),
               broadcast_to(v, joined(batch, {rows(k), v->shape.back()})),
               broadcast_to(cast(scale, DType::f32), scores),
               broadcast_to(cast(bias, DType::f32), scores)});
}

}  // namespace quench::ir
