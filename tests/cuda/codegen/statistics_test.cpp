#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

constexpr cuda::Gpu two_hoppers = {90, 2, 120 * 1024};

Value projected(Value x, int64_t columns) {
  Graph& graph = *x->graph;
  const Value weights = weight(graph, {x->shape.back().constant(), columns});
  return ir::add(ir::matmul(x, ir::mul(weights, 0.1)), weight(graph, {columns}));
}

Value layer_norm_of(Value x) {
  const Value centred = ir::sub(x, ir::mean(x, {1}, true));
  const Value variance = ir::mean(ir::mul(centred, centred), {1}, true);
  const Value unit = ir::div(centred, ir::apply(ScalarOp::sqrt, ir::add(variance, 1e-5)));
  const Dims row = {x->shape.back().constant()};
  return ir::add(ir::mul(unit, weight(*x->graph, row)), weight(*x->graph, row));
}

/// Computed, so that TMA can load it.
Value tokens(Graph& graph, int64_t rows, int64_t channels) {
  const Value x = input(graph, DType::f32, {graph.add_symbol({9, rows + 7}, rows), channels});
  return ir::apply(ScalarOp::tanh, x);
}

Sample post_norm(int64_t rows, int64_t channels, int64_t width) {
  return {fmt::format("a post-norm block of {} x {}", rows, width),
          [=](Graph& graph) {
            const Value x = layer_norm_of(projected(tokens(graph, rows, channels), width));
            output(ir::add(x, projected(ir::maximum(projected(x, 32), 0.0), width)));
          },
          Precision::fp16, true};
}

TEST(RowSums, LeaveANormNoKernel) {
  const Schedule schedule = schedule_of(post_norm(4000, 4096, 4096));
  EXPECT_EQ(std::ranges::count(schedule.regions, "reduce", &Region::kind), 0);
  EXPECT_EQ(
      std::ranges::count_if(schedule.regions,
                            [](const Region& each) { return each.body.row_sums.has_value(); }),
      1);
}

TEST(RowSums, AreRightWithEveryTactic) {
  expect_right_on_shim({post_norm(200, 16, 160), post_norm(20, 16, 520)}, two_hoppers);
  expect_right_on_shim({post_norm(20, 1024, 128)});
}

/// Attention over 1 to 40 tokens and `cached` more, then a projection and its norm.
Sample attention_block(int64_t cached) {
  return {fmt::format("a block with {} cached tokens", cached),
          [=](Graph& graph) {
            const Expr length = graph.add_symbol({1, 40}, 20);
            const Value q = input(graph, DType::f32, {length, 16});
            const Value k = input(graph, DType::f32, {length + cached, 16});
            const Value mixed = ir::matmul(ir::softmax(ir::matmul_transposed(q, k), 1), k);
            output(projected(layer_norm_of(projected(mixed, 128)), 32));
          },
          Precision::fp16, true};
}

TEST(RowSums, ServeAnEncoderFromOneTokenOnButLeaveADecoderItsGemv) {
  const auto has_row_sums = [](const Sample& sample) {
    return to_string(schedule_of(sample)).find("row sums") != std::string::npos;
  };
  EXPECT_TRUE(has_row_sums(attention_block(0)));
  EXPECT_FALSE(has_row_sums(attention_block(30)));
  expect_right_on_shim({attention_block(0)});
}

/// A convolution whose images are normalised in groups of channels.
Sample group_norm(const Expr& images, int64_t window, int64_t channels, int64_t group) {
  return {
      fmt::format("groups of {} in {} channels", group, channels),
      [=](Graph& graph) {
        const Expr batch = images == 1 ? images : graph.add_symbol({1, 2}, 2);
        const Value x = input(graph, DType::f32, {batch, 48, 56, 8});
        const Expr pad = window / 2;
        const Value y =
            ir::conv(ir::apply(ScalarOp::tanh, x), weight(graph, {channels, window, window, 8}),
                     {{1, 1}, {1, 1}, {pad, pad}, {pad, pad}}, 1);
        const Value z = ir::reshape(ir::add(y, 20.0), {batch, 48 * 56, channels / group, group});
        const Value centred = ir::sub(z, ir::mean(z, {1, 3}, true));
        const Value variance = ir::mean(ir::mul(centred, centred), {1, 3}, true);
        output(ir::div(centred, ir::apply(ScalarOp::sqrt, ir::add(variance, 1e-5))));
      },
      Precision::fp16, true};
}

TEST(ColumnSums, TakeThePlaceOfAPassOverTheImage) {
  const std::vector<Sample> samples = {group_norm(2, 1, 48, 8), group_norm(1, 3, 16, 1)};
  for (const Sample& sample : samples) {
    const Schedule schedule = schedule_of(sample, two_hoppers);
    EXPECT_EQ(std::ranges::count(schedule.regions, "reduce", &Region::kind), 1)
        << to_string(schedule);
    EXPECT_NE(to_string(schedule).find("column sums"), std::string::npos);
  }
  expect_right_on_shim(samples, two_hoppers);
}

}  // namespace
}  // namespace quench::testing
