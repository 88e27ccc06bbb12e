// The builder's convolutions, plain and transposed.

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/products.h"

namespace quench::ir {
namespace {

/// Checks what both kinds of convolution ask of their operands.
void check_conv(Value x, Value w, const Window& window, int64_t groups) {
  check_types(x, w);
  if (x->rank() != w->rank() || x->rank() < 3) {
    fail("the input and the weight must have the same rank, of 3 or more, but have {} and {}",
         x->rank(), w->rank());
  }
  const size_t axes = x->rank() - 2;
  if (window.strides.size() != axes || window.dilations.size() != axes ||
      window.pads_before.size() != axes || window.pads_after.size() != axes) {
    fail("strides, dilations and pads must be given for all {} spatial axes", axes);
  }
  const auto positive = [](const Expr& size) { return size.range().max > 0; };
  if (!std::ranges::all_of(w->shape, positive) || !std::ranges::all_of(window.strides, positive) ||
      !std::ranges::all_of(window.dilations, positive)) {
    fail("the weight's sizes, the strides and the dilations must be positive");
  }
  for (size_t axis = 0; axis < axes; ++axis) {
    x->graph->require_at_least(w->shape[axis + 1], 1, "the window may not be empty");
  }
  if (groups < 1 || provably_differ(mod(w->shape[0], groups), 0)) {
    fail("{} channels cannot be divided into {} groups", w->shape[0], groups);
  }
  x->graph->require_equal(mod(w->shape[0], groups), 0, "the groups must divide the channels");
}

/// The input, with its channel count spelled as the size that the weight demands.
Value with_channels(Value x, const Expr& channels) {
  x->graph->require_equal(x->shape.back(), channels,
                          "the input must have as many channels as the weight expects");
  return slice(x, x->rank() - 1, 0, channels);
}

/// The input element under each tap. The domain is [n, places.., filter, window.., c / groups].
Value under_taps(Value x, const op::Conv& conv, const Shape& domain, const Expr& channel) {
  const Index at = variables_over(domain);
  Index input = {at[0]};
  Guard guard;
  for (size_t axis = 0; axis < conv.strides.size(); ++axis) {
    input.push_back(at[axis + 1] * conv.strides[axis] +
                    at[x->rank() + axis] * conv.dilations[axis] - conv.pads[axis]);
    add_bounds(guard, input.back(), x->shape[axis + 1]);
  }
  input.push_back(channel);
  return reindex(x, domain, input, guard);
}

/// op::Conv is compiled for its weight's sizes. Where those are dynamic, each group multiplies a
/// matrix with a row for each window (im2col).
Value conv_by_dynamic_weights(Value x, Value w, const op::Conv& conv, const Shape& shape) {
  constexpr int64_t few_filters = 2;
  const Expr filters = floor_div(shape.back(), conv.groups);
  if (filters.range().max <= few_filters) {
    return cast(conv_as_reduction(cast(x, DType::f32), cast(w, DType::f32), conv, shape), x->dtype);
  }
  const int last = x->rank() - 1;
  const Shape places(shape.begin(), shape.end() - 1);
  const Shape taps(w->shape.begin() + 1, w->shape.end());
  const Shape domain = joined(joined(places, {conv.groups}), taps);
  const Index at = variables_over(domain);
  const Value windows = under_taps(x, conv, domain, at[last] * taps.back() + at.back());
  const Value sums = matmul_transposed(
      reshape(move_axis(windows, last, 0), {conv.groups, product(places), product(taps)}),
      reshape(w, {conv.groups, filters, product(taps)}));
  return reshape(move_axis(sums, 0, 1), shape);
}

/// One axis of a transposed convolution. Tap k of input i falls on i * stride + k * dilation, which
/// is a multiple of `spacing`. Counted in those, the outputs are `stride` interleaved phases, each
/// a plain convolution with every stride-th tap.
struct Phases {
  int64_t spacing = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t count = 1;  ///< Of those that have a tap.

  Phases(const Window& window, size_t axis, const Expr& taps) {
    const int64_t whole_dilation = taps == 1 ? 1 : window.dilations[axis];
    spacing = std::gcd(window.strides[axis], whole_dilation);
    stride = window.strides[axis] / spacing;
    dilation = whole_dilation / spacing;
    count = taps.is_constant() ? std::min(stride, taps.constant()) : stride;
  }
};

/// The weight that computes all the phases, as channels ordered by group, phase and filter.
Value phase_weights(Value w, const std::vector<Phases>& phases, int64_t groups) {
  const Expr inputs = floor_div(w->shape[0], groups);
  Shape filters = {groups};
  Shape taps;
  for (const Phases& each : phases) {
    filters.emplace_back(each.count);
    taps.push_back(ceil_div(w->shape[taps.size() + 1], each.stride));
  }
  filters.push_back(w->shape.back());
  const Shape shape = joined(joined(filters, taps), {inputs});
  const Index at = variables_over(shape);
  Index index = {at[0] * inputs + at.back()};
  Guard guard;
  for (size_t axis = 0; axis < phases.size(); ++axis) {
    index.push_back((taps[axis] - 1 - at[filters.size() + axis]) * phases[axis].stride +
                    at[axis + 1]);
    add_condition(guard, w->shape[axis + 1] - 1 - index.back());
  }
  index.push_back(at[phases.size() + 1]);
  return reshape(reindex(w, shape, index, guard),
                 joined(joined({product(filters)}, taps), {inputs}));
}

/// For axes on which the phases read the same inputs: those with a stride or a dilation of 1.
Value phases_as_channels(Value x, Value w, const std::vector<Phases>& phases, const Shape& crops,
                         int64_t groups, const Shape& shape) {
  const Value weights = phase_weights(w, phases, groups);
  op::Conv overlap{Dims(phases.size(), 1), {}, {}, groups};
  Shape places = {x->shape[0]};
  Shape before(x->rank());
  Shape after(x->rank());
  Shape firsts;
  for (size_t axis = 0; axis < phases.size(); ++axis) {
    const auto [spacing, stride, dilation, count] = phases[axis];
    const Expr reach = (weights->shape[axis + 1] - 1) * dilation;
    // A dilation can make the full result far larger than what the pads leave of it.
    firsts.push_back(dilation > 1 ? ceil_div(crops[axis], spacing) : 0);
    places.push_back(dilation > 1 ? max(ceil_div(shape[axis + 1], spacing), 1)
                                  : x->shape[axis + 1] + reach);
    overlap.dilations.push_back(dilation);
    overlap.pads.push_back(max(reach - firsts[axis], 0));
    before[axis + 1] = min(reach - firsts[axis], 0);
    if (before[axis + 1] != 0) after[axis + 1] = max(1 - before[axis + 1] - x->shape[axis + 1], 0);
  }
  places.push_back(weights->shape[0]);
  const Value sums = conv(pad(x, before, after), weights, overlap, places);

  const Index at = variables_over(shape);
  const Expr& filters = w->shape.back();
  Index index = {at[0]};
  Guard guard;
  Expr channel = groups == 1 ? 0 : floor_div(at.back(), filters);
  for (size_t axis = 0; axis < phases.size(); ++axis) {
    const auto [spacing, stride, dilation, count] = phases[axis];
    const Expr uncropped = at[axis + 1] + crops[axis];
    const Expr place = floor_div(uncropped, spacing) - firsts[axis];
    add_condition(guard, -mod(uncropped, spacing));
    add_condition(guard, count - 1 - mod(place, stride));
    add_bounds(guard, place, places[axis + 1] * stride);
    index.push_back(floor_div(place, stride));
    channel = channel * count + mod(place, stride);
  }
  index.push_back(channel * filters + (groups == 1 ? at.back() : mod(at.back(), filters)));
  return reindex(sums, shape, index, guard);
}

/// The number that gives 1 when multiplied by `a`, modulo `m`. By Euclid's algorithm.
int64_t modular_inverse(int64_t a, int64_t m) {
  int64_t inverse = 1;
  int64_t next = 0;
  for (int64_t b = m; b != 0; a = std::exchange(b, a % b)) {
    inverse = std::exchange(next, inverse - a / b * next);
  }
  return (inverse + m) % m;
}

/// The part of the full result that has that shape, and starts at the window's pads.
Value transposed(Value x, Value w, const Window& window, int64_t groups, const Shape& shape) {
  std::vector<Phases> phases;
  for (size_t axis = 0; axis < window.strides.size(); ++axis) {
    phases.emplace_back(window, axis, w->shape[axis + 1]);
  }
  const auto apart = std::ranges::find_if(
      phases, [](const Phases& each) { return each.stride > 1 && each.dilation > 1; });
  if (apart == phases.end()) {
    return phases_as_channels(x, w, phases, window.pads_before, groups, shape);
  }

  // On this axis each phase reads inputs at an offset of its own, so each is a convolution.
  const int axis = static_cast<int>(apart - phases.begin());
  const auto [spacing, stride, dilation, count] = *apart;
  const Expr first = floor_div(window.pads_before[axis], window.strides[axis]);
  Window unstrided = window;
  unstrided.strides[axis] = 1;
  unstrided.dilations[axis] = dilation;
  Shape each = shape;
  each[axis + 1] = ceil_div(shape[axis + 1], window.strides[axis]) + 1;
  std::vector<Value> results;
  for (int64_t phase = 0; phase < count; ++phase) {
    const Value taps =
        slice(w, axis + 1, phase, ceil_div(w->shape[axis + 1] - phase, stride), stride);
    unstrided.pads_before[axis] = first - phase * dilation / stride;
    results.push_back(unsqueeze(transposed(x, taps, unstrided, groups, each), 0));
  }

  Index index = variables_over(shape);
  const Expr uncropped = index[axis + 1] + window.pads_before[axis];
  const Expr phase =
      mod(mod(floor_div(uncropped, spacing), stride) * modular_inverse(dilation, stride), stride);
  index[axis + 1] = floor_div(uncropped, window.strides[axis]) - first;
  index.insert(index.begin(), phase);
  return reindex(concat(results, 0), shape, index, {-mod(uncropped, spacing), count - 1 - phase});
}

}  // namespace

Value conv_as_reduction(Value x, Value w, const op::Conv& conv, const Shape& shape) {
  const Shape domain = joined(shape, {w->shape.begin() + 1, w->shape.end()});
  const Index at = variables_over(domain);
  const Expr group =
      conv.groups == 1 ? 0 : floor_div(at[shape.size() - 1], floor_div(shape.back(), conv.groups));
  const Value terms = mul(under_taps(x, conv, domain, group * w->shape.back() + at.back()),
                          broadcast_to(w, domain));
  std::vector<int> axes(w->rank() - 1);
  std::iota(axes.begin(), axes.end(), static_cast<int>(shape.size()));
  return reduce(ReduceOp::sum, terms, axes, false);
}

Value conv(Value x, Value w, const op::Conv& conv, const Shape& shape) {
  if (!has_product_kernels(x->dtype)) return conv_as_reduction(x, w, conv, shape);
  if (!static_dims(w->shape)) return conv_by_dynamic_weights(x, w, conv, shape);
  return make(conv, x->dtype, shape, {x, w});
}

Value conv(Value x, Value w, const Window& window, int64_t groups) {
  check_conv(x, w, window, groups);
  x = with_channels(x, w->shape.back() * groups);
  op::Conv attributes{window.strides, window.dilations, {}, groups};
  Shape shape = {x->shape[0]};
  Shape crop(x->rank());
  for (size_t axis = 0; axis < window.strides.size(); ++axis) {
    const Expr& before = window.pads_before[axis];
    const Expr padded = before + x->shape[axis + 1] + window.pads_after[axis];
    const Expr span = (w->shape[axis + 1] - 1) * window.dilations[axis] + 1;
    x->graph->require_at_least(padded, span, "the padded input must be as large as the window");
    shape.push_back(floor_div(padded - span, window.strides[axis]) + 1);
    attributes.pads.push_back(max(before, 0));
    crop[axis + 1] = min(before, 0);
  }
  shape.push_back(w->shape[0]);
  return conv(pad(x, crop, Shape(x->rank())), w, attributes, shape);
}

Value conv_transpose(Value x, Value w, const Window& window, int64_t groups) {
  check_conv(x, w, window, groups);
  x = with_channels(x, w->shape[0]);
  Shape shape = {x->shape[0]};
  for (size_t axis = 0; axis < window.strides.size(); ++axis) {
    shape.push_back((x->shape[axis + 1] - 1) * window.strides[axis] +
                    (w->shape[axis + 1] - 1) * window.dilations[axis] + 1 -
                    window.pads_before[axis] - window.pads_after[axis]);
    x->graph->require_at_least(shape.back(), 0, "the pads cannot remove more than there is");
  }
  shape.push_back(w->shape.back() * groups);
  return transposed(x, w, window, groups, shape);
}

}  // namespace quench::ir
