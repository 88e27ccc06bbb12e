#pragma once

// Attention without tiles, for few queries or few keys. Keys and values are read once for each
// query, straight into registers, wherever they lie.

#include "softmax.cuh"

/// A group of `group_threads` threads shares each dot product, and takes `unrolled_keys` keys at a
/// time. A query has `groups` of them in each of `splits` blocks, whose parts meet in the shared
/// memory of a cluster, or else in scratch and a second kernel.
template <typename Problem>
struct AttentionByRows {
  using I = typename Problem::index_t;
  static constexpr int lanes = Problem::lanes;
  static constexpr int group_threads = Problem::group_threads;
  static constexpr int groups = Problem::groups;
  static constexpr int unrolled_keys = Problem::unrolled_keys;
  static constexpr int splits = Problem::splits;
  static constexpr int block_rows = Problem::block_rows;
  static constexpr int value_steps = Problem::value_steps;

  static constexpr int reach = group_threads * lanes;
  static constexpr int width = value_steps * reach;  ///< The columns of one block.
  static constexpr int row_threads = group_threads * groups;
  static constexpr int warp_groups = (row_threads < 32 ? row_threads : 32) / group_threads;
  static constexpr int row_warps = groups / warp_groups;
  using RowPart = Part<width>;

  const Problem& problem;
  I rows = problem.batches() * problem.queries();
  int split = blockIdx.x % splits;
  I first_row = I(blockIdx.x / splits) * block_rows;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  int group = threadIdx.x % row_threads / group_threads;
  int lane_column = threadIdx.x % group_threads * lanes;
  // Threads past the last row repeat it, since shuffles need them.
  I row = lesser<I>(first_row + threadIdx.x / row_threads, rows - 1);
  I batch = quotient<I>(row, problem.queries());
  I query = row - batch * problem.queries();

  float greatest = no_score;
  float sum = 0;
  float output[value_steps][lanes] = {};

  QUENCH_INLINE I key_at(I start, int i) const {
    return start + (i * splits + split) * groups + group;
  }

  /// Keys past the end repeat the last, with no weight, so that loads need no guard.
  QUENCH_INLINE I nearest_key(I start, int i) const {
    return lesser<I>(key_at(start, i), problem.keys() - 1);
  }

  QUENCH_INLINE void take_keys(I start) {
    float values[unrolled_keys][value_steps][lanes];
    float scales[unrolled_keys][1];
    float biases[unrolled_keys][1];
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = nearest_key(start, i);
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        problem.v(batch, key, first_column + step * reach + lane_column, values[i][step]);
      }
      problem.scale(batch, query, key, scales[i]);
      problem.bias(batch, query, key, biases[i]);
    }

    float scores[unrolled_keys] = {};
#pragma unroll 4
    for (int column = 0; column < Problem::key_columns; column += reach) {
      float q[lanes];
      float k[unrolled_keys][lanes];
      problem.q(batch, query, column + lane_column, q);
#pragma unroll
      for (int i = 0; i < unrolled_keys; ++i) {
        problem.k(batch, nearest_key(start, i), column + lane_column, k[i]);
      }
#pragma unroll
      for (int i = 0; i < unrolled_keys * lanes; ++i) {
        scores[i / lanes] += q[i % lanes] * k[i / lanes][i % lanes];
      }
    }

    float next = greatest;
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const float dot = warp_reduce<scalar::Sum, group_threads>(scores[i]);
      scores[i] = key_at(start, i) < problem.keys() ? score_of(dot, scales[i][0], biases[i][0])
                                                    : -infinity();
      next = max_or_nan(next, scores[i]);
    }
    raise_greatest(next);
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const float weight = weight_of(scores[i], greatest);
      sum += weight;
#pragma unroll
      for (int j = 0; j < value_steps * lanes; ++j) {
        output[j / lanes][j % lanes] += weight * values[i][j / lanes][j % lanes];
      }
    }
  }

  QUENCH_INLINE void raise_greatest(float next) {
    const float factor = weight_of(greatest, next);
    greatest = next;
    sum *= factor;
#pragma unroll
    for (int j = 0; j < value_steps * lanes; ++j) output[j / lanes][j % lanes] *= factor;
  }

  /// Joins the groups of a warp.
  QUENCH_INLINE void write_part(RowPart& part) {
    raise_greatest(warp_reduce<scalar::Max, warp_groups, group_threads>(greatest));
    const auto total = [](float x) {
      return warp_reduce<scalar::Sum, warp_groups, group_threads>(x);
    };
    const bool writes = group % warp_groups == 0;
#pragma unroll
    for (int j = 0; j < value_steps * lanes; ++j) {
      const float value = total(output[j / lanes][j % lanes]);
      if (writes) part.values[j / lanes * reach + lane_column + j % lanes] = value;
    }
    sum = total(sum);
    if (writes && lane_column == 0) {
      part.greatest = greatest;
      part.sum = sum;
    }
  }

  /// Where the parts of this block's row meet.
  QUENCH_INLINE RowPart* split_parts() const {
    if constexpr (Problem::is_clustered) {
      return reinterpret_cast<RowPart*>(shared_memory()) + row_warps;
    } else {
      const long long block = static_cast<long long>(first_row) * gridDim.y + blockIdx.y;
      return reinterpret_cast<RowPart*>(problem.scratch) + block * splits;
    }
  }

  QUENCH_INLINE void join_splits() const {
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      finish_row(problem, batch, query, first_column + column,
                 join_parts<1, splits>(split_parts(), column));
    }
  }

  QUENCH_INLINE void join_warps(const RowPart* parts) const {
    for (int i = threadIdx.x; i < block_rows * width; i += block_rows * row_threads) {
      const int column = i % width;
      const Part<1> joined = join_parts<1, row_warps>(parts + i / width * row_warps, column);
      if constexpr (splits == 1) {
        const I its_row = first_row + i / width;
        const I its_batch = block_rows == 1 ? batch : quotient<I>(its_row, problem.queries());
        const I its_query = its_row - its_batch * problem.queries();
        if (its_row < rows)
          finish_row(problem, its_batch, its_query, first_column + column, joined);
      } else {
        RowPart* part = split_parts() + split;
        if constexpr (Problem::is_clustered) part = in_block(part, 0);
        part->values[column] = joined.values[0];
        if (column == 0) {
          part->greatest = joined.greatest;
          part->sum = joined.sum;
        }
      }
    }
  }

  QUENCH_INLINE void run() {
    if (first_row >= rows) return wait_for_inputs();
    // No block's shared memory may be written before it has started.
    if constexpr (Problem::is_clustered) cluster_sync();
      // A cache is the caller's, so it can be on its way while the kernel before this one runs.
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = key_at(0, i);
      for (int column = 0; column < width; column += reach) {
        problem.prefetch_k(batch, key, column + lane_column, key < problem.keys());
        problem.prefetch_v(batch, key, first_column + column + lane_column, key < problem.keys());
      }
    }
    wait_for_inputs();

#pragma unroll 1
    for (I start = 0; start < problem.keys(); start += unrolled_keys * splits * groups) {
      take_keys(start);
    }
    RowPart* parts = reinterpret_cast<RowPart*>(shared_memory());
    write_part(parts[threadIdx.x / (warp_groups * group_threads)]);
    __syncthreads();
    join_warps(parts);
    if constexpr (Problem::is_clustered) {
      cluster_sync();
      if (split == 0) join_splits();
    }
  }

  /// The second kernel, which has one block for each of the first one's rows.
  QUENCH_INLINE void run_join() {
    wait_for_inputs();
    first_row = blockIdx.x;
    batch = quotient<I>(first_row, problem.queries());
    query = first_row - batch * problem.queries();
    if (first_row < rows) join_splits();
  }
};
