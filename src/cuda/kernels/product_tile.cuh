#pragma once

// What all tiled products share: which tile a block computes, and the way from its sums to the
// generated epilogue. P is the generated Problem (see product_kernel.cpp).

#include "prelude.cuh"
#include "tensor_core.cuh"

template <typename P>
struct Tile {
  using index_t = typename P::index_t;
  index_t batch;
  index_t row_tile;
  index_t first_column;
  int split;  ///< The block's rank in its cluster, whose blocks share the tile's depth.
  bool exists;

  /// The tiles that run together differ along the shorter side, so the larger operand is read once.
  QUENCH_INLINE explicit Tile(const P& problem) : split(blockIdx.x % P::splits) {
    const index_t row_tiles = problem.row_tiles();
    const index_t column_tiles = ceil_div<index_t>(problem.columns(), P::tile_columns);
    const index_t inner = P::rows_first ? row_tiles : column_tiles;
    const index_t outer = P::rows_first ? column_tiles : row_tiles;
    const index_t id = blockIdx.x / P::splits;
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
  /// Such that a warp's fragments fall into different banks.
  static constexpr int pitch =
      P::swapped ? P::tile_columns / 16 * 16 + 4 : P::tile_columns / 16 * 16 + 8;

  static QUENCH_INLINE float* at(int row, int column) {
    // Readers of 8 lanes would use only half of the banks at a time, were not every other run of
    // 32 columns to exchange its quads.
    if constexpr (P::lanes == 8) column ^= column >> 3 & 4;
    return reinterpret_cast<float*>(shared_memory()) + row * pitch + column;
  }

  /// The sums of multiply_fragments(), for the 16 x 8 piece at this row and column.
  static QUENCH_INLINE void put_fragment(int row, int column, const float* sums) {
    row += threadIdx.x % 32 / 4;
    column += threadIdx.x % 4 * 2;
    *reinterpret_cast<Vector<float, 2>*>(at(row, column)) = {{sums[0], sums[1]}};
    *reinterpret_cast<Vector<float, 2>*>(at(row + 8, column)) = {{sums[2], sums[3]}};
  }

  /// The same for an 8 x 16 piece that was computed as its transpose.
  static QUENCH_INLINE void put_transposed_fragment(int row, int column, const float* sums) {
    row += threadIdx.x % 4 * 2;
    column += threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) *at(row + i % 2, column + i / 2 * 8) = sums[i];
  }

  /// Adds up the blocks of the cluster, always in the same order.
  static QUENCH_INLINE void get(int row, int column, float (&sums)[P::lanes]) {
    constexpr int width = P::lanes < 4 ? P::lanes : 4;
#pragma unroll
    for (int lane = 0; lane < P::lanes; lane += width) {
      const auto* own = reinterpret_cast<const Vector<float, width>*>(at(row, column + lane));
#pragma unroll
      for (int split = 0; split < P::splits; ++split) {
        Vector<float, width> part;
        if constexpr (P::splits == 1) {
          part = *own;
        } else {
          part = *in_block(own, split);
        }
#pragma unroll
        for (int i = 0; i < width; ++i) {
          sums[lane + i] = split == 0 ? part.at[i] : sums[lane + i] + part.at[i];
        }
      }
    }
  }
};

/// Runs the generated epilogue over this block's share of a tile's rows. Each worker keeps to one
/// vector of columns, and takes its rows in batches, fetching for one while it finishes another.
template <typename P>
class Epilogue {
  using index_t = typename P::index_t;
  static constexpr int vectors = P::tile_columns / P::lanes;
  static constexpr int rows_per_pass = P::workers / vectors;
  static constexpr int share = (P::tile_rows + P::splits - 1) / P::splits;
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
  }

  /// Before the main loop. If there are registers to spare, the loop hides the first fetches.
  QUENCH_INLINE void start() {
    if constexpr (P::fetches_early) current_ = fetch(0);
  }

  /// All threads of the block call this, once the workers have their sums.
  template <typename Core>
  QUENCH_INLINE void run(const Core& core, bool is_worker = true) {
    __syncthreads();
    if (is_worker) {
      core.stage();
      if constexpr (!P::holds_constants) constants_ = problem_.constants(result_column_);
      if constexpr (!P::fetches_early) current_ = fetch(0);
    }
    if constexpr (P::splits == 1) {
      __syncthreads();
    } else {
      cluster_sync();
    }
    if (is_worker) finish_batches();
    if constexpr (P::splits > 1) cluster_sync();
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
    float sums[batch_size][P::lanes];
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      StagedSums<P>::get(lesser<int>(tile_row(number, i), P::tile_rows - 1), column_, sums[i]);
    }
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      if (batch.rows[i] < 0) continue;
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
