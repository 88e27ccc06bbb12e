#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/device_function.h"
#include "onnx/model.h"
#include "shape/expr.h"

/// Operators that code from outside Quench computes. The importer asks here about a node that it
/// does not know.
namespace quench::onnx {

struct CustomOperand {
  DType dtype = DType::f32;
  std::vector<Expr> shape;
};

struct CustomCall {
  DeviceFunctionFactory function;
  // As the function takes them. The node's inputs are converted and broadcast to suit.
  std::vector<CustomOperand> inputs;
  std::vector<CustomOperand> outputs;
  std::vector<DType> result_types;  ///< What the node's readers get.

  /// Gives the size that the function has written to that output of its own.
  using Measure = std::function<Expr(size_t output, const Expr& limit)>;
  /// The node's shapes. Where they are less than the outputs', the elements lie packed at the
  /// front.
  std::function<std::vector<std::vector<Expr>>(const Measure& measure)> result_shapes;
};

/// The attribute that lists a node's shape inputs: those whose values give sizes, and which its
/// function does not get.
inline constexpr const char* shape_inputs_attribute = "tensorrt_plugin_shape_input_indices";

/// A node of this type is imported although nothing reads it. It requires its input to be true.
inline constexpr const char* assertion_operator = "TensorRTAssertion";

struct CustomOperators {
  bool (*knows)(const Node& node);
  /// `values` are those of the shape inputs, and `inputs` the others. Throws Error.
  CustomCall (*bind)(const Node& node, std::span<const CustomOperand> inputs,
                     std::span<const std::vector<Expr>> values);
};

/// They must last as long as the process.
void set_custom_operators(const CustomOperators& operators);
/// Null if there are none.
const CustomOperators* custom_operators();

}  // namespace quench::onnx
