#include "ir/builder.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace quench::ir {
namespace {

class Builder : public ::testing::Test {
 protected:
  Graph graph;
  Expr length = graph.add_symbol({1, 1000}, 100);
};

TEST_F(Builder, ViewsThatCancelLeaveNothing) {
  const Value x = graph.add_input("x", DType::f32, {2, length, 64});
  const Value heads = transpose(reshape(x, {2, length, 4, 16}), {0, 2, 1, 3});
  EXPECT_EQ(reshape(transpose(heads, {0, 2, 1, 3}), x->shape), x);
  EXPECT_EQ(slice(concat({x, mul(x, 2.0)}, 2), 2, 0, 64), x);
}

TEST_F(Builder, ARollIsAView) {
  const Value x = graph.add_input("x", DType::f32, {length, 8});
  EXPECT_TRUE(concat({slice(x, 1, 3, 5), slice(x, 1, 0, 3)}, 1)->is<op::Reindex>());
}

TEST_F(Builder, SizeArithmeticBecomesExpressions) {
  const Value shape = sizes(graph, {length, 12}, {2});
  const Value scaled = apply(ScalarOp::floor, mul(cast(shape, DType::f32), 0.5));
  EXPECT_EQ(known_sizes(cast(scaled, DType::i64)), (Shape{floor_div(length, 2), 6}));
  EXPECT_EQ(known_sizes(select(equal(shape, -1), 1, shape)), (Shape{length, 12}));
  EXPECT_EQ(known_sizes(reduce(ReduceOp::product, shape, {0}, false)), Shape{length * 12});
}

TEST_F(Builder, WorkOnBroadcastsIsDoneBeforeThem) {
  const Value mask = graph.add_input("mask", DType::f32, {length});
  const Value scaled = mul(broadcast_to(mask, {length, length}), -1e10);
  EXPECT_EQ(scaled->operands[0]->size(), length);
}

TEST_F(Builder, AnUndecidedBroadcastIsAssumedOrChecked) {
  const Expr other = graph.add_symbol({1, 1000}, 100);
  const Value a = graph.add_input("a", DType::f32, {length});
  const Value b = graph.add_input("b", DType::f32, {other});
  EXPECT_EQ(add(a, b)->shape[0].evaluate(Dims{1, 7}), 7);
  const auto all_hold = [&](const Dims& symbols) {
    return std::ranges::all_of(graph.requirements, [&](auto& r) { return r.holds(symbols); });
  };
  EXPECT_TRUE(all_hold({7, 1}));
  EXPECT_FALSE(all_hold({7, 6}));

  graph.may_assume = true;
  EXPECT_EQ(sub(a, b)->shape[0], length);
  EXPECT_TRUE(graph.requirements.back().assumed);
}

TEST_F(Builder, SizesThatCannotAgreeAreRefused) {
  const Value a = graph.add_input("a", DType::f32, {length, 80});
  const Value b = graph.add_input("b", DType::f32, {96, 64});
  EXPECT_THROW(matmul(a, b), Error);
  EXPECT_THROW(add(a, b), Error);
  EXPECT_THROW(reshape(b, {5, 7}), Error);
}

TEST_F(Builder, ATestThatAlwaysHoldsGivesAMaskNoAxis) {
  const Value keys = graph.add_input("keys", DType::boolean, {length});
  const Value queries = iota(graph, {length, 1}, Expr::variable(0, length));
  const auto axes_with = [&](int64_t first) {
    return varying_axes(apply(ScalarOp::bit_and, {less_equal(first, queries), keys}));
  };
  EXPECT_EQ(axes_with(0), (std::vector{false, true}));
  EXPECT_EQ(axes_with(1), (std::vector{true, true}));
}

TEST_F(Builder, AnAxisThatMayBeEmptyIsNoBroadcast) {
  // Both elements of the view are the input's first, which need not exist.
  const Expr size = graph.add_symbol({0, 1}, 1);
  const Value twice = reindex(graph.add_input("x", DType::f32, {size}), {size * 2},
                              {floor_div(Expr::variable(0, size * 2), 2)});
  EXPECT_EQ(varying_axes(twice), std::vector{true});
  EXPECT_EQ(apply(ScalarOp::exp, twice)->operands[0]->shape, Shape{size});

  const Value bias = broadcast_to(graph.add_input("bias", DType::f32, {8}), {size * 2, 8});
  EXPECT_EQ(varying_axes(bias), (std::vector{false, true}));
}

}  // namespace
}  // namespace quench::ir
