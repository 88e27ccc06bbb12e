#pragma once

// MMA policies for packed weights. A warp has `tiles` tiles of columns, and all of the block's
// rows.
//
// `multiply(chunks, a)` adds the product of a chunk of each tile and the activations at that
// address in shared memory. Those lie as in gemm_multistage.cuh, in one part for each 128 bytes of
// K. `for_each_pair(visit)` calls `visit(row, tile, first, second)` with the sums of columns 2 g
// and 2 g + 1, once for each row.

#include "gemm_multistage.cuh"
#include "packed_weights.cuh"

/// Where element k of a row of the activations lies.
template <typename P>
QUENCH_INLINE unsigned activation_offset(int row, int k) {
  const unsigned byte = k * sizeof(typename P::Element);
  return byte / 128 * (P::tile_rows * 128) + chunk_offset(row, byte / 16 % 8) + byte % 16;
}

/// The two at this thread's k of a fragment's first or second half.
template <typename P>
QUENCH_INLINE auto activation_pair(unsigned a, int row, int fragment, int half) {
  return *shared_pointer<Vector<typename P::Element, 2>>(
      a + activation_offset<P>(row, 16 * fragment + 8 * half + threadIdx.x % 4 * 2));
}

/// The accumulators of tensor cores.
template <typename P, int tiles>
class PackedAccumulators {
 public:
  template <typename Visit>
  QUENCH_INLINE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * groups; ++i) {
        const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const float* sums = sums_[tile][i / 2] + i % 2;
        if (P::tile_rows >= 8 || row < P::tile_rows) visit(row, tile, sums[0], sums[2]);
      }
    }
  }

 protected:
  static constexpr int groups = (P::tile_rows + 7) / 8;
  float sums_[tiles][groups][4] = {};
};

/// With mma.sync. Fewer rows than 8 are repeated.
template <typename P, int tiles>
class PackedWarpMma : public PackedAccumulators<P, tiles> {
  using PackedAccumulators<P, tiles>::groups;
  using PackedAccumulators<P, tiles>::sums_;

 public:
  static constexpr bool asynchronous = false;

  template <typename Chunk>
  QUENCH_INLINE void multiply(const Chunk (&chunks)[tiles], unsigned a) {
    if constexpr (is_half<typename P::Type>) {
#pragma unroll
      for (int j = 0; j < 4; j += 2) multiply_halves(chunks, a, j);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) multiply_tf32(chunks, a, j);
    }
  }

 private:
  /// Fragments j and j + 1.
  template <typename Chunk>
  QUENCH_INLINE void multiply_halves(const Chunk (&chunks)[tiles], unsigned a, int j) {
    unsigned fragments[2 * tiles][4];
#pragma unroll
    for (int i = 0; i < 2 * tiles; ++i) chunks[i % tiles].expand(j + i / tiles, fragments[i]);
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      unsigned rows[4];
      ldmatrix(rows, a + chunk_offset(lane % 8 % P::tile_rows, 2 * j + lane / 8) + group * 1024);
#pragma unroll
      for (int i = 0; i < 2 * tiles; ++i) {
        mma_sync<typename P::Type>(sums_[i % tiles][group], fragments[i], rows[i / tiles * 2],
                                   rows[i / tiles * 2 + 1]);
      }
    }
  }

  /// The order of K is free, so a thread's adjacent k stand for its words q and q + 4.
  template <typename Chunk>
  QUENCH_INLINE void multiply_tf32(const Chunk (&chunks)[tiles], unsigned a, int j) {
    unsigned fragments[tiles][2][4];
#pragma unroll
    for (int tile = 0; tile < tiles; ++tile) {
      float pairs[4][2];
      chunks[tile].expand(j, pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments[tile][i / 4][i % 4] = round_to_tf32(pairs[i / 4 * 2 + i % 2][i / 2 % 2]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * groups; ++i) {
      const auto x =
          activation_pair<P>(a + i / 2 * 1024, threadIdx.x % 32 / 4 % P::tile_rows, j, i % 2);
      const unsigned words[2] = {round_to_tf32(x.at[0]), round_to_tf32(x.at[1])};
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile) {
        mma_sync<tf32>(sums_[tile][i / 2], fragments[tile][i % 2], words[0], words[1]);
      }
    }
  }
};

/// With wgmma, for halves. One half of a chunk is expanded while the other is multiplied.
template <typename P, int tiles>
class PackedWarpgroupMma : public PackedAccumulators<P, tiles> {
  using PackedAccumulators<P, tiles>::sums_;
  using Sums = float[P::tile_rows / 2];

 public:
  static constexpr bool asynchronous = true;

  /// Leaves one group of wgmmas running.
  template <typename Chunk>
  QUENCH_INLINE void multiply(const Chunk (&chunks)[tiles], unsigned a) {
    constexpr MatrixDescriptor swizzled_rows = 1ULL << 62 | (1024ULL / 16) << 32;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      unsigned fragments[2 * tiles][4];
#pragma unroll
      for (int i = 0; i < 2 * tiles; ++i) {
        chunks[i % tiles].expand(j + i / tiles, fragments[i]);
        fence_operands(fragments[i]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * tiles; ++i) {
        P::multiply(reinterpret_cast<Sums&>(sums_[i % tiles]), fragments[i],
                    swizzled_rows | (a % (1 << 18) / 16 + 2 * (j + i / tiles)));
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }

  QUENCH_INLINE void drain() {
    wgmma_wait<0>();
#pragma unroll
    for (auto& sums : sums_) fence_operands(reinterpret_cast<Sums&>(sums));
  }
};

/// With float32 FMAs. The four threads of a quad divide K, and add up their sums at the end.
template <typename P, int tiles>
class PackedSimtMma {
 public:
  static constexpr bool asynchronous = false;

  template <typename Chunk>
  QUENCH_INLINE void multiply(const Chunk (&chunks)[tiles], unsigned a) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float pairs[tiles][4][2];
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile) chunks[tile].expand(j, pairs[tile]);
#pragma unroll
      for (int i = 0; i < 2 * P::tile_rows; ++i) {
        const auto x = activation_pair<P>(a, i / 2, j, i % 2);
#pragma unroll
        for (int column = 0; column < 2 * tiles; ++column) {
          const float* weights = pairs[column / 2][i % 2 * 2 + column % 2];
          float& sum = sums_[i / 2][column];
          sum = fmaf(widen(x.at[1]), weights[1], fmaf(widen(x.at[0]), weights[0], sum));
        }
      }
    }
  }

  template <typename Visit>
  QUENCH_INLINE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < P::tile_rows * tiles; ++i) {
      const float* sums = sums_[i / tiles] + i % tiles * 2;
      const float first = warp_reduce<scalar::Sum, 4>(sums[0]);
      const float second = warp_reduce<scalar::Sum, 4>(sums[1]);
      if (threadIdx.x % 4 == i / tiles % 4) visit(i / tiles, i % tiles, first, second);
    }
  }

 private:
  float sums_[P::tile_rows][2 * tiles] = {};
};
