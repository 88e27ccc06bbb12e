#pragma once

// Q K^T and P V for attention_flash.cuh, computed by warpgroups with wgmma.

#include "hopper.cuh"
#include "prelude.cuh"

/// `Type` is f16, bf16 or tf32. A tile is cut into panels whose rows have 128 bytes and are
/// swizzled. Keys and columns of v come in multiples of 64, and there is one row tile.
template <typename Problem, typename Type>
struct WarpgroupAttentionMma {
  using Element = Either<is_half<Type>, Type, float>;
  using KeyLayout = WarpgroupAttentionMma;
  static constexpr bool spans_warps = true;
  /// wgmma neither rounds to TF32 nor transposes it, so threads do that while staging.
  static constexpr bool prepares_tiles = !is_half<Type>;
  static constexpr int keys = Problem::tile_keys;
  static constexpr int key_tiles = keys / 8;
  static constexpr int value_tiles = Problem::value_dim / 8;
  static constexpr int steps = (Problem::key_columns * sizeof(Element) + 31) / 32;

  unsigned query_rows;

  static constexpr int tile_bytes(int rows, int columns) {
    return sizeof(Element) * rows * columns;
  }
  template <int rows, int columns>
  static QUENCH_INLINE int offset(unsigned row, unsigned piece) {
    return (piece / 8 * rows + row) * 128 + (piece ^ row) % 8 * 16;
  }
  static QUENCH_INLINE void fence_tiles() { fence_async_proxy(); }

  /// The descriptor of 64 rows from `row` on, at the `step`-th 32 bytes of K. Groups of 8 rows are
  /// 1024 bytes apart.
  template <int rows>
  static QUENCH_INLINE MatrixDescriptor describe(unsigned tile, int row, int step) {
    const int byte = (step / 4 * rows + row) * 128 + step % 4 * 32;
    return 1ULL << 62 | 1024ULL / 16 << 32 | (tile % (1 << 18) / 16 + byte / 16);
  }

  template <typename Register, int count>
  static QUENCH_INLINE void fence_operands(Register (&registers)[count][4]) {
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) fence_operand(registers[i / 4][i % 4]);
  }

  template <int tiles>
  static QUENCH_INLINE void await(float (&accumulators)[tiles][4]) {
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(accumulators);
  }

  QUENCH_INLINE void load_query_tile(unsigned tile, int warp_row) {
    query_rows = tile + offset<0, 0>(warp_row + threadIdx.x % 16, threadIdx.x % 32 / 16);
  }

  QUENCH_INLINE void multiply_keys(float (&scores)[1][key_tiles][4], unsigned tile) const {
    constexpr int panel_bytes = 16 * Problem::query_warps * 128;
    unsigned q[steps][4];
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      ldmatrix(q[step], (query_rows ^ step % 4 * 32) + step / 4 * panel_bytes);
    }
    wgmma_fence();
#pragma unroll
    for (int n = 0; n < key_tiles; n += 8) {
      wgmma_from_registers<Type, false, false>(scores[0] + n, q[0], describe<keys>(tile, 8 * n, 0));
#pragma unroll
      for (int step = 1; step < steps; ++step) {
        wgmma_from_registers<Type, false, true>(scores[0] + n, q[step],
                                                describe<keys>(tile, 8 * n, step));
      }
    }
    await(scores[0]);
  }

  QUENCH_INLINE void multiply_values(float (&output)[1][value_tiles][4],
                                     const float (&weights)[1][key_tiles][4], unsigned tile) const {
    constexpr int key_steps = keys * sizeof(Element) / 32;
    unsigned p[key_steps][4];
#pragma unroll
    for (int i = 0; i < key_steps * 4; ++i) {
      if constexpr (is_half<Type>) {
        const float* two = &weights[0][i / 2][i % 2 * 2];
        p[i / 4][i % 4] = pack_pair<Type>(two[0], two[1]);
      } else {
        p[i / 4][i % 4] = round_to_tf32(weights[0][i / 4][i % 2 * 2 + i % 4 / 2]);
      }
    }
    fence_operands(p);
    fence_operands(output[0]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
#pragma unroll
      for (int e = 0; e < value_tiles; e += 8) {
        const MatrixDescriptor v = is_half<Type> ? describe<keys>(tile, 16 * step, e / 2)
                                                 : describe<Problem::value_dim>(tile, 8 * e, step);
        wgmma_from_registers<Type, is_half<Type>, true>(output[0] + e, p[step], v);
      }
    }
    await(output[0]);
  }
};
