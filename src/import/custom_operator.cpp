// A node that code from outside Quench computes, between two segments.

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"
#include "onnx/custom_operators.h"

namespace quench::importer {
namespace {

Outputs call_custom_operator(const OnnxNode& node) {
  std::vector<Value> operands;
  std::vector<onnx::CustomOperand> given;
  const Dims shape_inputs = node.integers(onnx::shape_inputs_attribute);
  std::vector<Shape> values;
  for (const int64_t i : shape_inputs) {
    if (i < 0 || i >= std::ssize(node.items()) || !is_integer(node.input(i)->dtype)) {
      fail("its shape input {} must be one of its inputs, and hold integers", i);
    }
    constexpr int64_t typical_value = 16;
    values.push_back(node.offsets(i, typical_value));
  }
  for (int i = 0; i < std::ssize(node.items()); ++i) {
    if (!node.has_input(i) || std::ranges::count(shape_inputs, i) > 0) continue;
    operands.push_back(node.input(i));
    given.push_back({operands.back()->dtype, operands.back()->shape});
  }
  const onnx::CustomCall call = onnx::custom_operators()->bind(node.resolved(), given, values);

  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = broadcast_to(cast(operands[i], call.inputs[i].dtype), call.inputs[i].shape);
  }
  std::vector<ControlFlow::ResultType> types;
  for (const auto& [dtype, shape] : call.outputs) {
    for (const Expr& size : shape)
      node.graph().require_at_least(size, 0, "an output needs a size of 0 or more");
    types.push_back({dtype, {shape.begin(), shape.end()}});
  }
  const std::vector<Value> outputs = node.flow().call_on_device(call.function, operands, types);

  const std::vector<Shape> shapes = call.result_shapes([&](size_t output, const Expr& limit) {
    const Expr size = node.flow().measure(outputs.at(output), Expectation::up_to(limit));
    node.graph().require_at_least(limit, size, "a size tensor must be within its bound");
    return size;
  });
  Items results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value result = outputs[i];
    if (shapes[i] != result->shape) {
      result =
          reshape(slice(reshape(result, {result->size()}), 0, 0, product(shapes[i])), shapes[i]);
    }
    results.emplace_back(cast(result, call.result_types[i]));
  }
  return results;
}

}  // namespace

const Operator* find_custom_operator(const onnx::Node& node) {
  static const Operator any = {"", call_custom_operator};
  const onnx::CustomOperators* operators = onnx::custom_operators();
  return operators != nullptr && operators->knows(node) ? &any : nullptr;
}

}  // namespace quench::importer
