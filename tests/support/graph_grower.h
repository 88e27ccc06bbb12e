#pragma once

#include <vector>

#include "ir/builder.h"
#include "support/dice.h"
#include "support/random_graph.h"

namespace quench::testing {

/// Grows a random graph. Each move takes a float value and gives another of the same type.
///
/// C++ leaves the order of arguments open, so no call here has two that throw the dice.
class GraphGrower {
 public:
  GraphGrower(Graph& graph, uint64_t seed, Scale scale);
  void grow();

 private:
  // random_graph.cpp: the materials, and arithmetic.
  Expr random_size();
  Shape large_shape();
  int64_t scaled(int64_t size, int64_t most_times);
  int64_t most_channels() const;
  Value input(DType dtype, const Shape& shape);
  Value weight(const Dims& dims, int64_t fan_in = 1);
  Value leaf(DType dtype, const Shape& shape);
  Shape thinned(Shape shape);
  Value partner(const Shape& shape);
  Value mask(const Shape& shape);
  Value integers(const Shape& shape);
  Value recent();
  int any_axis(Value x) { return dice_.below(x->rank()); }
  std::vector<int> some_axes(Value x);
  void add_outputs();

  Value unary(Value x);
  Value open_broadcast(Value x);
  Value binary(Value x);
  Value choice(Value x);
  Value other_type(Value x);
  Value reduction(Value x);
  Value norm(Value x);
  Value softmax(Value x);
  Value scan(Value x);

  // random_views.cpp
  Value with_rank(Value x, int rank);
  Value with_fixed_axis(Value x, int axis);
  Value transpose(Value x);
  Value reshape(Value x);
  Value slice(Value x);
  Value pad(Value x);
  Value repeat(Value x);
  Value concat(Value x);
  Value gather(Value x);
  Value scatter(Value x);
  Value sort(Value x);

  // random_products.cpp
  ir::Window window_over(Value x, Dims& sizes);
  Value finish_layer(Value y, int channel_axis);
  Value linear(Value x);
  Value batched_product(Value x);
  Value conv(Value x);
  Value conv_transpose(Value x);
  Value two_products(Value x);
  Value pool(Value x);
  Value relative_bias(const Shape& square);
  Value mask_scores(Value scores);
  Value attention(Value x);

  Graph& graph_;
  Dice dice_;
  DType dtype_;
  bool is_large_;
  std::vector<Value> values_;
};

}  // namespace quench::testing
