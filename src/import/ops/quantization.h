#pragma once

#include "import/formulas.h"
#include "import/operators.h"
#include "import/ops/integer_products.h"

/// What ONNX's quantized operators share with those of other domains.
namespace quench::importer {

Item quantize_linear(const OnnxNode& node);
Value dequantize_linear(const OnnxNode& node);
/// QLinearConv, of an input `x` whose channels come first.
Item quantized_conv_of(const OnnxNode& node, Value x);

/// Rounds, adds the zero point and saturates.
Item to_codes(Value scaled, Operand zero_point, DType dtype, bool saturate = true);

/// A scale or a zero point that is a vector runs along `axis` of a tensor of that rank.
Value aligned(Value parameter, int axis, int rank);
/// `x` with input `zero_point`, if it is there, along `axis`.
Codes codes_of(const OnnxNode& node, Value x, int zero_point, int axis);
/// The sums of a product of codes, as f32. A scale that is a vector runs along the columns.
Value scaled_sums(Value sums, Value first_scale, Value second_scale);
/// `x` as floats, by the one scale and the one zero point that those inputs hold.
Value dequantized_by(const OnnxNode& node, Value x, int scale, int zero_point);

/// `shape`, with an axis counted in blocks. The last block may be short.
Shape in_blocks(Shape shape, int axis, int64_t block);
/// A scale or a zero point for each block, as one for each element.
Value spread_over_blocks(Value parameter, const Shape& shape, int axis, int64_t block);

struct DynamicBytes {
  Value codes;
  Value scale;
  Value zero_point;
};
/// DynamicQuantizeLinear, with a range for each index of the first `kept_axes` axes. The scale and
/// the zero point can be broadcast to the codes.
DynamicBytes quantize_dynamically(Value x, int kept_axes = 0);

}  // namespace quench::importer
