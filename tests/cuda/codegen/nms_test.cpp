#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

/// Boxes in a square of side about 2, whose own sides are up to about `side`. Half are inside out.
Value random_boxes(Graph& graph, const Expr& rows, const Expr& count, double side) {
  const Value corner = input(graph, DType::f32, {rows, count, 1, 2});
  const Value size = ir::mul(input(graph, DType::f32, {rows, count, 1, 2}), side);
  return ir::concat({corner, ir::add(corner, size)}, 3);
}

/// NaN, infinities, zeros and ties, among both the scores and the boxes.
Sample awkward_sample() {
  return {"NMS of awkward numbers", [](Graph& graph) {
            constexpr float inf = std::numeric_limits<float>::infinity();
            constexpr float nan = std::numeric_limits<float>::quiet_NaN();
            const Tensor scores =
                Tensor::of_floats({1, 8, 1}, {nan, -inf, inf, 0.0F, -0.0F, -3e38F, 1, 1});
            const Tensor boxes = Tensor::of_floats(
                {1, 8, 1, 4}, {0, 0, 1, 1, 0, 0, 1,   1,   nan, 0, 1, 1, 2, 2, 2, 2,
                               2, 2, 2, 2, 0, 0, inf, inf, 1,   1, 0, 0, 0, 0, 1, 1});
            const Value never = ir::less(input(graph, DType::f32, {1, 8, 1}), -1e9);
            output(ir::nms(ir::select(never, 0.0, ir::constant(graph, scores)),
                           ir::constant(graph, boxes), {8, 0.5}, 8));
          }};
}

Sample many_kept_sample() {
  return {"NMS that keeps more than shared memory holds", [](Graph& graph) {
            output(ir::nms(input(graph, DType::f32, {1, 1700, 1}),
                           random_boxes(graph, 1, 1700, 0.125), {1700, 0.25}, 1500));
          }};
}

}  // namespace

std::vector<Sample> nms_samples() {
  return {
      {"NMS from a shortlist, up to its limit",
       [](Graph& graph) {
         const Expr count = graph.add_symbol({0, 7000}, 2001);
         const Value boxes =
             ir::broadcast_to(input(graph, DType::f32, {1, count, 1, 4}), {1, count, 3, 4});
         output(ir::nms(input(graph, DType::f32, {1, count, 3}), boxes, {1500, 0.125}, 200));
       }},
      {"NMS of short rows, in pixels",
       [](Graph& graph) {
         const Value scores = input(graph, DType::f16, {2, 150, 2});
         output(ir::nms(scores, random_boxes(graph, 2, 150, 4), {250, 0.5, 1, 0}, 45));
       }},
      // Most groups of threads see no candidate, so the first bound lets too many pass.
      {"NMS of candidates that lie together and tie",
       [](Graph& graph) {
         const Value column = ir::iota(graph, {1, 9000, 1}, mod(Expr::variable(1, 9000), 4096));
         const Value ties = ir::apply(ScalarOp::floor, input(graph, DType::f32, {1, 9000, 1}));
         const Value scores =
             ir::select(ir::less(column, 2500), ties, -std::numeric_limits<double>::infinity());
         output(ir::nms(scores, input(graph, DType::f32, {1, 9000, 1, 4}), {2500, 0.0625}, 300));
       }},
      // Later batches are mostly hidden already, and some of the classes share a chain.
      {"NMS of a crowd",
       [](Graph& graph) {
         const Value boxes =
             ir::broadcast_to(input(graph, DType::f32, {1, 20, 1, 4}), {1, 20, 260, 4});
         output(ir::nms(input(graph, DType::f32, {1, 20, 260}), boxes, {3000, 0.0078125}, 900));
       }},
      // All that stays visible makes one batch, which runs past the limit.
      {"NMS of a pile with a few strays",
       [](Graph& graph) {
         const Value is_stray = ir::less(input(graph, DType::f32, {1, 6000, 1, 1}), -1.92);
         const Value pile = ir::constant(graph, Tensor::of_floats({4}, {5, 5, 6, 6}));
         const Value boxes = ir::select(is_stray, random_boxes(graph, 1, 6000, 0.125), pile);
         output(ir::nms(input(graph, DType::f32, {1, 6000, 1}), boxes, {3000, 0.5}, 200));
       }},
      // The pile has the best scores, so the crowd proves to be none.
      {"NMS of a pile above many others",
       [](Graph& graph) {
         const Value scores = input(graph, DType::f32, {1, 5000, 1});
         const Value pile = ir::constant(graph, Tensor::of_floats({4}, {5, 5, 6, 6}));
         const Value boxes = ir::select(ir::unsqueeze(ir::less(scores, 0.5), 3),
                                        random_boxes(graph, 1, 5000, 0.125), pile);
         output(ir::nms(scores, boxes, {4000, 0.5}, 200));
       }},
      awkward_sample(),
  };
}

namespace {

TEST(NmsTactic, MatchesTheReference) { expect_right_on_shim(nms_samples()); }

TEST(NmsTactic, KeepsBoxesInScratchWhereSharedMemoryIsShort) {
  EXPECT_NE(tactics_of(many_kept_sample(), turing).back().scratch_bytes, Expr(0));
  expect_right_on_shim({many_kept_sample()}, turing);
}

}  // namespace
}  // namespace quench::testing
