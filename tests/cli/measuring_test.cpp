#include <gmock/gmock.h>

#include "base/expect_error.h"
#include "cli/bench/sweep.h"
#include "cli/profile/documents.h"

namespace quench::cli {
namespace {

using testing::ElementsAre;

TEST(Timeline, BranchesOverlapAndTheirJoinWaitsForTheLonger) {
  const std::vector<Step> steps = {{.milliseconds = 1},
                                   {.milliseconds = 2, .after = {0}},
                                   {.milliseconds = 5, .lane = 1, .after = {0}},
                                   {.milliseconds = 1},
                                   {.milliseconds = 1, .after = {1, 2}}};
  EXPECT_THAT(start_times(steps), ElementsAre(0, 1, 1, 3, 6));
}

TEST(Roofline, HoldsAStepToTheRateOfItsOwnPrecision) {
  const Roofline roofline = {1e9, {{"fp16", 4e12}, {"tf32", 2e12}}};
  const Step step = {.precision = "tf32", .operations = 6e9, .bytes = 5e6};
  EXPECT_DOUBLE_EQ(roofline.compute_milliseconds(step), 3);
  EXPECT_DOUBLE_EQ(roofline.memory_milliseconds(step), 5);
  EXPECT_EQ(roofline.compute_milliseconds({.precision = "i64", .bytes = 8}), 0);
}

TEST(Sweep, ABatchSizeGoesToEachDynamicFirstAxis) {
  const Shapes declared = {{"ids", {-1, -1}}, {"image", {-1, 3}}, {"table", {4, -1}}, {"t", {}}};
  EXPECT_THAT(at_batch_sizes({{{"ids", {9, 16}}}}, declared, {1, 8, 1}),
              ElementsAre(Shapes{{"ids", {1, 16}}, {"image", {1, 3}}},
                          Shapes{{"ids", {8, 16}}, {"image", {8, 3}}}));
  EXPECT_ERROR(at_batch_sizes({{}}, declared, {1}), "\"ids\" has dynamic axes besides the first");
  EXPECT_ERROR(at_batch_sizes({{}}, {{"x", {1, 3}}}, {2}), "first axis is dynamic");
}

}  // namespace
}  // namespace quench::cli
