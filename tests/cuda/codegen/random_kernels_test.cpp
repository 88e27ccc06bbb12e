#include <gtest/gtest.h>

#include "cuda/codegen/samples.h"
#include "support/compare.h"

namespace quench::testing {
namespace {

std::vector<Sample> random_graphs(int64_t first_seed) {
  return random_samples(setting("QUENCH_TEST_SEED", first_seed),
                        static_cast<int>(setting("QUENCH_TEST_GRAPHS", 15)));
}

TEST(RandomKernels, MatchTheReference) { expect_right_on_shim(random_graphs(0)); }

TEST(RandomKernels, OneWithAnIntegerScanThatNothingReads) {
  expect_right_on_shim(random_samples(15277, 1));
}

TEST(RandomKernels, MatchTheReferenceOnAFullChip) {
  expect_right_on_shim(random_graphs(1000), tiny_gpu);
}

}  // namespace
}  // namespace quench::testing
