#pragma once

#include <optional>

#include "ir/graph.h"

/// A quantized tensor is a scale times *codes*: floats that are whole numbers, and fit in a byte.
/// So the graph needs no integer products, and the schedule finds them by their operands' ranges.
namespace quench {

struct WholeRange {
  double low = 0;
  double high = 0;
};

/// Bounds on the elements, if the graph shows that all are whole numbers.
std::optional<WholeRange> whole_range(Value value);

/// i8 or u8, if that holds every element exactly.
std::optional<DType> code_type(Value value);

/// Whether it is an ungrouped product of codes and fixed, signed ones.
bool multiplies_codes(Value node);

/// Rounds a float32 tensor to the nearest of 256 values, up to 127 * scale in magnitude. If the
/// graph shows that no element is negative, the steps are half as large.
Value quantize_and_restore(Value x, float scale);

}  // namespace quench
