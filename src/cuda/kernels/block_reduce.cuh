#pragma once

#include "prelude.cuh"

/// Row reductions in a block in which `column_threads` threads work on each of `row_threads` rows.
/// Both are powers of two. Reductions combine in a fixed order, and every thread of a row gets the
/// same bits.
template <int row_threads, int column_threads, bool rows_adjacent>
struct BlockReduce {
  static constexpr int stride = rows_adjacent ? row_threads : 1;
  static constexpr int in_warp =
      stride >= 32 ? 1 : (column_threads < 32 / stride ? column_threads : 32 / stride);
  static constexpr int warps = column_threads / in_warp;

  static QUENCH_INLINE int row() {
    return rows_adjacent ? threadIdx.x % row_threads : threadIdx.x / column_threads;
  }
  static QUENCH_INLINE int column() {
    return rows_adjacent ? threadIdx.x / row_threads : threadIdx.x % column_threads;
  }

  /// Reduces within the warp. If rows span warps, a barrier and `across_warps` must follow, and the
  /// bytes of shared memory from `offset` on take one value for each row and warp.
  template <typename Combine, typename T>
  static QUENCH_INLINE T within_warp(T value, int offset) {
    value = warp_reduce<Combine, in_warp, stride>(value);
    if (warps > 1 && column() % in_warp == 0) partial<T>(offset, column() / in_warp) = value;
    return value;
  }

  template <typename Combine, typename T>
  static QUENCH_INLINE T across_warps(int offset) {
    // A few reads are quicker than shuffles; many are shared among the lanes.
    constexpr int readers = warps <= 8 ? 1 : (in_warp < warps ? in_warp : warps);
    const int first = column() % readers;
    T value = partial<T>(offset, first);
#pragma unroll
    for (int warp = readers; warp < warps; warp += readers) {
      value = Combine::apply(value, partial<T>(offset, first + warp));
    }
    return warp_reduce<Combine, readers, stride>(value);
  }

 private:
  template <typename T>
  static QUENCH_INLINE T& partial(int offset, int warp) {
    return reinterpret_cast<T*>(shared_memory() + offset)[warp * row_threads + row()];
  }
};

/// One thread's sum of squared deviations from a mean that is not known yet, so that a variance
/// takes no second pass. Each batch is measured from the running mean, and so nothing cancels.
class RunningDeviations {
 public:
  template <int count>
  QUENCH_INLINE void add(const float (&values)[count], const bool (&exists)[count]) {
    const float pivot = count_ == 0 ? values[0] : mean_;
    float sum = 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float deviation = exists[i] ? values[i] - pivot : 0;
      sum += deviation;
      squares = fmaf(deviation, deviation, squares);
      count_ += exists[i] ? 1.0F : 0.0F;
    }
    const float shift = sum * flushed_reciprocal(greater(count_, 1.0F));
    mean_ = pivot + shift;
    squares_ += squares == infinity() ? squares : max_or_nan(fmaf(-sum, shift, squares), 0.0F);
  }

  QUENCH_INLINE float squares_about(float mean) const {
    return count_ == 0 ? 0 : fmaf(count_ * (mean_ - mean), mean_ - mean, squares_);
  }

 private:
  float count_ = 0;
  float mean_ = 0;
  float squares_ = 0;
};
