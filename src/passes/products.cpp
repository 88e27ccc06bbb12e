#include <algorithm>

#include "ir/recipes.h"
#include "passes/depthwise.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// Inner sizes up to this leave tensor cores nearly idle.
constexpr int64_t degenerate_depth = 4;

/// A view that is zero near the ends of its spatial axes is a smaller one with more padding.
Value absorb_padding(Value node) {
  Value x = node->operands[0];
  op::Conv conv = *node->as<op::Conv>();
  const op::Reindex view = ir::view_of(x);
  if (view.guard.empty() || to_double(view.fill) != 0) return node;
  const Index index = variables_over(x->shape);
  for (int axis = 1; axis < x->rank() - 1; ++axis) {
    Expr first = 0;
    Expr end = x->shape[axis];
    for (const Expr& condition : view.guard) {
      const Expr lower = index[axis] - condition;
      const Expr upper = index[axis] + condition + 1;
      if (!lower.has_variables()) first = max(first, lower);
      if (!upper.has_variables()) end = min(end, upper);
    }
    if (!provably_nonnegative(end - first)) continue;
    x = ir::slice(x, axis, first, end - first);
    conv.pads[axis - 1] = conv.pads[axis - 1] + first;
  }
  return ir::conv(x, node->operands[1], conv, node->shape);
}

/// Drops the taps at either end of the window that see only padding, as those of a widely dilated
/// window on a small image do.
Value trim_window(Value node) {
  op::Conv conv = *node->as<op::Conv>();
  const Value x = node->operands[0];
  Value w = node->operands[1];
  for (int axis = 1; axis < x->rank() - 1; ++axis) {
    Expr& pad = conv.pads[axis - 1];
    const int64_t dilation = conv.dilations[axis - 1];
    const Expr travel = (node->shape[axis] - 1) * conv.strides[axis - 1];
    int64_t first = 0;
    int64_t last = w->shape[axis].constant() - 1;
    while (first < last && provably_less(first * dilation + travel, pad) &&
           provably_nonnegative(pad - (first + 1) * dilation)) {
      ++first;
    }
    while (first < last && provably_nonnegative(last * dilation - pad - x->shape[axis])) --last;
    pad = pad - first * dilation;
    w = ir::slice(w, axis, first, last - first + 1);
    if (first == last) conv.dilations[axis - 1] = 1;
  }
  return w->shape == node->operands[1]->shape ? node : ir::conv(x, w, conv, node->shape);
}

/// Where windows do not overlap, the input is a matrix with a row for each.
Value as_matrix_product(Value node, const Target& target) {
  const auto& conv = *node->as<op::Conv>();
  const Value x = node->operands[0];
  const Value w = node->operands[1];
  const size_t axes = conv.strides.size();
  for (size_t axis = 0; axis < axes; ++axis) {
    const Expr covered = node->shape[axis + 1] * conv.strides[axis];
    if (w->shape[axis + 1] != conv.strides[axis] || conv.pads[axis] != 0 ||
        (conv.dilations[axis] != 1 && conv.strides[axis] != 1) ||
        !provably_nonnegative(x->shape[axis + 1] - covered)) {
      return nullptr;
    }
  }
  const Expr depth = product(std::span(w->shape).subspan(1));
  // Patches take a copy, which pays only where odd channels would need one anyway.
  const bool odd_channels = w->shape.back().constant() % target.channel_multiple != 0;
  if (conv.groups != 1 || (depth != w->shape.back() && !odd_channels)) return nullptr;

  Shape patches(node->shape.begin(), node->shape.end() - 1);
  const Expr rows = product(patches);
  patches.insert(patches.end(), w->shape.begin() + 1, w->shape.end());
  const Index at = variables_over(patches);
  Index index = {at[0]};
  for (size_t axis = 0; axis < axes; ++axis) {
    index.push_back(at[axis + 1] * conv.strides[axis] + at[axes + axis + 1]);
  }
  index.push_back(at.back());
  const Value matrix = ir::reshape(ir::reindex(x, patches, index), {rows, depth});
  return ir::reshape(ir::matmul_transposed(matrix, ir::reshape(w, {w->shape[0], depth})),
                     node->shape);
}

/// How many neighbours along each axis to move into the channels: a stride's worth, or else the
/// whole width of the window.
Dims neighbours_to_fold(const op::Conv& conv, const Dims& weights) {
  constexpr int64_t most_channels = 32;
  Dims folds = conv.strides;
  if (element_count(folds) == 1) folds.back() = weights.rbegin()[1];
  // Strides within the window repeat no pixel and bring in no unused one, however long they are.
  const bool is_free =
      folds == conv.strides &&
      std::ranges::equal(folds, std::span(weights).subspan(1, folds.size()), std::less_equal());
  const bool fits = is_free || element_count(folds) * weights.back() <= most_channels;
  return fits && element_count(conv.dilations) == 1 && conv.groups == 1 ? folds : Dims{1};
}

/// An image's few channels must be padded, which takes a copy. Filling the room with neighbouring
/// pixels rather than zeros shortens the window, and removes the stride.
Value fold_window_into_channels(Value node, const Target& target) {
  const auto& conv = *node->as<op::Conv>();
  const Value x = node->operands[0];
  const Value w = node->operands[1];
  const Dims weights = evaluate(w->shape, {});
  const Shape folds = to_shape(neighbours_to_fold(conv, weights));
  if (weights.back() >= target.channel_multiple || product(folds) == 1) return node;

  const size_t axes = folds.size();
  Shape x_shape = {x->shape[0]};
  Shape w_shape = {w->shape[0]};
  for (size_t axis = 0; axis < axes; ++axis) {
    w_shape.push_back(ceil_div(weights[axis + 1], folds[axis]));
    x_shape.push_back(node->shape[axis + 1] + w_shape.back() - 1);
  }
  const auto folded = [&](Value source, Shape shape, const Shape& pads) {
    Shape channels = folds;
    channels.emplace_back(weights.back());
    shape.push_back(product(channels));
    const Index at = variables_over(shape);
    const Index within = unflatten(at.back(), channels);
    Index index = {at[0]};
    Guard guard;
    for (size_t axis = 0; axis < axes; ++axis) {
      index.push_back(at[axis + 1] * conv.strides[axis] + within[axis] - pads[axis]);
      add_bounds(guard, index.back(), source->shape[axis + 1]);
    }
    index.push_back(within.back());
    return ir::reindex(source, shape, index, guard);
  };
  return ir::conv(folded(x, x_shape, conv.pads), folded(w, w_shape, Shape(axes)),
                  op::Conv{Dims(axes, 1), Dims(axes, 1), Shape(axes), 1}, node->shape);
}

/// Outer products and batches of dot products fuse with their neighbours as plain reductions.
Value as_reduction(Value node) {
  const Value a = node->operands[0];
  const Value b = node->operands[1];
  const bool shallow = a->shape.back().range().max <= (b->is_fixed() ? 1 : degenerate_depth);
  if (!shallow && node->shape.back() != 1) return nullptr;
  const Value terms = ir::mul(ir::cast(ir::unsqueeze(a, a->rank() - 1), DType::f32),
                              ir::cast(ir::unsqueeze(b, b->rank() - 2), DType::f32));
  return ir::cast(ir::reduce(ReduceOp::sum, terms, {terms->rank() - 1}, false), node->dtype);
}

/// With a few filters for each channel, a product for each would leave its vectors nearly empty.
Value repeat_channels(Value node) {
  constexpr int64_t most_filters = 8;
  op::Conv conv = *node->as<op::Conv>();
  const Value x = node->operands[0];
  const int64_t filters = node->shape.back().constant() / conv.groups;
  if (filters <= 1 || filters > most_filters) return nullptr;
  conv.groups *= filters;
  Shape shape = x->shape;
  shape.back() = conv.groups;
  Index index = variables_over(shape);
  index.back() = floor_div(index.back(), filters);
  return ir::conv(ir::reindex(x, shape, index), node->operands[1], conv, node->shape);
}

}  // namespace

void normalise_products(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) -> Value {
    if (!site.node->is<op::Conv>()) return nullptr;
    Value conv = absorb_padding(site.node);
    if (conv->is<op::Conv>()) conv = trim_window(conv);
    if (!conv->is<op::Conv>()) return conv;
    const Value product = as_matrix_product(conv, options.target);
    return product != nullptr ? product : fold_window_into_channels(conv, options.target);
  });
  rewrite(graph, [](const Site& site) {
    return site.node->is<op::MatMul>() ? as_reduction(site.node) : nullptr;
  });
}

void expand_depthwise(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) -> Value {
    const auto* conv = site.node->as<op::Conv>();
    if (conv == nullptr || conv->groups == 1) return nullptr;
    Value w = site.node->operands[1];
    if (w->shape.back() != 1 || is_plain_depthwise(*conv, w->shape)) return nullptr;
    if (!options.target.depthwise_as_reduction) return repeat_channels(site.node);
    // Neighbouring channels are read together, so their weights must lie together.
    const int last = w->rank() - 1;
    if (w->is_fixed()) w = ir::move_axis(ir::folded(ir::move_axis(w, 0, last)), last, 0);
    const Value x = ir::cast(site.node->operands[0], DType::f32);
    return ir::cast(ir::conv_as_reduction(x, ir::cast(w, DType::f32), *conv, site.node->shape),
                    site.node->dtype);
  });
}

}  // namespace quench::passes
