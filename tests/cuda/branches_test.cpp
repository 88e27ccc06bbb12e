#include "cuda/run/branches.h"

#include <gtest/gtest.h>

#include <set>

#include "support/dice.h"

namespace quench::cuda {
namespace {

std::vector<BranchStep> diamond(double microseconds) {
  return {{{}, 5}, {{0}, microseconds}, {{0}, microseconds}, {{1, 2}, 5}};
}

TEST(Branches, AChainStaysInOneBranch) {
  const Branches branches({{{}, 9}, {{0}, 9}, {{0, 1}, 9}}, 4);
  EXPECT_EQ(branches.count(), 1);
  EXPECT_EQ(branches[2].previous, 1);
  EXPECT_TRUE(branches[2].others.empty());
}

TEST(Branches, IndependentStepsRunSideBySide) {
  const Branches branches(diamond(10), 4);
  EXPECT_EQ(branches.count(), 2);
  EXPECT_FALSE(branches.finishes_before(1, 2));
  EXPECT_TRUE(branches.finishes_before(1, 3));
  EXPECT_TRUE(branches.finishes_before(2, 3));
}

TEST(Branches, StepsTooShortToPayForAnotherBranchDoNot) {
  EXPECT_EQ(Branches(diamond(1), 4).count(), 1);
}

TEST(Branches, FinishesBeforeIsJustWhatTheEdgesEnsureAndCoversEveryNeed) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    testing::Dice dice(seed);
    std::vector<BranchStep> steps(40);
    for (int i = 1; i < std::ssize(steps); ++i) {
      steps[i].microseconds = dice.between(1, 30);
      for (int k = dice.below(3); k > 0; --k) steps[i].after.push_back(dice.below(i));
    }
    const int most_branches = dice.between(1, 4);
    const Branches branches(steps, most_branches);
    EXPECT_LE(branches.count(), most_branches);

    std::vector<std::set<int>> ancestors(steps.size());
    for (int i = 0; i < std::ssize(steps); ++i) {
      std::vector<int> edges = branches[i].others;
      if (branches[i].previous >= 0) edges.push_back(branches[i].previous);
      for (const int from : edges) {
        ancestors[i].insert(from);
        ancestors[i].insert(ancestors[from].begin(), ancestors[from].end());
      }
      for (const int needed : steps[i].after) EXPECT_TRUE(ancestors[i].contains(needed));
      for (int j = 0; j < i; ++j)
        EXPECT_EQ(branches.finishes_before(j, i), ancestors[i].contains(j));
    }
  }
}

}  // namespace
}  // namespace quench::cuda
