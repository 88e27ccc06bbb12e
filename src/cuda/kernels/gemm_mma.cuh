#pragma once

// MMA policies for every GPU. A policy holds a tile's accumulators in the consumers' registers.
// `multiply` adds the product of the A and B tiles at two offsets in shared memory, and `stage`
// writes the accumulators to shared memory for the epilogue.

#include "gemm_multistage.cuh"

/// On tensor cores (mma.sync), with a rectangle of the tile for each warp.
template <typename P>
class WarpMma {
  static_assert(WarpMmaProblem<P>);
  static constexpr int warps_across = P::tile_columns / P::warp_columns;
  static constexpr int height = P::warp_rows / 16;
  static constexpr int width = P::warp_columns / 16;

 public:
  static constexpr bool asynchronous = false;

  QUENCH_INLINE void multiply(unsigned a, unsigned b) {
    a += shared_address(shared_memory());
    b += shared_address(shared_memory());
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
      unsigned rows[height][4];
#pragma unroll
      for (int i = 0; i < height; ++i) {
        load(rows[i], a + chunk_offset(first_row() + lane % 16, chunk + lane / 16) + i * 16 * 128);
      }
#pragma unroll
      for (int j = 0; j < width; ++j) {
        unsigned columns[4];
        const int column = first_column() + lane / 16 * 8 + lane % 8;
        load(columns, b + chunk_offset(column, chunk + lane / 8 % 2) + j * 16 * 128);
#pragma unroll
        for (int i = 0; i < height; ++i) {
          mma_sync<typename P::Type>(accumulators_[i][2 * j], rows[i], columns[0], columns[1]);
          mma_sync<typename P::Type>(accumulators_[i][2 * j + 1], rows[i], columns[2], columns[3]);
        }
      }
    }
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int i = 0; i < height; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * width; ++j) {
        StagedAccumulators<P>::put_fragment(first_row() + 16 * i, first_column() + 8 * j,
                                            accumulators_[i][j]);
      }
    }
  }

 private:
  static QUENCH_INLINE int first_row() { return threadIdx.x / 32 / warps_across * P::warp_rows; }
  static QUENCH_INLINE int first_column() {
    return threadIdx.x / 32 % warps_across * P::warp_columns;
  }

  static QUENCH_INLINE void load(unsigned (&words)[4], unsigned row) {
    ldmatrix(words, row);
    if constexpr (is_same<typename P::Type, tf32>) {
#pragma unroll
      for (unsigned& word : words) word = round_to_tf32(bit_cast<float>(word));
    }
  }

  AccumulatorOf<typename P::Type> accumulators_[height][2 * width][4] = {};
};

/// With float32 FMAs. The threads form 16 rows of 16, and each has every 16th row and column.
template <typename P>
class SimtMma {
  static constexpr int height = P::tile_rows / 16;
  static constexpr int width = P::tile_columns / 16;
  static constexpr int chunk_elements = 16 / sizeof(typename P::Element);
  using Chunk = Vector<typename P::Element, chunk_elements>;
  using Weights = Vector<WeightOf<typename P::Element>, chunk_elements>;

 public:
  static constexpr bool asynchronous = false;

  QUENCH_INLINE void multiply(unsigned a, unsigned b) {
    a += shared_address(shared_memory());
    b += shared_address(shared_memory());
#pragma unroll 2
    for (int chunk = 0; chunk < 8; ++chunk) {
      Chunk rows[height];
#pragma unroll
      for (int i = 0; i < height; ++i) {
        rows[i] = *shared_pointer<Chunk>(a + chunk_offset(first_row(), chunk) + i * 16 * 128);
      }
#pragma unroll
      for (int j = 0; j < width; ++j) {
        const Weights column =
            *shared_pointer<Weights>(b + chunk_offset(first_column(), chunk) + j * 16 * 128);
#pragma unroll
        for (int k = 0; k < chunk_elements; ++k) {
#pragma unroll
          for (int i = 0; i < height; ++i) {
            accumulators_[i][j] =
                fmaf(float(widen(rows[i].at[k])), float(widen(column.at[k])), accumulators_[i][j]);
          }
        }
      }
    }
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int i = 0; i < height; ++i) {
#pragma unroll
      for (int j = 0; j < width; ++j) {
        *StagedAccumulators<P>::at(first_row() + 16 * i, first_column() + 16 * j) =
            accumulators_[i][j];
      }
    }
  }

 private:
  // A warp is 4 x 8 of them, so that each of its reads is 128 bytes at most.
  static QUENCH_INLINE int first_row() { return threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4; }
  static QUENCH_INLINE int first_column() { return threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8; }

  float accumulators_[height][width] = {};
};
