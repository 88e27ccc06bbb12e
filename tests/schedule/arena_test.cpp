#include "schedule/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace quench {
namespace {

std::vector<Allocation> random_allocations(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Allocation> allocations;
  for (int step = 0; step < count; ++step) {
    const int life = static_cast<int>(1 + random() % (random() % 16 == 0 ? 200 : 4));
    allocations.push_back({random() % (size_t{1} << (8 + random() % 14)), {step, step + life}});
  }
  return allocations;
}

bool all_finish_before(const Allocation& a, const Allocation& b, const FinishesBefore& order) {
  return std::ranges::all_of(a.steps, [&](int earlier) {
    return std::ranges::all_of(b.steps, [&](int later) { return order(earlier, later); });
  });
}

void expect_sound(const std::vector<Allocation>& allocations, const ArenaPlan& plan,
                  const FinishesBefore& order) {
  for (size_t i = 0; i < allocations.size(); ++i) {
    const size_t end = plan.offsets[i] + allocations[i].bytes;
    ASSERT_EQ(plan.offsets[i] % 256, 0);
    ASSERT_LE(end, plan.bytes);
    for (size_t j = 0; j < i; ++j) {
      const size_t other_end = plan.offsets[j] + allocations[j].bytes;
      if (std::max(plan.offsets[i], plan.offsets[j]) >= std::min(end, other_end)) continue;
      ASSERT_TRUE(all_finish_before(allocations[j], allocations[i], order)) << j << " and " << i;
    }
  }
}

TEST(Arena, AChainNeedsTwoBuffers) {
  std::vector<Allocation> chain(50);
  for (int step = 0; step < 50; ++step) chain[step] = {1000, {step, step + 1}};
  EXPECT_EQ(plan_arena(chain).bytes, 2048);
}

TEST(Arena, SmallBuffersShareThePlaceOfALargeOne) {
  EXPECT_EQ(plan_arena({{1024, {0, 1}}, {512, {2, 3}}, {512, {2, 4}}, {0, {0}}}).bytes, 1024);
}

TEST(Arena, StaysNearThePeakOfLiveBytes) {
  const auto allocations = random_allocations(10000, 1);
  const ArenaPlan plan = plan_arena(allocations);
  expect_sound(allocations, plan, std::less{});

  std::vector<size_t> live(allocations.size() + 200);
  for (const auto& [bytes, steps] : allocations) {
    for (int step = steps.front(); step <= steps.back(); ++step) live[step] += bytes;
  }
  EXPECT_LE(plan.bytes, std::ranges::max(live) * 5 / 4);
}

TEST(Arena, BranchesThatRunSideBySideShareNothing) {
  // Three branches, which join every 30 steps.
  const FinishesBefore order = [](int earlier, int later) {
    return earlier < later && (earlier % 3 == later % 3 || earlier / 30 < later / 30);
  };
  const auto allocations = random_allocations(1000, 2);
  expect_sound(allocations, plan_arena(allocations, order), order);
}

}  // namespace
}  // namespace quench
