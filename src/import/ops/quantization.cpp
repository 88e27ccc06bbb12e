#include "import/ops/quantization.h"

#include "base/error.h"
#include "import/narrow_types.h"
#include "import/ops/window.h"

namespace quench::importer {
namespace {

/// A scale or a zero point, for the whole tensor, for each index of an axis or for each block.
Value spread_over(const OnnxNode& node, Value parameter, Value x) {
  if (parameter->size() == 1) return reshape(parameter, {});
  const int axis = node.axis(x->rank(), 1);
  const int64_t block = node.integer("block_size", 0);
  if (block > 0) return spread_over_blocks(parameter, x->shape, axis, block);
  return along(with_shape(parameter, {x->shape[axis]}, "a scale or zero point"), axis, x->rank());
}

Outputs dynamic_quantize_linear(const OnnxNode& node) {
  const auto [codes, scale, zero_point] = quantize_dynamically(node.input(0));
  return {codes, scale, zero_point};
}

Value matmul_integer(const OnnxNode& node) {
  return matmul_of_codes(codes_of(node, node.input(0), 2, -2),
                         codes_of(node, node.input(1), 3, -1));
}

Value conv_integer(const OnnxNode& node) {
  return conv_of_codes(node, codes_of(node, node.input(0), 2, 1),
                       codes_of(node, node.input(1), 3, 0));
}

/// The last step of QLinearMatMul and QLinearConv. The axes are those of the operands' scales.
Item requantize(const OnnxNode& node, Value sums, int first_axis, int second_axis) {
  const auto scale = [&](int i, int axis) {
    return cast(aligned(node.input(i), axis, sums->rank()), DType::f32);
  };
  const Value factor = div(mul(scale(1, first_axis), scale(4, second_axis)), scale(6, first_axis));
  return to_codes(mul(cast(sums, DType::f32), factor),
                  aligned(node.input(7), first_axis, sums->rank()), node.item(7).dtype);
}

Item quantized_matmul(const OnnxNode& node) {
  const Value sums =
      matmul_of_codes(codes_of(node, node.input(0), 2, -2), codes_of(node, node.input(3), 5, -1));
  return requantize(node, sums, -2, -1);
}

Item quantized_conv(const OnnxNode& node) { return quantized_conv_of(node, node.input(0)); }

}  // namespace

Item quantize_linear(const OnnxNode& node) {
  const Value x = node.input(0);
  // As in ONNX Runtime, a half quotient is not rounded before it becomes a code, unless asked.
  const DType precision = node.dtype("precision", widen(node.input(1))->dtype);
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

Item quantized_conv_of(const OnnxNode& node, Value x) {
  const Value sums =
      conv_of_codes(node, codes_of(node, x, 2, 1), codes_of(node, node.input(3), 5, 0));
  return requantize(node, add_bias(node, 8, sums), 1, 1);
}

Item to_codes(Value scaled, Operand zero_point, DType dtype, bool saturate) {
  if (zero_point.value != nullptr) zero_point = cast(zero_point.value, scaled->dtype);
  if (is_float(dtype)) return convert_to(add(scaled, zero_point), dtype, {saturate});
  const double least = to_double(identity_of(ReduceOp::max, dtype));
  const double greatest = to_double(identity_of(ReduceOp::min, dtype));
  const DType held_as = is_native(dtype) ? dtype : DType::i8;
  return {cast(clamp(add(round(scaled), zero_point), least, greatest),
               dtype == DType::u4 ? DType::u8 : held_as),
          dtype};
}

Value aligned(Value parameter, int axis, int rank) {
  if (parameter->size() == 1) return reshape(parameter, {});
  return parameter->rank() == 1 ? along(parameter, resolve_axis(axis, rank), rank) : parameter;
}

Codes codes_of(const OnnxNode& node, Value x, int zero_point, int axis) {
  return {x,
          node.has_input(zero_point) ? aligned(node.input(zero_point), axis, x->rank()) : nullptr};
}

Value scaled_sums(Value sums, Value first_scale, Value second_scale) {
  const auto factor = [&](Value scale) { return widen(aligned(scale, -1, sums->rank())); };
  return mul(cast(sums, DType::f32), mul(factor(first_scale), factor(second_scale)));
}

Value dequantized_by(const OnnxNode& node, Value x, int scale, int zero_point) {
  const Item zero = node.has_input(zero_point) ? node.scalar_input(zero_point) : Item();
  return node.call("DequantizeLinear", {x, node.scalar_input(scale), zero})[0].tensor;
}

Shape in_blocks(Shape shape, int axis, int64_t block) {
  if (block < 1 || block > largest_size) fail("a block cannot have {} elements", block);
  shape[axis] = ceil_div(shape[axis], block);
  return shape;
}

Value spread_over_blocks(Value parameter, const Shape& shape, int axis, int64_t block) {
  parameter = with_shape(parameter, in_blocks(shape, axis, block), "a scale or zero point");
  Index index = variables_over(shape);
  index[axis] = floor_div(index[axis], block);
  return reindex(parameter, shape, index);
}

DynamicBytes quantize_dynamically(Value x, int kept_axes) {
  const std::vector<int> axes = axes_between(kept_axes, x->rank());
  const Value low = minimum(reduce(ReduceOp::min, x, axes, kept_axes > 0), 0);
  const Value high = maximum(reduce(ReduceOp::max, x, axes, kept_axes > 0), 0);
  const Value scale = select(equal(low, high), 1, div(sub(high, low), 255));
  const Value zero_point = from_float(div(neg(low), scale), DType::u8);
  return {to_codes(div(x, scale), zero_point, DType::u8).tensor, scale, zero_point};
}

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
