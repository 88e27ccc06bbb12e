#pragma once

// What the two kernels for decoding share: which rows a block has, and how the partial results of
// its warps and of its splits become whole rows.

#include "attention_problem.cuh"
#include "hopper.cuh"
#include "online_softmax.cuh"

/// A *row* is one query of one batch. `shared_rows` consecutive ones have the same keys and values,
/// as the heads of grouped-query attention do, and are computed together.
///
/// A row's keys are divided among `row_warps` warps in each of `kv_splits` blocks (split-KV). In a
/// cluster each block finishes a share of the columns, which the others write to its shared memory.
/// Otherwise a second kernel does, through scratch.
template <typename Problem>
struct DecodeBlock {
  using I = typename Problem::index_t;
  static constexpr int kv_splits = Problem::kv_splits;
  static constexpr int block_rows = Problem::block_rows;
  static constexpr int width = Problem::block_columns;
  static constexpr int row_warps = Problem::row_warps;

  using RowPartial = PartialSoftmax<width>;
  using Piece = PartialSoftmax<4>;
  static constexpr int row_pieces = width / 4;
  static constexpr int pieces = block_rows * row_pieces;
  /// The pieces that one block finishes.
  static constexpr int share = Problem::is_clustered ? (pieces - 1) / kv_splits + 1 : pieces;

  struct Row {
    I batch;
    I query;
  };

  const Problem& problem;
  I rows = problem.batches() * problem.queries();
  int split = blockIdx.x % kv_splits;
  I first_row = I(problem.block / kv_splits) * block_rows;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  QUENCH_INLINE bool exists() const { return first_row < rows; }

  QUENCH_INLINE Row row_at(I row) const {
    const I batch = quotient<I>(row, problem.queries());
    return {batch, row - batch * problem.queries()};
  }

  /// Where a warp leaves its result for merge().
  QUENCH_INLINE RowPartial& partial(int block_row, int warp) const {
    return reinterpret_cast<RowPartial*>(shared_memory())[block_row * row_warps + warp];
  }

  QUENCH_INLINE void start() const {
    if constexpr (Problem::is_clustered) {
      if (threadIdx.x == 0) {
        mbarrier_init(barrier(), 1);
        mbarrier_arrive_expect_tx(barrier(), own_pieces() * kv_splits * sizeof(Piece));
        fence_mbarrier_init();
      }
      cluster_arrive();
    }
  }

  /// Follows start(). No block's shared memory may be written before it has started.
  QUENCH_INLINE void wait() const {
    if constexpr (Problem::is_clustered) cluster_wait();
    wait_for_inputs();
  }

  QUENCH_INLINE void merge() const {
    __syncthreads();
    for (int i = threadIdx.x; i < pieces; i += Problem::threads) {
      const Piece piece =
          combine_partials<4, row_warps>(&partial(i / row_pieces, 0), i % row_pieces * 4);
      if constexpr (kv_splits == 1) {
        finish(i, piece);
      } else if constexpr (Problem::is_clustered) {
        send(i / share, shared_address(inbox() + split * share + i % share), piece);
      } else {
        inbox()[split * share + i] = piece;
      }
    }
    if constexpr (Problem::is_clustered) {
      for (int i = threadIdx.x; i < own_pieces(); i += Problem::threads) {
        mbarrier_wait(barrier(), 0);
        finish(split * share + i, combine_partials<4, kv_splits, share>(inbox() + i, 0));
      }
    }
  }

  /// The second kernel, which has one block for all the splits of the first one's.
  QUENCH_INLINE void merge_splits() {
    wait_for_inputs();
    first_row = I(blockIdx.x) * block_rows;
    for (int i = threadIdx.x; exists() && i < pieces; i += blockDim.x) {
      finish(i, combine_partials<4, kv_splits, share>(inbox() + i, 0));
    }
  }

  QUENCH_INLINE int own_pieces() const { return greater(lesser(pieces - split * share, share), 0); }

  /// A share of the pieces, from each split in turn.
  QUENCH_INLINE Piece* inbox() const {
    if constexpr (Problem::is_clustered) {
      return reinterpret_cast<Piece*>(shared_memory() + Problem::inbox_offset);
    } else {
      const long long block =
          static_cast<long long>(first_row / block_rows) * gridDim.y + blockIdx.y;
      return reinterpret_cast<Piece*>(problem.scratch) + block * kv_splits * share;
    }
  }

  QUENCH_INLINE unsigned barrier() const { return shared_address(inbox() + kv_splits * share); }

  /// Unlike a cluster's barrier, this does not wait for the stores that copy a KV cache.
  QUENCH_INLINE void send(int rank, unsigned to, const Piece& piece) const {
    store_in_peer_block(rank, to, piece.values, barrier());
    store_in_peer_block(rank, to + sizeof(piece.values), {piece.row_max, piece.row_sum}, barrier());
  }

  QUENCH_INLINE void finish(int piece, const Piece& whole) const {
    if (first_row + piece / row_pieces >= rows) return;
    const Row row = row_at(first_row + piece / row_pieces);
    finish_row(problem, row.batch, row.query, first_column + piece % row_pieces * 4, whole);
  }
};
