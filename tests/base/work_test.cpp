#include "base/work.h"

#include "base/error.h"
#include "base/expect_error.h"
#include "base/parallel.h"

namespace quench {
namespace {

/// As the importer does, when it tries one way and then another.
void work_on_despite_errors() {
  while (true) {
    try {
      count_work(10);
    } catch (const Error&) {
      ADD_FAILURE() << "the end of the work looked like an error to recover from";
      return;
    }
  }
}

TEST(Work, EndsAtItsLimit) {
  EXPECT_TRUE(finishes_within(10, [] { count_work(10); }));
  EXPECT_FALSE(finishes_within(10, [] { count_work(11); }));
  EXPECT_FALSE(finishes_within(1000, work_on_despite_errors));
  EXPECT_NO_THROW(count_work(INT32_MAX));
}

TEST(Work, WhatThePollThrowsReachesTheCaller) {
  const auto cancel = [] { fail("cancelled"); };
  EXPECT_ERROR(run_interruptibly(cancel, work_on_despite_errors), "cancelled");
  EXPECT_ERROR(run_interruptibly(cancel, [] { parallel_for(INT64_MAX / 2, [](int64_t, int) {}); }),
               "cancelled");
}

}  // namespace
}  // namespace quench
