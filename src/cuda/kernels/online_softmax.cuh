#pragma once

// Online softmax. A partial result keeps its maximum score, and sums weights relative to it.

#include "prelude.cuh"

/// The row maximum before there is any. Being finite, it gives -infinity a weight of 0, not NaN.
inline constexpr float no_score = -3.4028234663852886e38F;

/// A lower bias, such as the least float, masks a key: it gets no weight unless its whole row is
/// masked. It is op::Attention::masking_bias.
inline constexpr float masking_bias = -1e30F;

/// A masked score is its bias, so that a NaN or a huge value in a masked key does not show.
template <bool may_mask_by_scale = true>
QUENCH_INLINE float score_of(float dot, float scale, float bias) {
  return (bias < masking_bias) | (may_mask_by_scale && scale == 0) ? bias : fmaf(dot, scale, bias);
}

/// The weight of a score. In `log2_units` scores have been multiplied by log2(e) already.
/// Subtracting first keeps a row of huge, equal scores uniform.
template <bool log2_units = false>
QUENCH_INLINE float weight_of(float score, float row_max) {
  return approximate_exp2(log2_units ? score - row_max : (score - row_max) * log2_e);
}

/// What the weighted values of a whole row are multiplied by. One without weights gives zeros.
QUENCH_INLINE float normaliser(float row_sum) {
  return row_sum == 0 ? 0 : flushed_reciprocal(row_sum);
}

/// A row's weighted values over some of the keys.
template <int width>
struct alignas(16) PartialSoftmax {
  float values[width];
  float row_max;
  float row_sum;
};

/// Combines `vector_width` columns of `count` partial results that lie `stride` apart.
template <int vector_width, int count, int stride = 1, bool log2_units = false, int width>
QUENCH_INLINE PartialSoftmax<vector_width> combine_partials(const PartialSoftmax<width>* partials,
                                                            int column) {
  constexpr int unrolled = count < 16 ? count : 16;
  PartialSoftmax<vector_width> whole = {{}, partials->row_max, 0};
#pragma unroll unrolled
  for (int i = 1; i < count; ++i) {
    whole.row_max = max_or_nan(whole.row_max, partials[i * stride].row_max);
  }
#pragma unroll unrolled
  for (int i = 0; i < count; ++i) {
    const PartialSoftmax<width>& partial = partials[i * stride];
    const float weight = count == 1 ? 1.0F : weight_of<log2_units>(partial.row_max, whole.row_max);
    const auto values =
        *reinterpret_cast<const Vector<float, vector_width>*>(partial.values + column);
    whole.row_sum += weight * partial.row_sum;
#pragma unroll
    for (int element = 0; element < vector_width; ++element) {
      whole.values[element] += weight * values.at[element];
    }
  }
  return whole;
}

/// Hands columns of a whole row to the Problem's epilogue.
template <typename Problem, int vector_width, typename I>
QUENCH_INLINE void finish_row(const Problem& problem, I batch, I query, int column,
                              PartialSoftmax<vector_width> whole) {
  if (column >= Problem::value_columns) return;
  const auto fetched = problem.fetch(batch, query, column);
  const float factor = normaliser(whole.row_sum);
#pragma unroll
  for (float& value : whole.values) {
    value = Problem::zeroes_nan_rows && factor != factor ? 0 : value * factor;
  }
  problem.finish(batch, query, column, fetched, whole.values);
}
