#include "cuda/libraries/matrices.h"

#include <gtest/gtest.h>

namespace quench::cuda {
namespace {

View dense(Dims dims) { return View::dense(0, DType::f16, std::move(dims)); }
View strided(Dims dims, Dims strides) {
  return {0, DType::f16, 0, std::move(dims), std::move(strides)};
}

TEST(Matrices, ABatchThatSharesItsWeightsJoinsTheRows) {
  const auto found = as_matrices(dense({2, 3, 5, 8}), strided({2, 3, 16, 8}, {0, 0, 8, 1}),
                                 {dense({2, 3, 5, 16})});
  ASSERT_TRUE(found);
  EXPECT_EQ(std::tie(found->batch, found->m, found->n, found->k), std::tuple(1, 30, 16, 8));
  EXPECT_EQ(found->a, (MatrixLayout{false, 8, 0}));
}

TEST(Matrices, BatchAxesMergeAndEitherAxisMayBeAdjacent) {
  const auto found = as_matrices(dense({2, 3, 5, 8}), strided({2, 3, 16, 8}, {384, 128, 1, 16}),
                                 {dense({2, 3, 5, 16})});
  ASSERT_TRUE(found);
  EXPECT_EQ(std::tie(found->batch, found->m), std::tuple(6, 5));
  EXPECT_EQ(found->b, (MatrixLayout{true, 16, 128}));
  EXPECT_EQ(found->result, (MatrixLayout{false, 16, 80}));
}

TEST(Matrices, ASingleRowHasAValidStride) {
  const auto found = as_matrices(dense({1, 8}), dense({16, 8}), {dense({1, 16})});
  ASSERT_TRUE(found);
  EXPECT_EQ(found->a.line_stride, 8);
  EXPECT_EQ(found->result.line_stride, 16);
}

TEST(Matrices, RefusesWhatBlasCannotAddress) {
  const View heads_inside_rows = strided({2, 3, 5, 8}, {120, 8, 24, 1});
  EXPECT_FALSE(as_matrices(heads_inside_rows, dense({2, 3, 16, 8}), {dense({2, 3, 5, 16})}));
  EXPECT_FALSE(as_matrices(strided({5, 8}, {16, 2}), dense({16, 8}), {dense({5, 16})}));
  const View same_for_each_row = strided({5, 16}, {0, 1});
  EXPECT_FALSE(as_matrices(dense({5, 8}), dense({16, 8}), {dense({5, 16}), {}, same_for_each_row}));
}

}  // namespace
}  // namespace quench::cuda
