#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/tensor.h"

namespace quench {

/// What a pointwise node computes.
///
/// Half types compute as float32, and only `cast` must round to them. Integers wrap. Integer `div`
/// and `rem` truncate, and give 0 for a divisor of 0. `min` and `max` pass NaN on. `round` goes to
/// even. A cast from float to integer truncates and saturates at 64 bits (NaN gives 0), then wraps.
/// On bool the bit operations are the logical ones. A shift by the width or more gives 0.
/// `round_e4m3` gives the nearest FP8 number, as a float: see float_to_e4m3.
enum class ScalarOp : std::uint8_t {
  // clang-format off
  cast, neg, abs, sqrt, exp, expm1, log, log1p, sin, cos, tan, asin, acos, atan, sinh, cosh,
  asinh, acosh, atanh, tanh, sigmoid, erf, floor, ceil, round, round_e4m3, bit_not,
  add, sub, mul, div, rem, pow, min, max, bit_and, bit_or, bit_xor, shift_left, shift_right,
  equal, less, less_equal,  // These give bool.
  select,                   // condition, if true, if false
  // clang-format on
};

enum class ReduceOp : std::uint8_t { sum, product, min, max };

std::string_view op_name(ScalarOp op);
std::string_view op_name(ReduceOp op);
int operand_count(ScalarOp op);
/// Roughly in additions, for deciding between storing and recomputing.
int op_cost(ScalarOp op);
inline bool is_comparison(ScalarOp op) {
  return op == ScalarOp::equal || op == ScalarOp::less || op == ScalarOp::less_equal;
}

ScalarOp combiner(ReduceOp op);
Scalar identity_of(ReduceOp op, DType dtype);

/// The definition of each operation. `from` is the last operand's type and `to` the result's.
Scalar apply_scalar(ScalarOp op, DType from, DType to, std::span<const Scalar> operands);

}  // namespace quench
