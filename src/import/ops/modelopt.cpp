// TensorRT's own spellings of quantization, which NVIDIA's ModelOpt writes.

#include "base/error.h"
#include "import/narrow_types.h"
#include "import/ops/quantization.h"

namespace quench::importer {
namespace {

constexpr std::string_view trt = "trt";

/// ModelOpt first exports float weights behind a marker, and then quantizes them.
[[noreturn]] void fail_unfinished() {
  fail(
      "its weights are still floats, so ModelOpt's export is unfinished. Export with "
      "get_onnx_bytes_and_metadata, or put the file through the exporter for its format in "
      "modelopt.onnx.export");
}

/// "axis" and "block_size" for ONNX's own pair. Where the scales have the rank of the tensor,
/// TensorRT goes by the shapes, and ModelOpt relies on that when it transposes weights.
std::vector<Setting> scale_layout(const OnnxNode& node) {
  const Shape& shape = node.input(0)->shape;
  const Shape& scales = node.input(1)->shape;
  for (size_t axis = 0; shape.size() == scales.size() && axis < shape.size(); ++axis) {
    if (!provably_less(0, scales[axis]) || !provably_less(scales[axis], shape[axis])) continue;
    const Expr block = ceil_div(shape[axis], scales[axis]);
    if (block.is_constant())
      return {{"axis", axis}, {"block_size", node.integer("block_size", block.constant())}};
  }
  return {{"axis", node.integer("axis", node.opset() < 13 ? 0 : 1)},
          {"block_size", node.integer("block_size", 0)}};
}

Outputs quantize_to(const OnnxNode& node, DType dtype) {
  std::vector<Setting> settings = scale_layout(node);
  settings.emplace_back("output_dtype", static_cast<int>(dtype));
  return node.call("QuantizeLinear", node.items(), settings);
}

Outputs trt_quantize(const OnnxNode& node) {
  return quantize_to(
      node, node.dtype("output_dtype", node.has_input(2) ? node.item(2).dtype : DType::i8));
}
Outputs fp8_quantize(const OnnxNode& node) { return quantize_to(node, DType::f8e4m3fn); }
Outputs int4_quantize(const OnnxNode& node) { return quantize_to(node, DType::i4); }

Outputs dequantize_with(const OnnxNode& node, const Item& codes, const Item& scales) {
  if (is_float(codes.dtype) && is_native(codes.dtype)) fail_unfinished();
  std::vector<Setting> settings = scale_layout(node);
  settings.emplace_back("output_dtype", node.integer("output_dtype", 0));
  return node.call("DequantizeLinear", {codes, scales, node.optional_item(2)}, settings);
}

/// Files declare some 8-bit floats as the bytes that hold them.
Item input_as(const OnnxNode& node, int i, DType dtype) {
  return node.item(i).dtype == DType::u8 ? decode(node.input(i), dtype) : node.item(i);
}

Outputs trt_dequantize(const OnnxNode& node) {
  return dequantize_with(node, node.item(0), node.item(1));
}

Outputs fp8_dequantize(const OnnxNode& node) {
  return dequantize_with(node, input_as(node, 0, DType::f8e4m3fn), node.item(1));
}

Outputs mxfp8_dequantize(const OnnxNode& node) {
  return dequantize_with(node, input_as(node, 0, DType::f8e4m3fn),
                         input_as(node, 1, DType::f8e8m0));
}

/// The blocks of input 0, each of which gets its scale from its own largest magnitude.
class DynamicBlocks {
 public:
  DynamicBlocks(const OnnxNode& node, int64_t usual_size)
      : x_(widen(node.input(0))),
        axis_(node.axis(x_->rank(), 1)),
        size_(node.integer("block_size", usual_size)) {}

  Value largest() const {
    const Expr count = in_blocks(x_->shape, axis_, size_)[axis_];
    x_->graph->require_equal(count * size_, x_->shape[axis_], "the blocks must fill the axis");
    return reduce(ReduceOp::max, split_axis(abs(x_), axis_, {count, size_}), {axis_ + 1}, false);
  }

  Item codes(Value scales, DType dtype) const {
    const Value divisors = select(equal(scales, 0), infinity, scales);
    return convert_to(div(x_, spread_over_blocks(divisors, x_->shape, axis_, size_)), dtype);
  }

 private:
  Value x_;
  int axis_;
  int64_t size_;
};

void require_fp8(const OnnxNode& node, std::string_view attribute) {
  if (node.dtype(attribute, DType::f8e4m3fn) != DType::f8e4m3fn) {
    fail("the attribute \"{}\" must be FLOAT8E4M3FN", attribute);
  }
}

/// NVFP4. The blocks' scales are quantized in their turn, to FP8, with input 1 as their scale.
Outputs fp4_dynamic_quantize(const OnnxNode& node) {
  constexpr double largest_fp4 = 6;
  require_fp8(node, "scale_type");
  const DynamicBlocks blocks(node, 16);
  const Value unit = widen(node.scalar_input(1));
  const Item scales = convert_to(div(blocks.largest(), mul(unit, largest_fp4)), DType::f8e4m3fn);
  return {blocks.codes(mul(scales.tensor, unit), DType::f4e2m1), scales};
}

/// Each scale is the least power of two with which its block fits.
Outputs mxfp8_dynamic_quantize(const OnnxNode& node) {
  constexpr double largest_fp8 = 448;
  require_fp8(node, "output_dtype");
  const DynamicBlocks blocks(node, 32);
  const Value exponents = encode(div(blocks.largest(), largest_fp8), DType::f8e8m0);
  return {blocks.codes(decode(exponents, DType::f8e8m0).tensor, DType::f8e4m3fn), exponents};
}

Outputs fp4_marker(const OnnxNode& /*node*/) { fail_unfinished(); }

}  // namespace

Operators modelopt_operators() {
  return {
      {"DequantizeLinear", trt_dequantize, Types::as_given, trt},
      {"QuantizeLinear", trt_quantize, Types::as_given, trt},
      {"TRT_FP4DynamicQuantize", fp4_dynamic_quantize, Types::as_given, any_domain},
      {"TRT_FP4QDQ", fp4_marker, Types::as_given, any_domain},
      {"TRT_FP8DequantizeLinear", fp8_dequantize, Types::as_given, any_domain},
      {"TRT_FP8QuantizeLinear", fp8_quantize, Types::as_given, any_domain},
      {"TRT_INT4DequantizeLinear", trt_dequantize, Types::as_given, any_domain},
      {"TRT_INT4QuantizeLinear", int4_quantize, Types::as_given, any_domain},
      {"TRT_MXFP8DequantizeLinear", mxfp8_dequantize, Types::as_given, any_domain},
      {"TRT_MXFP8DynamicQuantize", mxfp8_dynamic_quantize, Types::as_given, any_domain},
  };
}

}  // namespace quench::importer
