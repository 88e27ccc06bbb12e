#pragma once

// Inclusive scans along rows.

#include "prelude.cuh"
#include "problem.cuh"

/// Each row belongs to one thread, one warp or the whole block, and is taken in pieces of
/// `vector_width` elements for each of its threads.
template <typename Combine, int block_threads, int row_threads, int vector_width, typename Problem>
QUENCH_INLINE void scan_rows(const Problem& problem, typename Problem::Element identity) {
  static_assert(ScanProblem<Problem, vector_width>);
  using I = typename Problem::index_t;
  using T = typename Problem::Element;
  constexpr int in_warp = row_threads < 32 ? row_threads : 32;
  constexpr int warps = row_threads / in_warp;
  static_assert(warps == 1 || row_threads == block_threads);
  const int lane = threadIdx.x % in_warp;
  const I row = I(blockIdx.x) * (block_threads / row_threads) + threadIdx.x / row_threads;
  wait_for_inputs();
  if (row >= problem.rows()) return;

  T carry = identity;
  for (I start = 0; start < problem.columns(); start += row_threads * vector_width) {
    const I column = start + threadIdx.x % row_threads * vector_width;
    T values[vector_width];
    problem.operand(row, column, values);
#pragma unroll
    for (int i = 1; i < vector_width; ++i) values[i] = Combine::apply(values[i - 1], values[i]);

    T before = carry;
    T through = values[vector_width - 1];
    if constexpr (in_warp > 1) {
#pragma unroll
      for (int distance = 1; distance < in_warp; distance *= 2) {
        const T earlier = shuffle(through, greater(lane - distance, 0));
        if (lane >= distance) through = Combine::apply(earlier, through);
      }
    }
    if constexpr (warps > 1) {
      T* totals = reinterpret_cast<T*>(shared_memory());
      if (lane == 31) totals[threadIdx.x / 32] = through;
      __syncthreads();
      for (int warp = 0; warp < warps; ++warp) {
        if (warp == threadIdx.x / 32) before = carry;
        carry = Combine::apply(carry, totals[warp]);
      }
      __syncthreads();
    } else if constexpr (in_warp > 1) {
      carry = Combine::apply(carry, shuffle(through, 31));
    } else {
      carry = Combine::apply(carry, through);
    }
    if constexpr (in_warp > 1) {
      const T earlier = shuffle(through, greater(lane - 1, 0));
      if (lane > 0) before = Combine::apply(before, earlier);
    }

#pragma unroll
    for (T& value : values) value = Combine::apply(before, value);
    if (column < problem.columns()) problem.finish(row, column, problem.fetch(row, column), values);
  }
}
