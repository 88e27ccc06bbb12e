#include <algorithm>

#include "support/sketch.h"

namespace quench::testing {
namespace {

class Products : public Sketch {
 protected:
  /// Channels first, to twice the size: each pixel is a mix of its own and the next on the right.
  Value enlarged(Value x) {
    const Shape shape = {x->shape[0], x->shape[1], x->shape[2] * 2, x->shape[3] * 2};
    const Index at = variables_over(shape);
    const auto tap = [&](int step) {
      const Expr column = min(floor_div(at[3], 2) + step, x->shape[3] - 1);
      return ir::mul(ir::reindex(x, shape, {at[0], at[1], floor_div(at[2], 2), column}),
                     weight({shape[3].constant()}));
    };
    return ir::add(tap(0), tap(1));
  }

  /// The rows and the depth of each MatMul, at the hints.
  std::vector<Dims> left_shapes() const {
    std::vector<Dims> shapes;
    for (const Region& region : schedule.regions) {
      if (const auto* task = std::get_if<MatMulTask>(&region.task)) {
        shapes.push_back({region.body.rows.hint(), task->a.shape.back().hint()});
      }
    }
    std::ranges::sort(shapes);
    return shapes;
  }
};

TEST_F(Products, OfEnlargedPixelsRunOnTheOriginals) {
  const Expr batch = graph.add_symbol({1, 3}, 2);
  const Value coarse = relu(conv(input({batch, 16, 3, 4}), 32, 3));
  const Value fine = relu(conv(input({batch, 16, 6, 8}), 16, 3));
  compile({relu(conv(ir::concat({enlarged(coarse), fine}, 1), 16, 1))});
  EXPECT_EQ(left_shapes(), (std::vector<Dims>{{24, 32}, {96, 16}}));
}

TEST_F(Products, StayAfterAnEnlargementThatIsNotLinear) {
  const Value coarse = relu(conv(input({2, 16, 3, 4}), 32, 3));
  compile({conv(ir::add(enlarged(coarse), weight({8})), 16, 1)});
  EXPECT_EQ(left_shapes(), (std::vector<Dims>{{96, 32}}));
}

TEST_F(Products, WithNothingBetweenThemAreOne) {
  compile({linear(linear(input({graph.add_symbol({1, 9}, 5), 16}), 64), 48)});
  EXPECT_EQ(left_shapes(), (std::vector<Dims>{{5, 16}}));
}

TEST_F(Products, OfLowRankStayTwo) {
  compile({linear(linear(input({5, 64}), 16), 64)});
  EXPECT_EQ(left_shapes().size(), 2);
}

TEST_F(Products, WriteACroppedPixelShuffleThemselves) {
  const Value x = relu(conv(input({graph.add_symbol({1, 3}, 2), 16, 5, 6}), 16, 3));
  const Value large = ir::conv_transpose(ir::move_axis(x, 1, 3), weight({16, 4, 4, 16}),
                                         {{2, 2}, {1, 1}, {1, 1}, {1, 1}}, 1);
  const Value y = conv(relu(ir::move_axis(large, 3, 1)), 3, 3);
  EXPECT_EQ(compile({y}), (Kinds{"pointwise", "conv", "conv", "conv"}));
}

TEST_F(Products, WaitForADeeperOperandOfTheirEpilogue) {
  const Value x = input({4096, 16});
  const Value deep = linear(relu(linear(ir::slice(x, 0, 0, 1), 16)), 32);
  EXPECT_EQ(compile({ir::mul(linear(x, 32), deep)}), (Kinds{"matmul", "matmul", "matmul"}));
}

}  // namespace
}  // namespace quench::testing
