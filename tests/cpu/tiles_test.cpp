// Sizes that span many tiles and threads, which the small random graphs seldom reach.

#include <gtest/gtest.h>

#include <cstring>

#include "cpu/cpu_device.h"
#include "ir/builder.h"
#include "schedule/scheduler.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {
namespace {

/// Checks `function` of one input, as it is written.
::testing::AssertionResult computes(DType dtype, const Shape& shape,
                                    const std::function<Value(Value)>& function) {
  Graph graph;
  graph.outputs = {{"y", function(graph.add_input("x", dtype, shape))}};
  return matches_reference(graph, cpu_runner(), {.optimize = false});
}

TEST(Tiles, TransposeElementsOfEveryWidth) {
  for (const DType dtype : {DType::u8, DType::f16, DType::f32, DType::i64}) {
    for (const std::vector<int>& order : {std::vector{0, 2, 1}, {2, 1, 0}, {1, 2, 0}}) {
      EXPECT_TRUE(computes(dtype, {3, 131, 70}, [&](Value x) { return ir::transpose(x, order); }));
    }
  }
}

TEST(Tiles, PadAndJoinAlongTheInnermostAxis) {
  EXPECT_TRUE(computes(DType::f32, {5, 4500}, [](Value x) {
    const Value padded = ir::pad(x, {1, 2100}, {0, 3}, 7.0);
    return ir::mul(ir::concat({padded, ir::slice(padded, 1, 99, 50, -2)}, 1), 3.0);
  }));
}

TEST(Tiles, WorkOnEachPartOfAConcatByItself) {
  for (const int axis : {0, 1, 2}) {
    const auto joined = [&](Value x) {
      const Value nested = ir::concat({ir::slice(x, axis, 3, 1), ir::mul(x, x)}, axis);
      const Value all = ir::concat({x, ir::maximum(nested, 0.0), ir::slice(x, axis, 9, 5)}, axis);
      return ir::mul(
          all,
          ir::cast(ir::iota(*x->graph, all->shape, variables_over(all->shape)[axis]), DType::f32));
    };
    EXPECT_TRUE(computes(DType::f32, {31, 40, 27}, joined));
    for (const int reduced : {0, 2}) {
      EXPECT_TRUE(computes(DType::f32, {31, 40, 27},
                           [&](Value x) { return ir::mean(joined(x), {reduced}, false); }));
    }
  }
}

TEST(Tiles, ReduceRowsLongerThanATile) {
  for (const Shape& shape : {Shape{3, 9001}, {9001, 3}, {300, 260}}) {
    for (const int axis : {0, 1}) {
      EXPECT_TRUE(computes(DType::f32, shape,
                           [&](Value x) { return ir::mul(ir::softmax(x, axis), 1000.0); }));
    }
  }
}

TEST(Tiles, NormaliseGroupsOfInterleavedChannels) {
  EXPECT_TRUE(computes(DType::f32, {2, 700, 8, 4}, [](Value x) {
    const Value centred = ir::sub(x, ir::mean(x, {1, 3}, true));
    return ir::div(centred, ir::mean(ir::mul(centred, centred), {1, 3}, true));
  }));
}

TEST(Tiles, ChainOperationsWhoseOperandsVaryAlongAnyAxes) {
  for (const Shape& shape : {Shape{3, 7, 83}, {5, 16, 8}, {2, 3, 2500}, {9, 5, 17}}) {
    EXPECT_TRUE(computes(DType::f32, shape, [](Value x) {
      Value y = x;
      for (const int axis : {0, 1, 2}) {
        const Value first = ir::slice(x, axis, 0, 1);
        const Value corner = ir::slice(first, (axis + 1) % 3, 1, 1);
        y = ir::sub(corner, ir::maximum(ir::mul(y, first), corner));
        y = ir::select(ir::less(first, 0.0), y, ir::div(x, 3.0));
        y = ir::select(ir::less(corner, 0.0), first, ir::minimum(y, 2.0));
      }
      return ir::pad(y, {0, 1, 0}, {1, 0, 0}, 5.0);
    }));
  }
}

TEST(Tiles, GatherLinesThatShareTheirOffsets) {
  for (const DType dtype : {DType::u8, DType::f32}) {
    EXPECT_TRUE(computes(dtype, {3, 30, 41}, [](Value x) {
      const Shape shape = {3, 70, 97};
      const Index at = variables_over(shape);
      const Index from = {at[0], floor_div(at[1] * 3, 7), floor_div(at[2] * 41, 97)};
      return ir::concat({ir::reindex(x, shape, from), ir::reindex(x, shape, from, {at[1] - 9})}, 0);
    }));
  }
}

TEST(Tiles, EnlargeEachLineOfAnImageOnce) {
  for (const int64_t height : {24, 48, 61}) {
    Graph graph;
    const Value x = graph.add_input("x", DType::f32, {graph.add_symbol({0, 3}, 2), 12, 21});
    const Shape shape = {x->shape[0], height, 50};
    const Index at = variables_over(shape);
    const auto pixel = [&](int down, int right) {
      const Expr row = quench::min(floor_div(at[1] * 12, height) + down, 11);
      return ir::reindex(x, shape,
                         {at[0], row, quench::min(floor_div(at[2] * 21, 50) + right, 20)});
    };
    const auto blend = [&](Value a, Value b, int axis) {
      return ir::add(ir::mul(a, ir::cast(ir::iota(graph, shape, mod(at[axis], 3)), DType::f32)), b);
    };
    graph.outputs = {
        {"y", blend(blend(pixel(0, 0), pixel(0, 1), 2), blend(pixel(1, 0), pixel(1, 1), 2), 1)}};
    const Schedule schedule = make_schedule(graph, Target::cpu(), Precision::fp32);
    EXPECT_EQ(cpu::open_device()->compile(schedule, {})->steps({}).back().kernels, 2);
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.optimize = false}));
  }
}

TEST(Tiles, LongSumsStayAccurate) {
  // One running float32 total would be wrong by a percent.
  for (const Shape& shape : {Shape{1 << 20, 1}, {1 << 17, 16}}) {
    Graph graph;
    const Value x = graph.add_input("x", DType::f32, shape);
    graph.outputs = {{"y", ir::reduce(ReduceOp::sum, x, {0}, false)}};
    const auto tenths = [&](std::span<const int64_t>) {
      return std::vector{Tensor::filled(DType::f32, *static_dims(shape), 0.1)};
    };
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.inputs = tenths, .tolerance = 2e-6}));
  }
}

TEST(Tiles, ReduceNothingToTheIdentity) {
  Graph graph;
  const Value x = graph.add_input("x", DType::f32, {5, graph.add_symbol({0, 9}, 4)});
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
    graph.outputs.push_back({std::string(op_name(op)), ir::reduce(op, x, {1}, false)});
  }
  EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.sizes = {{3}, {0}}}));
}

TEST(Tiles, ScatterLosesNoUpdateThatCollides) {
  for (const DType dtype : {DType::f32, DType::i32, DType::u8}) {
    Graph graph;
    const Value data = graph.add_input("data", dtype, {12, 24});
    const Value updates = graph.add_input("updates", dtype, {2000, 24});
    const Value rows = graph.add_input("rows", DType::i64, {2000, 1});
    const Index index = {Expr::variable(2, 12), Expr::variable(1, 24)};
    graph.outputs = {{"y", ir::scatter(data, updates, index, {rows}, {12}, ReduceOp::sum)}};
    EXPECT_TRUE(matches_reference(graph, cpu_runner()));
  }
}

TEST(Tiles, ScanAndSortLongRows) {
  EXPECT_TRUE(
      computes(DType::f32, {5000, 3}, [](Value x) { return ir::scan(ReduceOp::sum, x, 0); }));
  EXPECT_TRUE(computes(DType::f16, {3, 5000}, [](Value x) { return ir::argsort(x, 1, true); }));
}

TEST(Tiles, ConstantsMayBeMisaligned) {
  const Tensor aligned = Dice(1).tensor(DType::f32, {40, 50});
  const Bytes room = Bytes::allocate(aligned.bytes.size() + 1);
  std::memcpy(room.mutable_data() + 1, aligned.bytes.data(), aligned.bytes.size());
  EXPECT_TRUE(computes(DType::f32, {40, 40}, [&](Value x) {
    const Value w =
        ir::constant(*x->graph, {DType::f32, {40, 50}, room.slice(1, aligned.bytes.size())});
    return ir::add(ir::matmul(x, w), w);
  }));
}

}  // namespace
}  // namespace quench::testing
