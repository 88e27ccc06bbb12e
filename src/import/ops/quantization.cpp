#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

/// A scale or a zero point, for the whole tensor, for each index of an axis or for each block.
Value spread_over(const OnnxNode& node, Value parameter, Value x) {
  if (parameter->size() == 1) return reshape(parameter, {});
  const int axis = node.axis(x->rank(), 1);
  const int64_t block = node.integer("block_size", 0);
  if (block <= 0)
    return along(with_shape(parameter, {x->shape[axis]}, "a scale or zero point"), axis, x->rank());
  Shape blocks = x->shape;
  blocks[axis] = ceil_div(blocks[axis], block);
  Index index = variables_over(x->shape);
  index[axis] = floor_div(index[axis], block);
  return reindex(with_shape(parameter, blocks, "a scale or zero point"), x->shape, index);
}

/// Rounds, adds the zero point and saturates.
Item to_codes(Value scaled, Operand zero_point, DType dtype, bool saturate = true) {
  if (zero_point.value != nullptr) zero_point = cast(zero_point.value, scaled->dtype);
  if (is_float(dtype)) return convert_to(add(scaled, zero_point), dtype, {saturate});
  const double least = to_double(identity_of(ReduceOp::max, dtype));
  const double greatest = to_double(identity_of(ReduceOp::min, dtype));
  const DType held_as = is_native(dtype) ? dtype : DType::i8;
  return {cast(clamp(add(round(scaled), zero_point), least, greatest),
               dtype == DType::u4 ? DType::u8 : held_as),
          dtype};
}

Item quantize_linear(const OnnxNode& node) {
  const Value x = node.input(0);
  const DType precision = node.dtype("precision", node.input(1)->dtype);
  const Value scale = cast(spread_over(node, node.input(1), x), precision);
  const DType dtype =
      node.dtype("output_dtype", node.has_input(2) ? node.item(2).dtype : DType::u8);
  const Operand zero_point =
      node.has_input(2) ? Operand(spread_over(node, node.input(2), x)) : Operand(0);
  const Value quotient = cast(div(widen(cast(x, precision)), widen(scale)), precision);
  return to_codes(widen(quotient), zero_point, dtype, node.flag("saturate", true));
}

Value dequantize_linear(const OnnxNode& node) {
  const Value x = node.input(0);
  Value y = cast(x, DType::f32);
  if (node.has_input(2)) y = sub(y, cast(spread_over(node, node.input(2), x), DType::f32));
  y = mul(y, cast(spread_over(node, node.input(1), x), DType::f32));
  return cast(y, node.dtype("output_dtype", node.input(1)->dtype));
}

Outputs dynamic_quantize_linear(const OnnxNode& node) {
  const Value x = node.input(0);
  const std::vector<int> axes = axes_between(0, x->rank());
  const Value low = minimum(reduce(ReduceOp::min, x, axes, false), 0);
  const Value high = maximum(reduce(ReduceOp::max, x, axes, false), 0);
  const Value scale = select(equal(low, high), 1, div(sub(high, low), 255));
  const Value zero_point = from_float(div(neg(low), scale), DType::u8);
  return {to_codes(div(x, scale), zero_point, DType::u8), scale, zero_point};
}

/// A parameter that is a vector runs along `axis` of a tensor of that rank.
Value aligned(Value parameter, int axis, int rank) {
  if (parameter->size() == 1) return reshape(parameter, {});
  return parameter->rank() == 1 ? along(parameter, resolve_axis(axis, rank), rank) : parameter;
}

/// Input `i` less its zero point, in a type that sums of products are exact in.
Value centred(const OnnxNode& node, int i, int zero_point, int axis) {
  const Value x = node.input(i);
  const DType dtype = is_float(x->dtype) ? DType::f32 : DType::i32;
  if (!node.has_input(zero_point)) return cast(x, dtype);
  return sub(cast(x, dtype), aligned(cast(node.input(zero_point), dtype), axis, x->rank()));
}

Value matmul_integer(const OnnxNode& node) {
  return matmul(centred(node, 0, 2, -2), centred(node, 1, 3, -1));
}

Value conv_integer(const OnnxNode& node) {
  return convolve(node, centred(node, 0, 2, 1), centred(node, 1, 3, 0));
}

/// The last step of QLinearMatMul and QLinearConv. The axes are those of the operands' scales.
Item requantize(const OnnxNode& node, Value sums, int first_axis, int second_axis) {
  const auto scale = [&](int i, int axis) {
    return aligned(cast(node.input(i), DType::f32), axis, sums->rank());
  };
  const Value factor = div(mul(scale(1, first_axis), scale(4, second_axis)), scale(6, first_axis));
  return to_codes(mul(cast(sums, DType::f32), factor),
                  aligned(node.input(7), first_axis, sums->rank()), node.item(7).dtype);
}

Item quantized_matmul(const OnnxNode& node) {
  return requantize(node, matmul(centred(node, 0, 2, -2), centred(node, 3, 5, -1)), -2, -1);
}

Item quantized_conv(const OnnxNode& node) {
  return requantize(
      node, add_bias(node, 8, convolve(node, centred(node, 0, 2, 1), centred(node, 3, 5, 0))), 1,
      1);
}

}  // namespace

Operators quantization_operators() {
  return {
      {"ConvInteger", conv_integer},
      {"DequantizeLinear", dequantize_linear},
      {"DynamicQuantizeLinear", dynamic_quantize_linear},
      {"MatMulInteger", matmul_integer},
      {"QLinearConv", quantized_conv},
      {"QLinearMatMul", quantized_matmul},
      {"QuantizeLinear", quantize_linear},
  };
}

}  // namespace quench::importer
