#pragma once

#include <cmath>
#include <functional>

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

inline Schedule gpu_schedule(const Layers::Model& model, Precision precision = Precision::fp32) {
  Graph graph;
  const Layers layers(graph, model);
  optimize(graph, {Target::gpu(), precision});
  return make_schedule(graph, Target::gpu(), precision);
}

}  // namespace quench::testing
