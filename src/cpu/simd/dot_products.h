#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

/// The inner loops of products of bytes. Every instruction set gives the same int32 sums.
namespace quench::cpu {

/// A 32-bit word holds a *group* of a row's terms. The kernel multiplies it by a group of weights
/// for each column, and adds up each group.
enum class RowFormat : std::uint8_t { four_u8, four_i8, two_i16 };

/// sums = initial + a times b, for one panel of columns.
struct DotProduct {
  const std::byte* a = nullptr;  ///< [rows, groups] words.
  int64_t a_pitch = 0;           ///< In bytes.
  int64_t rows = 0;
  int64_t groups = 0;
  const int8_t* b = nullptr;      ///< [groups, panel_width, group_size].
  const void* initial = nullptr;  ///< Rows of int32, which may be `sums`.
  int64_t initial_pitch = 0;
  void* sums = nullptr;
  int64_t pitch = 0;
  bool as_floats = false;  ///< Whether the sums are stored as f32, rather than as int32.
  /// The `b` of the next call, to be fetched meanwhile. It need not be valid memory.
  const int8_t* upcoming = nullptr;
};

/// Converts the same stretch of bytes in each row to terms of the row format. They grow by
/// shift(is_signed).
struct RowPacking {
  const uint8_t* const* starts = nullptr;  ///< Row r is at starts[r * pitch] + skip.
  int64_t pitch = 1;
  int64_t rows = 0;
  int64_t skip = 0;
  int64_t length = 0;
  bool is_signed = false;
  std::byte* terms = nullptr;
  int64_t terms_pitch = 0;  ///< In bytes.
};

/// Up to here, two products with unsigned bytes add up within 16 bits.
inline constexpr int largest_7_bit_weight = 64;

struct DotKernels {
  std::string_view name;
  int largest_weight = 0;  ///< In magnitude.
  int64_t panel_width = 0;
  RowFormat format = RowFormat::four_u8;
  void (*pack)(const RowPacking& rows) = nullptr;
  void (*multiply)(const DotProduct& product) = nullptr;
  /// It works on as many rows, and on as many groups, as are a multiple of this. The spare rows
  /// need room, and the spare groups weights of zero.
  int64_t multiple = 1;
  /// If there are any, a thread calls these two around its calls of `multiply`.
  void (*begin)() = nullptr;
  void (*end)() = nullptr;

  int64_t group_size() const { return format == RowFormat::two_i16 ? 2 : 4; }
  int shift(bool is_signed) const {
    if (is_signed) return format == RowFormat::four_u8 ? 128 : 0;
    return format == RowFormat::four_i8 ? -128 : 0;
  }
};

/// The kernels that this processor can run, best first, within the instruction set of that name.
std::vector<const DotKernels*> supported_dot_kernels(std::string_view instruction_set);

}  // namespace quench::cpu
