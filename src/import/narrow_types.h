#pragma once

#include "import/onnx_node.h"

/// The 8-bit floats and the 4-bit types, which no node has. Inside a graph their numbers are
/// f32, i8 or u8. As a model's input or output, each element is a byte that holds its code.
///
/// These functions take the native types too.
namespace quench::importer {

struct Rounding {
  enum class Direction : std::uint8_t { up, down, nearest };
  /// Whether a float that is too large becomes the greatest finite one, not infinity or NaN.
  bool saturate = true;
  /// For f8e8m0. The other floats round to nearest even.
  Direction direction = Direction::up;
};

DType stored_type(DType dtype);
/// Between numbers and tensors of stored_type(dtype).
Item decode(Value stored, DType dtype);
Value encode(Value numbers, DType dtype, Rounding rounding = {});

/// ONNX's Cast.
Item convert_to(Value numbers, DType dtype, Rounding rounding = {});
Item constant_item(Graph& graph, const Tensor& tensor);
/// `node_of` is given the tensor or, if its type is not native, its bytes.
Item constant_item(const Tensor& tensor, const std::function<Value(const Tensor&)>& node_of);

}  // namespace quench::importer
