#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

Value silu(Value x) { return ir::mul(x, ir::apply(ScalarOp::sigmoid, x)); }

Value project(Value x, int64_t columns) {
  Graph& graph = *x->graph;
  const Value product =
      ir::matmul(x, ir::mul(weight(graph, {x->shape.back().constant(), columns}), 0.1));
  return ir::add(product, weight(graph, {columns}));
}

Sample two_products(int64_t rows, Precision precision, bool shows_gate = false) {
  return {"gate of two products",
          [=](Graph& graph) {
            const Value x = input(graph, DType::f32, {graph.add_symbol({1, 2 * rows}, rows), 64});
            const Value gate = project(x, 40);
            output(ir::mul(silu(gate), project(x, 40)));
            if (shows_gate) output(gate);
          },
          precision, true};
}

Sample two_halves() {
  return {"gate of two halves",
          [](Graph& graph) {
            const Value both = project(input(graph, DType::f32, {2, 70, 32}), 96);
            output(ir::mul(ir::slice(both, 2, 0, 48), silu(ir::slice(both, 2, 48, 48))));
          },
          Precision::fp16, true};
}

int64_t paired_regions(const Sample& sample) {
  return std::ranges::count_if(schedule_of(sample).regions,
                               [](const Region& region) { return pairs_columns(region.body); });
}

TEST(Gates, AreOneProductWithAnEpilogue) {
  for (const Sample& sample : {two_products(2, Precision::fp32), two_halves()}) {
    EXPECT_EQ(paired_regions(sample), 1) << to_string(schedule_of(sample));
    EXPECT_EQ(schedule_of(sample).regions.back().kind, "matmul") << sample.name;
  }
}

TEST(Gates, StayApartWhereOneSideHasAnotherUse) {
  EXPECT_EQ(paired_regions(two_products(2, Precision::fp32, true)), 0);
}

TEST(Gates, MatchTheReferenceWithEveryTactic) {
  expect_right_on_shim(
      {two_products(2, Precision::fp32), two_products(90, Precision::fp16), two_halves()},
      tiny_gpu);
}

}  // namespace
}  // namespace quench::testing
