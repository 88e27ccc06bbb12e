#include "base/side_job.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/work.h"

namespace quench {
namespace {

TEST(SideJob, RunsOnceWhetherOrNotItWasStarted) {
  for (const int starts : {0, 1, 2}) {
    int runs = 0;
    SideJob job([&] { ++runs; });
    for (int i = 0; i < starts; ++i) job.start();
    job.finish();
    EXPECT_EQ(runs, 1);
  }
}

TEST(SideJob, ItsErrorReachesWhoeverWaits) {
  SideJob job([] { fail("no luck"); });
  job.start();
  EXPECT_THROW(job.finish(), Error);
}

TEST(SideJob, EndlessWorkEndsWithItsOwnersInterruption) {
  const auto wait_for_ever = [] {
    SideJob job([] {
      while (true) count_work(1);
    });
    job.start();
    job.finish();
  };
  EXPECT_THROW(run_interruptibly([] { fail("stop"); }, wait_for_ever), Error);
}

}  // namespace
}  // namespace quench
