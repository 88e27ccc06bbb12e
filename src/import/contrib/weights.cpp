// ONNX Runtime's operators on packed weights that have a scale for each block.

#include "import/contrib/weights.h"

#include "base/error.h"
#include "import/indices.h"
#include "import/ops/quantization.h"

namespace quench::importer {

Value codes_in(Value bytes, int bits) {
  if (bytes->dtype != DType::u8) fail("packed codes must be u8, not {}", dtype_name(bytes->dtype));
  if (bits == 8) return bytes;
  const int rank = bytes->rank();
  const Value shifts = mul(count_up(*bytes->graph, 8 / bits, DType::u8), bits);
  const Value shifted = apply(ScalarOp::shift_right, {unsqueeze(bytes, rank), shifts});
  return merge_axes(both(shifted, (1 << bits) - 1), rank - 1, rank + 1);
}

namespace {

int64_t size_attribute(const OnnxNode& node, std::string_view name) {
  const int64_t size = node.integer(name);
  if (size < 1 || size > largest_size)
    fail("{} must be a positive 32-bit number, not {}", name, size);
  return size;
}

int code_bits(const OnnxNode& node) {
  const int64_t bits = node.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) {
    fail("codes of {} bits are not supported. Quantize to 2, 4 or 8 bits", bits);
  }
  return static_cast<int>(bits);
}

/// Input 3, as floats of the shape `blocks`. Bytes are packed, each row by itself. The default is
/// the middle code.
Value packed_zero_points(const OnnxNode& node, const Shape& blocks, int bits) {
  if (!node.has_input(3)) return full(node.graph(), DType::f32, blocks, int64_t{1} << (bits - 1));
  const Value given = node.input(3);
  if (is_float(given->dtype)) return widen(reshape(given, blocks));
  const int last = static_cast<int>(blocks.size()) - 1;
  const Value codes = codes_in(reshape(given, in_blocks(blocks, last, 8 / bits)), bits);
  return cast(slice(codes, last, 0, blocks[last]), DType::f32);
}

/// Input 0 times the transpose of the weights, which are f32.
Value times_transposed(const OnnxNode& node, Value weights) {
  const Value a = node.input(0, 1);
  return matmul(a, move_axis(cast(weights, a->dtype), 0, 1));
}

/// [N, K], in f32.
Value nbits_weights(const OnnxNode& node) {
  const Shape shape = {size_attribute(node, "N"), size_attribute(node, "K")};
  if (node.input(1)->size() == 0) return full(node.graph(), DType::f32, shape, 0.0);
  const int bits = code_bits(node);
  const int64_t block = size_attribute(node, "block_size");
  if (block % 8 != 0) fail("the block size must be a multiple of 8, but it is {}", block);
  const Shape blocks = in_blocks(shape, 1, block);
  const auto for_each_weight = [&](Value parameter) {
    if (!node.has_input(4)) return spread_over_blocks(parameter, shape, 1, block);
    const Value listed = node.input_of_rank(4, 1);
    node.graph().require_at_least(listed->size(), shape[1], "g_idx must give each input a block");
    const Positions groups =
        checked_between(node.flow(), slice(listed, 0, 0, shape[1]), 0, blocks[1] - 1, "block");
    return zero_unless(groups.is_valid, take(parameter, 1, groups.value), 1);
  };
  const Value bytes = reshape(node.input(1), {shape[0], blocks[1] * (block * bits / 8)});
  const Value codes = cast(slice(codes_in(bytes, bits), 1, 0, shape[1]), DType::f32);
  return mul(sub(codes, for_each_weight(packed_zero_points(node, blocks, bits))),
             for_each_weight(widen(reshape(node.input(2), blocks))));
}

Value matmul_nbits(const OnnxNode& node) {
  if (node.flag("weight_prepacked")) {
    fail("its weights are laid out for ONNX Runtime's GPU kernels. Export without prepacking");
  }
  const Value y = times_transposed(node, nbits_weights(node));
  return node.has_input(5) ? add(y, with_shape(node.input(5), {y->shape.back()}, "the bias")) : y;
}

/// The numbers that the codes of bitsandbytes stand for.
std::vector<float> bnb4_levels(int64_t quant_type) {
  if (quant_type == 1) {  // NF4: quantiles of the normal distribution.
    return {-1.0F,        -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F,
            -0.09105004F, 0.0F,        0.0795803F,   0.1609302F,   0.2461123F,   0.33791524F,
            0.44070983F,  0.562617F,   0.72295684F,  1.0F};
  }
  if (quant_type != 0) fail("quant_type must be 0 (FP4) or 1 (NF4), but it is {}", quant_type);
  std::vector<float> levels;
  for (const float sign : {1.0F, -1.0F}) {
    for (const float size : {0.0F, 0.0625F, 8.0F, 12.0F, 4.0F, 6.0F, 2.0F, 3.0F})
      levels.push_back(sign * size / 12);
  }
  return levels;
}

/// Its blocks run on from row to row, and a byte's high half comes first.
Value matmul_bnb4(const OnnxNode& node) {
  const Shape shape = {size_attribute(node, "N"), size_attribute(node, "K")};
  const Shape flat = {product(shape)};
  const Value pairs = codes_in(reshape(node.input(1), {ceil_div(flat[0], 2), 1}), 4);
  const Value codes = slice(merge_axes(flip(pairs, 1), 0, 2), 0, 0, flat[0]);
  const Value levels = look_up(bnb4_levels(node.integer("quant_type")), cast(codes, DType::i32));
  const Value scales =
      spread_over_blocks(widen(node.input(2)), flat, 0, node.integer("block_size"));
  const Value weights = reshape(mul(levels, scales), shape);
  return times_transposed(node, node.flag("transB", true) ? weights : move_axis(weights, 0, 1));
}

/// Only what is gathered is expanded. As the operator defines, a bad index gives zeros.
Value gather_block_quantized(const OnnxNode& node) {
  const Value data = node.input(0, 1);
  const int last = data->rank() - 1;
  const int gather_axis = resolve_axis(node.integer("gather_axis", 0), data->rank());
  const int block_axis = resolve_axis(node.integer("quantize_axis", 1), data->rank());
  const bool is_packed = node.item(0).dtype == DType::u8;
  const int bits = is_packed ? code_bits(node) : 8;
  if (is_packed && (block_axis != last || gather_axis == last)) {
    fail("u8 data must be quantized along its last axis, and gathered along another");
  }
  Shape shape = data->shape;
  shape[last] = shape[last] * (8 / bits);
  int64_t block = node.integer("block_size", 128);
  if (block == 0 && shape[block_axis].is_constant()) block = shape[block_axis].constant();
  const Shape blocks = in_blocks(shape, block_axis, block);

  const Value positions = wrap_negative(cast(node.input(1), DType::i64), shape[gather_axis]);
  const auto gathered = [&](Value parameter) {
    const Value each = spread_over_blocks(parameter, shape, block_axis, block);
    return cast(take(each, gather_axis, positions), DType::f32);
  };
  const Value rows = take(data, gather_axis, positions);
  Value y = cast(is_packed ? codes_in(rows, bits) : rows, DType::f32);
  if (node.has_input(3)) {
    y = sub(y, gathered(is_packed ? packed_zero_points(node, blocks, bits) : node.input(3)));
  } else if (is_packed) {
    y = sub(y, 1 << (bits - 1));
  }
  y = cast(mul(y, gathered(broadcast_to(node.input(2), blocks))), node.input(2)->dtype);
  const Value size = size_value(node.graph(), shape[gather_axis]);
  return zero_unless(both(less_equal(0, positions), less(positions, size)), y, gather_axis);
}

}  // namespace

Operators contrib_weight_operators() {
  return {
      {"GatherBlockQuantized", gather_block_quantized, Types::as_given, microsoft},
      {"MatMulBnb4", matmul_bnb4, Types::as_given, microsoft},
      {"MatMulNBits", matmul_nbits, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
