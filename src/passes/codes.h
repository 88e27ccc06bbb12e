#pragma once

#include <optional>

#include "ir/graph.h"
#include "passes/product_math.h"

/// A quantized tensor is a scale times *codes*: floats that a byte holds, as whole numbers or as
/// FP8. So the graph needs no products of bytes, and the schedule finds them by their operands.
namespace quench {

struct WholeRange {
  double low = 0;
  double high = 0;
};

/// Bounds on the elements, if the graph shows that all are whole numbers.
std::optional<WholeRange> whole_range(Value value);

/// i8 or u8, if that holds every element exactly.
std::optional<DType> code_type(Value value);

/// Whether the graph shows that every element is an FP8 number.
bool is_e4m3(Value value);

/// How the node multiplies, if it is an ungrouped product of codes and fixed, signed ones.
std::optional<Math> code_math(Value node);
inline bool multiplies_codes(Value node) { return code_math(node).has_value(); }

/// Rounds a float32 tensor to the nearest of 256 values, up to 127 * scale in magnitude. If the
/// graph shows that no element is negative, the steps are half as large.
Value quantize_and_restore(Value x, float scale);
/// The same for FP8, whose greatest number stands for that magnitude.
Value quantize_to_fp8_and_restore(Value x, float scale);

}  // namespace quench
