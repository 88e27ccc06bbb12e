#pragma once

// Q K^T and P V for attention_flash.cuh, computed by each warp on its own.

#include "prelude.cuh"
#include "tensor_core.cuh"

/// Rows of a tile are padded by 16 bytes, to avoid bank conflicts.
template <typename T>
struct PaddedTiles {
  using Element = T;
  static constexpr bool spans_warps = false;
  static constexpr bool prepares_tiles = false;

  static constexpr int row_bytes(int columns) { return columns * sizeof(T) + 16; }
  static constexpr int tile_bytes(int rows, int columns) { return rows * row_bytes(columns); }
  /// The byte offset of a row's `piece`-th 16 bytes.
  template <int rows, int columns>
  static QUENCH_INLINE int offset(int row, int piece) {
    return row * row_bytes(columns) + piece * 16;
  }

  static QUENCH_INLINE void fence_tiles() {}
};

/// On tensor cores, with mma.sync. `Type` is f16, bf16 or tf32. Queries and keys may be e4m3
/// instead.
template <typename Problem, typename Type, typename KeyType = Type>
struct WarpAttentionMma : PaddedTiles<Either<is_half<Type>, Type, float>> {
  using T = Either<is_half<Type>, Type, float>;
  using KeyElement = Either<is_same<KeyType, tf32>, float, KeyType>;
  using KeyLayout = PaddedTiles<KeyElement>;
  static constexpr int row_tiles = Problem::row_tiles;
  static constexpr int key_tiles = Problem::tile_keys / 8;
  static constexpr int value_tiles = Problem::value_dim / 8;
  static constexpr int key_row = KeyLayout::row_bytes(Problem::head_dim);
  static constexpr int value_row = PaddedTiles<T>::row_bytes(Problem::value_dim);
  static constexpr int steps = Problem::head_dim * sizeof(KeyElement) / 32;
  static constexpr bool keeps_queries = row_tiles * (steps + value_tiles) <= 32;

  unsigned query_rows;
  unsigned queries[keeps_queries ? steps : 1][row_tiles][4];

  static QUENCH_INLINE void load_rounded(unsigned (&words)[4], unsigned row) {
    ldmatrix(words, row);
    if constexpr (!is_half<Type>) {
#pragma unroll
      for (unsigned& word : words) word = round_to_tf32(bit_cast<float>(word));
    }
  }

  QUENCH_INLINE void load_queries(unsigned (&words)[row_tiles][4], int step) const {
#pragma unroll
    for (int r = 0; r < row_tiles; ++r) {
      load_rounded(words[r], query_rows + 16 * r * key_row + 32 * step);
    }
  }

  QUENCH_INLINE void load_query_tile(unsigned tile, int warp_row) {
    const int lane = threadIdx.x % 32;
    query_rows = tile + (warp_row + lane % 16) * key_row + lane / 16 * 16;
    if constexpr (keeps_queries) {
#pragma unroll
      for (int step = 0; step < steps; ++step) load_queries(queries[step], step);
    }
  }

  QUENCH_INLINE void multiply_keys(float (&scores)[row_tiles][key_tiles][4], unsigned tile) {
    const int lane = threadIdx.x % 32;
    const unsigned rows = tile + (lane / 16 * 8 + lane % 8) * key_row + (lane & 8) * 2;
#pragma unroll
    for (int i = 0; i < row_tiles * key_tiles * 4; ++i) {
      scores[i / 4 / key_tiles][i / 4 % key_tiles][i % 4] = 0;
    }
    constexpr int unrolled = keeps_queries ? steps : 4;
#pragma unroll unrolled
    for (int step = 0; step < steps; ++step) {
      auto& q = queries[keeps_queries ? step : 0];
      if constexpr (!keeps_queries) load_queries(q, step);
#pragma unroll
      for (int n = 0; n < key_tiles; n += 2) {
        unsigned k[4];
        load_rounded(k, rows + 8 * n * key_row + 32 * step);
#pragma unroll
        for (int r = 0; r < row_tiles; ++r) {
          mma_sync<KeyType>(scores[r][n], q[r], k[0], k[1]);
          mma_sync<KeyType>(scores[r][n + 1], q[r], k[2], k[3]);
        }
      }
    }
  }

  QUENCH_INLINE void multiply_values(float (&output)[row_tiles][value_tiles][4],
                                     const float (&weights)[row_tiles][key_tiles][4],
                                     unsigned tile) const requires is_half<Type> {
    const int lane = threadIdx.x % 32;
    const unsigned rows = tile + lane % 16 * value_row + lane / 16 * 16;
#pragma unroll
    for (int n = 0; n < key_tiles; n += 2) {
      unsigned p[row_tiles][4];
#pragma unroll
      for (int i = 0; i < row_tiles * 4; ++i) {
        const float* two = &weights[i / 4][n + i % 4 / 2][i % 2 * 2];
        p[i / 4][i % 4] = pack_pair<Type>(two[0], two[1]);
      }
#pragma unroll
      for (int e = 0; e < value_tiles; e += 2) {
        unsigned v[4];
        ldmatrix<true>(v, rows + 8 * n * value_row + 16 * e);
#pragma unroll
        for (int r = 0; r < row_tiles; ++r) {
          mma_sync<Type>(output[r][e], p[r], v[0], v[1]);
          mma_sync<Type>(output[r][e + 1], p[r], v[2], v[3]);
        }
      }
    }
  }

  // A thread holds the weights of keys 2 q and 2 q + 1 where mma.sync expects q and q + 4. Reading
  // the values in that order too saves moving them.
  QUENCH_INLINE void multiply_values(float (&output)[row_tiles][value_tiles][4],
                                     const float (&weights)[row_tiles][key_tiles][4],
                                     unsigned tile) const requires(!is_half<Type>) {
    const int lane = threadIdx.x % 32;
    const unsigned rows = tile + lane % 4 * 2 * value_row + lane / 4 * 4;
#pragma unroll
    for (int n = 0; n < key_tiles; ++n) {
      unsigned p[row_tiles][4];
#pragma unroll
      for (int i = 0; i < row_tiles * 4; ++i) {
        p[i / 4][i % 4] = round_to_tf32(weights[i / 4][n][i % 2 * 2 + i % 4 / 2]);
      }
#pragma unroll
      for (int e = 0; e < value_tiles; ++e) {
        const unsigned address = rows + 8 * n * value_row + 32 * e;
        const unsigned even = round_to_tf32(*shared_pointer<float>(address));
        const unsigned odd = round_to_tf32(*shared_pointer<float>(address + value_row));
#pragma unroll
        for (int r = 0; r < row_tiles; ++r) mma_sync<Type>(output[r][e], p[r], even, odd);
      }
    }
  }
};

/// In float32 throughout, on any GPU. It has one row tile.
template <typename Problem>
struct SimtAttentionMma : PaddedTiles<float> {
  using KeyLayout = PaddedTiles<float>;
  static constexpr int key_tiles = Problem::tile_keys / 8;
  static constexpr int value_tiles = Problem::value_dim / 8;
  static constexpr int key_row = row_bytes(Problem::head_dim);
  static constexpr int value_row = row_bytes(Problem::value_dim);
  using Four = Vector<float, 4>;

  unsigned query_rows;

  QUENCH_INLINE void load_query_tile(unsigned tile, int warp_row) {
    query_rows = tile + (warp_row + threadIdx.x % 32 / 4) * key_row;
  }

  QUENCH_INLINE void multiply_keys(float (&scores)[1][key_tiles][4], unsigned tile) const {
    const unsigned rows = tile + threadIdx.x % 4 * 2 * key_row;
#pragma unroll
    for (int i = 0; i < key_tiles * 4; ++i) scores[0][i / 4][i % 4] = 0;
#pragma unroll 2
    for (int byte = 0; byte < Problem::head_dim * 4; byte += 16) {
      const Four q[2] = {*shared_pointer<Four>(query_rows + byte),
                         *shared_pointer<Four>(query_rows + 8 * key_row + byte)};
#pragma unroll
      for (int i = 0; i < key_tiles * 2; ++i) {
        const Four k = *shared_pointer<Four>(rows + (i / 2 * 8 + i % 2) * key_row + byte);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          scores[0][i / 2][j / 4 * 2 + i % 2] += q[j / 4].at[j % 4] * k.at[j % 4];
        }
      }
    }
  }

  QUENCH_INLINE void multiply_values(float (&output)[1][value_tiles][4],
                                     const float (&weights)[1][key_tiles][4], unsigned tile) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
      const unsigned rows = tile + 2 * holder * value_row + lane % 4 * 8;
#pragma unroll
      for (int i = 0; i < key_tiles * 2; ++i) {
        const float p[2] = {shuffle(weights[0][i / 2][i % 2], lane / 4 * 4 + holder),
                            shuffle(weights[0][i / 2][2 + i % 2], lane / 4 * 4 + holder)};
#pragma unroll
        for (int e = 0; e < value_tiles; ++e) {
          const auto v =
              *shared_pointer<Vector<float, 2>>(rows + (i / 2 * 8 + i % 2) * value_row + 32 * e);
#pragma unroll
          for (int j = 0; j < 4; ++j) output[0][e][j] += p[j / 2] * v.at[j % 2];
        }
      }
    }
  }
};
