#include "support/sketch.h"

namespace quench::testing {
namespace {

using Fusion = Sketch;

TEST_F(Fusion, ResidualAndLayerNormShareOneKernel) {
  const Shape shape = {graph.add_symbol({1, 40}, 7), 96};
  const Value x = input(shape);
  const Value sum = ir::add(x, input(shape));
  EXPECT_EQ(compile({ir::mul(standardise(sum, {1}), weight({96})), sum}), Kinds{"reduce"});
}

TEST_F(Fusion, ViewsAndGathersCostNothing) {
  const Expr rows = graph.add_symbol({1, 9}, 5);
  const Value table = ir::transpose(input({16, 12}), {1, 0});
  const Value picked = ir::gather(table, {rows, 16}, {Expr::variable(2, 12), Expr::variable(1, 16)},
                                  {input({rows, 1}, DType::i64)}, {12});
  const Value padded = ir::pad(ir::reshape(picked, {rows, 4, 4}), {0, 1, 0}, {0, 1, 0});
  EXPECT_EQ(compile({ir::reduce(ReduceOp::max, padded, {2}, false)}), Kinds{"reduce"});
}

TEST_F(Fusion, BiasGeluAndResidualAreAnEpilogue) {
  const Value x = input({graph.add_symbol({1, 3}, 2), graph.add_symbol({1, 20}, 9), 32});
  const Value h = linear(x, 64);
  const Value gelu = ir::mul(h, ir::add(ir::apply(ScalarOp::erf, ir::div(h, 1.4142)), 1.0));
  EXPECT_EQ(compile({ir::add(linear(gelu, 32), x)}), (Kinds{"matmul", "matmul"}));
  EXPECT_EQ(schedule.regions[0].writes.size(), 1);
}

TEST_F(Fusion, ProducersWriteTheirSlicesOfAConcat) {
  const Value x = input({graph.add_symbol({1, 20}, 9), 16});
  const Value left = relu(linear(x, 24));
  const Value right = ir::apply(ScalarOp::tanh, linear(left, 8));
  EXPECT_EQ(compile({linear(ir::concat({left, right}, 1), 8)}), Kinds(3, "matmul"));
}

TEST_F(Fusion, WorkOnASliceJoinsTheProduct) {
  const Value x = input({graph.add_symbol({1, 20}, 9), 16});
  const Value gates = ir::apply(ScalarOp::sigmoid, linear(x, 32));
  EXPECT_EQ(compile({ir::slice(gates, 1, 0, 16), ir::mul(ir::slice(gates, 1, 16, 16), x)}),
            Kinds{"matmul"});
}

/// A product of that many terms, plus twelve taps of a smaller tensor.
class ResamplingEpilogue : public Sketch {
 protected:
  Kinds compile_with(int64_t terms) {
    Value sum = linear(input({32, terms}), 8);
    const Value small = input({20, 8});
    const Index at = variables_over(sum->shape);
    for (int tap = 0; tap < 12; ++tap) {
      sum = ir::add(sum, ir::reindex(small, sum->shape, {floor_div(at[0], 4) + tap, at[1]}));
    }
    return compile({sum});
  }
};

TEST_F(ResamplingEpilogue, IsHiddenByALongSum) { EXPECT_EQ(compile_with(1024), Kinds{"matmul"}); }

TEST_F(ResamplingEpilogue, LeavesAShortOne) {
  EXPECT_EQ(compile_with(64), (Kinds{"matmul", "pointwise"}));
}

TEST_F(Fusion, WorkOnTwoSlicesAtOnceDoesNot) {
  const Value both = linear(input({5, 16}), 32);
  EXPECT_EQ(compile({ir::mul(ir::slice(both, 1, 0, 16), ir::slice(both, 1, 16, 16))}),
            (Kinds{"matmul", "pointwise"}));
}

TEST_F(Fusion, AProductStoresThroughAPermutation) {
  const Expr length = graph.add_symbol({1, 20}, 9);
  const Value heads = ir::reshape(linear(input({length, 16}), 32), {length, 4, 8});
  EXPECT_EQ(compile({ir::transpose(heads, {1, 0, 2})}), Kinds{"matmul"});
}

TEST_F(Fusion, AVeryLongChainIsCutIntoBoundedKernels) {
  Value x = input({8});
  for (int i = 0; i < 1500; ++i) x = ir::apply(ScalarOp::sin, ir::add(x, 0.5));
  EXPECT_LT(compile({x}).size(), 20);
  for (const Region& region : schedule.regions) EXPECT_LT(region.body.code.size(), 2000);
}

TEST_F(Fusion, UnboundedSizesAreAssumedToFitIn32Bits) {
  const Expr length = graph.add_symbol({1, (int64_t{1} << 31) - 1}, 9);
  graph.outputs.push_back({"y", relu(input({length, 64}))});
  schedule = make_schedule(graph, Target::gpu(), Precision::fp32);
  EXPECT_FALSE(schedule.regions.at(0).wide_indices);
  EXPECT_FALSE(schedule.requirements.at(0).holds(Dims{int64_t{1} << 25}));

  graph.may_assume = false;
  EXPECT_TRUE(make_schedule(graph, Target::gpu(), Precision::fp32).regions.at(0).wide_indices);
}

TEST_F(Fusion, AProductCopiesAnOperandOfAnyDynamicShape) {
  const Expr length = graph.add_symbol({1, 1000}, 9);
  const Expr batch = graph.add_symbol({0, 4}, 2);
  const Expr half = floor_div(length, 2);
  const Value x = ir::slice(input({3, batch, length, 16}), 2, half, length - half);
  const Value reversed = ir::slice(x, 3, 15, 16, -1);
  EXPECT_EQ(compile({ir::matmul(reversed, input({3, 1, 16, 8}))}).back(), "matmul");
}

TEST_F(Fusion, AReductionOverAtMostOneElementIsStillDone) {
  const Expr length = graph.add_symbol({0, 6}, 3);
  const Value first = ir::slice(input({5, length}), 1, 0, min(length, 1));
  EXPECT_EQ(compile({ir::reduce(ReduceOp::sum, first, {1}, false)}), Kinds{"reduce"});
}

}  // namespace
}  // namespace quench::testing
