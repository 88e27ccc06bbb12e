#include <gmock/gmock.h>

#include "schedule/moments.h"
#include "support/sketch.h"

namespace quench::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

class Norms : public Sketch {
 protected:
  Value stream() { return linear(input({2, 5, 32}), 64); }
  Value layer_norm(Value x) {
    return ir::add(ir::mul(standardise(x, {2}), weight({64})), weight({64}));
  }
  Value rms_norm(Value x) {
    const Value power = ir::add(ir::mean(ir::mul(x, x), {2}, true), 1e-6);
    return ir::mul(weight({64}), ir::div(x, ir::apply(ScalarOp::sqrt, power)));
  }

  /// How many regions reduce, once products have taken on what they can.
  int64_t reductions(const std::vector<Value>& outputs, Precision precision) {
    compile(outputs, precision);
    absorb_moments(schedule);
    return std::ranges::count(schedule.regions, "reduce", &Region::kind);
  }
};

TEST_F(Norms, LayerNormNeedsNoKernelBeforeProducts) {
  const Value x = layer_norm(stream());
  EXPECT_EQ(reductions({relu(linear(x, 48)), linear(x, 16)}, Precision::fp16), 0);
}

TEST_F(Norms, RmsNormNeedsNoKernelInAnyPrecision) {
  EXPECT_EQ(reductions({linear(rms_norm(stream()), 16)}, Precision::fp32), 0);
  EXPECT_THAT(schedule.regions.back().after, ElementsAre(0));
}

TEST_F(Norms, HalfTypedGraphsGainToo) {
  const Value x = ir::cast(stream(), DType::f16);
  const Value normalised = ir::cast(layer_norm(ir::cast(x, DType::f32)), DType::f16);
  const Value w = ir::cast(weight({16, 64}), DType::f16);
  EXPECT_EQ(reductions({ir::matmul_transposed(normalised, w)}, Precision::fp16), 0);
}

TEST_F(Norms, SoDoHalfProductsOfAFloat32Stream) {
  const Value normalised = ir::cast(rms_norm(stream()), DType::f16);
  const Value w = ir::cast(weight({16, 64}), DType::f16);
  EXPECT_EQ(reductions({ir::matmul_transposed(normalised, w)}, Precision::fp16), 0);
}

TEST_F(Norms, AStreamThatIsStoredInFloat32IsNormalisedFirst) {
  const Value normalised = ir::cast(layer_norm(stream()), DType::f16);
  const Value w = ir::cast(weight({16, 64}), DType::f16);
  EXPECT_EQ(reductions({ir::matmul_transposed(normalised, w)}, Precision::tf32), 1);
}

TEST_F(Norms, StaysWhenSomethingElseReadsIt) {
  const Value x = layer_norm(stream());
  EXPECT_EQ(reductions({ir::mul(linear(x, 64), x)}, Precision::fp16), 1);
}

TEST_F(Norms, AResidualConnectionNormalisesAnew) {
  const Value x = layer_norm(stream());
  EXPECT_EQ(reductions({ir::add(linear(relu(linear(x, 96)), 64), x)}, Precision::fp16), 0);
  EXPECT_EQ(std::ranges::count(schedule.regions, "matmul", &Region::kind), 3);
  EXPECT_THAT(schedule.regions.back().after, Contains(schedule.regions.size() - 2));
}

TEST_F(Norms, CentresBeforeRoundingToTf32) {
  EXPECT_EQ(reductions({linear(layer_norm(ir::add(stream(), 100.0)), 16)}, Precision::tf32), 1);
}

TEST_F(Norms, ComesFirstForValuesThatHalfCannotHold) {
  const Value large = ir::mul(stream(), 1e6);
  EXPECT_EQ(reductions({linear(rms_norm(ir::mul(large, large)), 16)}, Precision::fp16), 1);
}

}  // namespace
}  // namespace quench::testing
