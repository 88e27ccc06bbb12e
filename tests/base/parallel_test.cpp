#include "base/parallel.h"

#include <atomic>
#include <cstdlib>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/expect_error.h"

namespace quench {
namespace {

int64_t sum_below(int64_t count) {
  std::vector<int64_t> by_worker(thread_count());
  parallel_for(count, [&](int64_t item, int worker) { by_worker.at(worker) += item; });
  int64_t sum = 0;
  for (const int64_t part : by_worker) sum += part;
  return sum;
}

TEST(ParallelFor, RunsEachItemOnceForManyCallersAtATime) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([] {
      for (int64_t count = 0; count < 500; ++count) {
        ASSERT_EQ(sum_below(count), count * (count - 1) / 2);
      }
    });
  }
}

TEST(ParallelFor, OthersTakeOverTheShareOfAThreadThatIsHeldUp) {
  if (thread_count() == 1) GTEST_SKIP() << "there is one thread";
  std::atomic<int> done = 0;
  parallel_for(1000, [&](int64_t item, int) {
    while (item == 0 && done < 999) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 1000);
}

TEST(ParallelFor, Nests) {
  std::atomic<int64_t> total = 0;
  parallel_for(20, [&](int64_t, int) { total += sum_below(100); });
  EXPECT_EQ(total, 20 * 4950);
}

TEST(ParallelFor, RethrowsAndGoesOnWorking) {
  const auto work = [](int64_t item, int) {
    if (item == 77) fail("item {} failed", item);
  };
  EXPECT_ERROR(parallel_for(100, work), "item 77 failed");
  EXPECT_EQ(sum_below(100), 4950);
}

TEST(ParallelFor, WorksInAForkedChild) {
  ASSERT_EQ(sum_below(100), 4950);
  EXPECT_EXIT(std::_Exit(sum_below(100) == 4950 ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace quench
