#include <bit>
#include <numbers>

#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

// A graph has no state, so each number is a hash of the seed, the trips of the loops around it
// and the element's position.

/// The finaliser of SplitMix64.
Value scramble(Value bits) {
  const auto fold = [](Value x, int shift) {
    return apply(ScalarOp::bit_xor, {x, apply(ScalarOp::shift_right, {x, shift})});
  };
  bits = mul(fold(bits, 30), static_cast<int64_t>(0xbf58476d1ce4e5b9U));
  bits = mul(fold(bits, 27), static_cast<int64_t>(0x94d049bb133111ebU));
  return fold(bits, 31);
}

/// f32 numbers in (0, 1). Each `stream` of a node is independent of the others.
Value uniform(const OnnxNode& node, const Shape& shape, int stream = 0) {
  Graph& graph = node.graph();
  for (const Expr& size : shape) graph.require_at_least(size, 0, "a size may not be negative");
  const auto seed = node.has("seed") ? std::bit_cast<int64_t>(node.real("seed")) : node.serial();
  Value start = scramble(add(scramble(scalar(graph, DType::u64, seed)), stream + 1));
  for (const Expr& trip : node.trips())
    start = scramble(add(start, size_value(graph, trip, DType::u64)));
  const Value position =
      cast(iota(graph, shape, flatten(variables_over(shape), shape)), DType::u64);
  const Value bits = scramble(add(mul(position, static_cast<int64_t>(0x9e3779b97f4a7c15U)), start));
  return mul(add(cast(apply(ScalarOp::shift_right, {bits, 41}), DType::f32), 0.5), 0x1p-23);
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

}  // namespace

Operators random_operators() {
  return {
      {"Bernoulli", like_input<coin_flips>},
      {"Multinomial", multinomial},
      {"RandomNormal", of_shape<normal>},
      {"RandomNormalLike", like_input<normal>},
      {"RandomUniform", of_shape<uniform_between>},
      {"RandomUniformLike", like_input<uniform_between>},
  };
}

}  // namespace quench::importer
