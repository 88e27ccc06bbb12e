#include "cuda/run/cache_hints.h"

#include <gtest/gtest.h>

namespace quench::cuda {
namespace {

constexpr size_t mebibyte = 1 << 20;
constexpr size_t cache = 48 * mebibyte;

StepTraffic product_with(DeviceRange weights, double microseconds = 4) {
  return {{}, {weights}, weights.bytes, microseconds, 132};
}

std::vector<Hints> prefetches_of(const std::vector<StepTraffic>& steps) {
  std::vector<Hints> hints(steps.size());
  plan_prefetches(steps, {.l2_bytes = cache}, hints);
  return hints;
}

TEST(CacheHints, DirectionsAlternateAlongLargeBuffers) {
  const auto over = [](std::vector<int> buffers, bool is_reversible = true) {
    return StepTraffic{.large_buffers = std::move(buffers), .is_reversible = is_reversible};
  };
  const std::vector steps = {over({0}),    over({0, 1}),        over({}),
                             over({1, 2}), over({2, 3}, false), over({3})};
  std::vector<Hints> hints(steps.size());
  choose_directions(steps, hints);
  std::string directions;
  for (const Hints& hint : hints) directions += hint.backwards != 0 ? '<' : '>';
  EXPECT_EQ(directions, "><>>><");
}

TEST(CacheHints, AStepFetchesTheWeightsThatFollowItsOwn) {
  const auto hints = prefetches_of({product_with({0, mebibyte}), product_with({mebibyte, mebibyte}),
                                    product_with({2 * mebibyte, mebibyte})});
  EXPECT_EQ(hints[0].later_weights, mebibyte);
  EXPECT_EQ(hints[0].bytes, 2 * mebibyte);
  EXPECT_EQ(hints[1].bytes + hints[2].bytes, 0);
}

TEST(CacheHints, NothingBetweenWeightsIsFetched) {
  const auto hints = prefetches_of({product_with({0, 256}), product_with({8 * mebibyte, 1024}),
                                    product_with({4 * mebibyte, 512})});
  EXPECT_EQ(hints[0].bytes, 1024);
  EXPECT_EQ(hints[1].later_weights, 4 * mebibyte);
  EXPECT_EQ(hints[1].bytes, 512);
}

TEST(CacheHints, LargeWeightsAreSharedAmongSteps) {
  const StepTraffic idle = {.microseconds = 1, .blocks = 132};
  const auto hints = prefetches_of({idle, idle, product_with({0, 40 * mebibyte})});
  EXPECT_GT(hints[0].bytes, mebibyte);
  EXPECT_EQ(hints[1].later_weights, hints[0].bytes);
  EXPECT_LT(hints[0].bytes + hints[1].bytes, 8 * mebibyte);
}

TEST(CacheHints, NothingIsFetchedOnlyToBeEvicted) {
  const StepTraffic heavy = {.bytes = 2 * cache, .microseconds = 100, .blocks = 132};
  EXPECT_EQ(prefetches_of({heavy, product_with({0, mebibyte})})[0].bytes, 0);
}

}  // namespace
}  // namespace quench::cuda
