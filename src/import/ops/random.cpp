#include <bit>
#include <numbers>

#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

// Each number is a hash of a seed, the run's counter, the trips of the loops around it and the
// element's position. So it is the same in whichever kernel it is computed.

/// The finaliser of SplitMix64.
Value scramble(Value bits) {
  const auto fold = [](Value x, int shift) {
    return apply(ScalarOp::bit_xor, {x, apply(ScalarOp::shift_right, {x, shift})});
  };
  bits = mul(fold(bits, 30), static_cast<int64_t>(0xbf58476d1ce4e5b9U));
  bits = mul(fold(bits, 27), static_cast<int64_t>(0x94d049bb133111ebU));
  return fold(bits, 31);
}

/// A node's own seed takes the place of the engine's.
Value seed_of(const OnnxNode& node, std::optional<double> own) {
  if (own) return scalar(node.graph(), DType::u64, std::bit_cast<int64_t>(*own));
  return add(scramble(pick(node.flow().random_state(), 0, 1)),
             static_cast<int64_t>(node.identity()));
}

/// f32 numbers in (0, 1). Each `stream` of a node is independent of the others.
Value seeded_uniform(const OnnxNode& node, Value seed, const Shape& shape, int stream) {
  Graph& graph = node.graph();
  for (const Expr& size : shape) graph.require_at_least(size, 0, "a size may not be negative");
  const Value counter = pick(node.flow().random_state(), 0, 0);
  Value start = scramble(add(scramble(add(scramble(seed), stream + 1)), counter));
  for (const Expr& trip : node.trips())
    start = scramble(add(start, size_value(graph, trip, DType::u64)));
  const Value position =
      cast(iota(graph, shape, flatten(variables_over(shape), shape)), DType::u64);
  const Value bits = scramble(add(mul(position, static_cast<int64_t>(0x9e3779b97f4a7c15U)), start));
  return mul(add(cast(apply(ScalarOp::shift_right, {bits, 41}), DType::f32), 0.5), 0x1p-23);
}

Value uniform(const OnnxNode& node, const Shape& shape, int stream = 0) {
  const Value seed = node.has("seed") ? seed_of(node, node.real("seed")) : seed_of(node, {});
  return seeded_uniform(node, seed, shape, stream);
}

Value uniform_between(const OnnxNode& node, const Shape& shape) {
  const double low = node.real("low", 0);
  return add(mul(uniform(node, shape), node.real("high", 1) - low), low);
}

/// By Box and Muller's transform.
Value normal(const OnnxNode& node, const Shape& shape) {
  const Value radius = sqrt(mul(log(uniform(node, shape, 0)), -2));
  const Value standard = mul(radius, cos(mul(uniform(node, shape, 1), 2 * std::numbers::pi)));
  return add(mul(standard, node.real("scale", 1)), node.real("mean", 0));
}

template <Value (*draw)(const OnnxNode&, const Shape&)>
Value of_shape(const OnnxNode& node) {
  return encode(draw(node, to_shape(node.integers("shape"))), node.dtype("dtype", DType::f32));
}

template <Value (*draw)(const OnnxNode&, const Shape&)>
Value like_input(const OnnxNode& node) {
  return encode(draw(node, node.input(0)->shape), node.dtype("dtype", node.input(0)->dtype));
}

Value coin_flips(const OnnxNode& node, const Shape& shape) {
  return less(uniform(node, shape), cast(node.input(0), DType::f32));
}

/// The class whose log-probability plus Gumbel noise is greatest.
Value multinomial(const OnnxNode& node) {
  const Value scores = cast(node.input_of_rank(0, 2), DType::f32);
  const Value noise = log(neg(
      log(uniform(node, {scores->shape[0], node.integer("sample_size", 1), scores->shape[1]}))));
  return encode(pick(position_of(ReduceOp::max, sub(unsqueeze(scores, 1), noise), 2), 2, 0),
                node.dtype("dtype", DType::i32));
}

Outputs dropout(const OnnxNode& node) {
  Graph& graph = node.graph();
  const Value x = node.input(0);
  const DType mask_type = node.opset() < 10 ? x->dtype : DType::boolean;
  Value ratio = scalar(graph, DType::f32, 0.0);
  if (node.has_input(2)) {
    const Value given =
        node.has_input(1) ? cast(node.scalar_input(1), DType::f32) : scalar(graph, DType::f32, 0.5);
    ratio = select(cast(node.scalar_input(2), DType::boolean), given, 0);
  }
  if (const auto known = known_uniform(ratio)) {
    const double share = to_double(*known);
    if (share == 0) return {x, full(graph, mask_type, x->shape, int64_t{1})};
    if (share < 0 || share > 1) fail("the ratio must be from 0 to 1, but it is {}", share);
  }
  std::optional<double> own;
  if (node.has("seed")) own = static_cast<double>(node.integer("seed"));
  const Value is_kept = less_equal(ratio, seeded_uniform(node, seed_of(node, own), x->shape, 0));
  const Value wide = widen(x);
  const Value scaled = mul(wide, div(1, sub(1, cast(ratio, wide->dtype))));
  return {cast(select(is_kept, scaled, 0), x->dtype), cast(is_kept, mask_type)};
}

}  // namespace

Operators random_operators() {
  return {
      {"Bernoulli", like_input<coin_flips>},
      {"Dropout", dropout},
      {"Multinomial", multinomial},
      {"RandomNormal", of_shape<normal>},
      {"RandomNormalLike", like_input<normal>},
      {"RandomUniform", of_shape<uniform_between>},
      {"RandomUniformLike", like_input<uniform_between>},
  };
}

}  // namespace quench::importer
