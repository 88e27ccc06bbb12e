#pragma once

// Attention for few queries, as in decoding, or for few keys. It uses no tensor cores: keys and
// values are read straight into registers, in any layout.

#include "attention_problem.cuh"
#include "online_softmax.cuh"

/// A *row* is one query of one batch. `shared_rows` consecutive ones have the same keys and values,
/// as the heads of grouped-query attention do, and are computed together.
///
/// A group of `group_threads` threads shares each dot product, and takes `unrolled_keys` keys at a
/// time. Rows have `groups` of them in each of `kv_splits` blocks (split-KV). The blocks' partial
/// results are combined in a cluster's shared memory, or else by a second kernel, through scratch.
template <typename Problem>
struct DecodeAttention {
  static_assert(DecodeAttentionProblem<Problem>);
  using I = typename Problem::index_t;
  static constexpr int vector_width = Problem::vector_width;
  static constexpr int group_threads = Problem::group_threads;
  static constexpr int groups = Problem::groups;
  static constexpr int unrolled_keys = Problem::unrolled_keys;
  static constexpr int kv_splits = Problem::kv_splits;
  static constexpr int shared_rows = Problem::shared_rows;
  static constexpr int block_rows = Problem::block_rows;
  static constexpr int value_steps = Problem::value_steps;

  static constexpr int step_keys = unrolled_keys * kv_splits * groups;
  static constexpr int reach = group_threads * vector_width;
  static constexpr int width = value_steps * reach;  ///< The columns of one block.
  static constexpr int row_threads = group_threads * groups;
  static constexpr int threads = block_rows / shared_rows * row_threads;
  static constexpr int warp_groups = (row_threads < 32 ? row_threads : 32) / group_threads;
  static constexpr int row_warps = groups / warp_groups;
  using RowPartial = PartialSoftmax<width>;
  using Floats = float[vector_width];

  struct Row {
    I batch;
    I query;
  };

  const Problem& problem;
  I rows = problem.batches() * problem.queries();
  int split = blockIdx.x % kv_splits;
  I first_row = I(blockIdx.x / kv_splits) * block_rows;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  int group = threadIdx.x % row_threads / group_threads;
  int thread_column = threadIdx.x % group_threads * vector_width;
  // Threads past the last row repeat it, since shuffles need them.
  I own_row = lesser<I>(first_row + threadIdx.x / row_threads * shared_rows, rows - shared_rows);
  I batch = row_at(own_row).batch;

  float row_max[shared_rows] = {};
  float row_sum[shared_rows] = {};
  float output[shared_rows][value_steps][vector_width] = {};

  QUENCH_INLINE Row row_at(I row) const {
    const I its_batch = quotient<I>(row, problem.queries());
    return {its_batch, row - its_batch * problem.queries()};
  }

  QUENCH_INLINE I key_at(I start, int i) const {
    return start + (i * kv_splits + split) * groups + group;
  }

  /// Keys past the end repeat the last, with no weight, so that loads need no guard.
  QUENCH_INLINE I nearest_key(I start, int i) const {
    return lesser<I>(key_at(start, i), problem.keys() - 1);
  }

  /// Whether this thread writes the key to the outputs that are copies of k and v.
  QUENCH_INLINE bool copies(I key) const {
    return (key < problem.keys()) & (row_at(own_row).query == 0);
  }

  template <typename T>
  static QUENCH_INLINE void widen_all(Floats& floats, const Vector<T, vector_width>& loaded) {
#pragma unroll
    for (int i = 0; i < vector_width; ++i) floats[i] = widen(loaded.at[i]);
  }

  QUENCH_INLINE void add_dot_products(float (&dots)[shared_rows][unrolled_keys], I start,
                                      int column) const {
    decltype(problem.k(0, 0, 0)) loaded[unrolled_keys];
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      loaded[i] = problem.k(batch, nearest_key(start, i), column);
    }
    Floats q[shared_rows];
#pragma unroll
    for (int r = 0; r < shared_rows; ++r) {
      problem.q(row_at(own_row + r).batch, row_at(own_row + r).query, column, q[r]);
    }
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      Floats k;
      widen_all(k, loaded[i]);
      if constexpr (Problem::copies_k) {
        const I key = key_at(start, i);
        problem.copy_k(batch, key, column, k, copies(key) & (first_column == 0));
      }
#pragma unroll
      for (int j = 0; j < shared_rows * vector_width; ++j) {
        dots[j / vector_width][i] += q[j / vector_width][j % vector_width] * k[j % vector_width];
      }
    }
  }

  QUENCH_INLINE void process_keys(I start) {
    const auto value_column = [&](int step) { return first_column + step * reach + thread_column; };
    decltype(problem.v(0, 0, 0)) values[unrolled_keys][value_steps];
    float scales[shared_rows][unrolled_keys][1];
    float biases[shared_rows][unrolled_keys][1];
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = nearest_key(start, i);
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        values[i][step] = problem.v(batch, key, value_column(step));
      }
#pragma unroll
      for (int r = 0; r < shared_rows; ++r) {
        const Row row = row_at(own_row + r);
        problem.scale(row.batch, row.query, key, scales[r][i]);
        problem.bias(row.batch, row.query, key, biases[r][i]);
      }
    }

    float scores[shared_rows][unrolled_keys] = {};
#pragma unroll 4
    for (int column = 0; column < Problem::key_columns; column += reach) {
      add_dot_products(scores, start, column + thread_column);
    }

#pragma unroll
    for (int r = 0; r < shared_rows; ++r) {
      float next = row_max[r];
#pragma unroll
      for (int i = 0; i < unrolled_keys; ++i) {
        const float dot = warp_reduce<scalar::Sum, group_threads>(scores[r][i]);
        scores[r][i] = key_at(start, i) < problem.keys()
                           ? score_of(dot, scales[r][i][0], biases[r][i][0])
                           : -infinity();
        next = max_or_nan(next, scores[r][i]);
      }
      update_row_max(r, next);
#pragma unroll
      for (float& score : scores[r]) {
        score = weight_of(score, next);
        row_sum[r] += score;
      }
    }

#pragma unroll
    for (int i = 0; i < unrolled_keys * value_steps; ++i) {
      const int place = i / value_steps;
      const int step = i % value_steps;
      Floats v;
      widen_all(v, values[place][step]);
      if constexpr (Problem::copies_v) {
        const I key = key_at(start, place);
        problem.copy_v(batch, key, value_column(step), v, copies(key));
      }
#pragma unroll
      for (int j = 0; j < shared_rows * vector_width; ++j) {
        const int r = j / vector_width;
        output[r][step][j % vector_width] += scores[r][place] * v[j % vector_width];
      }
    }
  }

  QUENCH_INLINE void update_row_max(int r, float next) {
    const float factor = weight_of(row_max[r], next);
    row_max[r] = next;
    row_sum[r] *= factor;
#pragma unroll
    for (int j = 0; j < value_steps * vector_width; ++j) {
      output[r][j / vector_width][j % vector_width] *= factor;
    }
  }

  /// Combines the groups of a warp.
  QUENCH_INLINE void write_partial(int r, RowPartial& partial) {
    update_row_max(r, warp_reduce<scalar::Max, warp_groups, group_threads>(row_max[r]));
    const auto total = [](float x) {
      return warp_reduce<scalar::Sum, warp_groups, group_threads>(x);
    };
    const bool writes = group % warp_groups == 0;
#pragma unroll
    for (int j = 0; j < value_steps * vector_width; ++j) {
      const float value = total(output[r][j / vector_width][j % vector_width]);
      if (writes) {
        partial.values[j / vector_width * reach + thread_column + j % vector_width] = value;
      }
    }
    const float sum = total(row_sum[r]);
    if (writes && thread_column == 0) {
      partial.row_max = row_max[r];
      partial.row_sum = sum;
    }
  }

  /// Where the splits leave their partial results, for each of this block's rows in turn.
  QUENCH_INLINE RowPartial* split_partials() const {
    if constexpr (Problem::is_clustered) {
      return reinterpret_cast<RowPartial*>(shared_memory()) + block_rows * row_warps;
    } else {
      const long long block =
          static_cast<long long>(first_row / block_rows) * gridDim.y + blockIdx.y;
      return reinterpret_cast<RowPartial*>(problem.scratch) + block * block_rows * kv_splits;
    }
  }

  QUENCH_INLINE void finish(int block_row, int column, const PartialSoftmax<1>& whole) const {
    if (first_row + block_row >= rows) return;
    const Row row = row_at(first_row + block_row);
    finish_row(problem, row.batch, row.query, first_column + column, whole);
  }

  QUENCH_INLINE void combine_splits() const {
    for (int i = threadIdx.x; i < block_rows * width; i += blockDim.x) {
      finish(i / width, i % width,
             combine_partials<1, kv_splits>(split_partials() + i / width * kv_splits, i % width));
    }
  }

  QUENCH_INLINE void combine_warps(const RowPartial* partials) const {
    for (int i = threadIdx.x; i < block_rows * width; i += threads) {
      const int column = i % width;
      const PartialSoftmax<1> combined =
          combine_partials<1, row_warps>(partials + i / width * row_warps, column);
      if constexpr (kv_splits == 1) {
        finish(i / width, column, combined);
      } else {
        RowPartial* partial = split_partials() + i / width * kv_splits + split;
        if constexpr (Problem::is_clustered) partial = map_shared_rank(partial, 0);
        partial->values[column] = combined.values[0];
        if (column == 0) {
          partial->row_max = combined.row_max;
          partial->row_sum = combined.row_sum;
        }
      }
    }
  }

  QUENCH_INLINE void run() {
    if (first_row >= rows) return wait_for_inputs();
    // No block's shared memory may be written before it has started.
    if constexpr (Problem::is_clustered) cluster_sync();
    prefetch_keys(0);
    wait_for_inputs();

#pragma unroll
    for (float& score : row_max) score = no_score;
#pragma unroll 1
    for (I start = 0; start < problem.keys(); start += step_keys) {
      if constexpr (Problem::prefetches) prefetch_keys(start + step_keys);
      process_keys(start);
    }
    RowPartial* partials = reinterpret_cast<RowPartial*>(shared_memory());
#pragma unroll
    for (int r = 0; r < shared_rows; ++r) {
      const int block_row = threadIdx.x / row_threads * shared_rows + r;
      write_partial(r, partials[block_row * row_warps + group / warp_groups]);
    }
    __syncthreads();
    combine_warps(partials);
    if constexpr (Problem::is_clustered) {
      cluster_sync();
      if (split == 0) combine_splits();
    }
  }

  /// A KV cache is a model input, so it can be prefetched while the previous kernel runs.
  QUENCH_INLINE void prefetch_keys(I start) const {
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = key_at(start, i);
      for (int column = 0; column < width; column += reach) {
        problem.prefetch_k(batch, key, column + thread_column, key < problem.keys());
        problem.prefetch_v(batch, key, first_column + column + thread_column, key < problem.keys());
      }
    }
  }

  /// The second kernel, which has one block for all the splits of the first one's.
  QUENCH_INLINE void run_combine() {
    wait_for_inputs();
    first_row = I(blockIdx.x) * block_rows;
    if (first_row < rows) combine_splits();
  }
};
