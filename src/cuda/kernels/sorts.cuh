#pragma once

// Stable sorts and top-k along rows. Their results are positions.

#include "prelude.cuh"
#include "problem.cuh"

/// A radix key, whose unsigned order is that of the numbers. NaN is the greatest, and the zeros are
/// equal.
template <typename Key, typename T>
QUENCH_INLINE Key radix_key(T x) {
  constexpr Key sign = Key(1) << (8 * sizeof(Key) - 1);
  constexpr bool is_real = T(0.5) == 0.5;
  if constexpr (is_real) {
    const Key bits = x == 0 ? 0 : bit_cast<Key>(x);
    return x != x ? ~Key(0) : (bits & sign) != 0 ? ~bits : bits | sign;
  } else {
    return T(-1) < T(0) ? Key(x) ^ sign : Key(x);
  }
}

/// A key and its original position. No two of a row are equal, so any way to sort them is stable.
/// It has 8 bytes, or 16 if either part has 8.
template <bool descending, typename Problem>
struct alignas(8) SortEntry {
  using I = typename Problem::index_t;
  using Key = Unsigned<typename Problem::Element>;
  Key key;
  Unsigned<I> position;

  /// Padding, which sorts after every real entry.
  static QUENCH_INLINE SortEntry none() { return {~Key(0), ~Unsigned<I>(0)}; }

  static QUENCH_INLINE SortEntry of(typename Problem::Element element, I column) {
    const Key bits = radix_key<Key>(element);
    return {descending ? ~bits : bits, Unsigned<I>(column)};
  }

  static QUENCH_INLINE SortEntry read(const Problem& problem, I row, I column) {
    typename Problem::Element element[1];
    problem.operand(row, column, element);
    return of(element[0], column);
  }

  QUENCH_INLINE bool operator<(const SortEntry& other) const {
    return (key < other.key) | ((key == other.key) & (position < other.position));
  }

  QUENCH_INLINE void emit(const Problem& problem, I row, I column) const {
    static_assert(HasEpilogue<Problem, long long, 1>);
    if (column >= problem.wanted()) return;
    const long long result[] = {static_cast<long long>(position)};
    problem.finish(row, column, problem.fetch(row, column), result);
  }
};

/// A bitonic network in which every exchange has one direction, so that it needs no padding. It
/// begins and ends with a barrier.
template <int threads, typename Entry>
QUENCH_INLINE void sort_in_block(Entry* entries, int count) {
  for (int half = 1; half < count; half *= 2) {
    for (int gap = half; gap > 0; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x;; pair += threads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const int high = low ^ (gap == half ? 2 * half - 1 : gap);
        if (low >= count) break;
        if (high >= count) continue;
        const Entry a = entries[low];
        const Entry b = entries[high];
        if (b < a) {
          entries[low] = b;
          entries[high] = a;
        }
      }
    }
  }
  __syncthreads();
}

/// Sorts rows in chunks, one for each block. Where a row has several, they go to scratch, and
/// `merge_chunks` places each element by counting those before it.
template <bool descending, int chunk, int threads, typename Problem>
struct Sorter {
  static_assert(SortProblem<Problem>);
  using I = typename Problem::index_t;
  using Entry = SortEntry<descending, Problem>;

  const Problem& problem;
  I chunks = greater<I>(ceil_div<I>(problem.columns(), chunk), 1);
  I row = quotient<I>(blockIdx.x, chunks);
  I start = (I(blockIdx.x) - row * chunks) * chunk;

  QUENCH_INLINE Entry* stored_row() const {
    return reinterpret_cast<Entry*>(problem.scratch) + row * problem.columns();
  }

  template <bool is_whole_row>
  QUENCH_INLINE void sort_chunk() const {
    wait_for_inputs();
    if (row >= problem.rows()) return;
    const int count = lesser<I>(problem.columns() - start, chunk);
    Entry* entries = reinterpret_cast<Entry*>(shared_memory());
    for (int i = threadIdx.x; i < count; i += threads) {
      entries[i] = Entry::read(problem, row, start + i);
    }
    sort_in_block<threads>(entries, count);
    for (int i = threadIdx.x; i < count; i += threads) {
      if constexpr (is_whole_row) {
        entries[i].emit(problem, row, i);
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
    for (I first = 0; first < problem.columns() && column < problem.wanted(); first += chunk) {
      I low = first;
      I high = lesser<I>(first + chunk, problem.columns());
      while (low < high) {
        const I middle = low + (high - low) / 2;
        if (entries[middle] < entry) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      column += low - first;
    }
    entry.emit(problem, row, column);
  }
};

/// Top-k, for k up to `threads`. A block sorts only the entries that pass a threshold. Each of a
/// row's `parts` has a block; where there are several, their best go to scratch, and `merge_parts`
/// selects among them.
///
/// Shared memory holds a counter, then room for the wanted entries and a chunk more.
template <bool descending, int per_thread, int threads, int parts, typename Problem>
struct TopK {
  static_assert(SortProblem<Problem>);
  using I = typename Problem::index_t;
  using Entry = SortEntry<descending, Problem>;
  static constexpr int chunk = per_thread * threads;

  const Problem& problem;
  int wanted = problem.wanted();
  int* filled = reinterpret_cast<int*>(shared_memory());
  Entry* best = reinterpret_cast<Entry*>(shared_memory()) + 1;

  /// A threshold that at least k entries pass: the k-th best of the threads' best entries.
  QUENCH_INLINE Entry first_threshold(const Entry (&mine)[per_thread]) const {
    Entry least = mine[0];
#pragma unroll
    for (const Entry& entry : mine) least = entry < least ? entry : least;
    best[threadIdx.x] = least;
    sort_in_block<threads>(best, threads);
    return best[wanted - 1];
  }

  /// Puts the least of `read(i)` in `best`, from the chunks at `first`, `first + stride` and so on
  /// that lie before `end`. Gives their number.
  template <typename Read>
  QUENCH_INLINE int select(I first, I stride, I end, Read read) const {
    int kept = 0;
#pragma unroll 1
    for (I start = first; start < end; start += lesser(stride, end - start)) {
      Entry mine[per_thread];
#pragma unroll
      for (int i = 0; i < per_thread; ++i) {
        const I index = I(i * threads + threadIdx.x);
        const Entry entry = read(start + lesser(index, end - start - 1));
        mine[i] = index < end - start ? entry : Entry::none();
      }
      const Entry threshold = start == first   ? first_threshold(mine)
                              : kept == wanted ? best[wanted - 1]
                                               : Entry::none();
      if (threadIdx.x == 0) *filled = kept;
      __syncthreads();
#pragma unroll
      for (const Entry& entry : mine) {
        if (!(threshold < entry) && entry < Entry::none()) best[atomic_increment(filled)] = entry;
      }
      __syncthreads();
      const int count = *filled;
      sort_in_block<threads>(best, count > kept ? count : 0);
      kept = lesser(count, wanted);
    }
    return kept;
  }

  QUENCH_INLINE Entry* stored(I part) const {
    return reinterpret_cast<Entry*>(problem.scratch) + part * wanted;
  }

  QUENCH_INLINE void select_part() const {
    const I row = blockIdx.x / parts;
    wait_for_inputs();
    if (row >= problem.rows() || wanted == 0) return;
    const int kept = select(blockIdx.x % parts * chunk, parts * chunk, problem.columns(),
                            [&](I column) { return Entry::read(problem, row, column); });
    const int mine = threadIdx.x;
    if constexpr (parts == 1) {
      if (mine < kept) best[mine].emit(problem, row, mine);
    } else if (mine < wanted) {
      stored(blockIdx.x)[mine] = mine < kept ? best[mine] : Entry::none();
    }
  }

  QUENCH_INLINE void merge_parts() const {
    const I row = blockIdx.x;
    wait_for_inputs();
    if (row >= problem.rows() || wanted == 0) return;
    const Entry* entries = stored(row * parts);
    const int kept = select(0, chunk, parts * wanted, [&](I i) { return entries[i]; });
    if (int(threadIdx.x) < kept) best[threadIdx.x].emit(problem, row, threadIdx.x);
  }
};
