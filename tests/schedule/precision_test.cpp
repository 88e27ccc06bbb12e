#include "passes/precision.h"

#include "support/sketch.h"

namespace quench::testing {
namespace {

class HalfStorage : public Sketch {
 protected:
  PrecisionPolicy policy_for(Value output) {
    graph.outputs = {{"y", output}};
    return {graph, graph.live_nodes(), Precision::fp16};
  }
  DType storage_of(Value value) { return policy_for(value).storage_type(value); }
};

TEST_F(HalfStorage, ActivationsAreHalfAndInputsKeepTheirType) {
  const Value x = input({4, 16});
  EXPECT_EQ(storage_of(x), DType::f32);
  EXPECT_EQ(storage_of(relu(linear(x, 16))), DType::f16);
}

TEST_F(HalfStorage, WhatHalfCannotHoldStaysWide) {
  const Value x = input({4, 16});
  EXPECT_EQ(storage_of(ir::add(x, ir::mul(x, -1e10))), DType::f32);
  EXPECT_EQ(storage_of(ir::maximum(x, 1e-12)), DType::f32);
  EXPECT_EQ(storage_of(relu(ir::apply(ScalarOp::exp, x))), DType::f32);
  EXPECT_EQ(storage_of(ir::add(x, ir::cast(input({16}, DType::i64), DType::f32))), DType::f32);
}

TEST_F(HalfStorage, ALayerScaleDoesNotWidenTheResidualStream) {
  const Value x = input({4, 16});
  const Value scaled = ir::mul(linear(x, 16), ir::mul(weight({16}), 1e-6));
  EXPECT_EQ(storage_of(scaled), DType::f32);
  EXPECT_EQ(storage_of(ir::add(x, scaled)), DType::f16);
  EXPECT_EQ(storage_of(ir::add(scaled, ir::mul(x, 1e-6))), DType::f32);
  EXPECT_EQ(storage_of(ir::add(x, 1e-12)), DType::f32);
}

TEST_F(HalfStorage, NorDoesATinyBias) {
  const Value x = input({4, 16});
  const Value product = ir::matmul_transposed(x, weight({16, 16}));
  const Value biased = ir::add(product, ir::mul(weight({16}), 1e-6));
  EXPECT_EQ(storage_of(biased), DType::f32);
  EXPECT_EQ(storage_of(ir::add(relu(x), biased)), DType::f16);
  EXPECT_EQ(storage_of(ir::add(relu(x), ir::add(product, 1e-12))), DType::f32);
}

TEST_F(HalfStorage, NormsAndLogarithmsEndAWideChainButProductsDoNot) {
  const Value wide = ir::apply(ScalarOp::exp, input({4, 16}));
  EXPECT_EQ(storage_of(standardise(wide, {1})), DType::f16);
  EXPECT_EQ(storage_of(ir::softmax(wide, 1)), DType::f16);
  EXPECT_EQ(storage_of(linear(wide, 8)), DType::f32);
  EXPECT_EQ(storage_of(linear(ir::apply(ScalarOp::log, wide), 8)), DType::f16);
}

TEST_F(HalfStorage, AnglesStayWideAndAreMultipliedExactly) {
  const Value positions = ir::cast(input({4, 8}, DType::i64), DType::f32);
  const Value angles = ir::matmul_transposed(positions, weight({16, 8}));
  const PrecisionPolicy policy = policy_for(ir::apply(ScalarOp::sin, angles));
  EXPECT_EQ(policy.storage_type(angles), DType::f32);
  EXPECT_EQ(policy.math(angles), Math::f32);
}

TEST_F(HalfStorage, WeightsBeyondHalfAreMultipliedWide) {
  const Value product = ir::matmul_transposed(input({4, 8}), ir::mul(weight({16, 8}), 1e7));
  EXPECT_EQ(policy_for(product).math(product), Math::tf32);
}

}  // namespace
}  // namespace quench::testing
