#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

/// A chain is a series of pointwise operations, each on the float32 result of the one before. That
/// result stays in registers, where a kernel for each operation would store it and load it again.
namespace quench::cpu {

/// An operand with a value for each row and column. Its rows lie anywhere.
struct RowOperand {
  const std::byte* const* starts = nullptr;
  int64_t row_mask = 0;     ///< Row r is at starts[r & row_mask], so 0 repeats the first.
  bool is_uniform = false;  ///< Whether a row is one value that serves all its columns.
};

struct Link {
  enum class Op : std::uint8_t {
    // A chain starts with one of these three.
    load,
    load_i8,
    load_u8,
    add,
    subtract,
    subtract_from,
    multiply,
    divide,
    min,
    max,
    round,
    keep_if,      ///< Takes the operand where the condition fails,
    keep_unless,  ///< or where it holds.
    quantize,     ///< The operand is one Quantizer.
  };
  Op op = Op::load;
  int operand = -1;
  int condition = -1;
};

/// Gives the code of x: round(x / divisor) + zero_point, clamped to a byte's range. NaN has code 0.
struct Quantizer {
  Quantizer(float divisor, float zero_point, bool is_signed)
      : divisor(divisor),
        zero_point(zero_point),
        least(is_signed ? -128 : 0),
        greatest(least + 255),
        reciprocal(1 / divisor),
        is_usual(divisor > 0x1p-60F && divisor < 0x1p60F && zero_point >= least &&
                 zero_point <= greatest &&
                 zero_point == static_cast<float>(static_cast<int>(zero_point))) {}

  float divisor;
  float zero_point;
  float least;
  float greatest;
  float reciprocal;
  /// Whether the zero point is a code, and no quotient that matters is near float32's limits.
  bool is_usual;
};

struct ChainCall {
  std::span<const Link> links;
  const RowOperand* operands = nullptr;  ///< What the links' numbers stand for.
  int64_t rows = 0;
  int64_t columns = 0;  ///< No memory beyond them is touched.
  std::byte* const* out = nullptr;
  bool gives_bytes = false;  ///< Whether the results are codes, to be stored as such.
};

}  // namespace quench::cpu
