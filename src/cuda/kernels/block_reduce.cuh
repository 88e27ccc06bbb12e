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
