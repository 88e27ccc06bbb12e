#include "schedule/chains.h"

#include <gtest/gtest.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

/// Little shared memory makes small weights stream.
constexpr cuda::Gpu cramped_hopper = {90, 2, 120 * 1024};

Value dense(Value x, int64_t columns) {
  Graph& graph = *x->graph;
  const Value weights = weight(graph, {x->shape.back().constant(), columns});
  return ir::add(ir::matmul(x, ir::mul(weights, 0.1)), weight(graph, {columns}));
}

Value swish(Value x) { return ir::mul(x, ir::apply(ScalarOp::sigmoid, x)); }

/// Of a size that may change, and computed, so that TMA can load it.
Value hidden(Graph& graph, Shape shape) {
  shape[0] = graph.add_symbol({1, 2 * shape[0].constant()}, shape[0].constant());
  return swish(input(graph, DType::f32, shape));
}

Sample chained(std::string name, std::function<void(Graph&)> build) {
  return {std::move(name), std::move(build), Precision::fp16, true, true};
}

void norm_between(Graph& graph, int64_t channels) {
  const Value x = hidden(graph, {140, channels});
  const Value y = ir::add(x, dense(x, channels));
  const Value centred = ir::sub(y, ir::mean(y, {1}, true));
  const Value variance = ir::mean(ir::mul(centred, centred), {1}, true);
  output(dense(ir::div(centred, ir::apply(ScalarOp::sqrt, ir::add(variance, 1e-5))), 16));
}

std::vector<Sample> chain_samples() {
  return {
      chained("MLP",
              [](Graph& graph) {
                const Value x = hidden(graph, {300, 48});
                output(ir::add(x, dense(swish(dense(x, 384)), 48)));
              }),
      chained("gated MLP",
              [](Graph& graph) {
                const Value x = hidden(graph, {200, 64});
                output(dense(ir::mul(swish(dense(x, 128)), dense(x, 128)), 32));
              }),
      chained("convolution, and a projection of a value that is an output too",
              [](Graph& graph) {
                const Value y = swish(ir::conv(hidden(graph, {2, 9, 11, 32}),
                                               ir::mul(weight(graph, {48, 3, 3, 32}), 0.1),
                                               {{1, 1}, {1, 1}, {1, 1}, {1, 1}}, 1));
                output(y);
                output(dense(y, 320));
              }),
      chained("projection, norm and product", [](Graph& graph) { norm_between(graph, 64); }),
      chained("norm of rows that end inside a K step",
              [](Graph& graph) { norm_between(graph, 96); }),
  };
}

TEST(Chains, AreFoundInMlpsAndAfterConvolutions) {
  for (const Sample& sample : chain_samples()) {
    EXPECT_TRUE(schedule_of(sample).regions.back().next.has_value())
        << to_string(schedule_of(sample));
  }
}

TEST(Chains, LeaveAProductThatNeedsTheFirstOneInItsEpilogue) {
  const Sample residual = {"",
                           [](Graph& graph) {
                             const Value y = swish(dense(hidden(graph, {300, 64}), 64));
                             output(ir::add(y, dense(y, 64)));
                           },
                           Precision::fp16, true};
  EXPECT_TRUE(find_chains(schedule_of(residual)).empty());
}

TEST(Chains, MatchTheReferenceWithStationaryWeights) {
  expect_right_on_shim(chain_samples(), {.multiprocessors = 2});
}

TEST(Chains, MatchTheReferenceWithStreamedWeights) {
  expect_right_on_shim({chain_samples()[0], chain_samples()[2]}, cramped_hopper);
}

TEST(Chains, MatchTheReferenceWithMmaSync) {
  const std::vector<Sample> samples = chain_samples();
  expect_right_on_shim({samples[1], samples[2]}, {86, 2, 48 * 1024});
  expect_right_on_shim({samples[4]}, {75, 2, 32 * 1024});
}

}  // namespace
}  // namespace quench::testing
