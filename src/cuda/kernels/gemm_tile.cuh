#pragma once

// What the GEMM kernels share: which tile a block computes, the split-K reduction, and the epilogue
// through shared memory.

#include "gemm_moments.cuh"
#include "gemm_problem.cuh"
#include "hopper.cuh"
#include "prelude.cuh"

template <typename P>
struct Tile {
  using index_t = typename P::index_t;
  index_t batch;
  index_t row_tile;
  index_t first_column;
  int split;  ///< The block's split of K, which is its rank in the cluster.
  bool exists;

  /// Rasterises along the shorter side, so that the larger operand is read from memory once. If
  /// the other is too large for the L2 cache as well, that side is cut into bands.
  ///
  /// A cluster has `down` by `across` tiles, with consecutive ids. One that lies past the edge does
  /// not exist, and is put on its neighbour so that it still loads what they share.
  QUENCH_INLINE Tile(const P& problem, index_t id, int down = 1, int across = 1)
      : split(blockIdx.x % P::split_k) {
    const index_t row_tiles = problem.row_tiles();
    const index_t column_tiles = ceil_div<index_t>(problem.columns(), P::tile_columns);
    const index_t cluster_rows = ceil_div<index_t>(row_tiles, down);
    const index_t cluster_columns = ceil_div<index_t>(column_tiles, across);
    const index_t inner = P::rows_first ? cluster_rows : cluster_columns;
    const index_t outer = P::rows_first ? cluster_columns : cluster_rows;
    const index_t cluster = quotient<index_t>(id, down * across);
    const index_t rank = id - cluster * (down * across);
    const index_t line = quotient(cluster, inner);
    batch = quotient(line, outer);
    index_t along = cluster - line * inner;
    index_t other = line - batch * outer;
    if constexpr (P::band_tiles > 0) {
      const index_t band = ceil_div<index_t>(P::band_tiles, P::rows_first ? down : across);
      const index_t place = other * inner + along;
      const index_t first = quotient(place, band * outer) * band;
      const index_t width = lesser<index_t>(band, inner - first);
      other = quotient(place - first * outer, width);
      along = first + place - first * outer - other * width;
    }
    row_tile = (P::rows_first ? along : other) * down + (down > 1 ? rank : 0);
    index_t column_tile = (P::rows_first ? other : along) * across + (across > 1 ? rank : 0);
    exists = inner > 0 && outer > 0 && batch < problem.batches();
    if (down * across > 1) {
      exists &= row_tile < row_tiles && column_tile < column_tiles;
      row_tile = lesser<index_t>(row_tile, row_tiles - 1);
      column_tile = lesser<index_t>(column_tile, column_tiles - 1);
    }
    first_column = column_tile * P::tile_columns;
  }

  /// Of one batch, with those that only fill up a cluster.
  template <int down, int across>
  static QUENCH_INLINE index_t count_in_clusters(const P& problem) {
    return ceil_div<index_t>(problem.row_tiles(), down) * down *
           ceil_div<index_t>(problem.columns(), P::tile_columns * across) * across;
  }

  /// Where split `part` starts, when `count` steps are divided among the blocks of the cluster.
  static QUENCH_INLINE int split_start(int count, int part) {
    return count % P::split_k == 0 ? count / P::split_k * part : count * part / P::split_k;
  }
};

/// A tile of accumulators in shared memory, where the main loop's stages were. With split-K, each
/// block of the cluster reduces and finishes one slice of the rows.
template <typename P>
struct StagedAccumulators {
  /// The rows that each block of the cluster finishes.
  static constexpr int slice_rows = (P::tile_rows + P::split_k - 1) / P::split_k;

  static QUENCH_INLINE float* row_start(int row) {
    return reinterpret_cast<float*>(shared_memory()) + row * P::accumulator_pitch;
  }

  static QUENCH_INLINE float* at(int row, int column) {
    // Vectors of 8 would use only half of the banks at a time, so every other 32 columns swap their
    // groups of four.
    if constexpr (P::vector_width == 8) column ^= column >> 3 & 4;
    return row_start(row) + column;
  }

  /// The accumulators of mma_sync(), for the 16 x 8 fragment at this row and column.
  static QUENCH_INLINE void put_fragment(int row, int column,
                                         const AccumulatorOf<typename P::Type>* accumulators) {
    row += threadIdx.x % 32 / 4;
    column += threadIdx.x % 4 * 2;
    *reinterpret_cast<Vector<float, 2>*>(at(row, column)) = {
        {float(accumulators[0]), float(accumulators[1])}};
    *reinterpret_cast<Vector<float, 2>*>(at(row + 8, column)) = {
        {float(accumulators[2]), float(accumulators[3])}};
  }

  /// The same for an 8 x 16 fragment that was computed as its transpose.
  static QUENCH_INLINE void put_transposed_fragment(
      int row, int column, const AccumulatorOf<typename P::Type>* accumulators) {
    row += threadIdx.x % 4 * 2;
    column += threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) *at(row + i % 2, column + i / 2 * 8) = accumulators[i];
  }

  /// In one thread, before the block's first barrier.
  static QUENCH_INLINE void expect_slices() {
    mbarrier_init(barrier(), 1);
    mbarrier_arrive_expect_tx(barrier(), (P::split_k - 1) * slice_bytes);
    fence_mbarrier_init();
  }

  /// Sends the other blocks their slices, and waits for the copies of this block's slice. The
  /// others must have finished their main loops.
  static QUENCH_INLINE void exchange_slices(int split) {
    const int distance = threadIdx.x / 32 + 1;
    const unsigned base = shared_address(shared_memory());
    if (elect_one()) {
      for (int step = distance; step < P::split_k; step += P::threads / 32) {
        const int other = (split + step) % P::split_k;
        copy_to_peer_block(other, base + P::received_offset + (step - 1) * slice_bytes,
                           base + other * slice_bytes, slice_bytes, barrier());
      }
    }
    __syncwarp();
    mbarrier_wait(barrier(), 0);
  }

  /// A vector from a row of this block's slice, reduced over the splits, and then the row's
  /// moments.
  static QUENCH_INLINE void get(int split, int row, int column,
                                float (&accumulators)[P::vector_width + P::moments]) {
    constexpr int width = P::vector_width < 4 ? P::vector_width : 4;
#pragma unroll
    for (int element = 0; element < P::vector_width; element += width) {
      reduce_splits<width>(split, at(row, column + element), accumulators + element);
    }
    if constexpr (P::moments > 0) {
      reduce_splits<P::moments>(split, row_start(row) + P::tile_columns,
                                accumulators + P::vector_width);
    }
  }

 private:
  static constexpr int slice_bytes = slice_rows * P::accumulator_pitch * 4;

  static QUENCH_INLINE unsigned barrier() {
    return shared_address(shared_memory()) + P::barrier_offset;
  }

  /// Over the blocks of the cluster, always in the same order.
  template <int width>
  static QUENCH_INLINE void reduce_splits(int split, const float* in_first_slice,
                                          float* accumulators) {
#pragma unroll
    for (int step = 0; step < P::split_k; ++step) {
      const int offset =
          step == 0 ? split * slice_bytes : P::received_offset + (step - 1) * slice_bytes;
      const auto part = *reinterpret_cast<const Vector<float, width>*>(in_first_slice + offset / 4);
#pragma unroll
      for (int i = 0; i < width; ++i) {
        accumulators[i] = step == 0 ? part.at[i] : accumulators[i] + part.at[i];
      }
    }
  }
};

/// The moments of a tile's rows, if the epilogue wants them. They are staged after the last column.
template <typename P>
class RowMoments {
  static constexpr int rows_per_pass = P::consumer_threads / 4;
  static constexpr int passes = P::moments > 0 ? (P::tile_rows + rows_per_pass - 1) / rows_per_pass
                                               : 0;

 public:
  /// The splits of K add up their moments, so only the first loads them.
  QUENCH_INLINE void add_loaded(const P& problem, const Tile<P>& tile) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (!has_row(pass) || tile.split > 0) break;
      const int row = pass * rows_per_pass + threadIdx.x / 4;
      moments_[pass].add_loaded(problem, problem.result_row(tile.batch, tile.row_tile, row));
    }
  }

  /// `a` is the offset of a tile in shared memory.
  QUENCH_INLINE void add(unsigned a) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (!has_row(pass)) break;
      moments_[pass].add(a + (pass * rows_per_pass + threadIdx.x / 4) * 128);
    }
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (!has_row(pass)) break;
      const Vector<float, 2> totals = moments_[pass].totals();
      float* row = StagedAccumulators<P>::row_start(pass * rows_per_pass + threadIdx.x / 4);
      if (threadIdx.x % 4 == 0) {
        *reinterpret_cast<Vector<float, 2>*>(row + P::tile_columns) = totals;
      }
    }
  }

 private:
  /// The same in a whole warp, since a tile's rows are a multiple of 8.
  static QUENCH_INLINE bool has_row(int pass) {
    return (pass + 1) * rows_per_pass <= P::tile_rows ||
           pass * rows_per_pass + threadIdx.x / 4 < P::tile_rows;
  }

  QuadMoments<P> moments_[passes + 1];
};

/// Runs the generated epilogue over this block's slice of a tile's rows. Each consumer keeps to one
/// vector of columns, and takes its rows in batches, fetching for one while it finishes another.
template <typename P>
class Epilogue {
  using index_t = typename P::index_t;
  static constexpr int vectors = P::tile_columns / P::vector_width;
  static constexpr int rows_per_pass = P::consumer_threads / vectors;
  static constexpr int slice_rows = StagedAccumulators<P>::slice_rows;
  static constexpr int passes = (slice_rows + rows_per_pass - 1) / rows_per_pass;
  static constexpr int batches = (passes + P::fetch_depth - 1) / P::fetch_depth;
  static constexpr int batch_size = (passes + batches - 1) / batches;

  struct Batch {
    typename P::Fetched fetched[batch_size];
    index_t rows[batch_size];  ///< Of the result; negative where there is none.
  };

 public:
  /// The inputs need not be ready.
  QUENCH_INLINE Epilogue(const P& problem, const Tile<P>& tile)
      : problem_(problem),
        tile_(tile),
        first_row_(tile.split * slice_rows +
                   (P::goes_down_columns ? threadIdx.x % rows_per_pass : threadIdx.x / vectors)),
        column_((P::goes_down_columns ? threadIdx.x / rows_per_pass : threadIdx.x % vectors) *
                P::vector_width) {
    const bool used =
        threadIdx.x < vectors * rows_per_pass && tile.first_column + column_ < problem.columns();
    end_row_ = used ? lesser<int>((tile.split + 1) * slice_rows, P::tile_rows) : 0;
    result_column_ = used ? problem.result_column(tile.batch, tile.first_column + column_) : 0;
    if constexpr (P::holds_constants) constants_ = problem.constants(result_column_);
    if constexpr (P::split_k > 1) {
      if (threadIdx.x == 0) StagedAccumulators<P>::expect_slices();
    }
  }

  /// Before the main loop. If there are registers to spare, the loop hides the first fetches.
  QUENCH_INLINE void start() {
    if constexpr (P::fetches_early) current_ = fetch(0);
    if constexpr (P::loaded_slots > 0) loaded_moments_.add_loaded(problem_, tile_);
  }

  /// All threads of the block call this, after the main loop.
  template <typename Mma>
  QUENCH_INLINE void run(const Mma& mma, const RowMoments<P>& moments, bool is_consumer = true) {
    __syncthreads();
    if constexpr (P::split_k > 1) cluster_arrive();  // This block's stages are free.
    if (is_consumer) {
      mma.stage();
      (P::loaded_slots > 0 ? loaded_moments_ : moments).stage();
      if constexpr (P::split_k > 1) fence_async_proxy();
      if constexpr (!P::holds_constants) constants_ = problem_.constants(result_column_);
      if constexpr (!P::fetches_early) current_ = fetch(0);
    }
    __syncthreads();
    if constexpr (P::split_k > 1) {
      cluster_wait();
      StagedAccumulators<P>::exchange_slices(tile_.split);
      cluster_arrive();  // The others' slices have arrived, so they may exit.
    }
    if (is_consumer) finish_batches();
    if constexpr (P::split_k > 1) cluster_wait();
  }

 private:
  QUENCH_INLINE int tile_row(int batch, int i) const {
    return first_row_ + (batch * batch_size + i) * rows_per_pass;
  }

  /// An out-of-range row fetches from row 0, which avoids branches between the loads.
  QUENCH_INLINE Batch fetch(int number) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      const int row = tile_row(number, i);
      batch.rows[i] = row < end_row_ ? problem_.result_row(tile_.batch, tile_.row_tile, row) : -1;
      batch.fetched[i] =
          problem_.fetch(greater<index_t>(batch.rows[i], 0), result_column_, constants_);
    }
    return batch;
  }

  QUENCH_INLINE void finish(int number, const Batch& batch) const {
    float accumulators[batch_size][P::vector_width + P::moments];
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      const int row = lesser<int>(tile_row(number, i) - tile_.split * slice_rows, slice_rows - 1);
      StagedAccumulators<P>::get(tile_.split, row, column_, accumulators[i]);
    }
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      const auto finish_vector = [&] {
        centre_moments(problem_, batch.rows[i], accumulators[i] + P::vector_width);
        return problem_.finish(batch.rows[i], result_column_, batch.fetched[i], accumulators[i],
                               constants_);
      };
      if constexpr (P::stored_slots > 0) {
        constexpr int threads = vectors % 32 == 0 ? 32 : vectors & -vectors;
        store_row_sums<threads, threads * P::vector_width>(
            problem_, batch.rows[i], result_column_,
            batch.rows[i] >= 0 ? finish_vector() : Vector<float, 2>{});
      } else if (batch.rows[i] >= 0) {
        finish_vector();
      }
    }
  }

  QUENCH_INLINE void finish_batches() {
#pragma unroll 1
    for (int number = 0; number < batches; ++number) {
      const Batch batch = current_;
      if (number + 1 < batches) current_ = fetch(number + 1);
      finish(number, batch);
    }
  }

  const P& problem_;
  const Tile<P>& tile_;
  int first_row_;
  int end_row_;
  int column_;
  index_t result_column_;
  typename P::Constants constants_;
  Batch current_;
  RowMoments<P> loaded_moments_;
};
