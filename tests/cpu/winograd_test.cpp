#include <gtest/gtest.h>

#include "cpu/cpu_device.h"
#include "ir/builder.h"
#include "schedule/scheduler.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {
namespace {

/// A convolution, with a bias, a rectifier and a store that puts the channels first.
void add_layer(Graph& graph, const Shape& x, const Tensor& w, const ir::Window& window) {
  const Value input = graph.add_input("x", DType::f32, x);
  const Value bias = ir::constant(graph, Dice(2).tensor(DType::f32, {w.dims.front()}));
  const Value y = ir::add(ir::conv(input, ir::constant(graph, w), window, 1), bias);
  graph.outputs = {{"y", ir::move_axis(ir::maximum(y, 0.0), y->rank() - 1, 1)}};
}

Tensor weights(const Dims& dims) { return Dice(7).tensor(DType::f32, dims, 0.125); }

ir::Window padded(size_t axes, int64_t pad = 1) {
  return {Dims(axes, 1), Dims(axes, 1), Shape(axes, pad), Shape(axes, pad)};
}

std::string tactic_of(Graph& graph) {
  const auto device = cpu::open_device();
  const auto program = device->compile(make_schedule(graph, Target::cpu(), Precision::fp32), {});
  for (const StepInfo& step : program->steps({})) {
    if (step.kind == "conv") return step.tactic;
  }
  return "none";
}

TEST(Winograd, ImagesOfAnySize) {
  for (const Precision precision : {Precision::fp32, Precision::fp16}) {
    Graph graph;
    const Shape x = {graph.add_symbol({0, 3}, 1), graph.add_symbol({1, 60}, 40),
                     graph.add_symbol({1, 60}, 40), 27};
    add_layer(graph, x, weights({37, 3, 3, 27}), padded(2));
    EXPECT_EQ(tactic_of(graph), "winograd 4x4");
    EXPECT_TRUE(matches_reference(graph, cpu_runner(),
                                  {.precision = precision,
                                   .optimize = false,
                                   .sizes = {{1, 1, 1}, {0, 4, 4}, {3, 5, 7}, {1, 18, 27}}}));
  }
}

TEST(Winograd, SmallImagesTakeSmallTiles) {
  Graph graph;
  add_layer(graph, {1, 5, 10, 272}, weights({136, 3, 3, 272}), padded(2));
  EXPECT_EQ(tactic_of(graph), "winograd 2x2");
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
}

TEST(Winograd, OtherAxesMayHaveAnyWindow) {
  struct Case {
    Dims x, w;
    ir::Window window;
    std::string tactic;
  };
  const std::vector<Case> cases = {
      {{2, 101, 64}, {70, 3, 64}, {{1}, {1}, {2}, {0}}, "winograd 1x4"},
      {{1, 11, 30, 32}, {48, 5, 3, 32}, {{2, 1}, {2, 1}, {3, 0}, {4, 5}}, "winograd 1x4"},
      {{1, 5, 10, 13, 16}, {24, 3, 3, 3, 16}, padded(3), "winograd 4x4"},
      {{1, 22, 23, 16}, {24, 3, 3, 16}, {{1, 1}, {1, 1}, {-1, 4}, {3, -2}}, "winograd 4x4"},
  };
  for (const auto& [x, w, window, tactic] : cases) {
    Graph graph;
    add_layer(graph, to_shape(x), weights(w), window);
    EXPECT_EQ(tactic_of(graph), tactic);
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
  }
}

TEST(Winograd, DilatedImagesOfAnySize) {
  for (const Dims& dilations : {Dims{2, 2}, {1, 3}, {5, 1}}) {
    Graph graph;
    const Shape x = {2, graph.add_symbol({1, 60}, 60), graph.add_symbol({1, 60}, 60), 40};
    const Shape pads = to_shape(dilations);
    add_layer(graph, x, weights({37, 3, 3, 40}), {{1, 1}, dilations, pads, pads});
    EXPECT_EQ(tactic_of(graph), "winograd 4x4");
    EXPECT_TRUE(matches_reference(graph, cpu_runner(),
                                  {.optimize = false, .sizes = {{1, 1}, {4, 7}, {23, 14}}}));
  }
}

TEST(Winograd, TapsThatMostlySeePaddingAreLeftToThePlainProduct) {
  Graph graph;
  add_layer(graph, {1, 20, 20, 32}, weights({32, 3, 3, 32}),
            {{1, 1}, {15, 15}, {15, 15}, {15, 15}});
  EXPECT_EQ(tactic_of(graph), "indirect gemm");
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
}

TEST(Winograd, WholeWeightsKeepTheirExactSums) {
  Graph graph;
  add_layer(graph, {1, 40, 40, 32}, Tensor::filled(DType::f32, {32, 3, 3, 32}, 3.0), padded(2));
  EXPECT_EQ(tactic_of(graph), "indirect gemm");
}

}  // namespace
}  // namespace quench::testing
