#include "shape/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <random>

#include "shape/shape.h"

namespace quench {
namespace {

const Expr batch = Expr::symbol(0, {1, 32}, 8);
const Expr length = Expr::symbol(1, {1, 1 << 30}, 100);

TEST(Expr, ArithmeticHasOneSpelling) {
  EXPECT_EQ((batch + 1) * (batch - 1), batch * batch - 1);
  EXPECT_EQ(floor_div(batch * length * 768, length * 64), batch * 12);
  EXPECT_EQ(floor_div(floor_div(length + 1, 2) + 1, 2), floor_div(length + 3, 4));
  EXPECT_EQ(min(length, std::numeric_limits<int64_t>::max()), length);
  EXPECT_EQ(Expr::symbol(0, {5, 5}, 5), 5);
}

TEST(Expr, ProvesWhatFollowsFromRanges) {
  EXPECT_TRUE(provably_nonnegative(batch * length - length));
  EXPECT_TRUE(provably_nonnegative(ceil_div(length, 8) * 8 - length));
  EXPECT_TRUE(provably_nonnegative(length - min(length, 512)));
  EXPECT_TRUE(provably_less(floor_div(Expr::variable(0, batch * length), length), batch));
  EXPECT_FALSE(provably_nonnegative(length - batch));
}

TEST(Shape, UnflattenUndoesFlatten) {
  for (const Shape& shape : {Shape{batch, length, 12, 64}, Shape{3, 1, 5, 8},
                             Shape{batch, length + 1, 7}, Shape{ceil_div(length, 2), batch, 4}}) {
    const Index index = variables_over(shape);
    EXPECT_EQ(unflatten(flatten(index, shape), shape), index) << to_string(shape);
    const Expr position = Expr::variable(0, product(shape));
    EXPECT_EQ(flatten(unflatten(position, shape), shape), position) << to_string(shape);
  }
}

TEST(Shape, LanesComeOutOfDivisions) {
  const Expr lane = Expr::variable(1, 8);
  const Expr position = Expr::variable(0, batch * length * 8) * 8 + lane;
  EXPECT_EQ(stride_of(mod(position, 64), 1), Expr(1));
  EXPECT_EQ(stride_of(floor_div(position, length * 64), 1), Expr(0));
}

TEST(Shape, DigitsMakeAnAddressLinear) {
  const Shape shape = {batch, length * 16};
  const Index index = variables_over(shape);
  const Expr address = floor_div(index[1], length) + 16 * mod(index[1], length);
  EXPECT_EQ(split_into_digits(shape, {address}).sizes, (Shape{batch, 16, length}));
}

/// An expression beside the values that it must have at some sample points.
struct Sampled {
  Expr expr;
  std::array<int64_t, 24> values{};
};

int64_t plain(int op, int64_t a, int64_t b) {
  const int64_t remainder = op == 3 || op == 4 ? (a % b + b) % b : 0;
  const std::array results = {
      a + b,     a - b,          a * b,         op == 3 ? (a - remainder) / b : 0,
      remainder, std::min(a, b), std::max(a, b)};
  return results.at(op);
}

Expr symbolic(int op, const Expr& a, const Expr& b) {
  if (op == 3) return floor_div(a, b);
  if (op == 4) return mod(a, b);
  if (op >= 5) return op == 5 ? min(a, b) : max(a, b);
  return op == 2 ? a * b : a + b * (op == 0 ? 1 : -1);
}

TEST(Expr, SimplifyingKeepsEveryValue) {
  std::mt19937 random(1);
  const auto below = [&](size_t count) { return static_cast<int64_t>(random() % count); };
  const Expr s0 = Expr::symbol(0, {1, 6}, 3);
  const Expr s1 = Expr::symbol(1, {2, 9}, 4);
  const Shape extents = {s0 * s1 * 4, s1, 8};
  std::vector<std::array<int64_t, 2>> symbols;
  std::vector<std::array<int64_t, 3>> variables;
  for (size_t point = 0; point < Sampled{}.values.size(); ++point) {
    symbols.push_back({1 + below(6), 2 + below(8)});
    const Dims sizes = evaluate(extents, symbols.back());
    variables.push_back({below(sizes[0]), below(sizes[1]), below(sizes[2])});
  }
  const auto sample = [&](const Expr& expr) {
    Sampled sampled{expr};
    for (size_t i = 0; i < symbols.size(); ++i) {
      sampled.values[i] = expr.evaluate(symbols[i], variables[i]);
    }
    return sampled;
  };
  const Shape divisors = {2, 3, 4, 8, 12, s0, s1, s1 * 4, s0 * s1, s1 + 1};

  for (int trial = 0; trial < 1500; ++trial) {
    std::vector<Sampled> pool = {sample(s0), sample(s1), sample(below(9) - 3)};
    for (const Expr& variable : variables_over(extents)) pool.push_back(sample(variable));
    for (int step = 0; step < 8; ++step) {
      const int op = static_cast<int>(below(7));
      const Sampled a = below(2) == 0 ? pool.back() : pool[below(pool.size())];
      const Sampled b =
          op >= 2 && op <= 4 ? sample(divisors[below(divisors.size())]) : pool[below(pool.size())];
      const Sampled got = sample(join_digits(symbolic(op, a.expr, b.expr)));
      const bool proved = provably_nonnegative(got.expr);
      for (size_t i = 0; i < symbols.size(); ++i) {
        const int64_t want = plain(op, a.values[i], b.values[i]);
        ASSERT_EQ(got.values[i], want) << fmt::format("{}: {}, {}", op, a.expr, b.expr);
        ASSERT_TRUE(got.expr.range().min <= want && want <= got.expr.range().max);
        ASSERT_TRUE(want >= 0 || !proved) << to_string(got.expr);
      }
      pool.push_back(got);
    }
  }
}

}  // namespace
}  // namespace quench
