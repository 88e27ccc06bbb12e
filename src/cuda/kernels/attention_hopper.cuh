#pragma once

// The two products of attention_by_tiles.cuh, made by warpgroups with wgmma.

#include "hopper.cuh"
#include "prelude.cuh"

/// `Type` is f16 or bf16. A tile is cut into panels of 64 columns, whose rows of 128 bytes are
/// swizzled. Keys come in multiples of 64, and there is one row tile.
template <typename Problem, typename Type>
struct WarpgroupProducts {
  using Element = Type;
  static constexpr bool spans_warps = true;
  static constexpr int keys = Problem::tile_keys;
  static constexpr int key_tiles = keys / 8;
  static constexpr int value_tiles = Problem::width / 8;
  static constexpr int steps = (Problem::key_columns + 15) / 16;

  unsigned queries[steps][4];

  static constexpr int tile_bytes(int rows, int columns) { return 2 * rows * columns; }
  template <int rows, int columns>
  static QUENCH_INLINE int offset(unsigned row, unsigned piece) {
    return (piece / 8 * rows + row) * 128 + (piece ^ row) % 8 * 16;
  }
  static QUENCH_INLINE void publish_tiles() { publish_shared(); }

  /// Rows come in groups of 8, which are 1024 bytes apart.
  static QUENCH_INLINE Descriptor describe(unsigned tile, int byte) {
    return 1ULL << 62 | 1024ULL / 16 << 32 | (tile % (1 << 18) / 16 + byte / 16);
  }

  template <int tiles>
  static QUENCH_INLINE void pin_all(float (&sums)[tiles][4]) {
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) pin(sums[i / 4][i % 4]);
  }

  template <int tiles>
  static QUENCH_INLINE void await(float (&sums)[tiles][4]) {
    commit_wgmma();
    wait_for_wgmma<0>();
    pin_all(sums);
  }

  QUENCH_INLINE void take_queries(unsigned tile, int warp_row) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      load_matrices(queries[step], tile + offset<16 * Problem::query_warps, Problem::depth>(
                                              warp_row + lane % 16, 2 * step + lane / 16));
    }
  }

  QUENCH_INLINE void multiply_keys(float (&scores)[1][key_tiles][4], unsigned tile) const {
    begin_wgmma();
#pragma unroll
    for (int n = 0; n < key_tiles; n += 8) {
      multiply_from_registers<Type, false, false>(scores[0] + n, queries[0],
                                                  describe(tile, 1024 * n));
#pragma unroll
      for (int step = 1; step < steps; ++step) {
        const int byte = step / 4 * keys * 128 + 1024 * n + step % 4 * 32;
        multiply_from_registers<Type, false, true>(scores[0] + n, queries[step],
                                                   describe(tile, byte));
      }
    }
    await(scores[0]);
  }

  QUENCH_INLINE void multiply_values(float (&output)[1][value_tiles][4],
                                     const float (&weights)[1][key_tiles][4], unsigned tile) const {
    unsigned p[key_tiles / 2][4];
#pragma unroll
    for (int i = 0; i < key_tiles * 2; ++i) {
      const float* two = &weights[0][i / 2][i % 2 * 2];
      p[i / 4][i % 4] = pack_pair<Type>(two[0], two[1]);
    }
    pin_all(output[0]);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < key_tiles / 2; ++step) {
#pragma unroll
      for (int e = 0; e < value_tiles; e += 8) {
        const int byte = e / 8 * keys * 128 + step * 2048;
        multiply_from_registers<Type, true, true>(output[0] + e, p[step], describe(tile, byte));
      }
    }
    await(output[0]);
  }
};
