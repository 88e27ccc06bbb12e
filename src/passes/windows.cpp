// Convolutions that do less work with their windows cut another way.

#include <algorithm>
#include <utility>

#include "passes/codes.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

constexpr int64_t widest_repeat = 4;

bool is_plain(Value node) {
  const auto* conv = node->as<op::Conv>();
  return conv != nullptr && conv->groups == 1 && element_count(conv->strides) == 1 &&
         element_count(conv->dilations) == 1 && node->reads_inputs &&
         node->operands[1]->is_fixed() && !multiplies_codes(node);
}

int64_t pixels_of(Value image) {
  return product(std::span(image->shape).first(image->rank() - 1)).hint();
}

/// The tensor that `x` is, if each element along the axis is repeated that many times. Or null.
Value before_repeating(Value x, int axis, int64_t times) {
  const std::optional<Expr> count = exact_div(x->shape[axis], times);
  if (!count || !x->is<op::Reindex>()) return nullptr;
  const Value originals = ir::slice(x, axis, 0, *count, times);
  Index index = variables_over(x->shape);
  index[axis] = floor_div(index[axis], times);
  return ir::reindex(originals, x->shape, index) == x ? originals : nullptr;
}

/// What one original pixel gives to its neighbourhood, when it stands `times` times in a row.
Value spread_weights(Value w, int axis, int64_t times) {
  const Value flipped = ir::slice(w, axis, w->shape[axis] - 1, w->shape[axis], -1);
  Value sum = nullptr;
  for (int64_t copy = 0; copy < times; ++copy) {
    Shape before(w->rank());
    Shape after(w->rank());
    before[axis] = copy;
    after[axis] = times - 1 - copy;
    const Value shifted = ir::pad(flipped, before, after);
    sum = sum == nullptr ? shifted : ir::add(sum, shifted);
  }
  return sum;
}

/// After a nearest-neighbour upsampling, several taps see the same pixel. With their weights added
/// it is a transposed convolution: a 3 x 3 window after doubling has 4 taps rather than 9.
Value convolve_originals(Value node, const Target& target) {
  // The weights grow and the result may need a copy, which only much arithmetic pays for.
  constexpr int64_t fewest_channels = 64;
  Value x = node->operands[0];
  const Value w = node->operands[1];
  const int last = x->rank() - 1;
  if (!target.convolves_before_upsampling ||
      std::min(w->shape[0].constant(), w->shape[last].constant()) < fewest_channels) {
    return nullptr;
  }
  Value weights = ir::cast(w, DType::f32);
  ir::Window window{Dims(last - 1, 1), Dims(last - 1, 1), {}, {}};
  for (int axis = 1; axis < last; ++axis) {
    const Expr full = x->shape[axis] + w->shape[axis] - 1;
    window.pads_before.push_back(w->shape[axis] - 1 - node->as<op::Conv>()->pads[axis - 1]);
    window.pads_after.push_back(full - window.pads_before.back() - node->shape[axis]);
    int64_t& times = window.strides[axis - 1];
    for (times = w->shape[axis].constant() >= 3 ? widest_repeat : 1; times > 1; --times) {
      if (const Value originals = before_repeating(x, axis, times)) {
        x = originals;
        break;
      }
    }
    weights = spread_weights(weights, axis, times);
  }
  if (x == node->operands[0] || pixels_of(x) * 64 < target.parallelism) return nullptr;
  const Value by_input = ir::move_axis(ir::move_axis(weights, last, 0), 1, last);
  return ir::conv_transpose(x, ir::cast(by_input, x->dtype), window, 1);
}

/// With very few filters, tensor cores spend their time reading the input, once for each tap. So
/// each column of the window gets filters of its own, whose results are shifted and added.
Value filter_by_columns(Value node, const Target& target) {
  constexpr int64_t fewest_taps = 25;
  const Value x = node->operands[0];
  const Value w = node->operands[1];
  const Dims weights = evaluate(w->shape, {});
  const int across = x->rank() - 2;
  const int64_t filters = weights[0];
  const int64_t columns = weights[across];
  if (2 * filters > target.channel_multiple || filters * columns > 4 * target.channel_multiple ||
      weights.back() < 2 * target.channel_multiple || columns < 3 ||
      element_count(weights) < fewest_taps * filters * weights.back() ||
      pixels_of(node) * 2 < target.parallelism) {
    return nullptr;
  }
  op::Conv conv = *node->as<op::Conv>();
  const Expr pad = std::exchange(conv.pads.back(), 0);
  Shape w_shape = w->shape;
  Shape shape = node->shape;
  w_shape[0] = shape.back() = filters * columns;
  w_shape[across] = 1;
  shape[across] = x->shape[across];
  const Value parts = ir::conv(x, ir::reshape(ir::move_axis(w, across, 0), w_shape), conv, shape);

  // The precision policy keeps a product that a sum reads in float32.
  Shape terms = node->shape;
  terms.emplace_back(columns);
  Index index = variables_over(terms);
  const Expr column = index.back();
  index.pop_back();
  index[across] = index[across] + column - pad;
  index.back() = index.back() + column * filters;
  Guard guard;
  add_bounds(guard, index[across], shape[across]);
  const Value shifted = ir::reindex(ir::cast(parts, DType::f32), terms, index, guard);
  return ir::cast(ir::reduce(ReduceOp::sum, shifted, {node->rank()}, false), node->dtype);
}

}  // namespace

void recut_windows(Graph& graph, const PassOptions& options) {
  rewrite(graph, [&](const Site& site) -> Value {
    if (!is_plain(site.node)) return nullptr;
    const Value cheaper = convolve_originals(site.node, options.target);
    return cheaper != nullptr ? cheaper : filter_by_columns(site.node, options.target);
  });
}

}  // namespace quench::passes
