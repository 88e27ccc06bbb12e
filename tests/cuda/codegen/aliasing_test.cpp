#include <gtest/gtest.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

Value activated_conv(Value x, int64_t filters, int64_t window = 3) {
  const Value w = weight(*x->graph, {filters, window, window, x->shape.back().constant()});
  const Shape pads(2, window / 2);
  return ir::maximum(ir::conv(x, ir::mul(w, 0.06), {{1, 1}, {1, 1}, pads, pads}, 1), 0.0);
}

Value pixels(Graph& graph) {
  return activated_conv(input(graph, DType::f32, {graph.add_symbol({1, 2}, 1), 5, 6, 16}), 64, 1);
}

Sample dense_block() {
  return {"dense block",
          [](Graph& graph) {
            std::vector<Value> made = {pixels(graph)};
            for (int i = 0; i < 2; ++i) made.push_back(activated_conv(ir::concat(made, 3), 32));
            output(ir::add(activated_conv(ir::concat(made, 3), 64, 1), made[0]));
          },
          Precision::fp16, true};
}

Sample split_and_joined() {
  return {"split and joined again",
          [](Graph& graph) {
            const Value x = pixels(graph);
            const Value half = ir::slice(x, 3, 32, 32);
            const Value refined = ir::add(half, activated_conv(half, 32));
            output(activated_conv(ir::concat({ir::slice(x, 3, 0, 32), half, refined}, 3), 16, 1));
          },
          Precision::fp16, true};
}

TEST(Aliases, LeaveEachPartOfAConcatOneStore) {
  for (const Sample& sample : {dense_block(), split_and_joined()}) {
    const Schedule schedule = schedule_of(sample);
    for (const Region& region : schedule.regions) {
      EXPECT_EQ(region.body.stores.size(), 1) << to_string(schedule);
    }
  }
}

TEST(Aliases, MatchTheReference) { expect_right_on_shim({dense_block(), split_and_joined()}); }

}  // namespace
}  // namespace quench::testing
