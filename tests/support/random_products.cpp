// The moves of a random graph that multiply matrices or slide windows.

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "support/graph_grower.h"

namespace quench::testing {
namespace {

double inverse_root(int64_t count) {
  return 1 / std::sqrt(static_cast<double>(std::max<int64_t>(count, 1)));
}

Value swap_last(Value x) { return ir::move_axis(x, x->rank() - 1, x->rank() - 2); }

}  // namespace

/// Chooses a window that fits x[n, spatial.., c] at all its sizes.
ir::Window GraphGrower::window_over(Value x, Dims& sizes) {
  ir::Window window;
  const bool is_pointwise = dice_.one_in(5);
  const bool takes_patches = dice_.one_in(8);
  for (int axis = 1; axis < x->rank() - 1; ++axis) {
    sizes.push_back(is_pointwise ? 1
                                 : dice_.pick({1, 2, 3, 3,
                                               x->rank() == 3                ? 7
                                               : is_large_ && x->rank() == 4 ? 5
                                                                             : 3}));
    window.strides.push_back(takes_patches ? sizes.back() : dice_.pick({1, 1, 1, 2, 2, 3}));
    window.dilations.push_back(dice_.pick({1, 1, 1, 2}));
    const int64_t span = (sizes.back() - 1) * window.dilations.back() + 1;
    const int64_t before = takes_patches ? 0 : dice_.one_in(2) ? span / 2 : dice_.below(span);
    const int64_t needed = span - before - std::max<int64_t>(x->shape[axis].range().min, 0);
    window.pads_before.emplace_back(before);
    window.pads_after.emplace_back(
        std::max<int64_t>(takes_patches ? 0 : dice_.below(span), needed));
  }
  return window;
}

/// What usually follows a product: a bias, a folded batch norm, an activation.
Value GraphGrower::finish_layer(Value y, int channel_axis) {
  Dims dims(y->rank() - channel_axis, 1);
  dims[0] = y->shape[channel_axis].constant();
  if (dice_.one_in(2)) y = ir::add(y, weight(dims, 4));
  if (dice_.one_in(4)) {
    y = ir::mul(y, weight(dims, 4));
    y = ir::add(y, weight(dims, 4));
  }
  if (dice_.one_in(4)) y = ir::add(y, partner(y->shape));
  return dice_.one_in(2) ? ir::maximum(y, 0.0) : y;
}

Value GraphGrower::linear(Value x) {
  x = with_fixed_axis(x, x->rank() - 1);
  const int64_t k = x->shape.back().constant();
  if (k > 4 * most_channels()) return x;
  const int64_t n = scaled(dice_.pick({1, 3, 8, 10, 16, 24, 33, 64}), 16);
  const auto layer = [&] {
    const Value w = dice_.one_in(2) ? weight({k, n}, k) : swap_last(weight({n, k}, k));
    return finish_layer(ir::matmul(x, w), x->rank() - 1);
  };
  const Value y = layer();
  return dice_.one_in(4) ? ir::mul(y, ir::apply(ScalarOp::sigmoid, layer())) : y;
}

/// Added, as a shortcut is, or else side by side, as the gates of a recurrent cell.
Value GraphGrower::two_products(Value x) {
  x = with_fixed_axis(x, x->rank() - 1);
  if (x->shape.back().constant() > most_channels()) return x;
  const int64_t n = scaled(dice_.pick({12, 16, 32}), 8);
  const auto layer = [&](Value input, int64_t columns) {
    const int64_t k = input->shape.back().constant();
    const Value y = ir::matmul(input, weight({k, columns}, k));
    return dice_.one_in(3) ? y : ir::add(y, weight({columns}, 4));
  };
  const Value state = ir::apply(ScalarOp::tanh, layer(x, n));
  if (dice_.one_in(2)) {
    const Value inner = ir::maximum(layer(state, 16), 0.0);
    return finish_layer(ir::add(layer(inner, 32), layer(state, 32)), x->rank() - 1);
  }
  const Value update = ir::apply(ScalarOp::sigmoid, layer(x, n));
  const Value reset = ir::apply(ScalarOp::sigmoid, layer(x, n));
  return ir::mul(update, layer(ir::mul(reset, state), n));
}

Value GraphGrower::batched_product(Value x) {
  x = with_rank(x, std::max(x->rank(), 2));
  const int64_t k = x->shape.back().hint();
  if (dice_.one_in(4) && x->size().hint() < 1000) {
    const Value bounded = ir::apply(ScalarOp::tanh, x);
    return ir::div(ir::matmul_transposed(x, bounded), static_cast<double>(std::max<int64_t>(k, 1)));
  }
  Shape shape = thinned({x->shape.begin(), x->shape.end() - 2});
  shape.insert(shape.end(), {scaled(dice_.pick({1, 5, 8, 16}), 12), x->shape.back()});
  const bool transposed = dice_.one_in(2);
  if (transposed) std::swap(shape.back(), shape.end()[-2]);
  const Value other = transposed ? swap_last(leaf(dtype_, shape)) : leaf(dtype_, shape);
  return ir::mul(
      dice_.one_in(3) ? ir::matmul_transposed(other, x) : ir::matmul_transposed(x, other),
      inverse_root(k));
}

Value GraphGrower::conv(Value x) {
  x = with_rank(x, dice_.pick({3, 4, 4, 4, 5}));
  const int last = x->rank() - 1;
  const bool channels_first = dice_.one_in(2);
  x = channels_first ? ir::move_axis(with_fixed_axis(x, 1), 1, last) : with_fixed_axis(x, last);
  const int64_t channels = x->shape.back().constant();
  if (channels > most_channels()) return x;
  const int64_t groups = dice_.pick<int64_t>({1, 1, 1, channels % 2 == 0 ? 2 : 1, channels});
  const int64_t filters =
      groups > 2 ? dice_.pick({1, 1, 1, 2}) : scaled(dice_.pick({1, 3, 8, 12, 16, 20}), 16);
  Dims dims = {groups * filters};
  ir::Window window = window_over(x, dims);
  dims.push_back(channels / groups);
  if (dice_.one_in(6)) {  // As exporters write padding that is not symmetric.
    const auto on_all_axes = [](Shape& pads) {
      Shape all = std::exchange(pads, Shape(pads.size()));
      all.insert(all.begin(), 0);
      all.emplace_back(0);
      return all;
    };
    x = ir::pad(x, on_all_axes(window.pads_before), on_all_axes(window.pads_after));
  }
  const Value y = ir::conv(x, weight(dims, element_count(dims) / dims[0]), window, groups);
  return channels_first ? finish_layer(ir::move_axis(y, last, 1), 1) : finish_layer(y, last);
}

Value GraphGrower::conv_transpose(Value x) {
  x = with_rank(x, dice_.pick({3, 4}));
  const int last = x->rank() - 1;
  x = with_fixed_axis(x, last);
  const int64_t channels = x->shape.back().constant();
  const auto may_be_empty = [](const Expr& size) { return size.range().min < 1; };
  if (channels > most_channels() || std::ranges::any_of(x->shape, may_be_empty)) return x;
  Dims dims = {channels};
  ir::Window window = window_over(x, dims);
  for (int axis = 0; axis < last - 1; ++axis) {
    window.pads_before[axis] = dice_.below(dims[axis + 1]) / 2;
    window.pads_after[axis] = dice_.between(-1, (dims[axis + 1] - 1) / 2);
  }
  const int64_t fan_in = element_count(dims);
  dims.push_back(scaled(dice_.pick({1, 3, 4, 8}), 12));
  const int64_t groups = channels % 2 == 0 && dice_.one_in(4) ? 2 : 1;
  return finish_layer(ir::conv_transpose(x, weight(dims, fan_in), window, groups), last);
}

Value GraphGrower::pool(Value x) {
  x = with_rank(x, dice_.pick({3, 4}));
  const int last = x->rank() - 1;
  Dims sizes;
  const ir::Window window = window_over(x, sizes);
  Shape shape = x->shape;
  std::vector<int> taps;
  for (int axis = 0; axis < last - 1; ++axis) {
    const Expr padded = shape[axis + 1] + window.pads_before[axis] + window.pads_after[axis];
    shape[axis + 1] =
        floor_div(padded - (sizes[axis] - 1) * window.dilations[axis] - 1, window.strides[axis]) +
        1;
    taps.push_back(static_cast<int>(shape.size()));
    shape.emplace_back(sizes[axis]);
  }
  const Index at = variables_over(shape);
  Index index(at.begin(), at.begin() + x->rank());
  Guard guard;
  for (int axis = 0; axis < last - 1; ++axis) {
    index[axis + 1] = at[axis + 1] * window.strides[axis] +
                      at[taps[axis]] * window.dilations[axis] - window.pads_before[axis];
    add_bounds(guard, index[axis + 1], x->shape[axis + 1]);
  }
  if (dice_.one_in(2)) return ir::mean(ir::reindex(x, shape, index, guard), taps, false);
  const Value windows =
      ir::reindex(x, shape, index, guard, -std::numeric_limits<double>::infinity());
  return ir::maximum(ir::reduce(ReduceOp::max, windows, taps, false), -4.0);
}

/// A weight for each bucket of distances between a query and a key, as in T5.
Value GraphGrower::relative_bias(const Shape& square) {
  const auto positions = [&](int axis) {
    return ir::iota(graph_, {square[axis]}, Expr::variable(0, square[axis]));
  };
  const Value queries = ir::unsqueeze(ir::add(positions(0), dice_.below(3)), 1);
  const Value distance =
      dice_.one_in(2) ? ir::sub(positions(1), queries) : ir::sub(queries, positions(1));
  const Value span = ir::add(ir::cast(ir::apply(ScalarOp::abs, distance), DType::f32), 1.0);
  const Value far = ir::cast(ir::mul(ir::apply(ScalarOp::log, span), 2.3), DType::i64);
  const Value side = ir::mul(ir::cast(ir::less(distance, 0), DType::i64), 8);
  const Value bucket = ir::add(ir::minimum(far, 7), side);
  return ir::gather(weight({16}, 1), square, {Expr::variable(2, 16)}, {bucket}, {16});
}

/// Masks in the ways that exporters do. Every query keeps the first key.
Value GraphGrower::mask_scores(Value scores) {
  const Shape square(scores->shape.end() - 2, scores->shape.end());
  const Index at = variables_over(square);
  const double hidden = dice_.pick({-std::numeric_limits<double>::infinity(), -10000.0});
  const int style = dice_.below(6);
  if (style == 0) return scores;
  if (style == 5) return ir::add(scores, relative_bias(square));
  if (style == 1) return ir::add(scores, leaf(dtype_, thinned(scores->shape)));
  Value visible = ir::less_equal(ir::iota(graph_, square, at[1] - at[0]), 0);
  if (style > 2) {
    const Value is_first = ir::equal(ir::iota(graph_, square, at[1]), 0);
    visible = ir::apply(ScalarOp::bit_or, {mask(scores->shape), is_first});
  }
  if (dice_.one_in(2)) return ir::select(visible, scores, hidden);
  return ir::add(scores, ir::select(visible, ir::scalar(graph_, dtype_, 0.0), hidden));
}

Value GraphGrower::attention(Value x) {
  x = with_fixed_axis(with_rank(x, 3), 2);
  const int64_t channels = x->shape[2].constant();
  const int64_t length = x->shape[1].hint();
  const bool fits = is_large_
                        ? x->shape[0].hint() * length * std::max<int64_t>(length, 128) <= 4 << 20
                        : length <= 80 && x->shape[0].hint() <= 24;
  if (channels > most_channels() || !fits) return x;
  const int64_t heads = dice_.between(1, 3);
  const int64_t size = scaled(dice_.pick({4, 7, 8, 16, 32}), 8);
  const auto project = [&](int64_t width) {
    const Value flat = ir::matmul(x, weight({channels, heads * width}, channels));
    const Value split =
        ir::reshape(ir::apply(ScalarOp::tanh, flat), {x->shape[0], x->shape[1], heads, width});
    return ir::move_axis(split, 2, 1);
  };
  Value q = project(size);
  Value k = project(size);
  Value v = project(dice_.one_in(4) ? 8 : size);
  if (dice_.one_in(3)) {  // A cache, and perhaps only one new token.
    const int64_t times = scaled(1, 150);
    const Expr past = dice_.one_in(2) ? graph_.add_symbol({0, 40 * times}, 5 * times) : 6 * times;
    for (Value* rows : {&k, &v}) {
      const Value cache = input(dtype_, {x->shape[0], heads, past, (*rows)->shape[3]});
      *rows = ir::concat({cache, *rows}, 2);
    }
    if (x->shape[1].range().min > 0 && dice_.one_in(2)) q = ir::slice(q, 2, x->shape[1] - 1, 1);
  }

  const double scale = inverse_root(size);
  const int style = dice_.below(3);
  if (style == 0) {
    q = ir::mul(q, std::sqrt(scale));
    k = ir::mul(k, std::sqrt(scale));
  }
  Value scores = ir::matmul(q, swap_last(k));
  if (style != 0) scores = style == 1 ? ir::mul(scores, scale) : ir::div(scores, 1 / scale);
  const Value mixed = ir::move_axis(ir::matmul(ir::softmax(mask_scores(scores), 3), v), 1, 2);
  return ir::reshape(mixed, {x->shape[0], q->shape[2], heads * v->shape[3]});
}

}  // namespace quench::testing
