#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

/// As an NCHW output of a 1x1 convolution. `keep` gives the outputs that are cut from it.
Sample feature_map(int64_t channels, DType dtype, void (*keep)(Value) = output) {
  return {fmt::format("{} channels", channels),
          [=](Graph& graph) {
            const Value x = ir::apply(ScalarOp::tanh, input(graph, DType::f32, {2, 1800, 16}));
            const Value y = ir::add(ir::matmul(x, weight(graph, {16, channels})), 0.25);
            keep(ir::cast(ir::transpose(y, {0, 2, 1}), dtype));
          },
          Precision::fp16, true};
}

void output_each_image(Value both) {
  for (const int image : {0, 1}) output(ir::slice(both, 0, image, 1));
}

TEST(TransposedOutputs, OfFloatsAreWrittenByTheProduct) {
  for (const Sample& sample : {feature_map(40, DType::f32), feature_map(43, DType::f32),
                               feature_map(80, DType::f32, output_each_image)}) {
    const Schedule schedule = schedule_of(sample);
    EXPECT_EQ(schedule.regions.back().kind, "matmul") << to_string(schedule);
  }
}

TEST(TransposedOutputs, OfHalvesWouldNotFillItsSectors) {
  EXPECT_EQ(schedule_of(feature_map(40, DType::f16)).regions.back().kind, "pointwise");
}

TEST(TransposedOutputs, MatchTheReferenceWithEveryTactic) {
  const std::vector<Sample> samples = {feature_map(43, DType::f32),
                                       feature_map(24, DType::f32, output_each_image)};
  expect_right_on_shim(samples, tiny_gpu);
  expect_right_on_shim({samples[0]}, turing);
}

}  // namespace
}  // namespace quench::testing
