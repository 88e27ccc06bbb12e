#pragma once

// Scans and sorts. Besides an epilogue, the Problem has the type Element, rows(), columns(), and
// operand(row, column, values, inside).

#include "prelude.cuh"

/// Each row belongs to one thread, one warp or the whole block, and is taken in pieces of `lanes`
/// elements for each of its threads.
template <typename Combine, int block_threads, int row_threads, int lanes, typename Problem>
QUENCH_INLINE void scan_rows(const Problem& problem, typename Problem::Element identity) {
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
  for (I start = 0; start < problem.columns(); start += row_threads * lanes) {
    const I column = start + threadIdx.x % row_threads * lanes;
    T values[lanes];
    problem.operand(row, column, values);
#pragma unroll
    for (int i = 1; i < lanes; ++i) values[i] = Combine::apply(values[i - 1], values[i]);

    T before = carry;
    T through = values[lanes - 1];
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

/// Sorts rows in chunks, one for each block. Where a row has several, they go to scratch, and
/// `merge_chunks` places each element by counting those before it.
template <bool descending, int chunk, int threads, typename Problem>
struct Sorter {
  using I = typename Problem::index_t;
  using T = typename Problem::Element;

  /// 8 bytes, or 16 if either part has 8.
  struct alignas(8) Entry {
    T key;
    I position;  ///< Negative in the padding of a chunk, which sorts last.
  };

  const Problem& problem;
  I chunks = greater<I>(ceil_div<I>(problem.columns(), chunk), 1);
  I row = quotient<I>(blockIdx.x, chunks);
  I start = (I(blockIdx.x) - row * chunks) * chunk;

  static QUENCH_INLINE bool is_less(T a, T b) { return a < b || (a == a && b != b); }

  static QUENCH_INLINE bool precedes(const Entry& a, const Entry& b) {
    if (a.position < 0 || b.position < 0) return a.position > b.position;
    if (is_less(a.key, b.key)) return !descending;
    if (is_less(b.key, a.key)) return descending;
    return a.position < b.position;
  }

  QUENCH_INLINE Entry* stored_row() const {
    return reinterpret_cast<Entry*>(problem.scratch) + row * problem.columns();
  }

  QUENCH_INLINE void place(const Entry& entry, I column) const {
    const long long result[] = {entry.position};
    problem.finish(row, column, problem.fetch(row, column), result);
  }

  template <bool is_whole_row>
  QUENCH_INLINE void sort_chunk() const {
    wait_for_inputs();
    if (row >= problem.rows()) return;
    const I count = lesser<I>(problem.columns() - start, chunk);
    int padded = 1;
    while (padded < count) padded *= 2;

    Entry* entries = reinterpret_cast<Entry*>(shared_memory());
    for (int i = threadIdx.x; i < padded; i += threads) {
      T key[1];
      problem.operand(row, start + i, key);
      entries[i] = {key[0], i < count ? start + i : -1};
    }
    // A bitonic network.
    for (int run = 2; run <= padded; run *= 2) {
      for (int gap = run / 2; gap > 0; gap /= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < padded / 2; pair += threads) {
          const int low = 2 * pair - (pair & (gap - 1));
          const Entry a = entries[low];
          const Entry b = entries[low + gap];
          if (precedes(b, a) == ((low & run) == 0)) {
            entries[low] = b;
            entries[low + gap] = a;
          }
        }
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += threads) {
      if constexpr (is_whole_row) {
        place(entries[i], i);
      } else {
        stored_row()[start + i] = entries[i];
      }
    }
  }

  /// A chunk has chunk / threads blocks here, along the grid's second axis.
  QUENCH_INLINE void merge_chunks() const {
    wait_for_inputs();
    const I mine = start + I(blockIdx.y * threads + threadIdx.x);
    if (row >= problem.rows() || mine >= problem.columns()) return;
    const Entry* entries = stored_row();
    const Entry entry = entries[mine];
    I column = 0;
    for (I first = 0; first < problem.columns(); first += chunk) {
      I low = first;
      I high = lesser<I>(first + chunk, problem.columns());
      while (low < high) {
        const I middle = low + (high - low) / 2;
        if (precedes(entries[middle], entry)) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      column += low - first;
    }
    place(entry, column);
  }
};
