#include <cmath>
#include <numbers>

#include "import/formulas.h"
#include "import/operators.h"
#include "import/ops/activations.h"

namespace quench::importer {
namespace {

Value relu(const OnnxNode& node) { return maximum(node.input(0), 0); }

Value leaky_relu_node(const OnnxNode& node) {
  return leaky_relu(node.input(0), node.real("alpha", 0.01));
}

Value parametric_relu(const OnnxNode& node) {
  return leaky_relu(node.input(0), broadcast_to(node.input(1), node.input(0)->shape));
}

Value thresholded_relu_node(const OnnxNode& node) {
  return thresholded_relu(node.input(0), node.real("alpha", 1));
}

Value elu_node(const OnnxNode& node) { return elu(node.input(0), node.real("alpha", 1)); }

Value selu(const OnnxNode& node) {
  return mul(elu(node.input(0), node.real("alpha", 1.6732632423543772)),
             node.real("gamma", 1.0507009873554805));
}

Value celu(const OnnxNode& node) {
  const Value x = node.input(0);
  const double alpha = node.real("alpha", 1);
  return add(maximum(x, 0), minimum(mul(expm1(div(x, alpha)), alpha), 0));
}

Value hard_sigmoid_node(const OnnxNode& node) {
  return hard_sigmoid(node.input(0), node.real("alpha", 0.2), node.real("beta", 0.5));
}

Value hard_swish(const OnnxNode& node) {
  return mul(node.input(0), hard_sigmoid(node.input(0), 1.0 / 6, 0.5));
}

Value softplus_node(const OnnxNode& node) { return softplus(node.input(0)); }
Value softsign_node(const OnnxNode& node) { return softsign(node.input(0)); }
Value mish(const OnnxNode& node) { return mul(node.input(0), tanh(softplus(node.input(0)))); }

Value swish(const OnnxNode& node) {
  return mul(node.input(0), sigmoid(mul(node.input(0), node.real("alpha", 1))));
}

Value gelu(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value step =
      node.choice("approximate", {"none", "tanh"}) == "none"
          ? apply(ScalarOp::erf, mul(x, 1 / std::numbers::sqrt2))
          : tanh(mul(add(x, mul(mul(square(x), x), 0.044715)), std::sqrt(2 / std::numbers::pi)));
  return mul(mul(x, 0.5), add(step, 1));
}

template <Value (*gate)(const OnnxNode&)>
Value gated(const OnnxNode& node) {
  return mul(gate(node), node.input(1));
}

Value shrink(const OnnxNode& node) {
  const Value x = as_float(node.input(0));
  const double bias = node.real("bias", 0);
  const double limit = node.real("lambd", 0.5);
  return cast(select(less(x, -limit), add(x, bias), select(less(limit, x), sub(x, bias), 0)),
              node.input(0)->dtype);
}

Value hardmax(Value x, int axis) {
  const Value positions = along(count_up(*x->graph, x->shape[axis]), axis, x->rank());
  return cast(equal(positions, position_of(ReduceOp::max, x, axis)), x->dtype);
}

/// Before operator set 13, these work on the axis and all those after it at once.
template <Value (*function)(Value, int)>
Value along_axis(const OnnxNode& node) {
  const Value x = node.input(0);
  if (node.opset() >= 13) return function(x, node.axis(x->rank(), -1));
  const int axis = node.axis(x->rank(), x->rank() == 1 ? 0 : 1);
  return reshape(function(merge_axes(x, axis, x->rank()), axis), x->shape);
}

}  // namespace

Operators activation_operators() {
  return {
      {"Celu", celu, Types::widened},
      {"Elu", elu_node, Types::widened},
      {"GeGLU", gated<gelu>, Types::widened},
      {"Gelu", gelu, Types::widened},
      {"HardSigmoid", hard_sigmoid_node, Types::widened},
      {"HardSwish", hard_swish, Types::widened},
      {"Hardmax", along_axis<hardmax>},
      {"LeakyRelu", leaky_relu_node},
      {"LogSoftmax", along_axis<log_softmax>, Types::widened},
      {"Mish", mish, Types::widened},
      {"PRelu", parametric_relu},
      {"Relu", relu},
      {"Selu", selu, Types::widened},
      {"Shrink", shrink},
      {"Softmax", along_axis<softmax>},
      {"Softplus", softplus_node, Types::widened},
      {"Softsign", softsign_node, Types::widened},
      {"SwiGLU", gated<swish>, Types::widened},
      {"Swish", swish, Types::widened},
      {"ThresholdedRelu", thresholded_relu_node},
  };
}

}  // namespace quench::importer
