#pragma once

// MMA policies for every GPU. A policy holds a tile's accumulators in the consumers' registers.
// `multiply` adds the product of the A and B tiles at two offsets in shared memory, and `stage`
// writes the accumulators to shared memory for the epilogue.

#include "gemm_multistage.cuh"

/// On tensor cores (mma.sync), with a rectangle of the tile for each warp. Several *teams* of warps
/// may each cover the whole tile, for a share of K.
///
/// A *slice* is the 32 bytes of K that one instruction takes.
template <typename P>
class WarpMma {
  static_assert(WarpMmaProblem<P>);
  static constexpr int warps_across = P::tile_columns / P::warp_columns;
  static constexpr int team_warps = P::tile_rows / P::warp_rows * warps_across;
  static constexpr int width = P::warp_columns / 8;
  using Accumulator = AccumulatorOf<typename P::Type>;

 public:
  static constexpr int height = P::warp_rows / 16;
  static constexpr bool asynchronous = false;

  /// A warp's operands for one slice.
  struct Fragments {
    unsigned rows[height][4];
    unsigned columns[(width + 1) / 2][4];
  };

  static QUENCH_INLINE int team() { return P::teams == 1 ? 0 : threadIdx.x / 32 / team_warps; }

  /// The row of the tile whose address this thread gives to ldmatrix, for fragment `i`.
  static QUENCH_INLINE int row_to_load(int i) { return first_row() + 16 * i + threadIdx.x % 16; }

  /// `a` is the offset of a tile in shared memory.
  static QUENCH_INLINE void load_rows(Fragments& fragments, unsigned a, int slice) {
    a += chunk_offset(row_to_load(0), threadIdx.x % 32 / 16) ^ 32 * slice;
#pragma unroll
    for (int i = 0; i < height; ++i) load(fragments.rows[i], a + i * 16 * 128);
  }

  static QUENCH_INLINE void load_columns(Fragments& fragments, unsigned b, int slice) {
    const int lane = threadIdx.x % 32;
    const auto offset = [&](int column) {
      return b + (chunk_offset(first_column() + column, lane / 8 % 2) ^ 32 * slice);
    };
#pragma unroll
    for (int j = 0; j < width; j += 2) {
      const int second = j + 1 < width ? lane / 16 * 8 : 0;
      load(fragments.columns[j / 2], offset(second + lane % 8) + j * 8 * 128);
    }
  }

  static QUENCH_INLINE void load(unsigned (&words)[4], unsigned offset) {
    ldmatrix(words, shared_address(shared_memory()) + offset);
  }

  QUENCH_INLINE void multiply(Fragments& fragments) {
    if constexpr (P::rounds_operands) {
#pragma unroll
      for (auto& words : fragments.rows) round(words);
#pragma unroll
      for (auto& words : fragments.columns) round(words);
    }
#pragma unroll
    for (int j = 0; j < width; ++j) {
      const unsigned* column = fragments.columns[j / 2] + j % 2 * 2;
#pragma unroll
      for (int i = 0; i < height; ++i) {
        mma_sync<typename P::Type>(accumulators_[i][j], fragments.rows[i], column[0], column[1]);
      }
    }
  }

  /// Multiplies the first `bytes` of each row.
  template <int bytes>
  QUENCH_INLINE void multiply(unsigned a, unsigned b) {
#pragma unroll
    for (int slice = 0; slice < bytes / 32; ++slice) {
      Fragments fragments;
      load_rows(fragments, a, slice);
      load_columns(fragments, b, slice);
      multiply(fragments);
    }
  }

  /// With teams, all threads of the block call this.
  QUENCH_INLINE void stage() const {
    if constexpr (P::teams > 1) {
      stage_sum_of_teams();
    } else {
#pragma unroll
      for (int i = 0; i < height * width; ++i) put(i, accumulators_[i / width][i % width]);
    }
  }

 private:
  static QUENCH_INLINE int warp_in_team() { return threadIdx.x / 32 % team_warps; }
  static QUENCH_INLINE int first_row() { return warp_in_team() / warps_across * P::warp_rows; }
  static QUENCH_INLINE int first_column() {
    return warp_in_team() % warps_across * P::warp_columns;
  }

  static QUENCH_INLINE void round(unsigned (&words)[4]) {
#pragma unroll
    for (unsigned& word : words) word = round_to_tf32(bit_cast<float>(word));
  }

  static QUENCH_INLINE void put(int i, const Accumulator* fragment) {
    StagedAccumulators<P>::put_fragment(first_row() + i / width * 16,
                                        first_column() + i % width * 8, fragment);
  }

  /// Each team adds up a share of the fragments, always in the same order.
  QUENCH_INLINE void stage_sum_of_teams() const {
    using Four = Vector<Accumulator, 4>;
    constexpr int team_threads = 32 * team_warps;
    const auto of_team = [](int team, int i) -> Four& {
      Four* all = reinterpret_cast<Four*>(shared_memory() + P::received_offset);
      return all[(i * P::teams + team) * team_threads + threadIdx.x % team_threads];
    };
#pragma unroll
    for (int i = 0; i < height * width; ++i) {
      const Accumulator* mine = accumulators_[i / width][i % width];
      of_team(team(), i) = {{mine[0], mine[1], mine[2], mine[3]}};
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < height * width; first += P::teams) {
      const int i = first + team();
      if (first + P::teams > height * width && i >= height * width) break;
      Four sum = of_team(0, i);
#pragma unroll
      for (int other = 1; other < P::teams; ++other) {
        const Four part = of_team(other, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum.at[j] += part.at[j];
      }
      put(i, sum.at);
    }
  }

  Accumulator accumulators_[height][width][4] = {};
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
