#pragma once

// Flash attention: a block keeps some queries, and streams tiles of keys and values past them.

#include "attention_scores.cuh"
#include "attention_staging.cuh"

/// `query_warps` warps take `tile_keys` keys at a time. A block has `kv_splits` such sets of warps,
/// which share the queries and divide the keys. Each split has its own tiles and named barrier, so
/// that one multiplies while another exponentiates. Their partial results are combined at the end.
///
/// `Mma` computes Q K^T and P V. It lays out the tiles of v, and its `KeyLayout` those of q and k.
template <typename Problem, typename Mma>
struct FlashAttention {
  static_assert(FlashAttentionProblem<Problem, typename Mma::Element>);
  using I = typename Problem::index_t;
  using KeyLayout = typename Mma::KeyLayout;
  using Softmax = WarpSoftmax<Problem>;
  using Scores = typename Softmax::Scores;
  static constexpr int head_dim = Problem::head_dim;
  static constexpr int value_dim = Problem::value_dim;
  static constexpr int tile_keys = Problem::tile_keys;
  static constexpr int kv_splits = Problem::kv_splits;
  static constexpr int stages = Problem::stages;
  static constexpr int bias_window = Problem::bias_window;
  static constexpr Bias kind = Problem::bias_kind;

  static constexpr int split_threads = 32 * Problem::query_warps;
  static constexpr int threads = split_threads * kv_splits;
  static constexpr int warp_queries = 16 * Problem::row_tiles;
  static constexpr int block_queries = warp_queries * Problem::query_warps;
  static constexpr int round_keys = tile_keys * kv_splits;

  static constexpr int query_bytes = KeyLayout::tile_bytes(block_queries, head_dim);
  static constexpr int key_bytes = KeyLayout::tile_bytes(tile_keys, head_dim);
  static constexpr int stage_bytes = key_bytes + Mma::tile_bytes(tile_keys, value_dim);
  static constexpr int bias_offset = query_bytes + kv_splits * stages * stage_bytes;

  template <typename Layout, Source source, int helpers, int rows, int columns, bool is_keyed>
  using Stager =
      Either<Mma::prepares_tiles, RoundingStager<Layout, source, helpers, rows, columns, is_keyed>,
             DirectStager<Layout, source, helpers, rows, columns, is_keyed>>;
  using QueryStager = Stager<KeyLayout, Problem::q_source, threads, block_queries, head_dim, false>;
  using KeyStager = Stager<KeyLayout, Problem::k_source, split_threads, tile_keys, head_dim, true>;
  using ValueStager =
      Either<Mma::prepares_tiles, TransposingStager<Mma, split_threads, tile_keys, value_dim>,
             Stager<Mma, Problem::v_source, split_threads, tile_keys, value_dim, true>>;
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
  int first_column = Problem::value_columns <= value_dim ? 0 : blockIdx.y * value_dim;

  // The shuffles tell the compiler that these are the same in a whole warp.
  int split = kv_splits == 1 ? 0 : shuffle<int>(threadIdx.x / split_threads, 0);
  int warp_row = shuffle<int>(threadIdx.x % split_threads / 32 * warp_queries, 0);
  unsigned shared = shared_address(shared_memory());
  I end_key = problem.keys();
  I first_masked_key = end_key;  ///< From here on, the block's biases mask every key.

  Mma mma = {};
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
    return bounds<Problem::key_columns, head_dim>(problem.queries() - first_query);
  }
  QUENCH_INLINE auto k_bounds(I key) const {
    return bounds<Problem::key_columns, head_dim>(problem.keys() - key);
  }
  QUENCH_INLINE auto v_bounds(I key) const {
    return bounds<Problem::value_columns, value_dim>(problem.keys() - key, first_column);
  }

  QUENCH_INLINE unsigned tile_at(int stage) const {
    return shared + query_bytes + (split * stages + stage) * stage_bytes;
  }

  QUENCH_INLINE void start_keys(KeysInFlight& next, I key, int stage) const {
    next.k.start(tile_at(stage), k(key), k_bounds(key));
    // With one stage the values get a group of their own, so that Q K^T hides their latency.
    if constexpr (stages == 1) cp_async_commit();
    next.v.start(tile_at(stage) + key_bytes, v(key), v_bounds(key));
    cp_async_commit();
  }
  QUENCH_INLINE void finish_keys(const KeysInFlight& next, int stage) const {
    next.k.finish(tile_at(stage));
    next.v.finish(tile_at(stage) + key_bytes);
  }

  QUENCH_INLINE float* key_biases() const { return shared_pointer<float>(shared + bias_offset); }

  QUENCH_INLINE float key_bias(I key) const {
    float bias[1];
    problem.bias(batch, 0, key, bias);
    return key < problem.keys() ? Softmax::in_log2_units(bias[0]) : -infinity();
  }

  /// Stages the biases of the window that starts at key `first`, from index `from` on.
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

  /// Whether the bias is constant on this rectangle, apart from what it loads for each key.
  QUENCH_INLINE bool is_uniform(I query, int count, I key, I last_key) const {
    const I last_query = last_of(query, count);
    return problem.is_uniform(batch, lesser(query, last_query), last_query, key, last_key);
  }

  /// The bias that `count` queries have at every key of a tile, or NaN if they have several.
  QUENCH_INLINE float uniform_bias_of(I query, int count, I key) const {
    const I last_key = lesser<I>(key + tile_keys, problem.keys()) - 1;
    const I mine = key + (Problem::bias_loads ? threadIdx.x % 32 * 4 % tile_keys : 0);
    float bias[4];
    problem.bias(batch, last_of(query, count), mine, bias);
    float uniform = bias[0];
    if constexpr (Problem::bias_loads) {
      uniform = shuffle(uniform, 0);
      bool differs = false;
#pragma unroll
      for (int i = 0; i < 4; ++i) differs |= (mine + i <= last_key) & (bias[i] != uniform);
      if (warp_any(differs)) return not_a_number();
    }
    return is_uniform(query, count, key, last_key) ? uniform : not_a_number();
  }

  static QUENCH_INLINE I tile_before(I key) { return (key - 1) / tile_keys * tile_keys; }

  /// Finds the trailing tiles that are masked for the whole block. Those masked by -infinity are
  /// dropped. A finite mask still counts in a row that has no other key.
  QUENCH_INLINE void trim_keys() {
#pragma unroll 1
    while (first_masked_key > 0) {
      const I key = tile_before(first_masked_key);
      const float uniform = uniform_bias_of(first_query, block_queries, key);
      if (!(uniform < masking_bias)) break;
      if (uniform == -infinity() && end_key == first_masked_key) end_key = key;
      first_masked_key = key;
    }
  }

  /// The same for a bias that loads a mask. Going tile by tile would serialise the loads, so the
  /// trailing tiles are tested together.
  QUENCH_INLINE void find_masked_keys_by_loading() {
    I tail = end_key;
#pragma unroll 1
    while (tail > 0 && is_uniform(first_query, block_queries, tile_before(tail), end_key - 1)) {
      tail = tile_before(tail);
    }
    bool counts = false;
#pragma unroll 1
    for (I key = tail + 4 * threadIdx.x; key < end_key; key += 4 * threads) {
      float bias[4];
      problem.bias(batch, last_of(first_query, block_queries), key, bias);
#pragma unroll
      for (int i = 0; i < 4; ++i) counts |= (key + i < end_key) & !(bias[i] < masking_bias);
    }
    if (!sync_block_any<threads>(counts)) first_masked_key = tail;
  }

  QUENCH_INLINE void start() {
    const I key = split * tile_keys;
    if constexpr (kind == Bias::by_position && !Problem::bias_loads) trim_keys();
    QueryStager::prefetch_first(q(), q_bounds());
    KeyStager::prefetch_first(k(key), k_bounds(key));
    ValueStager::prefetch_first(v(key), v_bounds(key));
    wait_for_inputs();

    // Small loads go first, as everything waits for them.
    float first_bias = 0;
    if constexpr (kind == Bias::by_key) first_bias = key_bias(threadIdx.x);
    QueryStager queries;
    queries.start(shared, q(), q_bounds());
    cp_async_commit();
    KeysInFlight first;
    start_keys(first, key, 0);
    softmax.start();
    if constexpr (kind == Bias::by_key) {
      if (threadIdx.x < bias_window) key_biases()[threadIdx.x] = first_bias;
      if constexpr (threads < bias_window) stage_biases(0, threads);
    }
    if constexpr (kind == Bias::by_position && Problem::bias_loads) find_masked_keys_by_loading();
    queries.finish(shared);
    finish_keys(first, 0);
    cp_async_wait<stages == 1 ? 2 : 1>();
    __syncthreads();
    mma.load_query_tile(shared, warp_row);
  }

  /// Waits for this thread's cp.async groups but the latest `pending`.
  template <int pending>
  static QUENCH_INLINE void await_tiles() {
    cp_async_wait<pending>();
    Mma::fence_tiles();
  }

  /// Returns whether the bias is 0 throughout the tile. Clears `is_open` if it is -infinity
  /// throughout.
  QUENCH_INLINE bool classify_tile(Scores& biases, I key, int in_window, bool& is_open) const {
    const bool is_whole = key + tile_keys <= problem.keys();
    if constexpr (kind == Bias::by_key) {
      bool has_bias = false;
#pragma unroll
      for (int i = 0; i < tile_keys; i += 32) {
        has_bias |= key_biases()[in_window + lesser<int>(i + threadIdx.x % 32, tile_keys - 1)] != 0;
      }
      return !warp_any(has_bias);
    } else if constexpr (kind == Bias::by_position) {
      constexpr int count = Mma::spans_warps ? 64 : warp_queries;
      const float uniform = uniform_bias_of(first_query + warp_row / count * count, count, key);
      is_open = uniform != -infinity();
      return is_whole && uniform == 0;
    } else if constexpr (kind == Bias::by_score) {
      softmax.evaluate_biases(biases, key);
      if constexpr (Problem::skips_masked_tiles) is_open = warp_any(Softmax::is_any_open(biases));
      return false;
    } else {
      return is_whole;
    }
  }

  /// Applies the bias and the online softmax. Returns false if every weight is 0.
  QUENCH_INLINE bool weigh(Scores& scores, Scores& biases, I key, int in_window, bool is_unbiased) {
    if (!is_unbiased) {
      if constexpr (kind == Bias::by_key) {
        softmax.copy_biases(biases, key_biases() + in_window);
      } else if constexpr (kind != Bias::by_score) {
        softmax.evaluate_biases(biases, key);
      }
      softmax.add_biases(scores, biases, key);
    }
    constexpr bool may_skip = Problem::skips_masked_tiles && !Mma::spans_warps;
    return softmax.template weigh<may_skip>(scores, is_unbiased, [&](int row, float factor) {
#pragma unroll
      for (int i = 0; i < value_dim / 4; ++i) Softmax::at(output, row, i) *= factor;
    });
  }

  QUENCH_INLINE void process_tile(I key, int stage, int in_window) {
    KeysInFlight next;
    if (stages == 1 && key >= round_keys) {
      named_barrier_sync<split_threads>(split);
      start_keys(next, key, 0);
      finish_keys(next, 0);
    }
    Scores biases;
    bool has_work = true;
    const bool is_unbiased = classify_tile(biases, key, in_window, has_work) &
                             softmax.scales_are_positive & !softmax.has_huge_scores;
    await_tiles<stages == 1 ? 1 : 0>();
    if constexpr (kind == Bias::by_score && Mma::spans_warps) {
      has_work = named_barrier_any<split_threads>(split, has_work);
    } else {
      named_barrier_sync<split_threads>(split);
    }
    const bool has_next = stages == 2 && key + round_keys < end_key;
    if (has_next) start_keys(next, key + round_keys, 1 - stage);

    Scores scores;
    const int first_row = Mma::spans_warps ? warp_row / 64 * 64 : warp_row;
    has_work &= first_row < problem.queries() - first_query;
    constexpr bool awaits_values = stages == 1 && !Mma::prepares_tiles;
    if (has_work) {
      mma.multiply_keys(scores, tile_at(stage));
      has_work = weigh(scores, biases, key, in_window, is_unbiased);
      // With no branch between them, the compiler runs the exponentials beside these products.
      if (!awaits_values && has_work)
        mma.multiply_values(output, scores, tile_at(stage) + key_bytes);
    }
    if constexpr (awaits_values) {
      await_tiles<0>();
      named_barrier_sync<split_threads>(split);
      if (has_work) mma.multiply_values(output, scores, tile_at(stage) + key_bytes);
    }
    if (has_next) finish_keys(next, 1 - stage);
  }

  /// Passes process_tile's barriers, for compute-sanitizer alone: its racecheck reports false races
  /// once splits have passed unequal numbers of them.
  QUENCH_INLINE void skip_tile(I key) const {
    if (stages == 1 && key >= round_keys) named_barrier_sync<split_threads>(split);
    named_barrier_sync<split_threads>(split);
    if (stages == 1 && !Mma::prepares_tiles) named_barrier_sync<split_threads>(split);
  }

  /// Outputs pass through shared memory, to be combined and then stored as vectors.
  QUENCH_INLINE void finish() {
    auto* partials = reinterpret_cast<PartialSoftmax<value_dim>*>(shared_memory());
    cp_async_wait<0>();
    __syncthreads();
    softmax.template write_partials<Mma::prepares_tiles>(
        partials + split * block_queries + warp_row, output);
    __syncthreads();

    const I rows = problem.queries() - first_query;
    for_each_piece<Source::computed, threads, block_queries, value_dim / 4, 4>(
        [&](int, int row, int piece) {
          const PartialSoftmax<4> whole =
              combine_partials<4, kv_splits, block_queries, Softmax::log2_units>(partials + row,
                                                                                 4 * piece);
          if (row < rows) {
            finish_row(problem, batch, first_query + row, first_column + 4 * piece, whole);
          }
        });
  }

  QUENCH_INLINE void run() {
    if (I(blockIdx.x) >= query_blocks * problem.batches()) return wait_for_inputs();
    start();
    int stage = 0;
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
        // Masked keys matter only to a row that has no other. The first split has seen the first
        // keys, which are the likeliest to be unmasked.
        if (first >= first_masked_key &&
            !sync_block_any<threads>(split == 0 && softmax.has_fully_masked_row()))
          break;
      }
      const int mine = split * tile_keys;
      if (first + mine < end_key) {
        process_tile(first + mine, stage, in_window + mine);
      } else if constexpr (kv_splits > 1) {
        skip_tile(first + mine);
      }
      stage = stages - 1 - stage;
    }
    finish();
  }
};
