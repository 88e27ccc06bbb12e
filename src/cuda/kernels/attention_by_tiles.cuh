#pragma once

// Flash attention: a block keeps some queries, and streams tiles of keys and values past them.

#include "attention_scores.cuh"
#include "attention_staging.cuh"

/// A team of `query_warps` warps takes `tile_keys` keys at a time. The `teams` of a block share
/// their queries and deal out the keys. They have their own tiles and barriers, so that one
/// multiplies while another exponentiates, and join their parts at the end.
///
/// `Products` lays tiles out and multiplies them.
template <typename Problem, typename Products>
struct AttentionByTiles {
  using I = typename Problem::index_t;
  using Softmax = WarpSoftmax<Problem>;
  using Scores = typename Softmax::Scores;
  static constexpr int depth = Problem::depth;  ///< The columns of q and k, padded.
  static constexpr int width = Problem::width;  ///< The columns of v in one block, padded.
  static constexpr int tile_keys = Problem::tile_keys;
  static constexpr int teams = Problem::teams;
  static constexpr int stages = Problem::stages;
  static constexpr int bias_window = Problem::bias_window;
  static constexpr Bias kind = Problem::bias_kind;

  static constexpr int team_threads = 32 * Problem::query_warps;
  static constexpr int threads = team_threads * teams;
  static constexpr int warp_queries = 16 * Problem::row_tiles;
  static constexpr int block_queries = warp_queries * Problem::query_warps;
  static constexpr int round_keys = tile_keys * teams;

  static constexpr int query_bytes = Products::tile_bytes(block_queries, depth);
  static constexpr int key_bytes = Products::tile_bytes(tile_keys, depth);
  static constexpr int stage_bytes = key_bytes + Products::tile_bytes(tile_keys, width);
  static constexpr int bias_offset = query_bytes + teams * stages * stage_bytes;

  template <Source source, int helpers, int rows, int columns, bool is_keyed>
  using Stager = Either<Products::prepares_tiles,
                        RoundingStager<Products, source, helpers, rows, columns, is_keyed>,
                        DirectStager<Products, source, helpers, rows, columns, is_keyed>>;
  using QueryStager = Stager<Problem::q_source, threads, block_queries, depth, false>;
  using KeyStager = Stager<Problem::k_source, team_threads, tile_keys, depth, true>;
  using ValueStager =
      Either<Products::prepares_tiles, TurningStager<Products, team_threads, tile_keys, width>,
             Stager<Problem::v_source, team_threads, tile_keys, width, true>>;
  struct KeysInFlight {
    KeyStager k;
    ValueStager v;
  };

  const Problem& problem;
  I query_blocks = ceil_div<I>(problem.queries(), block_queries);
  // Under a causal mask the last queries have the most work, so they start first.
  I inner_count = Problem::interleaves_batches ? problem.batches() : query_blocks;
  I outer = quotient<I>(blockIdx.x, inner_count);
  I inner = I(blockIdx.x) - outer * inner_count;
  I batch = Problem::interleaves_batches ? inner : outer;
  I first_query =
      (query_blocks - 1 - (Problem::interleaves_batches ? outer : inner)) * block_queries;
  int first_column = Problem::value_columns <= width ? 0 : blockIdx.y * width;

  // The shuffles tell the compiler that these are the same in a whole warp.
  int team = teams == 1 ? 0 : shuffle<int>(threadIdx.x / team_threads, 0);
  int warp_row = shuffle<int>(threadIdx.x % team_threads / 32 * warp_queries, 0);
  unsigned shared = shared_address(shared_memory());
  I end_key = problem.keys();
  I faint_key = end_key;  ///< From here on, all of the block's biases are faint.

  Products products = {};
  Softmax softmax = {problem, batch, first_query + warp_row};
  typename Softmax::Output output = {};

  // The operands and their bounds, as stagers see them.

  QUENCH_INLINE auto q() const {
    return [this](int row, int column, auto&&... rest) {
      return problem.q(batch, first_query + row, column, rest...);
    };
  }
  QUENCH_INLINE auto k(I key) const {
    return [=, this](int row, int column, auto&&... rest) {
      return problem.k(batch, key + row, column, rest...);
    };
  }
  QUENCH_INLINE auto v(I key) const {
    return [=, this](int row, int column, auto&&... rest) {
      return problem.v(batch, key + row, first_column + column, rest...);
    };
  }
  template <int columns, int padded>
  static QUENCH_INLINE auto bounds(I rows, int left = 0) {
    return [=](int row, int column) {
      return (row < rows) & (columns % padded == 0 || left + column < columns);
    };
  }
  QUENCH_INLINE auto q_bounds() const {
    return bounds<Problem::key_columns, depth>(problem.queries() - first_query);
  }
  QUENCH_INLINE auto k_bounds(I key) const {
    return bounds<Problem::key_columns, depth>(problem.keys() - key);
  }
  QUENCH_INLINE auto v_bounds(I key) const {
    return bounds<Problem::value_columns, width>(problem.keys() - key, first_column);
  }

  QUENCH_INLINE unsigned tile_at(int slot) const {
    return shared + query_bytes + (team * stages + slot) * stage_bytes;
  }

  QUENCH_INLINE void start_keys(KeysInFlight& next, I key, int slot) const {
    next.k.start(tile_at(slot), k(key), k_bounds(key));
    // With one stage nothing else hides the values' journey, so the first product does.
    if constexpr (stages == 1) commit_copies();
    next.v.start(tile_at(slot) + key_bytes, v(key), v_bounds(key));
    commit_copies();
  }
  QUENCH_INLINE void finish_keys(const KeysInFlight& next, int slot) const {
    next.k.finish(tile_at(slot));
    next.v.finish(tile_at(slot) + key_bytes);
  }

  QUENCH_INLINE float* key_biases() const { return shared_pointer<float>(shared + bias_offset); }

  QUENCH_INLINE float key_bias(I key) const {
    float bias[1];
    problem.bias(batch, 0, key, bias);
    return key < problem.keys() ? Softmax::in_log2_units(bias[0]) : -infinity();
  }

  /// Fills the window that starts at key `first`, from place `from` on.
  QUENCH_INLINE void stage_biases(I first, int from) const {
    const I count = lesser<I>(problem.keys() - first + tile_keys - 1, bias_window);
#pragma unroll 1
    for (int i = from + threadIdx.x; i < count; i += 2 * threads) {
      const float two[] = {key_bias(first + i), key_bias(first + i + threads)};
      key_biases()[i] = two[0];
      if (i + threads < count) key_biases()[i + threads] = two[1];
    }
  }

  QUENCH_INLINE I last_of(I query, int count) const {
    return lesser<I>(query + count, problem.queries()) - 1;
  }

  /// Whether those queries have the same biases at those keys, and only loads tell the keys apart.
  QUENCH_INLINE bool is_level(I query, int count, I key, I last_key) const {
    const I last_query = last_of(query, count);
    return problem.is_level(batch, lesser(query, last_query), last_query, key, last_key);
  }

  /// The bias that `count` queries have at every key of a tile, or NaN if they have several.
  QUENCH_INLINE float level_of(I query, int count, I key) const {
    const I last_key = lesser<I>(key + tile_keys, problem.keys()) - 1;
    const I mine = key + (Problem::bias_loads ? threadIdx.x % 32 * 4 % tile_keys : 0);
    float bias[4];
    problem.bias(batch, last_of(query, count), mine, bias);
    float level = bias[0];
    if constexpr (Problem::bias_loads) {
      level = shuffle(level, 0);
      bool differs = false;
#pragma unroll
      for (int i = 0; i < 4; ++i) differs |= (mine + i <= last_key) & (bias[i] != level);
      if (warp_any(differs)) return not_a_number();
    }
    return is_level(query, count, key, last_key) ? level : not_a_number();
  }

  static QUENCH_INLINE I tile_before(I key) { return (key - 1) / tile_keys * tile_keys; }

  /// Finds the last tiles that are faint to the whole block, and drops those that are closed.
  QUENCH_INLINE void trim_keys() {
#pragma unroll 1
    while (faint_key > 0) {
      const I key = tile_before(faint_key);
      const float level = level_of(first_query, block_queries, key);
      if (!(level < faint_bias)) break;
      if (level == -infinity() && end_key == faint_key) end_key = key;
      faint_key = key;
    }
  }

  /// Going tile by tile would wait for each load in turn, so all the last level tiles are tested
  /// together.
  QUENCH_INLINE void find_faint_keys_by_loading() {
    I tail = end_key;
#pragma unroll 1
    while (tail > 0 && is_level(first_query, block_queries, tile_before(tail), end_key - 1)) {
      tail = tile_before(tail);
    }
    bool counts = false;
#pragma unroll 1
    for (I key = tail + 4 * threadIdx.x; key < end_key; key += 4 * threads) {
      float bias[4];
      problem.bias(batch, last_of(first_query, block_queries), key, bias);
#pragma unroll
      for (int i = 0; i < 4; ++i) counts |= (key + i < end_key) & !(bias[i] < faint_bias);
    }
    if (!sync_block_any<threads>(counts)) faint_key = tail;
  }

  QUENCH_INLINE void start() {
    const I key = team * tile_keys;
    if constexpr (kind == Bias::by_position && !Problem::bias_loads) trim_keys();
    QueryStager::rehearse(q(), q_bounds());
    KeyStager::rehearse(k(key), k_bounds(key));
    ValueStager::rehearse(v(key), v_bounds(key));
    wait_for_inputs();

    // Small loads go first, as everything waits for them.
    float first_bias = 0;
    if constexpr (kind == Bias::by_key) first_bias = key_bias(threadIdx.x);
    QueryStager queries;
    queries.start(shared, q(), q_bounds());
    commit_copies();
    KeysInFlight first;
    start_keys(first, key, 0);
    softmax.start();
    if constexpr (kind == Bias::by_key) {
      if (threadIdx.x < bias_window) key_biases()[threadIdx.x] = first_bias;
      if constexpr (threads < bias_window) stage_biases(0, threads);
    }
    if constexpr (kind == Bias::by_position && Problem::bias_loads) find_faint_keys_by_loading();
    queries.finish(shared);
    finish_keys(first, 0);
    wait_for_copies<stages == 1 ? 2 : 1>();
    __syncthreads();
    products.take_queries(shared, warp_row);
  }

  /// Waits for the team's copies but the latest `pending`.
  template <int pending>
  static QUENCH_INLINE void land() {
    wait_for_copies<pending>();
    Products::publish_tiles();
  }

  /// Returns whether the bias is 0 throughout the tile, and finds whether it leaves a score open.
  QUENCH_INLINE bool survey(Scores& biases, I key, int in_window, bool& is_open) const {
    const bool is_whole = key + tile_keys <= problem.keys();
    if constexpr (kind == Bias::by_key) {
      bool has_bias = false;
#pragma unroll
      for (int i = 0; i < tile_keys; i += 32) {
        has_bias |= key_biases()[in_window + lesser<int>(i + threadIdx.x % 32, tile_keys - 1)] != 0;
      }
      return !warp_any(has_bias);
    } else if constexpr (kind == Bias::by_position) {
      constexpr int count = Products::spans_warps ? 64 : warp_queries;
      const float level = level_of(first_query + warp_row / count * count, count, key);
      is_open = level != -infinity();
      return is_whole && level == 0;
    } else if constexpr (kind == Bias::by_score) {
      softmax.evaluate_biases(biases, key);
      if constexpr (Problem::skips_masked_tiles) is_open = warp_any(Softmax::is_any_open(biases));
      return false;
    } else {
      return is_whole;
    }
  }

  /// Returns whether any of the weights counts.
  QUENCH_INLINE bool weigh(Scores& scores, Scores& biases, I key, int in_window, bool is_bare) {
    if (!is_bare) {
      if constexpr (kind == Bias::by_key) {
        softmax.copy_biases(biases, key_biases() + in_window);
      } else if constexpr (kind != Bias::by_score) {
        softmax.evaluate_biases(biases, key);
      }
      softmax.add_biases(scores, biases, key);
    }
    constexpr bool may_skip = Problem::skips_masked_tiles && !Products::spans_warps;
    return softmax.template weigh<may_skip>(scores, output, is_bare);
  }

  QUENCH_INLINE void take_tile(I key, int slot, int in_window) {
    KeysInFlight next;
    if (stages == 1 && key >= round_keys) {
      sync_team<team_threads>(team);
      start_keys(next, key, 0);
      finish_keys(next, 0);
    }
    Scores biases;
    bool has_work = true;
    const bool is_bare = survey(biases, key, in_window, has_work) & softmax.scales_are_positive &
                         !softmax.has_huge_scores;
    land<stages == 1 ? 1 : 0>();
    if constexpr (kind == Bias::by_score && Products::spans_warps) {
      has_work = sync_team_any<team_threads>(team, has_work);
    } else {
      sync_team<team_threads>(team);
    }
    const bool has_next = stages == 2 && key + round_keys < end_key;
    if (has_next) start_keys(next, key + round_keys, 1 - slot);

    Scores scores;
    const int first_row = Products::spans_warps ? warp_row / 64 * 64 : warp_row;
    has_work &= first_row < problem.queries() - first_query;
    if (has_work) {
      products.multiply_keys(scores, tile_at(slot));
      has_work = weigh(scores, biases, key, in_window, is_bare);
    }
    if constexpr (stages == 1 && !Products::prepares_tiles) {
      land<0>();
      sync_team<team_threads>(team);
    }
    if (has_work) products.multiply_values(output, scores, tile_at(slot) + key_bytes);
    if (has_next) finish_keys(next, 1 - slot);
  }

  /// Passes take_tile's barriers, for compute-sanitizer alone: its racecheck reports false races
  /// once teams have passed unequal numbers of them.
  QUENCH_INLINE void sit_out(I key) const {
    if (stages == 1 && key >= round_keys) sync_team<team_threads>(team);
    sync_team<team_threads>(team);
    if (stages == 1 && !Products::prepares_tiles) sync_team<team_threads>(team);
  }

  /// Outputs pass through shared memory, to be joined and to leave in whole vectors.
  QUENCH_INLINE void finish() {
    auto* parts = reinterpret_cast<Part<width>*>(shared_memory());
    wait_for_copies<0>();
    __syncthreads();
    softmax.template write_parts<Products::prepares_tiles>(parts + team * block_queries + warp_row,
                                                           output);
    __syncthreads();

    const I rows = problem.queries() - first_query;
    for_each_piece<Source::computed, threads, block_queries, width / 4, 4>(
        [&](int, int row, int piece) {
          const Part<4> whole =
              join_parts<4, teams, block_queries, Softmax::log2_units>(parts + row, 4 * piece);
          if (row < rows)
            finish_row(problem, batch, first_query + row, first_column + 4 * piece, whole);
        });
  }

  QUENCH_INLINE void run() {
    if (I(blockIdx.x) >= query_blocks * problem.batches()) return wait_for_inputs();
    start();
    int slot = 0;
    int in_window = 0;
#pragma unroll 1
    for (I first = 0; first < end_key; first += round_keys, in_window += round_keys) {
      if constexpr (kind == Bias::by_key) {
        if (in_window == bias_window) {
          __syncthreads();
          stage_biases(first, 0);
          __syncthreads();
          in_window = 0;
        }
      }
      if constexpr (kind == Bias::by_position) {
        // The first team has seen the first keys, which are the likeliest to be open.
        if (first >= faint_key && !sync_block_any<threads>(team == 0 && softmax.is_faint())) break;
      }
      const int mine = team * tile_keys;
      if (first + mine < end_key) {
        take_tile(first + mine, slot, in_window + mine);
      } else if constexpr (teams > 1) {
        sit_out(first + mine);
      }
      slot = stages - 1 - slot;
    }
    finish();
  }
};
