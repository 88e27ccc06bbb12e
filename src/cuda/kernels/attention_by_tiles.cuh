#pragma once

// Flash attention: a block keeps some queries, and streams tiles of keys and values past them.

#include "softmax.cuh"
#include "tensor_core.cuh"

/// How an operand reaches shared memory.
enum class Source {
  copied,      ///< The Problem gives addresses of 16 bytes, already in the right type.
  computed,    ///< It gives values.
  transposed,  ///< It gives values, and it is rows that lie side by side.
};

/// What the bias and the scale change with.
enum class Bias {
  none,
  by_key,    ///< Evaluated once for each block, into shared memory.
  by_score,  ///< Evaluated for each score.
};

/// A team of `query_warps` warps, each with `row_tiles` times 16 queries, takes `tile_keys` keys at
/// a time. The `teams` of a block share their queries and deal out the keys. They have their own
/// tiles and barriers, so that one multiplies while another exponentiates, and join their parts at
/// the end.
///
/// `Products` lays tiles out and multiplies them. Scores and outputs are laid out as
/// multiply_fragments() leaves its sums.
template <typename Problem, typename Products>
struct AttentionByTiles {
  using I = typename Problem::index_t;
  using T = typename Products::Element;
  static constexpr int depth = Problem::depth;  ///< The columns of q and k, padded.
  static constexpr int width = Problem::width;  ///< The columns of v in one block, padded.
  static constexpr int row_tiles = Problem::row_tiles;
  static constexpr int tile_keys = Problem::tile_keys;
  static constexpr int query_warps = Problem::query_warps;
  static constexpr int teams = Problem::teams;
  static constexpr int stages = Problem::stages;
  static constexpr int bias_window = Problem::bias_window;
  static constexpr Bias bias_kind = Problem::bias_kind;

  static constexpr int team_threads = 32 * query_warps;
  static constexpr int threads = team_threads * teams;
  static constexpr int lanes = 16 / sizeof(T);
  static constexpr int block_queries = 16 * row_tiles * query_warps;
  static constexpr int round_keys = tile_keys * teams;
  static constexpr int key_tiles = tile_keys / 8;
  static constexpr bool log2_units = bias_kind != Bias::by_score;

  static constexpr int query_bytes = Products::tile_bytes(block_queries, depth);
  static constexpr int key_bytes = Products::tile_bytes(tile_keys, depth);
  static constexpr int stage_bytes = key_bytes + Products::tile_bytes(tile_keys, width);
  static constexpr int bias_offset = query_bytes + teams * stages * stage_bytes;

  using Scores = float[row_tiles][key_tiles][4];

  const Problem& problem;
  I query_blocks = ceil_div<I>(problem.queries(), block_queries);
  I batch = quotient<I>(blockIdx.x, query_blocks);
  // Under a causal mask the last queries have the most work, so they start first.
  I first_query = ((batch + 1) * query_blocks - 1 - I(blockIdx.x)) * block_queries;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  // The shuffle tells the compiler that this is the same in a whole warp.
  int team = teams == 1 ? 0 : shuffle<int>(threadIdx.x / team_threads, 0);
  int warp_row = threadIdx.x / 32 % query_warps * 16 * row_tiles;
  int pair = threadIdx.x % 4 * 2;  ///< This thread's two of every eight columns.
  unsigned shared = shared_address(shared_memory());

  Products products = {};
  float scales[row_tiles][2] = {};
  float greatest[row_tiles][2] = {};
  float sums[row_tiles][2] = {};  ///< Of this thread's columns alone.
  float output[row_tiles][width / 8][4] = {};

  QUENCH_INLINE int row_of(int tile, int half) const {
    return warp_row + 16 * tile + 8 * half + threadIdx.x % 32 / 4;
  }
  /// Rows past the last query take its bias, so that they keep no masked tile alive.
  QUENCH_INLINE I query_of(int tile, int half) const {
    return lesser<I>(first_query + row_of(tile, half), problem.queries() - 1);
  }

  /// `helpers` threads fill a tile, with zeros beyond the operand's `all_rows` and `all_columns`.
  /// A rehearsal only prefetches the first piece.
  template <bool rehearses, Source source, int helpers, int rows, int columns, int all_columns,
            typename Operand>
  QUENCH_INLINE void stage(unsigned tile, I first, I all_rows, int left, Operand operand) const {
    constexpr int pieces = columns / lanes;
    constexpr int fast = source == Source::transposed ? rows : pieces;
    constexpr int unrolled = source == Source::copied ? 16 : 4;
    const unsigned thread = threadIdx.x % helpers;
#pragma unroll unrolled
    for (int i = 0; i < rows * pieces; i += helpers) {
      if (rows * pieces % helpers != 0 && i + thread >= rows * pieces) break;
      const int major = helpers % fast == 0 ? thread / fast + i / fast : (thread + i) / fast;
      const int minor = helpers % fast == 0 ? thread % fast : (thread + i) % fast;
      const int row = source == Source::transposed ? minor : major;
      const int piece = source == Source::transposed ? major : minor;
      const unsigned to = tile + Products::template offset<rows, columns>(row, piece);
      const int column = left + piece * lanes;
      const bool exists =
          (first + row < all_rows) & (all_columns % columns == 0 || column < all_columns);
      if constexpr (source == Source::copied) {
        bool inside;
        const T* from = operand(batch, first + row, column, inside);
        if constexpr (rehearses) return prefetch(from, exists & inside);
        copy_async(to, from, exists & inside);
      } else if constexpr (!rehearses) {
        float values[lanes];
        operand(batch, first + row, column, values, exists);
        *shared_pointer<Vector<T, lanes>>(to) = pack<T>(values);
      }
    }
  }

  QUENCH_INLINE unsigned tile_at(int slot) const {
    return shared + query_bytes + (team * stages + slot) * stage_bytes;
  }

  template <bool rehearses = false>
  QUENCH_INLINE void stage_queries() const {
    stage<rehearses, Problem::q_source, threads, block_queries, depth, Problem::key_columns>(
        shared, first_query, problem.queries(), 0, [&](auto&&... at) { return problem.q(at...); });
    if constexpr (!rehearses) commit_copies();
  }

  template <bool rehearses = false>
  QUENCH_INLINE void stage_keys(I key, int slot) const {
    if (rehearses || key < problem.keys()) {
      stage<rehearses, Problem::k_source, team_threads, tile_keys, depth, Problem::key_columns>(
          tile_at(slot), key, problem.keys(), 0, [&](auto&&... at) { return problem.k(at...); });
      stage<rehearses, Problem::v_source, team_threads, tile_keys, width, Problem::value_columns>(
          tile_at(slot) + key_bytes, key, problem.keys(), first_column,
          [&](auto&&... at) { return problem.v(at...); });
    }
    if constexpr (!rehearses) commit_copies();
  }

  QUENCH_INLINE void stage_bias(I first) const {
    const I count =
        lesser<I>(ceil_div<I>(problem.keys() - first, tile_keys) * tile_keys, bias_window);
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += threads) {
      float bias[1];
      problem.bias(batch, 0, first + i, bias);
      // The least float is a common mask, and must stay finite.
      const bool is_out = first + i >= problem.keys() || bias[0] == -infinity();
      shared_pointer<float>(shared + bias_offset)[i] =
          is_out ? -infinity() : max_or_nan(bias[0] * log2_e, no_score);
    }
  }

  /// Calls `visit(row tile, key tile, half)` for each pair of this thread's scores.
  template <typename Visit>
  static QUENCH_INLINE void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < row_tiles * key_tiles * 2; ++i) {
      visit(i / 2 / key_tiles, i / 2 % key_tiles, i % 2);
    }
  }

  QUENCH_INLINE void mask_tail(Scores& scores, I key) const {
    if (key + tile_keys <= problem.keys()) return;
    const int left = problem.keys() - key - pair;
    for_each_pair([&](int r, int n, int half) {
      if (8 * n >= left) scores[r][n][2 * half] = -infinity();
      if (8 * n + 1 >= left) scores[r][n][2 * half + 1] = -infinity();
    });
  }

  /// Returns whether any score is left open.
  QUENCH_INLINE bool evaluate_biases(Scores& biases, I key) const {
    for_each_pair([&](int r, int n, int half) {
      float two[2];
      problem.bias(batch, query_of(r, half), key + 8 * n + pair, two);
      biases[r][n][2 * half] = two[0];
      biases[r][n][2 * half + 1] = two[1];
    });
    mask_tail(biases, key);
    bool is_open = false;
    for_each_pair([&](int r, int n, int half) {
      is_open |=
          (biases[r][n][2 * half] != -infinity()) | (biases[r][n][2 * half + 1] != -infinity());
    });
    return is_open;
  }

  QUENCH_INLINE void adjust(Scores& scores, const Scores& biases, I key, int in_window) const {
    for_each_pair([&](int r, int n, int half) {
      float scale[2] = {scales[r][half], scales[r][half]};
      if constexpr (Problem::scale_varies_by_key) {
        problem.scale(batch, query_of(r, half), key + 8 * n + pair, scale);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& score = scores[r][n][2 * half + i];
        if constexpr (bias_kind == Bias::by_score) {
          score = fmaf(score, scale[i], biases[r][n][2 * half + i]);
        } else if constexpr (bias_kind == Bias::by_key) {
          const auto* window = shared_pointer<Vector<float, 2>>(shared + bias_offset);
          const Vector<float, 2> bias = window[(in_window + pair) / 2 + 4 * n];
          score = fmaf(score, scale[i], bias.at[i]);
        } else {
          score *= scale[i];
        }
      }
    });
    if constexpr (bias_kind == Bias::none) mask_tail(scores, key);
  }

  /// Turns scores into weights, unless it finds that all of the warp's would be exactly 0.
  QUENCH_INLINE bool weigh(Scores& scores) {
    float peaks[row_tiles][2] = {};
    for_each_pair([&](int r, int n, int half) {
      const float peak = max_or_nan(scores[r][n][2 * half], scores[r][n][2 * half + 1]);
      peaks[r][half] = n == 0 ? peak : max_or_nan(peaks[r][half], peak);
    });
    if constexpr (Problem::skips_masked_tiles && !Products::spans_warps) {
      constexpr float vanishing = log2_units ? -150.0F : -104.0F;
      bool counts = false;
#pragma unroll
      for (int i = 0; i < 2 * row_tiles; ++i) {
        counts |= !(peaks[i / 2][i % 2] - greatest[i / 2][i % 2] < vanishing);
      }
      if (!warp_any(counts)) return false;
    }
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
      const int r = i / 2;
      const int half = i % 2;
      const float next = max_or_nan(greatest[r][half], warp_reduce<scalar::Max, 4>(peaks[r][half]));
      const float factor = weight_of<log2_units>(greatest[r][half], next);
      greatest[r][half] = next;
      sums[r][half] *= factor;
#pragma unroll
      for (int j = 0; j < width / 4; ++j) output[r][j / 2][2 * half + j % 2] *= factor;
    }
    for_each_pair([&](int r, int n, int half) {
      float* two = &scores[r][n][2 * half];
      two[0] = weight_of<log2_units>(two[0], greatest[r][half]);
      two[1] = weight_of<log2_units>(two[1], greatest[r][half]);
      sums[r][half] += two[0] + two[1];
    });
    return true;
  }

  QUENCH_INLINE void start() {
    stage_queries();
    stage_keys(team * tile_keys, 0);
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
      float scale[2];
      problem.scale(batch, query_of(i / 2, i % 2), 0, scale);
      scales[i / 2][i % 2] = log2_units ? scale[0] * log2_e : scale[0];
      greatest[i / 2][i % 2] = no_score;
    }
    if constexpr (bias_kind == Bias::by_key) stage_bias(0);
    wait_for_copies<1>();
    __syncthreads();
    products.take_queries(shared, warp_row);
  }

  /// Waits for the team's tile. Returns whether this warp has to take it.
  QUENCH_INLINE bool meet(bool is_open) const {
    wait_for_copies<0>();
    Products::publish_tiles();
    constexpr bool skips = Problem::skips_masked_tiles && bias_kind == Bias::by_score;
    if constexpr (skips && Products::spans_warps) return sync_team_any<team_threads>(team, is_open);
    sync_team<team_threads>(team);
    if constexpr (Products::spans_warps) return true;
    return (!skips || warp_any(is_open)) && warp_row < problem.queries() - first_query;
  }

  QUENCH_INLINE void take_tile(I key, int slot, int in_window) {
    if (stages == 1 && key >= round_keys) {
      sync_team<team_threads>(team);
      stage_keys(key, 0);
    }
    Scores biases;
    bool is_open = true;
    if constexpr (bias_kind == Bias::by_score) is_open = evaluate_biases(biases, key);
    const bool has_work = meet(is_open);
    if constexpr (stages == 2) stage_keys(key + round_keys, 1 - slot);
    if (!has_work) return;

    Scores scores;
    products.multiply_keys(scores, tile_at(slot));
    adjust(scores, biases, key, in_window);
    if (weigh(scores)) products.multiply_values(output, scores, tile_at(slot) + key_bytes);
  }

  /// Outputs pass through shared memory, to be joined and to leave in whole vectors.
  QUENCH_INLINE void finish() {
    auto* parts = reinterpret_cast<Part<width>*>(shared_memory());
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
      const int r = i / 2;
      const int half = i % 2;
      Part<width>& part = parts[team * block_queries + row_of(r, half)];
#pragma unroll
      for (int n = 0; n < width / 8; ++n) {
        *reinterpret_cast<Vector<float, 2>*>(part.values + 8 * n + pair) = {
            {output[r][n][2 * half], output[r][n][2 * half + 1]}};
      }
      const float sum = warp_reduce<scalar::Sum, 4>(sums[r][half]);
      if (pair == 0) {
        part.greatest = greatest[r][half];
        part.sum = sum;
      }
    }
    __syncthreads();

    constexpr int pieces = width / 4;
#pragma unroll 4
    for (int i = threadIdx.x; i < block_queries * pieces; i += threads) {
      const int row = unsigned(i) / pieces;
      const int column = unsigned(i) % pieces * 4;
      if (first_query + row >= problem.queries()) break;
      finish_row(problem, batch, first_query + row, first_column + column,
                 join_parts<4, teams, block_queries, log2_units>(parts + row, column));
    }
  }

  QUENCH_INLINE void run() {
    if (query_blocks == 0 || batch >= problem.batches()) return wait_for_inputs();
    // This gets the addresses computed and translated while the kernel before still runs.
    stage_queries<true>();
    stage_keys<true>(team * tile_keys, 0);
    wait_for_inputs();
    start();
    int slot = 0;
    int in_window = 0;
#pragma unroll 1
    for (I first = 0; first < problem.keys(); first += round_keys, in_window += round_keys) {
      if constexpr (bias_kind == Bias::by_key) {
        if (in_window == bias_window) {
          __syncthreads();
          stage_bias(first);
          __syncthreads();
          in_window = 0;
        }
      }
      const int mine = team * tile_keys;
      if (first + mine < problem.keys()) take_tile(first + mine, slot, in_window + mine);
      slot = stages - 1 - slot;
    }
    finish();
  }
};
