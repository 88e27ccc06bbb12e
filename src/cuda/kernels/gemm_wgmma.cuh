#pragma once

#include "gemm_tile.cuh"
#include "hopper.cuh"

/// The MMA policy (see gemm_mma.cuh) for wgmma, which is asynchronous.
///
/// The left operand of wgmma has exactly 64 rows and the right one any multiple of 8. Each
/// warpgroup takes some slabs of 64 rows of A and all of B; or, if swapped, the other way round.
///
/// With FP8, wgmma cuts each term off 14 digits below the top of the sum that it joins. So a long
/// sum is *promoted* now and then: its top 8 digits move to a bfloat16, and the accumulator goes on
/// from the exact remainder. That takes half the registers of a second set of floats.
template <typename P>
class WarpgroupMma {
  static_assert(WarpgroupMmaProblem<P>);
  static constexpr int width = P::swapped ? P::tile_rows : P::tile_columns;

 public:
  static constexpr int slabs =
      (P::swapped ? P::tile_columns : P::tile_rows) / (P::consumer_threads / 2);
  static constexpr bool asynchronous = true;

  QUENCH_INLINE WarpgroupMma() {
    // The shuffle tells the compiler that descriptors are the same in a whole warp.
    if constexpr (P::consumer_threads > 128) {
      first_slab_ = shuffle<int>(threadIdx.x % P::consumer_threads / 128, 0) * slabs;
    }
    right_ = shared_address(shared_memory()) % (1 << 18) / 16;
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const int slab = first_slab_ + i;
      left_[i] = right_ + (P::swapped ? slab * 64 * P::row_bytes : P::slab_offset(slab)) / 16U;
    }
  }

  /// Multiplies the first `bytes` of each row.
  template <int bytes = P::row_bytes>
  QUENCH_INLINE void multiply(unsigned a, unsigned b) {
    if constexpr (P::promotion_steps > 0) {
      if (steps_ == P::promotion_steps) promote();
      ++steps_;
    }
    fence_accumulators();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < bytes; k += 32) {
#pragma unroll
      for (int i = 0; i < slabs; ++i) {
        const auto rows =
            describe((P::swapped ? right_ : left_[i]) + a / 16 + k / 16, P::a_group_bytes);
        const auto columns =
            describe((P::swapped ? left_[i] : right_) + b / 16 + k / 16, 8 * P::row_bytes);
        P::multiply(accumulators_[i], P::swapped ? columns : rows, P::swapped ? rows : columns);
      }
    }
    wgmma_commit();
  }

  /// For threads that fill the stages themselves: makes their writes visible to wgmma, and waits
  /// until only the latest wgmma group may be running.
  QUENCH_INLINE void make_ready() const {
    fence_async_proxy();
    if constexpr (P::refills) wgmma_wait<1>();
  }

  QUENCH_INLINE void drain() {
    wgmma_wait<0>();
    fence_accumulators();
    if constexpr (P::promotion_steps > 0) for_each_pair(add_promoted);
  }

  // Unless swapped, a thread has two rows of each slab and a quarter of their columns.

  QUENCH_INLINE int tile_row(int row) const {
    return (first_slab_ + row / 2) * 64 + threadIdx.x / 32 % 4 * 16 + row % 2 * 8 +
           threadIdx.x % 32 / 4;
  }
  QUENCH_INLINE float accumulator(int row, int i) const {
    return accumulators_[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const int left = (first_slab_ + i) * 64 + threadIdx.x / 32 % 4 * 16;
#pragma unroll
      for (int right = 0; right < width; right += 8) {
        if constexpr (P::swapped) {
          StagedAccumulators<P>::put_transposed_fragment(right, left, accumulators_[i] + right / 2);
        } else {
          StagedAccumulators<P>::put_fragment(left, right, accumulators_[i] + right / 2);
        }
      }
    }
  }

 private:
  /// Rows come in groups of 8 that are `group_bytes` apart. The swizzle goes by the address alone,
  /// so an operand may start at any row of a tile.
  static QUENCH_INLINE MatrixDescriptor describe(unsigned start, unsigned group_bytes) {
    constexpr unsigned long long swizzle = P::row_bytes == 128 ? 1 : P::row_bytes == 64 ? 2 : 3;
    return swizzle << 62 | (group_bytes / 16ULL) << 32 | start;
  }

  /// Calls `visit(two accumulators, the word with their promoted parts)`.
  template <typename Visit>
  QUENCH_INLINE void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
#pragma unroll
      for (int j = 0; j < width / 4; ++j) visit(accumulators_[i] + 2 * j, promoted_[i][j]);
    }
  }

  // The second of a word's numbers is not masked: the first's bits only add to its last digits.

  static QUENCH_INLINE void add_promoted(float* pair, unsigned word) {
    pair[0] += bit_cast<float>(word << 16);
    pair[1] += bit_cast<float>(word);
  }

  QUENCH_INLINE void promote() {
    drain();
    for_each_pair([](float* pair, unsigned& word) {
      word = bit_cast<unsigned>(pair[0]) >> 16 | (bit_cast<unsigned>(pair[1]) & 0xFFFF0000U);
      pair[0] -= bit_cast<float>(word << 16);
      pair[1] -= bit_cast<float>(word);
    });
    steps_ = 0;
  }

  QUENCH_INLINE void fence_accumulators() {
#pragma unroll
    for (auto& slab : accumulators_) {
#pragma unroll
      for (auto& value : slab) fence_operand(value);
    }
  }

  int first_slab_ = 0;
  unsigned left_[slabs];  ///< Where the operands are at offset 0, in units of 16 bytes.
  unsigned right_;
  AccumulatorOf<typename P::Type> accumulators_[slabs][width / 2] = {};
  unsigned promoted_[slabs][width / 4] = {};
  int steps_ = 0;  ///< Since the last promotion.
};
