#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

Value depthwise(Value x, const Dims& window, int64_t stride) {
  Shape weights = to_shape(window);
  Shape pads;
  for (const int64_t size : window) pads.emplace_back(size / 2);
  const Expr& channels = x->shape.back();
  weights.insert(weights.begin(), channels);
  weights.emplace_back(1);
  const Value y = ir::conv(x, weight(*x->graph, evaluate(weights, {})),
                           {Dims(window.size(), stride), Dims(window.size(), 1), pads, pads},
                           channels.constant());
  return ir::add(y, weight(*x->graph, {channels.constant()}));
}

}  // namespace

std::vector<Sample> depthwise_samples() {
  return {
      {"7 x 7 with a residual",
       [](Graph& graph) {
         const Value x = float_input(graph, DType::f16, {2, 9, 13, 40});
         output(ir::add(depthwise(x, {7, 7}, 1), x));
       },
       Precision::fp16, true},
      {"strided, at any size",
       [](Graph& graph) {
         const Shape shape = {graph.add_symbol({0, 9}, 2), graph.add_symbol({1, 99}, 11),
                              graph.add_symbol({1, 99}, 18), 8};
         output(depthwise(input(graph, DType::f32, shape), {3, 5}, 2));
       },
       Precision::fp32, true},
      {"sequences, from a misaligned slice",
       [](Graph& graph) {
         const Value x = float_input(graph, DType::f16, {3, graph.add_symbol({1, 99}, 50), 19});
         output(depthwise(ir::slice(ir::mul(x, 0.5), 2, 1, 16), {15}, 1));
       },
       Precision::fp16, true},
  };
}

TEST(Depthwise, MatchesTheReference) { expect_right_on_shim(depthwise_samples()); }

TEST(Depthwise, SlidesThroughRegistersWhereItFillsTheChip) {
  std::vector<Sample> samples = depthwise_samples();
  samples.back() = {"sequences",
                    [](Graph& graph) {
                      const Shape shape = {3, graph.add_symbol({1, 99}, 50), 16};
                      output(depthwise(float_input(graph, DType::f16, shape), {15}, 1));
                    },
                    Precision::fp16, true};
  for (const auto& [window, stride] : {std::pair<int64_t, int64_t>(3, 1), {3, 2}, {5, 2}, {2, 2}}) {
    samples.push_back({fmt::format("{0} x {0} with stride {1}", window, stride),
                       [window, stride](Graph& graph) {
                         const Value x = float_input(graph, DType::f16, {2, 23, 15, 24});
                         output(ir::maximum(depthwise(x, {window, window}, stride), 0.0));
                       },
                       Precision::fp16, true});
  }
  for (const Sample& sample : samples) {
    EXPECT_THAT(tactics_of(sample, tiny_gpu),
                ::testing::Contains(::testing::Field(&cuda::KernelTactic::name,
                                                     ::testing::StartsWith("depthwise sliding"))))
        << sample.name;
  }
  expect_right_on_shim(samples, tiny_gpu);
}

}  // namespace quench::testing
