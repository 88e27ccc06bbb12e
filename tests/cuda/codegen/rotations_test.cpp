#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

constexpr int64_t rotary_head = 32;

/// Rotates x[1, heads, tokens, size] by tables of [tokens, size / 2].
using Rotary = std::function<Value(Value x, Value cos, Value sin)>;

Value half_of(Value x, int side) {
  const Expr half = floor_div(x->shape[3], 2);
  return ir::slice(x, 3, half * side, half);
}

Value rotate_half(Value x, Value cos, Value sin) {
  const Value turned = ir::concat({ir::apply(ScalarOp::neg, half_of(x, 1)), half_of(x, 0)}, 3);
  return ir::add(ir::mul(x, ir::concat({cos, cos}, 1)), ir::mul(turned, ir::concat({sin, sin}, 1)));
}

std::vector<Value> turned_pair(Value a, Value b, Value cos, Value sin) {
  return {ir::sub(ir::mul(a, cos), ir::mul(b, sin)), ir::add(ir::mul(b, cos), ir::mul(a, sin))};
}

Value rotate_two_halves(Value x, Value cos, Value sin) {
  return ir::concat(turned_pair(half_of(x, 0), half_of(x, 1), cos, sin), 3);
}

Value rotate_interleaved(Value x, Value cos, Value sin) {
  const auto side = [&](int first) { return ir::slice(x, 3, first, cos->shape[1], 2); };
  std::vector<Value> sides = turned_pair(side(0), side(1), cos, sin);
  for (Value& one : sides) one = ir::unsqueeze(one, 4);
  return ir::reshape(ir::concat(sides, 4), x->shape);
}

Rotary on_first_half(const Rotary& rotate) {
  return [=](Value x, Value cos, Value sin) {
    const auto fewer = [](Value table) { return ir::slice(table, 1, 0, rotary_head / 4); };
    return ir::concat({rotate(half_of(x, 0), fewer(cos), fewer(sin)), half_of(x, 1)}, 3);
  };
}

/// Each head has tables of its own, which the epilogue does not take.
Value rotate_by_head(Value x, Value cos, Value sin) {
  const Value phases = ir::unsqueeze(weight(*x->graph, {x->shape[1].constant(), 1}), 2);
  return rotate_two_halves(x, ir::mul(cos, phases), sin);
}

/// As Qwen 3 has it. No epilogue has a whole head.
Value normalise_and_rotate(Value x, Value cos, Value sin) {
  const Value squares = ir::add(ir::mean(ir::mul(x, x), {3}, true), 1e-6);
  const Value unit = ir::div(x, ir::apply(ScalarOp::sqrt, squares));
  return rotate_half(ir::mul(unit, weight(*x->graph, {rotary_head})), cos, sin);
}

/// Four heads of queries, and two of keys and of values. With `attends`, the keys are an output
/// too.
Sample rotary_sample(const std::string& name, const Rotary& rotate, int64_t typical_tokens,
                     Precision precision, bool attends) {
  return {
      name,
      [=](Graph& graph) {
        const Expr tokens = graph.add_symbol({1, 2 * typical_tokens}, typical_tokens);
        const DType dtype = precision == Precision::fp16 ? DType::f16 : DType::f32;
        const Value x = input(graph, dtype, {1, tokens, 32});
        const Value cos = input(graph, dtype, {tokens, rotary_head / 2});
        const Value sin = input(graph, dtype, {tokens, rotary_head / 2});
        const auto project = [&](int64_t heads) {
          const Value w = ir::cast(ir::mul(weight(graph, {32, heads * rotary_head}), 0.2), dtype);
          const Value bias = ir::cast(weight(graph, {heads * rotary_head}), dtype);
          const Value y = ir::add(ir::matmul(x, w), bias);
          return ir::transpose(ir::reshape(y, {1, tokens, heads, rotary_head}), {0, 2, 1, 3});
        };
        const Value q = rotate(project(attends ? 2 : 4), cos, sin);
        const Value k = rotate(project(2), cos, sin);
        const Value v = project(2);
        const Shape scores = {1, 2, tokens, tokens};
        output(attends ? ir::attention(q, k, v, ir::full(graph, DType::f32, scores, 0.1),
                                       ir::full(graph, DType::f32, scores, 0.0))
                       : q);
        output(k);
        output(v);
      },
      precision, true};
}

std::vector<Sample> rotary_samples(bool attends) {
  using enum Precision;
  return {rotary_sample("rotate half", rotate_half, 70, fp16, attends),
          rotary_sample("two halves", rotate_two_halves, 1, fp32, attends),
          rotary_sample("interleaved", rotate_interleaved, 2, fp32, attends),
          rotary_sample("partly", on_first_half(rotate_half), 2, fp32, attends),
          rotary_sample("partly interleaved", on_first_half(rotate_interleaved), 1, fp32, attends)};
}

TEST(Rotations, RunInTheEpilogueOfTheProjection) {
  for (const Sample& sample : rotary_samples(true)) {
    const Schedule schedule = schedule_of(sample);
    EXPECT_EQ(schedule.regions.size(), 2) << sample.name << "\n" << to_string(schedule);
  }
}

TEST(Rotations, JoinTheNormOfAHead) {
  const Sample sample = rotary_sample("normalised", normalise_and_rotate, 9, Precision::tf32, true);
  const Schedule schedule = schedule_of(sample);
  EXPECT_EQ(std::ranges::count(schedule.regions, "pointwise", &Region::kind), 0)
      << to_string(schedule);
  expect_right_on_shim({sample}, tiny_gpu);
}

TEST(Rotations, MatchTheReferenceWithEveryTactic) {
  std::vector<Sample> samples = rotary_samples(false);
  samples.push_back(rotary_sample("by head", rotate_by_head, 1, Precision::fp32, false));
  expect_right_on_shim(samples, tiny_gpu);
}

}  // namespace
}  // namespace quench::testing
