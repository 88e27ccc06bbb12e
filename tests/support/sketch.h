#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "schedule/scheduler.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {

using Kinds = std::vector<std::string>;

/// A fixture for small graphs, spelled as exporters spell them and compiled as for a GPU.
class Sketch : public ::testing::Test {
 protected:
  Sketch() { graph.may_assume = true; }

  Value input(const Shape& shape, DType dtype = DType::f32) {
    return graph.add_input("x" + std::to_string(graph.inputs.size()), dtype, shape);
  }
  /// Scaled so that a product over all axes but the first stays near 1.
  Value weight(const Dims& dims) {
    const int64_t fan_in = element_count(dims) / dims[0];
    return ir::constant(graph, dice_.tensor(DType::f32, dims, 1 / std::sqrt(fan_in)));
  }
  Value linear(Value x, int64_t outputs) {
    const Value product = ir::matmul_transposed(x, weight({outputs, x->shape.back().constant()}));
    return ir::add(product, weight({outputs}));
  }
  /// Channels first, with a bias and "same" padding.
  Value conv(Value x, int64_t outputs, int64_t window, int64_t stride = 1) {
    const Shape pads(2, window / 2);
    const Value w = weight({outputs, window, window, x->shape[1].constant()});
    const Value y = ir::conv(ir::move_axis(x, 1, 3), w, {{stride, stride}, {1, 1}, pads, pads}, 1);
    return ir::add(ir::move_axis(y, 3, 1), weight({outputs, 1, 1}));
  }
  static Value relu(Value x) { return ir::maximum(x, 0.0); }
  static Value standardise(Value x, const std::vector<int>& axes) {
    const Value centred = ir::sub(x, ir::mean(x, axes, true));
    const Value variance = ir::mean(ir::mul(centred, centred), axes, true);
    return ir::div(centred, ir::apply(ScalarOp::sqrt, ir::add(variance, 1e-5)));
  }

  /// Checks the outputs against the reference, and gives the kinds of the regions.
  Kinds compile(const std::vector<Value>& outputs, Precision precision = Precision::fp32) {
    for (const Value output : outputs) {
      graph.outputs.push_back({"y" + std::to_string(graph.outputs.size()), output});
    }
    EXPECT_TRUE(matches_reference(graph, cpu_runner(), {.target = target, .precision = precision}));
    schedule = make_schedule(graph, target, precision);
    Kinds kinds;
    for (const Region& region : schedule.regions) kinds.push_back(region.kind);
    return kinds;
  }

  /// The type of the first buffer that a region writes.
  DType written_type(size_t region) const {
    return schedule.buffers[schedule.regions.at(region).writes.at(0)].dtype;
  }

  Target target = gpu_like_target();
  Graph graph;
  Schedule schedule;

 private:
  Dice dice_{1};
};

}  // namespace quench::testing
