#include "ir/reference.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "base/expect_error.h"
#include "ir/builder.h"
#include "ir/text.h"
#include "ir/verify.h"

namespace quench {
namespace {

using Numbers = std::vector<double>;
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr int64_t least = std::numeric_limits<int64_t>::min();

int64_t on_integers(ScalarOp op, DType dtype, int64_t a, int64_t b) {
  const std::vector<Scalar> operands = {a, b};
  return to_integer(apply_scalar(op, dtype, is_comparison(op) ? DType::boolean : dtype, operands));
}

Scalar cast_one(Scalar value, DType from, DType to) {
  return apply_scalar(ScalarOp::cast, from, to, {&value, 1});
}

TEST(ScalarOps, IntegersWrapAndNeverTrap) {
  EXPECT_EQ(on_integers(ScalarOp::add, DType::i8, 127, 1), -128);
  EXPECT_EQ(on_integers(ScalarOp::sub, DType::u8, 0, 1), 255);
  EXPECT_EQ(on_integers(ScalarOp::div, DType::i32, -7, 2), -3);
  EXPECT_EQ(on_integers(ScalarOp::rem, DType::i32, -7, 2), -1);
  EXPECT_EQ(on_integers(ScalarOp::div, DType::i32, 7, 0), 0);
  EXPECT_EQ(on_integers(ScalarOp::div, DType::i64, least, -1), least);
  EXPECT_EQ(on_integers(ScalarOp::shift_left, DType::u16, 1, 16), 0);
  EXPECT_EQ(on_integers(ScalarOp::pow, DType::i32, -1, -3), -1);
  EXPECT_EQ(on_integers(ScalarOp::less, DType::u64, 1, -1), 1);
}

TEST(ScalarOps, CastsRoundTruncateAndSaturate) {
  EXPECT_EQ(cast_one(2049.0, DType::f32, DType::f16), Scalar(2048.0));
  EXPECT_EQ(cast_one(-2.9, DType::f64, DType::i32), Scalar(int64_t{-2}));
  EXPECT_EQ(cast_one(-1e30, DType::f64, DType::i64), Scalar(least));
  EXPECT_EQ(cast_one(not_a_number, DType::f32, DType::i32), Scalar(int64_t{0}));
  EXPECT_EQ(cast_one(0.5, DType::f32, DType::boolean), Scalar(int64_t{1}));
  EXPECT_EQ(cast_one(int64_t{-1}, DType::u64, DType::f64), Scalar(0x1p64));
}

class Reference : public testing::Test {
 protected:
  Value input(const Dims& dims, const std::vector<float>& values) {
    inputs_.push_back(Tensor::of_floats(dims, values));
    return graph_.add_input("x", DType::f32, to_shape(dims));
  }

  Numbers result(Value value) {
    graph_.outputs = {{"y", value}};
    verify(graph_);
    const Tensor tensor = evaluate_graph(graph_, inputs_).at(0);
    Numbers numbers;
    for (int64_t i = 0; i < tensor.size(); ++i) numbers.push_back(to_double(tensor.get(i)));
    return numbers;
  }

  Graph graph_;
  std::vector<Tensor> inputs_;
};

TEST_F(Reference, ViewsMoveAndFillElements) {
  const Value x = input({2, 3}, {1, 2, 3, 4, 5, 6});
  EXPECT_EQ(result(ir::reshape(ir::transpose(x, {1, 0}), {6})), Numbers({1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(result(ir::pad(x, {0, 1}, {0, -1}, 9.0)), Numbers({9, 1, 2, 9, 4, 5}));
}

TEST_F(Reference, GathersAndScattersClampTheirPositions) {
  const Value x = input({3}, {10, 20, 30});
  const Value at = ir::cast(input({3}, {-5, 7, 2}), DType::i64);
  const Index index = {Expr::variable(1, 3)};
  EXPECT_EQ(result(ir::gather(x, {3}, index, {at}, {3})), Numbers({10, 30, 30}));
  EXPECT_EQ(result(ir::scatter(x, x, index, {at}, {3}, ReduceOp::sum)), Numbers({20, 20, 80}));
}

TEST_F(Reference, SumsAccumulateInDouble) {
  const Value x = input({3}, {1e8F, 1, -1e8F});
  EXPECT_EQ(result(ir::reduce(ReduceOp::sum, x, {0}, false)), Numbers({1}));
  EXPECT_EQ(result(ir::scan(ReduceOp::sum, x, 0)).back(), 1);
}

TEST_F(Reference, NaNIsTheGreatestValueAndSortingIsStable) {
  const Value x = input({4}, {2, NAN, 1, 2});
  EXPECT_EQ(result(ir::argsort(x, 0, false)), Numbers({2, 0, 3, 1}));
  EXPECT_EQ(result(ir::argsort(x, 0, true)), Numbers({1, 0, 3, 2}));
  EXPECT_TRUE(std::isnan(result(ir::reduce(ReduceOp::min, x, {0}, false))[0]));
}

TEST_F(Reference, ConvolutionsPadStrideAndGroup) {
  const Value x = input({1, 3, 2}, {1, 10, 2, 20, 3, 30});
  const Value w = input({2, 2, 1}, {1, 2, 3, 4});
  EXPECT_EQ(result(ir::conv(x, w, ir::Window{{2}, {1}, {1}, {0}}, 2)), Numbers({2, 40, 8, 180}));
}

TEST_F(Reference, AttentionGivesZerosToAQueryThatSeesNothing) {
  const Value ones = input({2, 1}, {1, 1});
  const Value bias = input({2, 2}, {0, 0, -infinity, -infinity});
  const Value scale = ir::scalar(graph_, DType::f32, 1.0);
  EXPECT_EQ(result(ir::attention(ones, ones, input({2, 1}, {2, 4}), scale, bias)), Numbers({3, 0}));
}

TEST_F(Reference, SymbolsComeFromTheInputs) {
  const Expr size = graph_.add_symbol({1, 100}, 8);
  graph_.add_input("x", DType::f32, {size});
  graph_.require_at_least(size, 2, "two are needed");
  const Value doubled = ir::sizes(graph_, {size * 2}, {});
  inputs_ = {Tensor::of_floats({3}, {0, 0, 0})};
  EXPECT_EQ(result(doubled), Numbers({6}));
  inputs_ = {Tensor::of_floats({1}, {0})};
  EXPECT_ERROR(result(doubled), "two are needed");
}

TEST_F(Reference, TheVerifierShowsABadNodeAndItsOrigin) {
  const Value x = input({2}, {1, 2});
  graph_.origin = std::make_shared<Origin>(Origin{"two\nlines", "Add", "sum"});
  const Value bad = graph_.intern(op::Pointwise{ScalarOp::add}, DType::f32, {3}, {x, x});
  EXPECT_EQ(to_string(bad), "%1: f32[3] = add %0 %0  # \"Add\" \"two?lines\"");
  EXPECT_ERROR(result(bad), "matching shapes");
}

}  // namespace
}  // namespace quench
