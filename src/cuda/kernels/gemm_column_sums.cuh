#pragma once

// The ColumnSums of schedule/schedule.h, from a persistent GEMM's register epilogue. Each consumer
// warp has a slot to itself. So although it adds to that with atomics, which spare it the wait for
// a load, the order of the additions is fixed.

#include "prelude.cuh"

template <typename P>
class ColumnSums {
  using index_t = typename P::index_t;
  static constexpr int count =
      2 * P::vector_width;  ///< Each column's sum, and that of its squares.
  static constexpr int slot_floats = 2 * P::columns();
  static constexpr int warps = P::consumer_groups * P::consumer_threads / 32;

 public:
  /// In every consumer warp of the grid, first of all. They also clear the slots that no warp has.
  /// The loops are uniform, or ptxas would serialise the wgmmas that follow.
  static QUENCH_INLINE void clear(const P& problem, int warp) {
    if (warp >= warps) return;
#pragma unroll 1
    for (index_t image = 0; image < quotient<index_t>(problem.rows(), P::image_rows); ++image) {
#pragma unroll 1
      for (int slot = blockIdx.x * warps + warp; slot < P::column_slots;
           slot += gridDim.x * warps) {
        for (int first = 0; first < slot_floats; first += 32 * 4) {
          const int i = first + threadIdx.x % 32 * 4;
          store(start_of(problem, image, slot) + i, Vector<float, 4>{}, i < slot_floats);
        }
      }
    }
    __syncwarp();
  }

  QUENCH_INLINE void add(const Vector<float, P::vector_width>& values, bool inside) {
#pragma unroll
    for (int i = 0; i < P::vector_width; ++i) {
      const float value = inside ? values.at[i] : 0;
      sums_[2 * i] += value;
      sums_[2 * i + 1] = fmaf(value, value, sums_[2 * i + 1]);
    }
  }

  /// All 32 threads take part. The eight that have the same columns each end with an eighth of the
  /// totals, as every exchange halves what a thread holds.
  QUENCH_INLINE void commit(const P& problem, index_t row, index_t column) {
    static_assert(count % 8 == 0);
    exchange<16, count / 2>();
    exchange<8, count / 4>();
    exchange<4, count / 8>();
    const int slot = blockIdx.x * warps + threadIdx.x / 32;
    float* totals = start_of(problem, quotient<index_t>(row, P::image_rows), slot) + 2 * column +
                    threadIdx.x % 32 / 4 * (count / 8);
#pragma unroll
    for (int i = 0; i < count / 8; ++i) atomic_add(totals + i, sums_[i]);
  }

 private:
  template <int distance, int half>
  QUENCH_INLINE void exchange() {
    const bool is_upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float low = sums_[i];
      const float high = sums_[half + i];
      sums_[i] = (is_upper ? high : low) + shuffle_xor(is_upper ? low : high, distance);
    }
  }

  static QUENCH_INLINE float* start_of(const P& problem, index_t image, int slot) {
    return problem.column_sums() + (image * P::column_slots + slot) * slot_floats;
  }

  float sums_[count] = {};
};
