#pragma once

// Attention for few queries, as in decoding, or for few keys. It uses no tensor cores: keys and
// values are read once for each query, straight into registers, in any layout.

#include "attention_problem.cuh"
#include "online_softmax.cuh"

/// A group of `group_threads` threads shares each dot product, and takes `unrolled_keys` keys at a
/// time. A query has `groups` of them in each of `kv_splits` blocks (split-KV). The blocks' partial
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
  static constexpr int block_rows = Problem::block_rows;
  static constexpr int value_steps = Problem::value_steps;

  static constexpr int reach = group_threads * vector_width;
  static constexpr int width = value_steps * reach;  ///< The columns of one block.
  static constexpr int row_threads = group_threads * groups;
  static constexpr int warp_groups = (row_threads < 32 ? row_threads : 32) / group_threads;
  static constexpr int row_warps = groups / warp_groups;
  using RowPartial = PartialSoftmax<width>;

  const Problem& problem;
  I rows = problem.batches() * problem.queries();
  int split = blockIdx.x % kv_splits;
  I first_row = I(blockIdx.x / kv_splits) * block_rows;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  int group = threadIdx.x % row_threads / group_threads;
  int thread_column = threadIdx.x % group_threads * vector_width;
  // Threads past the last row repeat it, since shuffles need them.
  I row = lesser<I>(first_row + threadIdx.x / row_threads, rows - 1);
  I batch = quotient<I>(row, problem.queries());
  I query = row - batch * problem.queries();

  float row_max = no_score;
  float row_sum = 0;
  float output[value_steps][vector_width] = {};

  QUENCH_INLINE I key_at(I start, int i) const {
    return start + (i * kv_splits + split) * groups + group;
  }

  /// Keys past the end repeat the last, with no weight, so that loads need no guard.
  QUENCH_INLINE I nearest_key(I start, int i) const {
    return lesser<I>(key_at(start, i), problem.keys() - 1);
  }

  QUENCH_INLINE void process_keys(I start) {
    float values[unrolled_keys][value_steps][vector_width];
    float scales[unrolled_keys][1];
    float biases[unrolled_keys][1];
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = nearest_key(start, i);
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        problem.v(batch, key, first_column + step * reach + thread_column, values[i][step]);
      }
      problem.scale(batch, query, key, scales[i]);
      problem.bias(batch, query, key, biases[i]);
    }

    float scores[unrolled_keys] = {};
#pragma unroll 4
    for (int column = 0; column < Problem::key_columns; column += reach) {
      float q[vector_width];
      float k[unrolled_keys][vector_width];
      problem.q(batch, query, column + thread_column, q);
#pragma unroll
      for (int i = 0; i < unrolled_keys; ++i) {
        problem.k(batch, nearest_key(start, i), column + thread_column, k[i]);
      }
#pragma unroll
      for (int i = 0; i < unrolled_keys * vector_width; ++i) {
        scores[i / vector_width] += q[i % vector_width] * k[i / vector_width][i % vector_width];
      }
    }

    float next = row_max;
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const float dot = warp_reduce<scalar::Sum, group_threads>(scores[i]);
      scores[i] = key_at(start, i) < problem.keys() ? score_of(dot, scales[i][0], biases[i][0])
                                                    : -infinity();
      next = max_or_nan(next, scores[i]);
    }
    update_row_max(next);
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const float weight = weight_of(scores[i], row_max);
      row_sum += weight;
#pragma unroll
      for (int j = 0; j < value_steps * vector_width; ++j) {
        output[j / vector_width][j % vector_width] +=
            weight * values[i][j / vector_width][j % vector_width];
      }
    }
  }

  QUENCH_INLINE void update_row_max(float next) {
    const float factor = weight_of(row_max, next);
    row_max = next;
    row_sum *= factor;
#pragma unroll
    for (int j = 0; j < value_steps * vector_width; ++j) {
      output[j / vector_width][j % vector_width] *= factor;
    }
  }

  /// Combines the groups of a warp.
  QUENCH_INLINE void write_partial(RowPartial& partial) {
    update_row_max(warp_reduce<scalar::Max, warp_groups, group_threads>(row_max));
    const auto total = [](float x) {
      return warp_reduce<scalar::Sum, warp_groups, group_threads>(x);
    };
    const bool writes = group % warp_groups == 0;
#pragma unroll
    for (int j = 0; j < value_steps * vector_width; ++j) {
      const float value = total(output[j / vector_width][j % vector_width]);
      if (writes) {
        partial.values[j / vector_width * reach + thread_column + j % vector_width] = value;
      }
    }
    row_sum = total(row_sum);
    if (writes && thread_column == 0) {
      partial.row_max = row_max;
      partial.row_sum = row_sum;
    }
  }

  /// Where the splits of this block's row leave their partial results.
  QUENCH_INLINE RowPartial* split_partials() const {
    if constexpr (Problem::is_clustered) {
      return reinterpret_cast<RowPartial*>(shared_memory()) + row_warps;
    } else {
      const long long block = static_cast<long long>(first_row) * gridDim.y + blockIdx.y;
      return reinterpret_cast<RowPartial*>(problem.scratch) + block * kv_splits;
    }
  }

  QUENCH_INLINE void combine_splits() const {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      finish_row(problem, batch, query, first_column + column,
                 combine_partials<1, kv_splits>(split_partials(), column));
    }
  }

  QUENCH_INLINE void combine_warps(const RowPartial* partials) const {
    for (int i = threadIdx.x; i < block_rows * width; i += block_rows * row_threads) {
      const int column = i % width;
      const PartialSoftmax<1> combined =
          combine_partials<1, row_warps>(partials + i / width * row_warps, column);
      if constexpr (kv_splits == 1) {
        const I its_row = first_row + i / width;
        const I its_batch = block_rows == 1 ? batch : quotient<I>(its_row, problem.queries());
        const I its_query = its_row - its_batch * problem.queries();
        if (its_row < rows) {
          finish_row(problem, its_batch, its_query, first_column + column, combined);
        }
      } else {
        RowPartial* partial = split_partials() + split;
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
      // A KV cache is a model input, so it can be prefetched while the previous kernel runs.
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = key_at(0, i);
      for (int column = 0; column < width; column += reach) {
        problem.prefetch_k(batch, key, column + thread_column, key < problem.keys());
        problem.prefetch_v(batch, key, first_column + column + thread_column, key < problem.keys());
      }
    }
    wait_for_inputs();

#pragma unroll 1
    for (I start = 0; start < problem.keys(); start += unrolled_keys * kv_splits * groups) {
      process_keys(start);
    }
    RowPartial* partials = reinterpret_cast<RowPartial*>(shared_memory());
    write_partial(partials[threadIdx.x / (warp_groups * group_threads)]);
    __syncthreads();
    combine_warps(partials);
    if constexpr (Problem::is_clustered) {
      cluster_sync();
      if (split == 0) combine_splits();
    }
  }

  /// The second kernel, which has one block for each of the first one's rows.
  QUENCH_INLINE void run_combine() {
    wait_for_inputs();
    first_row = blockIdx.x;
    batch = quotient<I>(first_row, problem.queries());
    query = first_row - batch * problem.queries();
    if (first_row < rows) combine_splits();
  }
};
