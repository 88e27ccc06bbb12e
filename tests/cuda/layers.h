#pragma once

#include <cmath>
#include <functional>
#include <limits>

#include "ir/builder.h"
#include "passes/pipeline.h"
#include "schedule/scheduler.h"
#include "support/dice.h"

namespace quench::testing {

/// Builds small models layer by layer, with seeded weights that keep values near 1.
class Layers {
 public:
  using Model = std::function<Value(Layers&)>;

  Layers(Graph& graph, const Model& model) : graph_(graph) {
    graph.outputs.push_back({"y", model(*this)});
  }

  Expr size(Range range, int64_t hint) { return graph_.add_symbol(range, hint); }

  Value input(const Shape& shape) {
    return graph_.add_input(fmt::format("x{}", graph_.inputs.size()), DType::f32, shape);
  }

  Value weight(const Dims& dims, int64_t fan_in = 1) {
    const double scale = std::exp2(-std::ceil(std::log2(fan_in) / 2));
    return ir::constant(graph_, dice_.tensor(DType::f32, dims, scale));
  }

  Value linear(Value x, int64_t width) {
    const int64_t depth = x->shape.back().constant();
    const Value product = ir::matmul(x, weight({depth, width}, depth));
    return ir::add(product, weight({width}));
  }

  /// Channels last, with a window of 3 and a bias.
  Value conv(Value x, int64_t width, int64_t stride = 1, int64_t groups = 1) {
    const size_t axes = x->rank() - 2;
    Dims dims(axes + 2, 3);
    dims.front() = width;
    dims.back() = x->shape.back().constant() / groups;
    const ir::Window window = {Dims(axes, stride), Dims(axes, 1), Shape(axes, 1), Shape(axes, 1)};
    const Value sums = ir::conv(x, weight(dims, element_count(dims) / width), window, groups);
    return ir::add(sums, weight({width}));
  }

  static Value relu(Value x) { return ir::maximum(x, 0.0); }

 private:
  Graph& graph_;
  Dice dice_{1};
};

/// An RMS norm and a gated layer, between two products.
inline Value normed_gate(Layers& net) {
  const Value x = Layers::relu(net.linear(net.input({2, net.size({1, 90}, 37), 64}), 64));
  const Value square = ir::mean(ir::mul(x, x), {2}, true);
  const Value normed = ir::div(x, ir::apply(ScalarOp::sqrt, ir::add(square, 1e-5)));
  const Value gate = ir::apply(ScalarOp::sigmoid, net.linear(normed, 96));
  return net.linear(ir::mul(gate, net.linear(normed, 96)), 24);
}

/// Hides the keys that do not lie that many places before their query.
inline Value banded(Value scores, int64_t nearest, int64_t farthest) {
  const Index at = variables_over(scores->shape);
  const Value distance = ir::iota(*scores->graph, scores->shape, at[2] - at[3]);
  const Value is_seen = ir::apply(
      ScalarOp::bit_and, {ir::less_equal(nearest, distance), ir::less_equal(distance, farthest)});
  return ir::select(is_seen, scores, -std::numeric_limits<double>::infinity());
}

/// Four heads of 64, with their projections.
inline Value attention_layer(Layers& net, const Expr& batch, const Expr& tokens,
                             const std::function<Value(Value scores)>& mask) {
  const Value x = net.input({batch, tokens, 32});
  const auto heads = [&] {
    return ir::transpose(ir::reshape(net.linear(x, 256), {batch, tokens, 4, 64}), {0, 2, 1, 3});
  };
  const Value q = heads();
  const Value k = heads();
  const Value scores = mask(ir::mul(ir::matmul_transposed(q, k), 0.125));
  const Value mixed = ir::matmul(ir::softmax(scores, 3), heads());
  return net.linear(ir::reshape(ir::transpose(mixed, {0, 2, 1, 3}), {batch, tokens, 256}), 16);
}

inline Schedule gpu_schedule(const Layers::Model& model, Precision precision = Precision::fp32) {
  Graph graph;
  const Layers layers(graph, model);
  optimize(graph, {Target::gpu(), precision});
  return make_schedule(graph, Target::gpu(), precision);
}

}  // namespace quench::testing
