#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string likeliest_source(const Sample& sample) {
  return tactics_of(sample).at(0).kernels.at(0).source;
}

TEST(LoopTactics, PointwiseKernelsMatchTheReference) {
  expect_right_on_shim(pointwise_samples());
  expect_right_on_shim(pointwise_samples(), tiny_gpu);
}

TEST(LoopTactics, ReductionsMatchTheReference) {
  expect_right_on_shim(reduction_samples());
  expect_right_on_shim(reduction_samples(), tiny_gpu);
}

TEST(LoopTactics, ScalarOperationsMatchTheReferenceAtTheirExtremes) {
  expect_right_on_shim(scalar_samples());
}

TEST(LoopTactics, LayerNormReadsEachElementOnceAndItsWeightsBeforeTheWait) {
  const std::string source = likeliest_source(layer_norm_sample(DType::f16, 128, 1024));
  EXPECT_EQ(occurrences(source, "Vector<f16, 8>"), 2);
  EXPECT_THAT(source, Not(HasSubstr("for (")));
  EXPECT_LT(source.rfind("Vector<float, 4>"), source.rfind("wait_for_inputs"));
  EXPECT_GT(source.find("Vector<f16, 8>"), source.rfind("wait_for_inputs"));
}

TEST(LoopTactics, TranspositionMovesVectorsBothWays) {
  const std::string source = likeliest_source(transpose_sample(64, 1 << 14));
  EXPECT_THAT(source, HasSubstr("load<4>"));
  EXPECT_THAT(source, HasSubstr("pack<f16, 8>"));
  EXPECT_THAT(source, Not(HasSubstr("load<1>")));
}

TEST(LoopTactics, NeighbouringWindowsShareTheirLoads) {
  // In one line of their windows, four neighbours have 7 + 3 inputs rather than 4 x 7.
  const std::string source = likeliest_source(pooling_sample(7, 128, 128));
  EXPECT_EQ(occurrences(source, "Vector<f16, 8>"), 10);
}

TEST(OrderingTactics, ScansAndSortsMatchTheReference) { expect_right_on_shim(ordering_samples()); }

}  // namespace
}  // namespace quench::testing
