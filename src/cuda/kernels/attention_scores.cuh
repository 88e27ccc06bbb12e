#pragma once

// From one warp's dot products to attention weights: scale, bias and online softmax.

#include "attention_problem.cuh"
#include "online_softmax.cuh"

/// A warp has `row_tiles` times 16 queries and `tile_keys` keys, laid out as mma_sync()
/// leaves its accumulators. See row_of_key() for the order of the keys.
template <typename Problem>
struct WarpSoftmax {
  using I = typename Problem::index_t;
  static constexpr int row_tiles = Problem::row_tiles;
  static constexpr int tile_keys = Problem::tile_keys;
  static constexpr int rows = 2 * row_tiles;  ///< Of one thread.
  static constexpr Bias kind = Problem::bias_kind;
  static constexpr bool log2_units = kind != Bias::by_score;
  using Scores = float[row_tiles][tile_keys / 8][4];
  using Output = float[row_tiles][Problem::value_dim / 8][4];

  const Problem& problem;
  I batch;
  I first_query;  ///< The warp's.

  int first_key = threadIdx.x % 4 * 4;  ///< This thread's, in each sixteen.
  bool scales_are_positive = true;
  /// Whether some row maximum is so large that its own rounding error would show in a weight.
  /// In natural units that goes for `no_score` too, which overflows on its way to log2 units.
  bool has_huge_scores = !log2_units;
  float scales[rows] = {};
  /// Updated lazily: a score replaces it only if its weight would exceed 256. That saves rescaling
  /// the output for most tiles.
  float row_max[rows] = {};
  float row_sums[rows] = {};  ///< Of this thread's keys alone.

  /// The least float is a common mask, and must stay finite.
  static QUENCH_INLINE float in_log2_units(float bias) {
    return bias == -infinity() ? bias : max_or_nan(bias * log2_e, no_score);
  }

  static QUENCH_INLINE int row_in_warp(int row) { return 8 * row + threadIdx.x % 32 / 4; }
  /// Rows past the last query take its bias, so that they do not stop a masked tile being skipped.
  QUENCH_INLINE I query_of(int row) const {
    return lesser<I>(first_query + row_in_warp(row), problem.queries() - 1);
  }

  /// This thread's `i`-th score in a row.
  template <typename Fragments>
  static QUENCH_INLINE auto& at(Fragments& fragments, int row, int i) {
    return fragments[row / 2][i / 2][row % 2 * 2 + i % 2];
  }

  /// Calls `visit(row, i, key)` for the first of each four scores.
  template <typename Visit>
  QUENCH_INLINE void for_each_four(Visit visit) const {
#pragma unroll
    for (int i = 0; i < tile_keys / 4; i += 4) {
#pragma unroll
      for (int row = 0; row < rows; ++row) visit(row, i, 4 * i + first_key);
    }
  }

  QUENCH_INLINE void start() {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      float scale[4];
      problem.scale(batch, query_of(row), 0, scale);
      scales[row] = log2_units ? scale[0] * log2_e : scale[0];
      scales_are_positive &= scales[row] > 0;
      row_max[row] = no_score;
    }
    scales_are_positive = !warp_any(!scales_are_positive);
  }

  /// Whether one of this thread's rows has seen only masked keys, so that more could still count.
  QUENCH_INLINE bool has_fully_masked_row() const {
    bool any = false;
#pragma unroll
    for (const float score : row_max) any |= !(score > masking_bias / 8);
    return any;
  }

  QUENCH_INLINE void evaluate_biases(Scores& biases, I key) const {
    for_each_four([&](int row, int i, int in_tile) {
      float four[4] = {};
      if constexpr (kind != Bias::none) problem.bias(batch, query_of(row), key + in_tile, four);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float bias = kind == Bias::by_position ? in_log2_units(four[j]) : four[j];
        at(biases, row, i + j) = key + in_tile + j < problem.keys() ? bias : -infinity();
      }
    });
  }

  QUENCH_INLINE void copy_biases(Scores& biases, const float* by_key) const {
    for_each_four([&](int row, int i, int in_tile) {
      const auto four = *reinterpret_cast<const Vector<float, 4>*>(by_key + in_tile);
#pragma unroll
      for (int j = 0; j < 4; ++j) at(biases, row, i + j) = four.at[j];
    });
  }

  static QUENCH_INLINE bool is_any_open(const Scores& biases) {
    bool is_open = false;
#pragma unroll
    for (int i = 0; i < rows * tile_keys / 4; ++i) {
      is_open |= at(biases, i % rows, i / rows) != -infinity();
    }
    return is_open;
  }

  QUENCH_INLINE void add_biases(Scores& scores, const Scores& biases, I key) const {
    for_each_four([&](int row, int i, int in_tile) {
      float scale[4] = {scales[row], scales[row], scales[row], scales[row]};
      if constexpr (Problem::scale_varies_by_key) {
        problem.scale(batch, query_of(row), key + in_tile, scale);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        at(scores, row, i + j) = score_of<Problem::scale_masks>(at(scores, row, i + j), scale[j],
                                                                at(biases, row, i + j));
      }
    });
  }

  /// Turns scores into weights. If `is_unbiased` they are still unscaled dot products. With
  /// `may_skip` it returns false early if every weight would be exactly 0. If the maxima rise,
  /// it calls `rescale(row, factor)` for what has been summed so far.
  template <bool may_skip, typename Rescale>
  QUENCH_INLINE bool weigh(Scores& scores, bool is_unbiased, Rescale rescale) {
    constexpr float unit = log2_units ? 1 : 1 / log2_e;
    float factors[rows];
    float tile_max[rows];
    float rise = -infinity();
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      float halves[2] = {at(scores, row, 0), at(scores, row, 1)};
#pragma unroll
      for (int i = 2; i < tile_keys / 4; ++i) {
        halves[i % 2] = max_or_nan(halves[i % 2], at(scores, row, i));
      }
      factors[row] = is_unbiased ? scales[row] : 1;
      tile_max[row] = unfused_mul(max_or_nan(halves[0], halves[1]), factors[row]);
      rise = max_or_nan(rise, tile_max[row] - row_max[row]);
    }
    if (may_skip && !warp_any(!(rise < -150 * unit))) return false;
    if (warp_any(!(rise <= 8 * unit))) {
      update_row_max(tile_max, rescale);
      if (log2_units && has_huge_scores) apply_factors(scores, factors);
    }

#pragma unroll
    for (int row = 0; row < rows; ++row) {
      float halves[2] = {row_sums[row], 0};
#pragma unroll
      for (int i = 0; i < tile_keys / 4; ++i) {
        float& score = at(scores, row, i);
        score = log2_units ? approximate_exp2(fmaf(score, factors[row], -row_max[row]))
                           : weight_of(score, row_max[row]);
        halves[i % 2] = i == 1 ? score : halves[i % 2] + score;
      }
      row_sums[row] = halves[0] + halves[1];
    }
    return true;
  }

  /// The same without looking for the maxima, which takes a fifth of a softmax's instructions. In
  /// `log2_units` the scores are unbiased dot products. The sums show whether the old maxima will
  /// do. If not, or if there is a NaN, it returns false, and the scores are lost.
  QUENCH_INLINE bool weigh_by_old_maxima(Scores& scores) {
    constexpr float heaviest = 0x1p15F;  // A weight must fit in a half.
    float sums[rows];
    bool is_too_heavy = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const float factor = log2_units ? scales[row] : log2_e;
      const float shift = log2_units ? row_max[row] : row_max[row] * log2_e;
      float halves[2];
#pragma unroll
      for (int i = 0; i < tile_keys / 4; ++i) {
        float& score = at(scores, row, i);
        score = approximate_exp2(fmaf(score, factor, -shift));
        halves[i % 2] = i < 2 ? score : halves[i % 2] + score;
      }
      sums[row] = halves[0] + halves[1];
      is_too_heavy |= !(sums[row] <= heaviest);
    }
    if (warp_any(is_too_heavy)) return false;
#pragma unroll
    for (int row = 0; row < rows; ++row) row_sums[row] += sums[row];
    return true;
  }

  /// Rounds the scaled scores as the tile's maxima were rounded, so that the maximum has weight 1.
  static QUENCH_INLINE void apply_factors(Scores& scores, float (&factors)[rows]) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
#pragma unroll
      for (int i = 0; i < tile_keys / 4; ++i) {
        at(scores, row, i) = unfused_mul(at(scores, row, i), factors[row]);
      }
      factors[row] = 1;
    }
  }

  template <typename Rescale>
  QUENCH_INLINE void update_row_max(const float (&tile_max)[rows], Rescale rescale) {
    // In natural units, weigh_by_old_maxima() rounds a maximum once more than weigh() does.
    constexpr float huge = log2_units ? 0x1p22F : 0x1p10F;
    bool is_huge = false;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const float next = max_or_nan(row_max[row], warp_reduce<scalar::Max, 4>(tile_max[row]));
      const float factor = weight_of<log2_units>(row_max[row], next);
      row_max[row] = next;
      is_huge |= fabsf(next) > huge;
      row_sums[row] *= factor;
      rescale(row, factor);
    }
    has_huge_scores = warp_any(is_huge);
  }

  /// `is_transposed` undoes the order that a TransposingStager gave the columns.
  template <bool is_transposed>
  QUENCH_INLINE void write_partials(PartialSoftmax<Problem::value_dim>* partials,
                                    const Output& output) const {
    constexpr int vector_width = is_transposed ? 4 : 2;
    const int quarter = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      PartialSoftmax<Problem::value_dim>& partial = partials[row_in_warp(row)];
#pragma unroll
      for (int i = 0; i < Problem::value_dim / 4; i += vector_width) {
        Vector<float, vector_width> values;
#pragma unroll
        for (int j = 0; j < vector_width; ++j) {
          values.at[j] = at(output, row, is_transposed ? i / 8 * 8 + 2 * j + i / 4 % 2 : i + j);
        }
        const int column = is_transposed ? i / 8 * 32 + 8 * quarter + i % 8 : 4 * i + 2 * quarter;
        *reinterpret_cast<Vector<float, vector_width>*>(partial.values + column) = values;
      }
      const float sum = warp_reduce<scalar::Sum, 4>(row_sums[row]);
      if (quarter == 0) {
        partial.row_max = row_max[row];
        partial.row_sum = sum;
      }
    }
  }
};
