#pragma once

// What all tiled products share: which tile a block computes, and the way from its sums to the
// generated epilogue. P is the generated Problem (see product_kernel.cpp).

#include "hopper.cuh"
#include "prelude.cuh"

template <typename P>
struct Tile {
  using index_t = typename P::index_t;
  index_t batch;
  index_t row_tile;
  index_t first_column;
  int split;  ///< The block's rank in its cluster, whose blocks share the tile's depth.
  bool exists;

  /// The tiles that run together differ along the shorter side, so the larger operand is read once.
  QUENCH_INLINE Tile(const P& problem, index_t id) : split(blockIdx.x % P::splits) {
    const index_t row_tiles = problem.row_tiles();
    const index_t column_tiles = ceil_div<index_t>(problem.columns(), P::tile_columns);
    const index_t inner = P::rows_first ? row_tiles : column_tiles;
    const index_t outer = P::rows_first ? column_tiles : row_tiles;
    const index_t line = quotient(id, inner);
    batch = quotient(line, outer);
    const index_t along = id - line * inner;
    const index_t across = line - batch * outer;
    row_tile = P::rows_first ? along : across;
    first_column = (P::rows_first ? across : along) * P::tile_columns;
    exists = inner > 0 && outer > 0 && batch < problem.batches();
  }

  /// Where part `part` starts, when `count` things are shared among the blocks of the cluster.
  static QUENCH_INLINE int share_start(int count, int part) {
    return count % P::splits == 0 ? count / P::splits * part : count * part / P::splits;
  }
};

/// A tile of sums in shared memory, over the stages that the main loop has finished with.
template <typename P>
struct StagedSums {
  /// The rows that each block of the cluster finishes.
  static constexpr int share = (P::tile_rows + P::splits - 1) / P::splits;

  static QUENCH_INLINE float* row_start(int row) {
    return reinterpret_cast<float*>(shared_memory()) + row * P::sums_pitch;
  }

  static QUENCH_INLINE float* at(int row, int column) {
    // Readers of 8 lanes would use only half of the banks at a time, were not every other run of
    // 32 columns to exchange its quads.
    if constexpr (P::lanes == 8) column ^= column >> 3 & 4;
    return row_start(row) + column;
  }

  /// The sums of multiply_fragments(), for the 16 x 8 piece at this row and column.
  static QUENCH_INLINE void put_fragment(int row, int column, const SumOf<typename P::Type>* sums) {
    row += threadIdx.x % 32 / 4;
    column += threadIdx.x % 4 * 2;
    *reinterpret_cast<Vector<float, 2>*>(at(row, column)) = {{float(sums[0]), float(sums[1])}};
    *reinterpret_cast<Vector<float, 2>*>(at(row + 8, column)) = {{float(sums[2]), float(sums[3])}};
  }

  /// The same for an 8 x 16 piece that was computed as its transpose.
  static QUENCH_INLINE void put_transposed_fragment(int row, int column,
                                                    const SumOf<typename P::Type>* sums) {
    row += threadIdx.x % 4 * 2;
    column += threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) *at(row + i % 2, column + i / 2 * 8) = sums[i];
  }

  /// In one thread, before the block's first barrier.
  static QUENCH_INLINE void expect_shares() {
    init_barrier(barrier(), 1);
    arrive_and_expect(barrier(), (P::splits - 1) * share_bytes);
    publish_barriers();
  }

  /// Sends the other blocks their rows, once they have room, and waits for this block's.
  static QUENCH_INLINE void exchange_shares(int split) {
    const int distance = threadIdx.x / 32 + 1;
    const unsigned base = shared_address(shared_memory());
    if (is_elected()) {
      for (int step = distance; step < P::splits; step += P::threads / 32) {
        const int other = (split + step) % P::splits;
        copy_to_block(other, base + P::received_offset + (step - 1) * share_bytes,
                      base + other * share_bytes, share_bytes, barrier());
      }
    }
    __syncwarp();
    wait_for_phase(barrier(), 0);
  }

  /// The sums of a row of this block's share, and then its moments.
  static QUENCH_INLINE void get(int split, int row, int column,
                                float (&sums)[P::lanes + P::moments]) {
    constexpr int width = P::lanes < 4 ? P::lanes : 4;
#pragma unroll
    for (int lane = 0; lane < P::lanes; lane += width) {
      add_up<width>(split, at(row, column + lane), sums + lane);
    }
    if constexpr (P::moments > 0)
      add_up<P::moments>(split, row_start(row) + P::tile_columns, sums + P::lanes);
  }

 private:
  static constexpr int share_bytes = share * P::sums_pitch * 4;

  static QUENCH_INLINE unsigned barrier() {
    return shared_address(shared_memory()) + P::barrier_offset;
  }

  /// Over the blocks of the cluster, always in the same order.
  template <int width>
  static QUENCH_INLINE void add_up(int split, const float* in_first_share, float* sums) {
#pragma unroll
    for (int step = 0; step < P::splits; ++step) {
      const int offset =
          step == 0 ? split * share_bytes : P::received_offset + (step - 1) * share_bytes;
      const auto part = *reinterpret_cast<const Vector<float, width>*>(in_first_share + offset / 4);
#pragma unroll
      for (int i = 0; i < width; ++i) sums[i] = step == 0 ? part.at[i] : sums[i] + part.at[i];
    }
  }
};

/// Adds up a quarter of the row of A at that offset in shared memory, and its squares. Four
/// neighbouring threads share a row. The order of its chunks in a stage does not matter.
template <typename P>
QUENCH_INLINE void add_row_moments(unsigned row, float (&sums)[2]) {
  using Chunk = Vector<typename P::Element, 16 / sizeof(typename P::Element)>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Chunk chunk =
        *reinterpret_cast<const Chunk*>(shared_memory() + row + (threadIdx.x % 8 ^ 4 * half) * 16);
#pragma unroll
    for (const auto element : chunk.at) {
      sums[0] += widen(element);
      sums[1] = fmaf(widen(element), widen(element), sums[1]);
    }
  }
}

/// From a row's sum and sum of squares to its sum and squared deviations from the mean, if the
/// epilogue wants those. Where a large mean would cancel too many digits, the row is read again.
template <typename P>
QUENCH_INLINE void centre_moments(const P& problem, typename P::index_t row, float* moments) {
  if constexpr (P::centres_moments) {
    const float mean = scalar::div(moments[0], float(problem.depth()));
    const float squares = moments[1];
    moments[1] = fmaf(-moments[0], mean, squares);
    if (row < 0 || !(moments[1] < squares * 0x1p-9F)) return;
    moments[1] = 0;
#pragma unroll 1
    for (int k = 0; k < problem.depth(); k += 8) {
      float elements[8];
      problem.row_elements(row, k, elements);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float deviation = k + i < problem.depth() ? elements[i] - mean : 0;
        moments[1] = fmaf(deviation, deviation, moments[1]);
      }
    }
  }
}

/// The sums of the elements of each row of A, and of their squares, if the epilogue wants them.
template <typename P>
class RowMoments {
  static constexpr int rows_per_pass = P::workers / 4;
  static constexpr int passes = P::moments > 0 ? (P::tile_rows + rows_per_pass - 1) / rows_per_pass
                                               : 0;

 public:
  /// `a` is the offset of a tile in shared memory.
  QUENCH_INLINE void add(unsigned a) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (!has_row(pass)) break;
      add_row_moments<P>(a + (pass * rows_per_pass + threadIdx.x / 4) * 128, sums_[pass]);
    }
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (!has_row(pass)) break;
      const Vector<float, 2> totals = {{warp_reduce<scalar::Sum, 4>(sums_[pass][0]),
                                        warp_reduce<scalar::Sum, 4>(sums_[pass][1])}};
      float* row = StagedSums<P>::row_start(pass * rows_per_pass + threadIdx.x / 4);
      if (threadIdx.x % 4 == 0)
        *reinterpret_cast<Vector<float, 2>*>(row + P::tile_columns) = totals;
    }
  }

 private:
  /// The same in a whole warp, since a tile's rows are a multiple of 8.
  static QUENCH_INLINE bool has_row(int pass) {
    return (pass + 1) * rows_per_pass <= P::tile_rows ||
           pass * rows_per_pass + threadIdx.x / 4 < P::tile_rows;
  }

  float sums_[passes + 1][2] = {};
};

/// Runs the generated epilogue over this block's share of a tile's rows. Each worker keeps to one
/// vector of columns, and takes its rows in batches, fetching for one while it finishes another.
template <typename P>
class Epilogue {
  using index_t = typename P::index_t;
  static constexpr int vectors = P::tile_columns / P::lanes;
  static constexpr int rows_per_pass = P::workers / vectors;
  static constexpr int share = StagedSums<P>::share;
  static constexpr int passes = (share + rows_per_pass - 1) / rows_per_pass;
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
        first_row_(tile.split * share + threadIdx.x / vectors),
        column_(threadIdx.x % vectors * P::lanes) {
    const bool used =
        threadIdx.x < vectors * rows_per_pass && tile.first_column + column_ < problem.columns();
    end_row_ = used ? lesser<int>((tile.split + 1) * share, P::tile_rows) : 0;
    result_column_ = used ? problem.result_column(tile.batch, tile.first_column + column_) : 0;
    if constexpr (P::holds_constants) constants_ = problem.constants(result_column_);
    if constexpr (P::splits > 1) {
      if (threadIdx.x == 0) StagedSums<P>::expect_shares();
    }
  }

  /// Before the main loop. If there are registers to spare, the loop hides the first fetches.
  QUENCH_INLINE void start() {
    if constexpr (P::fetches_early) current_ = fetch(0);
  }

  /// All threads of the block call this, once the workers have their sums.
  template <typename Core>
  QUENCH_INLINE void run(const Core& core, const RowMoments<P>& moments, bool is_worker = true) {
    __syncthreads();
    if constexpr (P::splits > 1) arrive_in_cluster();  // This block's stages are free.
    if (is_worker) {
      core.stage();
      moments.stage();
      if constexpr (P::splits > 1) publish_shared();
      if constexpr (!P::holds_constants) constants_ = problem_.constants(result_column_);
      if constexpr (!P::fetches_early) current_ = fetch(0);
    }
    __syncthreads();
    if constexpr (P::splits > 1) {
      wait_for_cluster();
      StagedSums<P>::exchange_shares(tile_.split);
      arrive_in_cluster();  // The others' sums have been read, so they may end.
    }
    if (is_worker) finish_batches();
    if constexpr (P::splits > 1) wait_for_cluster();
  }

 private:
  QUENCH_INLINE int tile_row(int batch, int i) const {
    return first_row_ + (batch * batch_size + i) * rows_per_pass;
  }

  /// A missing row fetches as row 0 does, which keeps branches from between the loads.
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
    float sums[batch_size][P::lanes + P::moments];
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      const int row = lesser<int>(tile_row(number, i) - tile_.split * share, share - 1);
      StagedSums<P>::get(tile_.split, row, column_, sums[i]);
    }
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      if (batch.rows[i] < 0) continue;
      centre_moments(problem_, batch.rows[i], sums[i] + P::lanes);
      problem_.finish(batch.rows[i], result_column_, batch.fetched[i], sums[i], constants_);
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
};
