#pragma once

#include "import/onnx_node.h"

/// Exact products of quantized tensors, on the kernels for floats.
///
/// A byte less its zero point is a number that every float type holds, and float32 adds whole
/// numbers exactly up to 2^24. So a product is cut along its inner axis into parts whose sums
/// cannot exceed that, and those are added as integers.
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
