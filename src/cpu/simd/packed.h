#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/simd.h"

namespace quench::cpu {

/// Part of a tile of packed weights, from some column and the start of some block on. See
/// PackedFormat::Layout::words.
struct PackedSlice {
  static constexpr int64_t tile_columns = 64;

  int bits = 4;
  int64_t block = 0;
  int64_t length = 0;               ///< Along k.
  const uint32_t* words = nullptr;  ///< [runs, tile_columns].
  const float* scales = nullptr;    ///< [blocks, tile_columns].
  const float* zeros = nullptr;     ///< The same, or null.
  float common_zero = 0;
  const float* factors = nullptr;
};

/// Rows up to this many are multiplied by weights that never leave the registers.
inline constexpr int64_t most_direct_rows = 2;

struct PackedKernels {
  /// Writes one panel, [length, panel_width], with its length rounded up to whole runs.
  void (*expand)(const PackedSlice& weights, float* panel) = nullptr;
  /// As Simd::multiply, for a whole tile, whole runs and few rows, and without a Finish.
  void (*multiply)(const PackedSlice& weights, const PanelProduct& product) = nullptr;
};

}  // namespace quench::cpu
