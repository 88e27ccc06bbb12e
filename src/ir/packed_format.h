#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shape/shape.h"

namespace quench {

/// How the weights w[n, k] of an op::PackedMatMul lie in memory:
///
///   w[n, k] = (code[n, k] - zero[n, k / block]) * scale[n, k / block] * factor[n] * gain[k]
///
/// The columns n come in *tiles*, and k in *runs*. Both are padded with zeros to whole ones.
struct PackedFormat {
  enum class Layout : std::uint8_t {
    /// For vectors of columns: a run is one column's 32-bit word, the lowest bits first.
    words,
    /// For the left operand of tensor cores. See cuda/kernels/packed_weights.cuh.
    fragments,
  };
  static constexpr int64_t least_block = 16;
  static constexpr int64_t most_block = 256;

  Layout layout = Layout::words;
  int bits = 4;                    ///< Of a code, which is unsigned: 4 or 8.
  int64_t block = least_block;     ///< A power of two.
  std::optional<int> common_zero;  ///< In the place of an operand of zeros.
  bool has_gains = false;          ///< Only with fragments.

  bool operator==(const PackedFormat&) const = default;

  bool is_valid() const;
  int64_t tile_columns() const { return layout == Layout::words ? 64 : 16; }
  int64_t run() const { return layout == Layout::words ? 32 / bits : 64; }
  int64_t padded_k(int64_t k) const { return (k + run() - 1) / run() * run(); }

  /// [tiles, runs, lines, bytes].
  Shape codes_shape(int64_t n, int64_t k) const;
  /// Of the scales and the zeros: [tiles, blocks, tile_columns].
  Shape blocks_shape(int64_t n, int64_t k) const;
  /// The (n, k) of a code, from the index of its byte. Part 0 has the lowest bits.
  Index code_at(const Index& byte, int part) const;
};

std::string to_string(const PackedFormat& format);

}  // namespace quench
