#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace quench {

/// How products multiply. They accumulate in float32, or else exactly. With i8 and u8 that is the
/// type of the first operand, and the second is i8. For e4m3's sums see docs/precision.md.
enum class Math : std::uint8_t { f32, tf32, f16, bf16, i8, u8, e4m3 };

inline bool is_integer(Math math) { return math == Math::i8 || math == Math::u8; }
inline bool is_quantized(Math math) { return is_integer(math) || math == Math::e4m3; }
/// Of the buffer of a MatMul's or Conv's first or second operand.
inline DType operand_type(Math math, int position) {
  if (is_integer(math)) return math == Math::u8 && position == 0 ? DType::u8 : DType::i8;
  if (math == Math::e4m3) return DType::f8e4m3fn;
  return math == Math::f16 ? DType::f16 : math == Math::bf16 ? DType::bf16 : DType::f32;
}

}  // namespace quench
