#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"
#include "schedule/chains.h"

namespace quench::testing {
namespace {

/// Computed, so that TMA can load it. The number of images may change.
Value feature_maps(Graph& graph, int64_t images, int64_t side, int64_t channels) {
  const Expr batch = images == 1 ? Expr(1) : graph.add_symbol({1, images + 1}, images);
  const Value x = ir::apply(ScalarOp::tanh, input(graph, DType::f32, {batch, side, side, 8}));
  return ir::conv(x, weight(graph, {channels, 1, 1, 8}), {{1, 1}, {1, 1}, {0, 0}, {0, 0}}, 1);
}

Value convolved(Value x, int64_t window, int64_t stride = 1) {
  const Shape pads(2, window / 2);
  const Value filters = weight(*x->graph, {32, window, window, x->shape[3].constant()});
  return ir::conv(x, ir::mul(filters, 0.1), {{stride, stride}, {1, 1}, pads, pads}, 1);
}

/// With a bias, so that padding which passed through it would show.
Value normalised_in_groups(Value x, int64_t group) {
  const Expr& channels = x->shape[3];
  const Value z =
      ir::reshape(x, {x->shape[0], x->shape[1] * x->shape[2], floor_div(channels, group), group});
  const Value centred = ir::sub(z, ir::mean(z, {1, 3}, true));
  const Value variance = ir::mean(ir::mul(centred, centred), {1, 3}, true);
  const Value unit = ir::div(centred, ir::apply(ScalarOp::sqrt, ir::add(variance, 1e-5)));
  const Value y = ir::add(ir::reshape(unit, x->shape), weight(*x->graph, {channels.constant()}));
  return ir::mul(y, ir::apply(ScalarOp::sigmoid, y));
}

Value gated(Value x) {
  return ir::mul(x, input(*x->graph, DType::f32, {x->shape[0], 1, 1, x->shape[3]}));
}

/// Gates that depend on the whole image, which no epilogue can apply.
Value excited(Value x) { return ir::mul(gated(x), ir::mean(ir::mul(x, x), {1, 2}, true)); }

Sample with_prologue(std::string name, const std::function<Value(Graph&)>& build) {
  return {std::move(name), [=](Graph& graph) { output(build(graph)); }, Precision::fp16, true,
          true};
}

}  // namespace

std::vector<Sample> prologue_samples() {
  return {
      with_prologue("a group norm before a padded window",
                    [](Graph& graph) {
                      return convolved(normalised_in_groups(feature_maps(graph, 2, 96, 16), 8), 3);
                    }),
      with_prologue(
          "gates of images that share a tile",
          [](Graph& graph) { return convolved(excited(feature_maps(graph, 9, 5, 80)), 1); }),
      with_prologue(
          "gates before a window",
          [](Graph& graph) { return convolved(excited(feature_maps(graph, 5, 4, 72)), 3); }),
      with_prologue("gates of a slice of one image",
                    [](Graph& graph) {
                      const Value wide = feature_maps(graph, 1, 17, 48);
                      output(ir::mean(wide, {3}, true));
                      return convolved(excited(ir::slice(wide, 3, 16, 32)), 1);
                    }),
  };
}

namespace {

TEST(Prologues, TakeNormsAndGates) {
  for (const Sample& sample : prologue_samples()) {
    const Schedule schedule = schedule_of(sample);
    EXPECT_TRUE(std::ranges::any_of(schedule.regions,
                                    [](const Region& each) { return each.prologue.has_value(); }))
        << sample.name << "\n"
        << to_string(schedule);
  }
}

TEST(Prologues, LeaveAValueThatSomethingElseReads) {
  const Sample residual = {"",
                           [](Graph& graph) {
                             const Value y = excited(feature_maps(graph, 2, 9, 32));
                             output(ir::add(y, convolved(y, 3)));
                           },
                           Precision::fp16, true};
  EXPECT_THAT(find_chains(schedule_of(residual)), ::testing::IsEmpty());
}

TEST(Prologues, MatchTheReferenceWithEveryTactic) {
  expect_right_on_shim(prologue_samples(), {.multiprocessors = 2});
}

}  // namespace
}  // namespace quench::testing
