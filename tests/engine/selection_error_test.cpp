#include "engine/accuracy/selection_error.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

namespace quench {
namespace {

double error_of_top(const std::vector<float>& scores, const Dims& indices) {
  return top_k_error(Tensor::of_floats({std::ssize(scores)}, scores), -1, true,
                     Tensor::of_integers({std::ssize(indices)}, indices));
}

TEST(TopKError, IsSmallOnlyForNearTies) {
  const std::vector<float> scores = {0.9F, 0.1F, 0.9001F, 0.5F, 0.5001F, -INFINITY};
  EXPECT_EQ(error_of_top(scores, {2, 0, 4}), 0);
  EXPECT_LT(error_of_top(scores, {0, 2, 3}), 1e-3);
  EXPECT_GT(error_of_top(scores, {4, 0, 2}), 0.1);
  EXPECT_GT(error_of_top(scores, {2, 0, 1}), 0.1);
  for (const int64_t last : {0, 5, 6, -1}) EXPECT_EQ(error_of_top(scores, {2, 0, last}), INFINITY);
}

TEST(TopKError, ALargeOffsetExcusesAnotherOrderButNoOtherElements) {
  const std::vector<float> scores = {1003, 1002, 1001, 1000};
  EXPECT_LT(error_of_top(scores, {1, 0}), 2e-3);
  EXPECT_GT(error_of_top(scores, {2, 3}), 0.1);
}

TEST(TopKError, OneWrongChoiceDoesNotHideAmongManyRightOnes) {
  std::vector<float> scores(10000, 1);
  scores.push_back(0.8F);
  Dims indices(10000);
  std::iota(indices.begin(), indices.end(), 1);
  EXPECT_GT(error_of_top(scores, indices), 0.03);
}

TEST(TopKError, IntegersNeverNearlyTie) {
  const Tensor scores = Tensor::of_integers({3}, {1000000, 1000001, 0});
  EXPECT_EQ(top_k_error(scores, 0, true, Tensor::of_integers({1}, {1})), 0);
  EXPECT_EQ(top_k_error(scores, 0, true, Tensor::of_integers({1}, {0})), INFINITY);
}

/// Boxes 0 and 1 overlap and nearly tie, 2 and 3 stand alone, and 3 barely passes the threshold.
double error_of_keeping(const Dims& kept, double most = 10) {
  Dims rows;
  for (const int64_t box : kept) rows.insert(rows.end(), {0, 0, box});
  return suppression_error({.boxes = Tensor::of_floats({1, 4, 4}, {0, 0, 10, 10, 0, 1, 10, 11, 20,
                                                                   20, 30, 30, 40, 40, 50, 50}),
                            .scores = Tensor::of_floats({1, 1, 4}, {0.9001F, 0.9F, 0.7F, 0.2501F}),
                            .most_per_class = most,
                            .iou_threshold = 0.5,
                            .score_threshold = 0.25},
                           Tensor::of_integers({std::ssize(kept), 3}, rows));
}

TEST(SuppressionError, IsSmallOnlyForNearTies) {
  EXPECT_EQ(error_of_keeping({0, 2, 3}), 0);
  EXPECT_EQ(error_of_keeping({0}, 1), 0);
  EXPECT_LT(error_of_keeping({1, 2}), 1e-3);
  for (const Dims& wrong : {Dims{0, 1, 2, 3}, Dims{0, 3}, Dims{2, 0, 3}, Dims{}, Dims{0, 0, 2}}) {
    EXPECT_GT(error_of_keeping(wrong), 0.1);
  }
  EXPECT_GT(error_of_keeping({2}, 1), 0.1);
  EXPECT_EQ(error_of_keeping({0, 2}, 1), INFINITY);
}

}  // namespace
}  // namespace quench
