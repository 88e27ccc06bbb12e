#include <algorithm>
#include <limits>

#include "support/sketch.h"

namespace quench::testing {
namespace {

class Passes : public Sketch {
 protected:
  /// [batch, length, 32] to [batch, 2, length, 16].
  static Value heads(Value x) {
    return ir::transpose(ir::reshape(x, {x->shape[0], x->shape[1], 2, 16}), {0, 2, 1, 3});
  }
  static Value scores(Value q, Value k) { return ir::matmul_transposed(q, k); }
  int count(const std::string& kind) const {
    return static_cast<int>(std::ranges::count(schedule.regions, kind, &Region::kind));
  }
  /// Of the schedule's convolutions, by their numbers of filters.
  std::vector<Shape> weight_shapes() const {
    std::vector<Shape> shapes;
    for (const Region& region : schedule.regions) {
      if (const auto* task = std::get_if<ConvTask>(&region.task)) shapes.push_back(task->w.shape);
    }
    std::ranges::stable_sort(shapes, {}, [](const Shape& shape) { return shape[0].constant(); });
    return shapes;
  }
};

TEST_F(Passes, AResidualBlockIsOneKernelForEachConvolution) {
  const Value image = input({graph.add_symbol({1, 3}, 2), 3, 12, 10});
  const Value x = relu(conv(ir::sub(image, weight({3, 1, 1})), 16, 7, 2));
  const Value normalised = ir::mul(conv(x, 8, 3), weight({8, 1, 1}));
  const Value y = relu(ir::add(conv(relu(normalised), 16, 1), x));
  EXPECT_EQ(compile({ir::mean(y, {2, 3}, false)}, Precision::fp16),
            (Kinds{"pointwise", "conv", "conv", "matmul", "reduce"}));
  // The scale has gone into the weights: only the bias is loaded.
  EXPECT_EQ(std::ranges::count(schedule.regions[2].body.code, Instruction::Kind::load,
                               &Instruction::kind),
            1);
}

TEST_F(Passes, AShortcutJoinsTheLastProductOfItsBlock) {
  const Value x = relu(conv(input({graph.add_symbol({1, 3}, 2), 16, 6, 8}), 16, 3));
  const Value inner = relu(conv(x, 16, 3, 2));
  const Value y = relu(ir::add(conv(inner, 32, 1), conv(x, 32, 1, 2)));
  EXPECT_EQ(compile({y}), (Kinds{"pointwise", "conv", "conv", "matmul"}));
}

TEST_F(Passes, TheGatesOfACellAreOneConvolution) {
  const Value x = relu(conv(input({1, 16, 6, 8}), 12, 3));
  const Value update = ir::apply(ScalarOp::sigmoid, conv(x, 12, 3));
  const Value reset = ir::apply(ScalarOp::sigmoid, conv(x, 12, 3));
  compile({ir::mul(update, conv(ir::mul(reset, x), 12, 3))});
  EXPECT_EQ(count("conv"), 3);
}

TEST_F(Passes, AttentionMayMultiplyItsValuesFromTheLeft) {
  const Value all = ir::reshape(conv(input({2, 16, 6, 8}), 64, 1), {2, 2, 32, 48});
  const Value q = ir::transpose(ir::slice(all, 2, 0, 8), {0, 1, 3, 2});
  const Value weights = ir::softmax(ir::mul(ir::matmul(q, ir::slice(all, 2, 8, 8)), 0.3), 3);
  const Value y = ir::matmul_transposed(ir::slice(all, 2, 16, 16), weights);
  compile({conv(ir::reshape(y, {2, 32, 6, 8}), 8, 1)});
  EXPECT_EQ(count("attention"), 1) << to_string(schedule);
  EXPECT_EQ(count("reduce"), 0);
}

TEST_F(Passes, OddChannelsArePaddedOnce) {
  Value x = input({1, 13, 6, graph.add_symbol({1, 9}, 5)});
  for (const int64_t channels : {28, 21, 30}) x = relu(conv(x, channels, 3));
  EXPECT_EQ(compile({conv(x, 8, 3)}), (Kinds{"pointwise", "conv", "conv", "conv", "conv"}));
  EXPECT_EQ(schedule.regions[1].body.columns, 32);
  EXPECT_EQ(schedule.regions[1].writes.size(), 1);
}

TEST_F(Passes, ANormOverPaddedChannelsIsOneKernel) {
  const Value x = linear(input({5, 16}), 180);
  EXPECT_EQ(compile({linear(relu(standardise(x, {1})), 16)}),
            (Kinds{"matmul", "reduce", "matmul"}));
}

TEST_F(Passes, AConcatThatNeedsNoPaddingIsMadeOnce) {
  const Value joined = ir::concat({relu(input({2, 6, 8, 16})), relu(input({2, 6, 8, 32}))}, 3);
  compile({ir::matmul(joined, weight({48, 32})), ir::mean(joined, {3}, false)});
  const auto is_concat = [](Value node) { return node->is<op::Concat>(); };
  EXPECT_EQ(std::ranges::count_if(graph.live_nodes(), is_concat), 1) << to_string(schedule);
}

TEST_F(Passes, NestedConcatsBeforeAProductBecomeOne) {
  const Value x = relu(conv(input({1, 8, 6, 8}), 16, 3));
  const Value inner = ir::concat({relu(conv(x, 16, 3)), relu(conv(x, 32, 5))}, 1);
  compile({conv(ir::concat({x, inner}, 1), 8, 3)});
  const auto is_concat = [](Value node) { return node->is<op::Concat>(); };
  EXPECT_EQ(std::ranges::count_if(graph.live_nodes(), is_concat), 1) << to_string(schedule);
}

TEST_F(Passes, PaddingMovesIntoAConvolution) {
  const Value x = relu(conv(input({1, 8, 5, graph.add_symbol({1, 9}, 5)}), 8, 3));
  const Value causal = ir::pad(x, {0, 0, 0, 2}, {0, 0, 1, 0});
  EXPECT_EQ(compile({conv(causal, 8, 3)}), (Kinds{"pointwise", "conv", "conv"}));
}

TEST_F(Passes, TapsThatSeeOnlyPaddingAreDropped) {
  const Value x = input({2, 5, graph.add_symbol({1, 9}, 7), 16});
  const auto dilated = [&](int64_t by) {
    return ir::conv(x, weight({8, 3, 3, 16}), {{1, 1}, {by, by}, {by, by}, {by, by}}, 1);
  };
  compile({dilated(4), dilated(5), dilated(9)});
  EXPECT_EQ(weight_shapes(), (std::vector<Shape>{{8, 3, 3, 16}, {8, 1, 3, 16}}));
  EXPECT_EQ(count("matmul"), 1);
}

TEST_F(Passes, ATransformerLayerHasOneProjectionAndNoStoredMask) {
  const Expr length = graph.add_symbol({1, 40}, 17);
  const Value x = input({2, length, 32});
  const Value keep = ir::cast(input({2, 1, 1, length}, DType::boolean), DType::f32);
  const Value tiled = ir::broadcast_to(keep, {2, 2, length, length});
  const Value q = ir::mul(heads(linear(x, 32)), 0.5);
  const Value k = ir::mul(heads(linear(x, 32)), 0.5);
  const Value weights = ir::softmax(ir::add(scores(q, k), ir::mul(ir::sub(1.0, tiled), -1e10)), 3);
  const Value mixed = ir::transpose(ir::matmul(weights, heads(linear(x, 32))), {0, 2, 1, 3});
  EXPECT_EQ(compile({linear(ir::reshape(mixed, x->shape), 32)}),
            (Kinds{"matmul", "attention", "matmul"}));
}

TEST_F(Passes, AttentionIsFoundThroughReshapesAndSelects) {
  const Expr length = graph.add_symbol({1, 40}, 17);
  const Shape square = {length, length};
  const Value q = input({6, length, 8});
  const Value future = ir::less(ir::iota(graph, square, Expr::variable(0, length)),
                                ir::iota(graph, square, Expr::variable(1, length)));
  const Value split = ir::reshape(ir::div(scores(q, input(q->shape)), 3.0), {2, 3, length, length});
  const Value masked = ir::select(future, -std::numeric_limits<double>::infinity(), split);
  const Value weights = ir::softmax(ir::reshape(masked, {6, length, length}), 2);
  EXPECT_EQ(compile({ir::matmul(weights, input(q->shape))}), Kinds{"attention"});
}

TEST_F(Passes, StoredBandsBecomeFormulas) {
  const auto attend_where = [&](auto is_open) {
    const Tensor mask = Tensor::allocate(DType::f32, {1, 70, 80});
    for (int64_t i = 0; i < mask.size(); ++i) mask.set(i, is_open(i / 80, i % 80) ? 0.0 : -1e4);
    const Value keys = input({2, 80, 8});
    const Value masked = ir::add(scores(input({2, 70, 8}), keys), ir::constant(graph, mask));
    return ir::matmul(ir::softmax(masked, 2), keys);
  };
  compile({attend_where([](auto row, auto column) { return column <= row + 10; }),
           attend_where([](auto row, auto column) { return column > row; }),
           attend_where([](auto row, auto column) { return std::abs(column - row) < 5; }),
           attend_where([](auto row, auto column) { return (column - row) % 9 == 0; }),
           attend_where([](auto row, auto column) { return column <= row && column != 68; })});
  std::vector<int64_t> loads;
  for (const Region& region : schedule.regions) {
    loads.push_back(std::ranges::count(std::get<AttentionTask>(region.task).bias.code,
                                       Instruction::Kind::load, &Instruction::kind));
  }
  std::ranges::sort(loads);
  EXPECT_EQ(loads, (std::vector<int64_t>{0, 0, 0, 1, 1}));
}

TEST_F(Passes, AMaskOfTheLeastFloatLeavesTheScaleAlone) {
  const Value q = input({2, 9, 8});
  const Value masked = ir::select(input({2, 1, 9}, DType::boolean), scores(q, input(q->shape)),
                                  double{std::numeric_limits<float>::lowest()});
  ASSERT_EQ(compile({ir::matmul(ir::softmax(masked, 2), q)}), Kinds{"attention"});
  EXPECT_EQ(std::get<AttentionTask>(schedule.regions[0].task).scale.code.size(), 1);
}

TEST_F(Passes, RepeatedPixelsAreConvolvedOnce) {
  target = gpu_like_target(1);
  const Value x = input({1, 4, graph.add_symbol({1, 6}, 5), 64});
  const auto enlarged = [&](int64_t down, int64_t across, int64_t cropped, const Shape& pads) {
    const Shape shape = {1, 4 * down - cropped, x->shape[2] * across, 64};
    const Index at = variables_over(shape);
    const Index source = {0, floor_div(at[1], down), floor_div(at[2], across), at[3]};
    return ir::conv(ir::reindex(x, shape, source), weight({64, 3, 3, 64}),
                    {{1, 1}, {1, 1}, pads, {1, 3}}, 1);
  };
  compile({enlarged(2, 2, 0, {1, 1}), enlarged(3, 1, 0, {0, 4}), enlarged(2, 1, 1, {1, 1})});
  EXPECT_EQ(weight_shapes(),
            (std::vector<Shape>{{64, 3, 3, 64}, {192, 2, 3, 64}, {256, 2, 2, 64}}));
}

TEST_F(Passes, FewFiltersWithLargeWindowsGoByColumns) {
  target = gpu_like_target(1);
  const Value x = input({2, 18, graph.add_symbol({5, 20}, 17), 16});
  compile({ir::conv(x, weight({3, 5, 5, 16}), {{1, 1}, {1, 1}, {2, 3}, {2, 0}}, 1)});
  EXPECT_EQ(weight_shapes(), (std::vector<Shape>{{16, 5, 1, 16}}));
}

TEST_F(Passes, ALongStrideOverOneChannelMovesIntoTheChannels) {
  const Value sound = input({2, graph.add_symbol({100, 400}, 333), 1});
  compile({ir::conv(sound, weight({16, 100, 1}), {{48}, {1}, {7}, {7}}, 1)});
  EXPECT_EQ(weight_shapes(), (std::vector<Shape>{{16, 3, 48}}));
}

TEST_F(Passes, ALongRowIsScannedInChunks) {
  const Shape shape = {2, graph.add_symbol({0, 21000}, 17000)};
  compile({ir::scan(ReduceOp::sum, input(shape, DType::i32), 1),
           ir::scan(ReduceOp::max, input(shape), 1)});
  EXPECT_EQ(count("scan"), 4);
}

TEST_F(Passes, ARelativePositionBiasIsComputedOnceForEachDistance) {
  const Expr length = graph.add_symbol({1, 40}, 17);
  const Value positions = ir::iota(graph, {length}, Expr::variable(0, length));
  const Value distance = ir::sub(positions, ir::unsqueeze(positions, 1));
  const Value span = ir::add(ir::cast(ir::apply(ScalarOp::abs, distance), DType::f32), 1.0);
  const Value far = ir::cast(ir::mul(ir::apply(ScalarOp::log, span), 2.3), DType::i64);
  const Value bucket = ir::select(ir::less(distance, 0), 8, ir::minimum(far, 7));
  const Value bias = ir::gather(weight({9}), bucket->shape, {Expr::variable(2, 9)}, {bucket}, {9});
  const Value q = input({6, length, 8});
  const Value weights = ir::softmax(ir::add(scores(q, input(q->shape)), bias), 2);
  ASSERT_EQ(compile({ir::matmul(weights, input(q->shape))}), (Kinds{"pointwise", "attention"}));
  const Body& table = schedule.regions[0].body;
  EXPECT_EQ(table.rows * table.columns, 2 * length - 1);
}

TEST_F(Passes, DecodingReadsTheCacheWhereItLies) {
  const Shape cache = {graph.add_symbol({0, 40}, 17), 2, 16};
  const auto extended = [&] {
    const Value past = ir::transpose(input(cache), {1, 0, 2});
    return ir::concat({past, input({2, 1, 16})}, 1);
  };
  const Value weights = ir::softmax(scores(input({2, 1, 16}), extended()), 2);
  EXPECT_EQ(compile({ir::matmul(weights, extended())}), Kinds{"attention"});
}

TEST_F(Passes, ALargeGroupNormReadsItsInputTwiceOnly) {
  const Expr width = graph.add_symbol({70, 130}, 101);
  const Value x = ir::add(conv(input({1, 8, 45, width}), 16, 1), 20.0);
  const Value groups = standardise(ir::reshape(x, {1, 2, width * 45 * 8}), {2});
  compile({ir::move_axis(relu(ir::reshape(groups, x->shape)), 1, 3)});
  EXPECT_EQ(count("reduce"), 2) << to_string(schedule);
  EXPECT_EQ(count("pointwise"), 1) << to_string(schedule);
}

}  // namespace
}  // namespace quench::testing
