#pragma once

// Tiles that TMA loads from any address, and that wgmma reads.

#include "prelude.cuh"
#include "tma_pipeline.cuh"

/// `rows` by `columns`, cut into swizzled panels whose rows have `row_bytes`: 64 or 128.
template <int rows, int columns, int row_bytes, int element_bytes = 2>
struct TmaTile {
  static constexpr int panel_columns = row_bytes / element_bytes;
  static constexpr int panels = (columns + panel_columns - 1) / panel_columns;
  static constexpr int panel_bytes = rows * row_bytes;
  static constexpr int bytes = panels * panel_bytes;

  /// Fills the pipeline's current stage, in one thread. The map is one that `address_space_map` of
  /// codegen/kernel.h describes, so it fits any pointer and any sizes. Rows from `count` on are
  /// zeros: the box starts so far down the map that they lie outside it.
  template <typename Pipeline, typename I>
  static QUENCH_INLINE void load(const Pipeline& pipeline, unsigned offset, const TensorMap* map,
                                 const void* origin, const void* first_row, long long pitch,
                                 I count, int column) {
    const int missing = rows - static_cast<int>(lesser<I>(count, rows));
    const auto distance = reinterpret_cast<unsigned long long>(first_row) -
                          reinterpret_cast<unsigned long long>(origin) -
                          missing * pitch * element_bytes;
    pipeline.expect_bytes(bytes);
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      pipeline.load(offset + panel * panel_bytes,
                    TmaBox<4>{map,
                              {column + panel * panel_columns, missing,
                               int(distance / 16 % (1 << 30)), int(distance >> 34)}});
    }
  }

  /// Of a byte of a row. `tile` is a shared address.
  static QUENCH_INLINE unsigned address_of(unsigned tile, unsigned row, unsigned byte) {
    const unsigned plain = byte / row_bytes * panel_bytes + row * row_bytes + byte % row_bytes;
    return tile + (plain ^ (plain >> 3 & (row_bytes - 16)));
  }

  /// A thread's part of the 16 rows at (row, column), in the order of wgmma's accumulators. All 32
  /// threads take part.
  template <typename T, int count>
  static QUENCH_INLINE void read_fragment(float (&values)[count], unsigned tile, int row,
                                          int column) {
    static_assert(row_bytes == 128 && sizeof(T) == element_bytes);
    const int lane = threadIdx.x % 32;
    const auto address = [&](int down, int across) {
      const unsigned byte = (column + across) * element_bytes;
      return tile + byte / 128 * panel_bytes + (row + down) * 128 + (byte % 128 ^ down % 8 * 16);
    };
    if constexpr (is_half<T>) {
#pragma unroll
      for (int i = 0; i < count; i += 8) {
        unsigned words[4];
        ldmatrix(words, address(lane % 16, 2 * i + lane / 16 * 8));
        const auto halves = bit_cast<Vector<T, 8>>(words);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[i + j] = widen(halves.at[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < count; i += 2) {
        const auto pair = *shared_pointer<Vector<float, 2>>(
            address(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2));
        values[i] = pair.at[0];
        values[i + 1] = pair.at[1];
      }
    }
  }

  /// The `step`-th 32 bytes of columns, as wgmma's K. `tile` is a shared address in units of 16
  /// bytes.
  static QUENCH_INLINE MatrixDescriptor along_columns(unsigned tile, int step) {
    return describe(tile + (32 * step / row_bytes * panel_bytes + 32 * step % row_bytes) / 16);
  }

  /// The `step`-th 16 rows, as the K of a transposed operand.
  static QUENCH_INLINE MatrixDescriptor along_rows(unsigned tile, int step) {
    return describe(tile + step * row_bytes + (panel_bytes / 16 << 16));
  }

 private:
  static QUENCH_INLINE MatrixDescriptor describe(unsigned low_word) {
    return (row_bytes == 128 ? 1ULL : 2ULL) << 62 | (8ULL * row_bytes / 16) << 32 | low_word;
  }
};
