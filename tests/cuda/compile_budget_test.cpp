#include "cuda/tune/compile_budget.h"

#include <gmock/gmock.h>

namespace quench::cuda {
namespace {

using ::testing::ElementsAre;

TEST(CompileBudget, GoesWhereTheTimeIs) {
  const std::vector<Bid> bids = {{1, {1, 1, 1}}, {100, {1, 1, 1}}, {10, {1, 1, 1}}};
  EXPECT_THAT(share_budget(bids, 4), ElementsAre(0, 3, 1));
  EXPECT_THAT(share_budget(bids, compile_budget(5)), ElementsAre(3, 3, 3));
}

TEST(CompileBudget, EqualRegionsShareItEvenly) {
  EXPECT_THAT(share_budget({{5, {1, 1, 1}}, {5, {1, 1, 1}}}, 4), ElementsAre(2, 2));
}

TEST(CompileBudget, KernelsThatAreCompiledAlreadyNeedNone) {
  EXPECT_THAT(share_budget({{1, {0, 0, 1}}, {100, {1}}}, -3), ElementsAre(2, 0));
}

}  // namespace
}  // namespace quench::cuda
