#pragma once

// Attention for few queries, as in decoding, or for few keys. It uses no tensor cores: keys and
// values are read straight into registers, in any layout.

#include "attention_merge.cuh"

/// A group of `group_threads` threads shares each dot product, and takes `unrolled_keys` keys at a
/// time. Rows have `groups` of them in each block.
///
/// Keys are taken from the last to the first. So those that this run has appended to a cache come
/// in a group's first `fresh_slots`, and its others are loaded while the previous kernel runs.
template <typename Problem>
struct DecodeAttention {
  static_assert(DecodeAttentionProblem<Problem>);
  using I = typename Problem::index_t;
  using Block = DecodeBlock<Problem>;
  static constexpr int vector_width = Problem::vector_width;
  static constexpr int group_threads = Problem::group_threads;
  static constexpr int groups = Problem::groups;
  static constexpr int unrolled_keys = Problem::unrolled_keys;
  static constexpr int kv_splits = Problem::kv_splits;
  static constexpr int shared_rows = Problem::shared_rows;
  static constexpr int value_steps = Problem::value_steps;

  static constexpr int step_keys = unrolled_keys * kv_splits * groups;
  static constexpr int reach = group_threads * vector_width;
  static constexpr int row_threads = group_threads * groups;
  static constexpr int warp_groups = groups / Problem::row_warps;
  using Floats = float[vector_width];

  const Problem& problem;
  Block block = {problem};
  int group = threadIdx.x % row_threads / group_threads;
  int thread_column = threadIdx.x % group_threads * vector_width;
  int block_row = threadIdx.x / row_threads * shared_rows;
  // Threads past the last row repeat it, since shuffles need them.
  I own_row = lesser<I>(block.first_row + block_row, block.rows - shared_rows);
  I batch = block.row_at(own_row).batch;

  using KeyVector = decltype(problem.k(0, 0, 0, true));
  KeyVector first_keys[unrolled_keys] = {};  ///< Their first `reach` columns.
  decltype(problem.v(0, 0, 0, true)) values[unrolled_keys][value_steps] = {};
  float row_max[shared_rows] = {};
  float row_sum[shared_rows] = {};
  float output[shared_rows][value_steps][vector_width] = {};

  /// Negative where there is none left.
  QUENCH_INLINE I key_at(I start, int i) const {
    return problem.keys() - 1 - (start + (i * kv_splits + block.split) * groups + group);
  }

  QUENCH_INLINE int value_column(int step) const {
    return block.first_column + step * reach + thread_column;
  }

  /// Whether this thread writes the key to the outputs that are copies of k and v.
  QUENCH_INLINE bool copies(I key) const { return (key >= 0) & (block.row_at(own_row).query == 0); }

  template <typename T>
  static QUENCH_INLINE void widen_all(Floats& floats, const Vector<T, vector_width>& loaded) {
#pragma unroll
    for (int i = 0; i < vector_width; ++i) floats[i] = widen(loaded.at[i]);
  }

  QUENCH_INLINE KeyVector load_key(I key, int column) const {
    return problem.k(batch, key, column, key >= 0);
  }

  template <int first_slot, int end_slot>
  QUENCH_INLINE void load_keys(I start) {
#pragma unroll
    for (int i = first_slot; i < end_slot; ++i) {
      const I key = key_at(start, i);
      first_keys[i] = load_key(key, thread_column);
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        values[i][step] = problem.v(batch, key, value_column(step), key >= 0);
      }
    }
  }

  template <int slots>
  QUENCH_INLINE void prefetch_keys(I start) const {
#pragma unroll
    for (int i = 0; i < slots; ++i) {
      const I key = key_at(start, i);
      for (int step = 0; step < value_steps; ++step) {
        problem.prefetch_k(batch, key, step * reach + thread_column, key >= 0);
        problem.prefetch_v(batch, key, value_column(step), key >= 0);
      }
    }
  }

  QUENCH_INLINE void add_dot_products(float (&dots)[shared_rows][unrolled_keys],
                                      const KeyVector (&loaded)[unrolled_keys], I start,
                                      int column) const {
    Floats q[shared_rows];
#pragma unroll
    for (int r = 0; r < shared_rows; ++r) {
      const auto row = block.row_at(own_row + r);
      problem.q(row.batch, row.query, column, q[r]);
    }
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      Floats k;
      widen_all(k, loaded[i]);
      if constexpr (Problem::copies_k) {
        const I key = key_at(start, i);
        problem.copy_k(batch, key, column, k, copies(key) & (block.first_column == 0));
      }
#pragma unroll
      for (int j = 0; j < shared_rows * vector_width; ++j) {
        dots[j / vector_width][i] += q[j / vector_width][j % vector_width] * k[j % vector_width];
      }
    }
  }

  QUENCH_INLINE void process_keys(I start) {
    float scales[shared_rows][unrolled_keys][1];
    float biases[shared_rows][unrolled_keys][1];
#pragma unroll
    for (int i = 0; i < unrolled_keys; ++i) {
      const I key = greater<I>(key_at(start, i), 0);
#pragma unroll
      for (int r = 0; r < shared_rows; ++r) {
        const auto row = block.row_at(own_row + r);
        problem.scale(row.batch, row.query, key, scales[r][i]);
        problem.bias(row.batch, row.query, key, biases[r][i]);
      }
    }

    float scores[shared_rows][unrolled_keys] = {};
    add_dot_products(scores, first_keys, start, thread_column);
#pragma unroll 3
    for (int column = reach; column < Problem::key_columns; column += reach) {
      KeyVector loaded[unrolled_keys];
#pragma unroll
      for (int i = 0; i < unrolled_keys; ++i) {
        loaded[i] = load_key(key_at(start, i), column + thread_column);
      }
      add_dot_products(scores, loaded, start, column + thread_column);
    }

#pragma unroll
    for (int r = 0; r < shared_rows; ++r) {
      float next = row_max[r];
#pragma unroll
      for (int i = 0; i < unrolled_keys; ++i) {
        const float dot = warp_reduce<scalar::Sum, group_threads>(scores[r][i]);
        scores[r][i] =
            key_at(start, i) >= 0 ? score_of(dot, scales[r][i][0], biases[r][i][0]) : -infinity();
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
  QUENCH_INLINE void write_partial(int r) {
    auto& partial = block.partial(block_row + r, group / warp_groups);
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

  QUENCH_INLINE void run() {
    if (!block.exists()) return wait_for_inputs();
    block.start();
    load_keys<Problem::fresh_slots, unrolled_keys>(0);
    prefetch_keys<Problem::fresh_slots>(0);
    block.wait();
    load_keys<0, Problem::fresh_slots>(0);

#pragma unroll
    for (float& score : row_max) score = no_score;
#pragma unroll 1
    for (I start = 0; start < problem.keys(); start += step_keys) {
      if (start > 0) load_keys<0, unrolled_keys>(start);
      if constexpr (Problem::prefetches) prefetch_keys<unrolled_keys>(start + step_keys);
      process_keys(start);
    }
#pragma unroll
    for (int r = 0; r < shared_rows; ++r) write_partial(r);
    block.merge();
  }
};
