// Products with more than one block along each of their axes.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "ir/builder.h"
#include "ir/query.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {
namespace {

constexpr double unbounded = std::numeric_limits<double>::infinity();

Value weight(Graph& graph, const Dims& dims) {
  return ir::constant(graph, Dice(7).tensor(DType::f32, dims, 0.125));
}

TEST(Products, MatMulWithBiasAtEveryRemainder) {
  for (const Precision precision : {Precision::fp32, Precision::fp16}) {
    Graph graph;
    const Value x = graph.add_input("x", DType::f32, {graph.add_symbol({0, 400}, 16), 530});
    const Value y = ir::add(ir::matmul(x, weight(graph, {530, 275})), weight(graph, {275}));
    graph.outputs = {{"y", ir::maximum(y, 0.0)}};
    EXPECT_TRUE(matches_reference(
        graph, cpu_runner(),
        {.precision = precision, .sizes = {{1}, {0}, {2}, {5}, {7}, {9}, {151}}}));
  }
}

TEST(Products, MatMulOfTwoInputsWithSharedAndTransposedOperands) {
  Graph graph;
  const Expr k = graph.add_symbol({0, 300}, 20);
  const Value a = graph.add_input("a", DType::f32, {2, 3, k, 31});
  const Value b = graph.add_input("b", DType::f32, {2, 1, k, graph.add_symbol({1, 90}, 9)});
  graph.outputs = {{"y", ir::matmul(ir::move_axis(a, 2, 3), b)}};
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.sizes = {{270, 67}, {1, 1}, {0, 4}}}));
}

TEST(Products, ResidualsAndBoundsAreAppliedOnceToFinishedSums) {
  for (const bool has_rest : {false, true}) {
    Graph graph;
    const Expr rows = graph.add_symbol({0, 400}, 16);
    const Value x = graph.add_input("x", DType::f32, {rows, 530});
    const Value skip = graph.add_input("skip", DType::f32, {rows, 304});
    const Value sums = ir::add(ir::matmul(x, weight(graph, {530, 304})), weight(graph, {304}));
    const Value y = ir::minimum(ir::maximum(ir::add(skip, sums), -0.5), 1.0);
    graph.outputs = {{"y", has_rest ? ir::add(y, skip) : y}};
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.sizes = {{1}, {0}, {13}, {151}}}));
  }
}

TEST(Products, AGateLeavesItsOtherUsersTheirValues) {
  for (int shown = 0; shown < 4; ++shown) {
    Graph graph;
    const Value sums =
        ir::matmul(graph.add_input("x", DType::f32, {13, 300}), weight(graph, {300, 75}));
    const Value ramp = ir::add(ir::mul(sums, 0.25), 0.5);
    const Value gate = ir::minimum(ir::maximum(ramp, 0.125), 0.75);
    graph.outputs = {{"y", ir::mul(sums, gate)}};
    if (shown < 3) graph.outputs.push_back({"z", std::array{sums, ramp, gate}[shown]});
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {}));
  }
}

TEST(Products, ARectifierPassesNaNOn) {
  Graph graph;
  const Value x = graph.add_input("x", DType::f32, {2, 2});
  graph.outputs = {{"y", ir::maximum(ir::matmul(x, weight(graph, {2, 16})), 0.0)}};
  const auto inputs = [](std::span<const int64_t> /*symbols*/) {
    return std::vector{Tensor::of_floats({2, 2}, {1, 2, std::nanf(""), 3})};
  };
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.inputs = inputs}));
}

TEST(Products, ConvolutionsStoreStraightToTheirResult) {
  const std::pair<int64_t, int64_t> cases[] = {{96, 1}, {96, 3}, {96, 96},
                                               {75, 1}, {75, 3}, {75, 75}};
  for (const auto& [channels, groups] : cases) {
    Graph graph;
    const Shape shape = {2, 13, 15, channels};
    const Value x = graph.add_input("x", DType::f32, shape);
    const ir::Window window{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
    const Value y = ir::conv(x, weight(graph, {channels, 3, 3, channels / groups}), window, groups);
    graph.outputs = {{"y", ir::maximum(ir::add(ir::add(y, weight(graph, {channels})), x), 0.0)}};
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
  }
}

struct ConvCase {
  Dims x;
  Dims w;
  int64_t groups = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 1;
};

TEST(Products, Convolutions) {
  const std::vector<ConvCase> cases = {
      {.x = {2, 33, 35, 3}, .w = {24, 7, 7, 3}, .stride = 2, .pad = 3},
      {.x = {1, 13, 14, 96}, .w = {40, 3, 3, 96}},
      {.x = {1, 4, 4, 300}, .w = {270, 3, 3, 300}},
      {.x = {1, 2, 1, 5}, .w = {4, 5, 5, 5}, .pad = 4},
      {.x = {2, 200, 24}, .w = {36, 5, 8}, .groups = 3, .dilation = 3, .pad = 6},
      {.x = {1, 6, 7, 8, 10}, .w = {9, 3, 3, 3, 10}},
      {.x = {2, 12, 11, 300}, .w = {300, 3, 3, 1}, .groups = 300},
      {.x = {1, 20, 20, 19}, .w = {19, 5, 5, 1}, .groups = 19, .stride = 2, .dilation = 2},
      {.x = {1, 7, 7, 1100}, .w = {1100, 3, 3, 1}, .groups = 1100},
      {.x = {1, 9, 3}, .w = {3, 3, 1}, .groups = 3},
      {.x = {2, 3, 2, 70}, .w = {70, 3, 5, 1}, .groups = 70, .dilation = 3, .pad = 8},
      {.x = {1, 5, 4, 17, 21}, .w = {21, 3, 2, 3, 1}, .groups = 21, .stride = 2},
  };
  for (const auto& [x, w, groups, stride, dilation, pad] : cases) {
    Graph graph;
    const size_t axes = x.size() - 2;
    const ir::Window window{Dims(axes, stride), Dims(axes, dilation), Shape(axes, pad),
                            Shape(axes, pad)};
    const Value y =
        ir::conv(graph.add_input("x", DType::f32, to_shape(x)), weight(graph, w), window, groups);
    graph.outputs = {{"y", ir::move_axis(ir::add(y, weight(graph, {w[0]})), y->rank() - 1, 1)}};
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
  }
}

TEST(Products, AFewFiltersForEachChannelMakeAPlainDepthwiseConvolution) {
  for (const int64_t filters : {2, 3, 8}) {
    Graph graph;
    const Value x = graph.add_input("x", DType::f32, {2, 12, graph.add_symbol({1, 20}, 11), 10});
    const ir::Window window{{2, 2}, {1, 1}, {2, 2}, {2, 2}};
    graph.outputs = {{"y", ir::conv(x, weight(graph, {10 * filters, 5, 5, 1}), window, 10)}};
    EXPECT_TRUE(matches_reference(graph, cpu_runner()));
    EXPECT_EQ(ir::source_of(graph.outputs[0].value)->as<op::Conv>()->groups, 10 * filters);
  }
}

/// Query i sees the keys j for which `distance(i, j)` is at most 0.
void check_attention(const std::function<Expr(const Expr&, const Expr&)>& distance,
                     const std::vector<std::vector<int64_t>>& sizes) {
  Graph graph;
  const Expr m = graph.add_symbol({1, 500}, 30);
  const Expr n = graph.add_symbol({1, 500}, 30);
  const Value q = graph.add_input("q", DType::f32, {2, m, 20});
  const Value k = graph.add_input("k", DType::f32, {2, n, 20});
  const Value v = graph.add_input("v", DType::f32, {2, n, 35});
  const Index at = variables_over({m, n});
  const Value visible = ir::less_equal(ir::iota(graph, {m, n}, distance(at[0], at[1])), 0);
  const Value bias = ir::select(visible, ir::scalar(graph, DType::f32, 0.0), -unbounded);
  graph.outputs = {{"y", ir::attention(q, k, v, ir::scalar(graph, DType::f32, 0.5), bias)}};
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false, .sizes = sizes}));
}

TEST(Products, CausalAttention) {
  check_attention([](const Expr& i, const Expr& j) { return j - i; }, {{401, 300}, {1, 1}});
}

TEST(Products, AttentionWhoseFirstBlocksOrWholeRowsAreMasked) {
  check_attention([](const Expr& i, const Expr& j) { return i * 5 + 140 - j; },
                  {{60, 333}, {1, 500}, {2, 300}});
}

}  // namespace
}  // namespace quench::testing
