#pragma once

// A softmax taken in parts. Each part keeps its greatest score, and sums weights relative to it.

#include "prelude.cuh"

/// The greatest score before there is any. Being finite, it gives -infinity a weight of 0, not NaN.
inline constexpr float no_score = -3.4028234663852886e38F;

/// A lower bias, such as the least float, leaves a key no weight unless its whole row is as faint.
/// It is op::Attention::masking_bias.
inline constexpr float faint_bias = -1e30F;

/// A masked score is its bias, so that a NaN or a huge value in a masked key does not show.
template <bool may_mask_by_scale = true>
QUENCH_INLINE float score_of(float dot, float scale, float bias) {
  return (bias < faint_bias) | (may_mask_by_scale && scale == 0) ? bias : fmaf(dot, scale, bias);
}

/// The weight of a score. In `log2_units` scores have been multiplied by log2(e) already.
/// Subtracting first keeps a row of huge, equal scores uniform.
template <bool log2_units = false>
QUENCH_INLINE float weight_of(float score, float greatest) {
  return approximate_exp2(log2_units ? score - greatest : (score - greatest) * log2_e);
}

/// What the weighted values of a whole row are multiplied by. One without weights gives zeros.
QUENCH_INLINE float normaliser(float sum) { return sum == 0 ? 0 : flushed_reciprocal(sum); }

/// A row's weighted values over some of the keys.
template <int width>
struct alignas(16) Part {
  float values[width];
  float greatest;
  float sum;
};

/// Joins `lanes` columns of `count` parts that lie `stride` apart.
template <int lanes, int count, int stride = 1, bool log2_units = false, int width>
QUENCH_INLINE Part<lanes> join_parts(const Part<width>* parts, int column) {
  constexpr int unrolled = count < 16 ? count : 16;
  Part<lanes> whole = {{}, parts->greatest, 0};
#pragma unroll unrolled
  for (int i = 1; i < count; ++i) {
    whole.greatest = max_or_nan(whole.greatest, parts[i * stride].greatest);
  }
#pragma unroll unrolled
  for (int i = 0; i < count; ++i) {
    const Part<width>& part = parts[i * stride];
    const float weight = count == 1 ? 1.0F : weight_of<log2_units>(part.greatest, whole.greatest);
    const auto values = *reinterpret_cast<const Vector<float, lanes>*>(part.values + column);
    whole.sum += weight * part.sum;
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) whole.values[lane] += weight * values.at[lane];
  }
  return whole;
}

/// Hands columns of a whole row to the Problem's epilogue.
template <typename Problem, int lanes, typename I>
QUENCH_INLINE void finish_row(const Problem& problem, I batch, I query, int column,
                              Part<lanes> whole) {
  if (column >= Problem::value_columns) return;
  const auto fetched = problem.fetch(batch, query, column);
  const float factor = normaliser(whole.sum);
#pragma unroll
  for (float& value : whole.values) {
    value = Problem::zeroes_nan_rows && factor != factor ? 0 : value * factor;
  }
  problem.finish(batch, query, column, fetched, whole.values);
}
