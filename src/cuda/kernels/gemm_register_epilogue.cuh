#pragma once

// TMA permutes the columns of B, so that those which wgmma leaves in one thread are adjacent in the
// result. The epilogue then needs no shared memory.

#include "gemm_column_sums.cuh"
#include "gemm_wgmma.cuh"

/// Runs the generated epilogue on the accumulator registers. A thread has two rows of each slab,
/// and `vector_width` adjacent columns in each run of four vectors.
template <typename P>
class RegisterEpilogue {
  using index_t = typename P::index_t;
  using Mma = WarpgroupMma<P>;
  static constexpr int rows = 2 * Mma::slabs;
  static constexpr int run_columns = 4 * P::vector_width;
  static constexpr int runs = P::tile_columns / run_columns;
  static constexpr int constants_depth =
      P::fetch_uses_constants ? P::fetch_depth : P::constants_depth;

 public:
  /// `tiling` gives the rows, which in a chain are the first GEMM's. A `row_tile` of -1 has none.
  template <typename Tiling>
  QUENCH_INLINE RegisterEpilogue(const P& problem, const Tiling& tiling, index_t row_tile,
                                 index_t first_column, const Mma& mma)
      : problem_(problem),
        mma_(mma),
        // Tells the compiler that only the first run can hold column 0, and so store for the row.
        column_(greater<index_t>(first_column + threadIdx.x % 4 * P::vector_width, 0)) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      rows_[row] = row_tile < 0 ? -1 : tiling.result_row(0, row_tile, mma.tile_row(row));
    }
    first_row_ = row_tile < 0 ? 0 : tiling.result_row(0, row_tile, 0);
  }

  /// Before the main loop, which hides these loads.
  QUENCH_INLINE void start() {
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      if (run < constants_depth) load_constants(run);
      if (run < P::fetch_depth) fetch(run);
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) partial_moments_[row].add_loaded(problem_, rows_[row]);
  }

  /// `a` is the offset of a tile in shared memory.
  QUENCH_INLINE void add_moments(unsigned a) {
    if constexpr (P::moments > 0) {
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        partial_moments_[row].add(a + mma_.tile_row(row) * 128);
      }
    }
  }

  /// In a chain, `forward(row, column, values)` gets what the next GEMM reads, by its place in the
  /// tile.
  template <typename... Forward>
  QUENCH_INLINE void finish(Forward... forward) {
    if constexpr (P::moments > 0) {
#pragma unroll
      for (int row = 0; row < rows; ++row) moments_[row] = partial_moments_[row].totals();
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) centre_moments(problem_, rows_[row], moments_[row].at);
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      load_constants(run + constants_depth);
      fetch(run + P::fetch_depth);
      column_sums_ = {};
#pragma unroll
      for (int row = 0; row < rows; ++row) finish_vector(run, row, forward...);
      if constexpr (P::column_slots > 0) {
        column_sums_.commit(problem_, first_row_, column_to_load(run));  // Zeros, if outside.
      }
    }
    if constexpr (P::stored_slots > 0) {
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        store_row_sums<4, P::tile_columns>(problem_, rows_[row], column_, sums_[row]);
      }
    }
  }

 private:
  QUENCH_INLINE bool has_run(int run) const {
    return P::columns() % P::tile_columns == 0 || column_ + run * run_columns < P::columns();
  }

  // Out-of-range rows and columns load from row or column 0, which avoids branches.

  QUENCH_INLINE index_t column_to_load(int run) const {
    return has_run(run) ? column_ + run * run_columns : 0;
  }

  QUENCH_INLINE index_t row_to_load(int row) const { return greater<index_t>(rows_[row], 0); }

  QUENCH_INLINE void load_constants(int run) {
    if (run < runs) constants_[run] = problem_.constants(column_to_load(run));
  }

  QUENCH_INLINE void fetch(int run) {
    if (run >= runs) return;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      fetched_[run][row] = problem_.fetch(row_to_load(row), column_to_load(run), constants_[run]);
    }
  }

  /// Without a branch, so that what a row's vectors have in common is computed once.
  template <typename... Forwarded>
  QUENCH_INLINE void store_vector(int run, int row,
                                  const float (&accumulators)[P::vector_width + P::moments],
                                  Forwarded&... forwarded) {
    const bool inside = rows_[row] >= 0 && has_run(run);
    if constexpr (P::stored_slots > 0) {
      const Vector<float, 2> sums =
          problem_.finish(row_to_load(row), column_to_load(run), fetched_[run][row], accumulators,
                          constants_[run], inside, forwarded...);
      for (int i = 0; i < 2; ++i) sums_[row].at[i] += has_run(run) ? sums.at[i] : 0;
    } else if constexpr (P::column_slots > 0) {
      column_sums_.add(problem_.finish(row_to_load(row), column_to_load(run), fetched_[run][row],
                                       accumulators, constants_[run], inside),
                       inside);
    } else {
      problem_.finish(row_to_load(row), column_to_load(run), fetched_[run][row], accumulators,
                      constants_[run], inside, forwarded...);
    }
  }

  template <typename... Forward>
  QUENCH_INLINE void finish_vector(int run, int row, Forward... forward) {
    float accumulators[P::vector_width + P::moments];
#pragma unroll
    for (int element = 0; element < P::vector_width; ++element) {
      accumulators[element] = mma_.accumulator(row, run * P::vector_width + element);
    }
#pragma unroll
    for (int i = 0; i < P::moments; ++i) accumulators[P::vector_width + i] = moments_[row].at[i];
    if constexpr (sizeof...(Forward) == 0) {
      store_vector(run, row, accumulators);
    } else {
      float values[P::forwarded_width];
      store_vector(run, row, accumulators, values);
      (forward(mma_.tile_row(row), run * run_columns + threadIdx.x % 4 * P::vector_width, values),
       ...);
    }
  }

  const P& problem_;
  const Mma& mma_;
  index_t column_;
  index_t rows_[rows];         ///< Of the result; negative where there is none.
  index_t first_row_;          ///< Of the tile, or 0.
  ColumnSums<P> column_sums_;  ///< Of one run.
  QuadMoments<P> partial_moments_[rows];
  Vector<float, 2> moments_[rows];
  Vector<float, 2> sums_[rows] = {};  ///< Of what this thread stores.
  typename P::Constants constants_[runs];
  typename P::Fetched fetched_[runs][rows];
};
