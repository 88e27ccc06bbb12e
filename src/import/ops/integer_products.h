#pragma once

#include "import/onnx_node.h"

/// Exact products of quantized tensors.
///
/// With fixed weights they are products of bytes (see passes/codes.h), from which the zero points'
/// share is subtracted. Otherwise the factors are bytes less their zero point, which every float
/// type holds. Either way the sums are float32, which holds whole numbers up to 2^24. So a product
/// is cut along its inner axis into parts that cannot exceed that, and those are added as integers.
namespace quench::importer {

struct Codes {
  Value values;
  Value zero_point;  ///< Can be broadcast to the values. May be null.
};

// These give i32, or f32 if the codes are 8-bit floats.
Value matmul_of_codes(const Codes& a, const Codes& b);
/// With the node's attributes and no bias.
Value conv_of_codes(const OnnxNode& node, const Codes& x, const Codes& weights);

}  // namespace quench::importer
