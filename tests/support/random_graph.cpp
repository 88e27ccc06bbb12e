#include "support/random_graph.h"

#include <algorithm>
#include <cmath>

#include "support/graph_grower.h"

namespace quench::testing {
namespace {

using enum ScalarOp;

/// At the hints. The reference evaluator is slow.
constexpr int64_t most_elements = 6000;
constexpr int64_t most_large_elements = 3 << 20;
constexpr int64_t long_axis = 17000;
constexpr int highest_rank = 6;

Value at_least(Value x, double least) { return ir::add(ir::apply(abs, x), least); }

}  // namespace

void build_random_graph(Graph& graph, uint64_t seed, Scale scale) {
  GraphGrower(graph, seed, scale).grow();
}

GraphGrower::GraphGrower(Graph& graph, uint64_t seed, Scale scale)
    : graph_(graph),
      dice_(seed),
      dtype_(dice_.one_in(6) ? dice_.pick({DType::f16, DType::f16, DType::bf16, DType::f64})
                             : DType::f32),
      is_large_(scale == Scale::large) {}

void GraphGrower::grow() {
  Shape shape(dice_.between(1, 4));
  do {
    graph_.symbols.clear();
    for (Expr& size : shape) size = random_size();
  } while (product(shape).hint() > most_elements / 2);
  const bool is_long = !is_large_ && dice_.one_in(30);
  if (is_large_) shape = large_shape();
  if (is_long) {
    graph_.symbols.clear();
    shape = {dice_.pick({1, 2}), dice_.pick({1, 1, 4, 16, 24})};
    const int64_t length = long_axis / shape[1].constant() * dice_.pick({1, 2});
    const Expr size = dice_.one_in(2) ? graph_.add_symbol({1, length + 99}, length) : length;
    shape.insert(shape.begin() + dice_.between(1, 2), size);
  }
  graph_.may_assume = dice_.one_in(3);
  values_.push_back(input(dtype_, shape));
  const int64_t limit =
      std::max(is_large_ ? most_large_elements : most_elements, product(shape).hint());

  using G = GraphGrower;
  const std::vector moves = {
      &G::unary,          &G::unary,      &G::binary,          &G::binary,      &G::binary,
      &G::choice,         &G::other_type, &G::reduction,       &G::reduction,   &G::norm,
      &G::softmax,        &G::scan,       &G::transpose,       &G::transpose,   &G::reshape,
      &G::reshape,        &G::slice,      &G::slice,           &G::pad,         &G::repeat,
      &G::concat,         &G::concat,     &G::gather,          &G::scatter,     &G::sort,
      &G::linear,         &G::linear,     &G::batched_product, &G::conv,        &G::conv,
      &G::conv_transpose, &G::pool,       &G::attention,       &G::two_products};
  // Some graphs repeat a few kinds of move, which makes rare neighbours common.
  std::vector favourites = moves;
  if (dice_.one_in(3))
    favourites = {dice_.pick(moves), dice_.pick(moves), dice_.pick(moves), &G::binary};
  if (is_long)
    favourites = {&G::norm, &G::norm, &G::softmax, &G::reduction, &G::reshape, &G::transpose};
  for (int remaining = dice_.between(2, is_long     ? 3
                                        : is_large_ ? 6
                                                    : 12);
       remaining > 0; --remaining) {
    const Value x = recent();
    Value y = (this->*dice_.pick(favourites))(x);
    if (y->rank() == 0) y = ir::unsqueeze(y, 0);
    if (y->size().hint() <= limit && y->rank() <= highest_rank) values_.push_back(y);
  }
  add_outputs();
}

void GraphGrower::add_outputs() {
  std::vector<Value> outputs = {values_.back()};
  const std::vector<Value> used = nodes_behind(outputs);
  for (const Value value : values_) {
    if (dice_.one_in(std::ranges::count(used, value) == 0 ? 2 : 8)) outputs.push_back(value);
  }
  const Shape& shape = values_.back()->shape;
  if (dice_.one_in(12)) outputs.push_back(weight({3, 2}));
  if (dice_.one_in(12)) outputs.push_back(mask(shape));
  if (dice_.one_in(12)) outputs.push_back(integers(shape));
  if (dice_.one_in(20)) outputs.push_back(ir::sizes(graph_, shape, {std::ssize(shape)}));
  for (const Value output : outputs) {
    graph_.outputs.push_back({fmt::format("y{}", graph_.outputs.size()), output});
  }
}

Expr GraphGrower::random_size() {
  if (!dice_.one_in(3))
    return dice_.pick({1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 16, 16, 19, 24, 32, 64, 70});
  if (!graph_.symbols.empty() && dice_.one_in(4)) return dice_.pick(graph_.symbols);
  const int64_t hint = dice_.pick({2, 3, 4, 9, 17, 40});
  const int64_t least = dice_.pick({0, 1, 1, 1, 1, 2});
  return graph_.add_symbol({least, dice_.one_in(4) ? 1000 : 2 * hint}, hint);
}

/// A batch, one to three long axes, and channels, which come second or last.
Shape GraphGrower::large_shape() {
  graph_.symbols.clear();
  const int64_t batch = dice_.pick({1, 1, 2, 3, 8});
  const int64_t channels = dice_.pick({3, 16, 24, 32, 48, 64, 64, 80, 96, 100, 128, 192, 256, 320});
  const int axes = dice_.pick({1, 1, 2, 2, 2, 3});
  const int64_t elements = most_large_elements >> dice_.between(1, 6);
  const int64_t positions = elements / batch / channels;
  const double side = std::pow(static_cast<double>(positions), 1.0 / axes);
  const auto fixed_or_not = [&](int64_t size) -> Expr {
    return dice_.one_in(3) ? graph_.add_symbol({1, size + size / 2}, size) : size;
  };
  Shape shape = {fixed_or_not(batch)};
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t size = dice_.between(std::lround(side / 2) + 1, std::lround(side) + 1);
    shape.push_back(fixed_or_not(dice_.one_in(2) ? (size + 7) / 8 * 8 : size));
  }
  shape.insert(dice_.one_in(4) ? shape.begin() + 1 : shape.end(), channels);
  return shape;
}

int64_t GraphGrower::scaled(int64_t size, int64_t most_times) {
  return is_large_ ? size * dice_.between(1, most_times) : size;
}

/// Bounds the weights, and the time that the right answer takes.
int64_t GraphGrower::most_channels() const { return is_large_ ? 640 : 160; }

Value GraphGrower::input(DType dtype, const Shape& shape) {
  return graph_.add_input(fmt::format("x{}", graph_.inputs.size()), dtype, shape);
}

Value GraphGrower::weight(const Dims& dims, int64_t fan_in) {
  const double scale = std::exp2(-std::ceil(std::log2(static_cast<double>(fan_in)) / 2));
  return ir::constant(graph_, dice_.tensor(dtype_, dims, scale));
}

Value GraphGrower::leaf(DType dtype, const Shape& shape) {
  const auto dims = static_dims(shape);
  if (dims && !dice_.one_in(3)) return ir::constant(graph_, dice_.tensor(dtype, *dims));
  return input(dtype, shape);
}

/// A shape that broadcasts to this one.
Shape GraphGrower::thinned(Shape shape) {
  const int style = dice_.below(3);
  const int kept = dice_.below(std::ssize(shape) + 1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (style == 0 ? axis != kept : style == 1 && dice_.one_in(2)) shape[axis] = 1;
  }
  while (!shape.empty() && shape.front() == 1 && dice_.one_in(2)) shape.erase(shape.begin());
  return shape;
}

/// A value that broadcasts to the shape: an earlier one if it can be.
Value GraphGrower::partner(const Shape& shape) {
  std::vector<Value> fitting;
  std::ranges::copy_if(values_, std::back_inserter(fitting), [&](Value value) {
    return value->shape.size() <= shape.size() &&
           std::equal(value->shape.rbegin(), value->shape.rend(), shape.rbegin(),
                      [](const Expr& own, const Expr& size) { return own == 1 || own == size; });
  });
  return fitting.empty() || dice_.one_in(2) ? leaf(dtype_, thinned(shape)) : dice_.pick(fitting);
}

Value GraphGrower::mask(const Shape& shape) {
  const Shape own = thinned(shape);
  switch (dice_.below(5)) {
    case 0:
      return leaf(DType::boolean, own);
    case 1:
      return ir::less(leaf(dtype_, own), 0.25);
    case 2:
      return ir::apply(bit_not, ir::equal(leaf(DType::i32, own), 3));
    case 3: {
      const Value other = mask(own);
      return ir::apply(dice_.pick({bit_and, bit_or, bit_xor}), {other, leaf(DType::boolean, {})});
    }
    default: {
      Expr line;
      for (const Expr& at : variables_over(own)) line = line + at * dice_.between(-1, 1);
      return ir::less_equal(ir::iota(graph_, own, line), dice_.between(-1, 2));
    }
  }
}

/// Small integers of any type, in a shape that broadcasts to this one.
Value GraphGrower::integers(const Shape& shape) {
  const Shape own = thinned(shape);
  const DType dtype = dice_.pick({DType::i64, DType::i64, DType::i32, DType::i32, DType::i8,
                                  DType::u8, DType::i16, DType::u16, DType::u32, DType::u64});
  switch (dice_.below(7)) {
    case 0:
      return ir::iota(graph_, own, mod(flatten(variables_over(own), own) * 3 + 1, 7));
    case 1: {
      const Value magnitude = ir::mul(ir::apply(abs, leaf(dtype_, own)), 4.0);
      const ScalarOp op = dice_.pick({floor, ceil, round});
      const Value whole = ir::apply(op, magnitude);
      const bool narrows = op == round && dtype_ == DType::f32;
      return ir::cast(narrows ? ir::apply(round_e4m3, whole) : whole, dtype);
    }
    case 2: {
      const Value a = leaf(dtype, own);
      const Value b = leaf(dtype, thinned(own));
      const ScalarOp op = dice_.pick({add, sub, mul, div, rem, pow, min, max, bit_and, bit_or,
                                      bit_xor, shift_left, shift_right});
      return ir::apply(bit_and, {ir::apply(op, {a, b}), 15});
    }
    case 3: {
      if (own.empty()) break;
      const Value flags = ir::cast(leaf(DType::boolean, own), dtype);
      const int axis = any_axis(flags);
      const Value counts = dice_.one_in(2) ? ir::scan(ReduceOp::sum, flags, axis)
                                           : ir::reduce(ReduceOp::sum, flags, {axis}, true);
      return ir::apply(rem, {counts, 9});
    }
    case 4: {
      const Value a = leaf(dtype, own);
      return ir::apply(bit_and, {ir::apply(dice_.pick({neg, abs, bit_not}), a), 15});
    }
    default:
      break;
  }
  return leaf(dtype, own);
}

Value GraphGrower::recent() { return dice_.one_in(4) ? dice_.pick(values_) : values_.back(); }

std::vector<int> GraphGrower::some_axes(Value x) {
  const int first = dice_.one_in(2) ? x->rank() - 1 : any_axis(x);
  std::vector<int> axes;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (axis == first || dice_.one_in(4)) axes.push_back(axis);
  }
  return axes;
}

Value GraphGrower::unary(Value x) {
  switch (dice_.below(9)) {
    case 0:
      return ir::maximum(x, 0.0);
    case 1:
      return ir::mul(x, ir::apply(sigmoid, x));
    case 2:
      return ir::mul(ir::mul(x, 0.5), ir::add(ir::apply(erf, ir::div(x, std::sqrt(2.0))), 1.0));
    case 3:
      return ir::select(ir::less(x, 0.0), ir::mul(x, 0.125), x);
    case 4:
      return ir::apply(dice_.pick({sqrt, log, log1p, acosh}), at_least(x, 1.5));
    case 5:
      return ir::apply(dice_.pick({exp, expm1, tan, asin, acos, sinh, cosh, atanh}),
                       ir::mul(ir::apply(tanh, x), 0.5));
    case 6:
      return ir::apply(pow,
                       {at_least(ir::apply(tanh, x), 0.25), dice_.pick({2.0, 3.0, 0.5, 1.25})});
    default:
      return ir::apply(dice_.pick({neg, abs, sin, cos, atan, asinh, tanh, sigmoid, erf}), x);
  }
}

/// Adds an input with a dynamic size of its own, which may turn out to be 1 or that of `x`.
Value GraphGrower::open_broadcast(Value x) {
  Shape shape = x->shape;
  Expr& size = shape[any_axis(x)];
  size = graph_.add_symbol({1, 2 * size.hint() + 2}, std::max<int64_t>(size.hint(), 1));
  return ir::add(x, input(dtype_, shape));
}

Value GraphGrower::binary(Value x) {
  if (dice_.one_in(12)) return open_broadcast(x);
  if (dice_.one_in(12)) return ir::add(x, ir::apply(rem, {leaf(dtype_, x->shape), 0.375}));
  const Value y = dice_.one_in(5) ? ir::scalar(graph_, dtype_, dice_.pick({0.0, 1.0, -1.0, 0.375}))
                                  : partner(x->shape);
  const ScalarOp op = dice_.pick({add, add, add, sub, mul, mul, div, min, max});
  if (op == div) return ir::div(x, at_least(y, 1));
  const Value other = op == mul && !y->operands.empty() ? ir::apply(tanh, y) : y;
  return dice_.one_in(2) ? ir::apply(op, {x, other}) : ir::apply(op, {other, x});
}

Value GraphGrower::choice(Value x) {
  const Value condition = mask(x->shape);
  if (dice_.one_in(3)) return ir::mul(x, ir::cast(condition, dtype_));
  return dice_.one_in(2) ? ir::select(condition, x, partner(x->shape))
                         : ir::select(condition, -1.5, x);
}

Value GraphGrower::other_type(Value x) {
  if (dice_.one_in(2)) return ir::add(x, ir::mul(ir::cast(integers(x->shape), dtype_), 0.125));
  const DType dtype = dice_.pick({DType::f32, DType::f64, DType::f64, DType::f16});
  return ir::cast(ir::mul(ir::cast(x, dtype), 0.75), dtype_);
}

Value GraphGrower::reduction(Value x) {
  const std::vector<int> axes = some_axes(x);
  const bool keep = dice_.one_in(2);
  int64_t count = 1;
  for (const int axis : axes) count *= std::max<int64_t>(x->shape[axis].hint(), 1);
  const double share = 1 / static_cast<double>(count);
  // An empty axis gives an infinity, which the bounds remove.
  switch (dice_.below(5)) {
    case 0:
      return ir::maximum(ir::reduce(ReduceOp::max, x, axes, keep), -4.0);
    case 1:
      return ir::minimum(ir::reduce(ReduceOp::min, x, axes, keep), 4.0);
    case 2: {
      if (count > 8) break;
      const Value factors = ir::add(ir::mul(ir::apply(tanh, x), share), 1.0);
      return ir::apply(tanh, ir::reduce(ReduceOp::product, factors, axes, keep));
    }
    default:
      break;
  }
  return ir::mul(ir::reduce(ReduceOp::sum, x, axes, keep), share);
}

Value GraphGrower::norm(Value x) {
  const std::vector<int> axes = some_axes(x);
  const Value centred = dice_.one_in(4) ? x : ir::sub(x, ir::mean(x, axes, true));
  const Value squares =
      dice_.one_in(2) ? ir::mul(centred, centred) : ir::apply(pow, {centred, 2.0});
  const Value y = ir::div(centred, ir::apply(sqrt, ir::add(ir::mean(squares, axes, true), 0.5)));
  if (dice_.one_in(2)) return y;
  const Value scaled = ir::mul(y, leaf(dtype_, {x->shape.back()}));
  return ir::add(scaled, leaf(dtype_, {x->shape.back()}));
}

Value GraphGrower::softmax(Value x) {
  return ir::mul(ir::softmax(x, dice_.one_in(2) ? x->rank() - 1 : any_axis(x)), 2.0);
}

Value GraphGrower::scan(Value x) {
  const int axis = any_axis(x);
  if (dice_.one_in(3)) return ir::scan(dice_.pick({ReduceOp::min, ReduceOp::max}), x, axis);
  const auto length = static_cast<double>(x->shape[axis].hint());
  if (length <= 8 && dice_.one_in(2)) {
    const Value factors = ir::add(ir::mul(ir::apply(tanh, x), 0.125), 1.0);
    return ir::apply(tanh, ir::scan(ReduceOp::product, factors, axis));
  }
  return ir::div(ir::scan(ReduceOp::sum, x, axis), std::max(length, 1.0));
}

}  // namespace quench::testing
