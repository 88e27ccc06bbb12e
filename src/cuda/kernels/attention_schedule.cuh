#pragma once

// What the warps of attention_pipelined.cuh agree on: a block's queries, and their tiles of keys.

#include "attention_scores.cuh"
#include "tma_pipeline.cuh"

/// The queries of one batch that a block takes at once.
template <typename P>
struct QueryBlock {
  using I = typename P::index_t;
  static constexpr int size = 64 * P::query_groups;

  I batch;
  I first;
  bool exists;

  /// The block's `round`-th. Under a causal mask the last queries have the most work, so they come
  /// first, and odd rounds are dealt out backwards to even out the blocks' totals.
  QUENCH_INLINE QueryBlock(const P& problem, I round) {
    const I per_batch = ceil_div<I>(problem.queries(), size);
    const I id = round * I(gridDim.x) + I(round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    const I inner_count = P::interleaves_batches ? problem.batches() : per_batch;
    const I outer = quotient<I>(id, inner_count);
    const I inner = id - outer * inner_count;
    batch = P::interleaves_batches ? inner : outer;
    first = (per_batch - 1 - (P::interleaves_batches ? outer : inner)) * size;
    exists = id < per_batch * problem.batches();
  }
};

/// A mask stays as it is, and so finite. Any two that differ are so far apart that units do not
/// matter.
QUENCH_INLINE float unmasked_in_log2_units(float bias) {
  return bias < masking_bias ? bias : bias * log2_e;
}

/// What the bias does on one tile of keys, for all queries of a block.
enum class TileBias { zero, by_key, by_score, no_more_tiles };

/// The tiles of keys that a block of queries needs, from tile 0 on. Where a mask may close some,
/// one warp works them out ahead of the others and passes them on through a ring.
template <typename P>
class KeyTiles {
  using I = typename P::index_t;
  static constexpr int stages = 4;

  struct alignas(8) Message {
    float biases[P::stage_keys];  ///< In units of log2(e), if TileBias::by_key.
    int header;                   ///< The tile times 4, plus its TileBias.
  };
  using Ring = TmaPipeline<stages, P::schedule_offset + stages * sizeof(Message)>;

 public:
  static constexpr bool are_scheduled =
      P::bias_kind == Bias::by_key || P::bias_kind == Bias::by_position;

  QUENCH_INLINE explicit KeyTiles(const P& problem) : problem_(problem) {}

  static QUENCH_INLINE void init(int reading_warps) {
    if constexpr (are_scheduled) Ring::init(32 * reading_warps, 32);
  }

  // In whole reading warps: restart(), and then next() until it gives false.

  QUENCH_INLINE void restart() {
    tile_ = 0;
    has_message_ = false;
  }
  QUENCH_INLINE int tile() const { return tile_; }
  QUENCH_INLINE I first_key() const { return I(tile_) * P::stage_keys; }

  QUENCH_INLINE TileBias bias() {
    if constexpr (are_scheduled) {
      if (!has_message_) receive();
      return bias_;
    } else {
      return P::bias_kind == Bias::none ? TileBias::zero : TileBias::by_score;
    }
  }
  /// After bias().
  QUENCH_INLINE const float* key_biases() const { return message().biases; }

  QUENCH_INLINE bool next() {
    if constexpr (are_scheduled) {
      release();
      if (P::has_one_tile) return false;
      if (bias() != TileBias::no_more_tiles) return true;
      release();
      return false;
    } else {
      ++tile_;
      return !P::has_one_tile && first_key() < problem_.keys();
    }
  }

  /// In the scheduling warp. A tile is left out if its weights would all be exactly 0: under
  /// -infinity, or under a finite mask if each query has some open key.
  QUENCH_INLINE void schedule(const QueryBlock<P>& block) {
    const I last_query = lesser<I>(block.first + block.size, problem_.queries()) - 1;
    bool has_open_keys = false;
    restart();
#pragma unroll 1
    do {
      ring_.wait_until_empty();
      const Summary found = stage_biases(block, last_query);
      if (found.is_masked && !has_open_keys) has_open_keys = has_open_diagonal(block, last_query);
      has_open_keys |= found.has_open_key;
      if (tile_ == 0 || !(found.is_closed || (found.is_masked && has_open_keys))) send(found.bias);
      ++tile_;
    } while (!P::has_one_tile && first_key() < problem_.keys());
    if (P::has_one_tile) return;
    ring_.wait_until_empty();
    send(TileBias::no_more_tiles);
  }

 private:
  struct Summary {
    TileBias bias;
    bool is_closed;     ///< By -infinity.
    bool is_masked;     ///< By anything below `masking_bias`.
    bool has_open_key;  ///< One for all queries.
  };

  QUENCH_INLINE Message& message() const {
    return reinterpret_cast<Message*>(shared_memory() + P::schedule_offset)[ring_.stage()];
  }

  /// The first lane reads, as it also releases the stage. The shuffle tells the compiler that the
  /// value is uniform.
  QUENCH_INLINE void receive() {
    ring_.wait_until_full();
    const int header = shuffle(threadIdx.x % 32 == 0 ? message().header : 0, 0);
    tile_ = header >> 2;
    bias_ = TileBias(header & 3);
    has_message_ = true;
  }

  QUENCH_INLINE void release() {
    ring_.release_as_threads_and_advance(bias() == TileBias::by_key);
    has_message_ = false;
  }

  QUENCH_INLINE void send(TileBias bias) {
    if (threadIdx.x % 32 == 0) message().header = tile_ << 2 | static_cast<int>(bias);
    ring_.commit_as_thread_and_advance();
  }

  QUENCH_INLINE float bias_at(I batch, I query, I key) const {
    float bias[1];
    problem_.bias(batch, query, key, bias);
    return bias[0];
  }

  static QUENCH_INLINE bool is_open(float bias) { return bias > masking_bias / 8; }

  QUENCH_INLINE Summary stage_biases(const QueryBlock<P>& block, I last_query) const {
    const I last_key = lesser<I>(first_key() + P::stage_keys, problem_.keys()) - 1;
    if constexpr (P::bias_kind == Bias::by_position) {
      if (!problem_.is_uniform(block.batch, block.first, last_query, first_key(), last_key)) {
        return {TileBias::by_score};
      }
    }
    constexpr int steps = (P::stage_keys + 31) / 32;
    const auto place = [](int step) {
      return lesser<int>(32 * step + threadIdx.x % 32, P::stage_keys - 1);
    };
    float biases[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const I key = greater<I>(lesser<I>(first_key() + place(step), last_key), 0);
      biases[step] = bias_at(block.batch, last_query, key);
    }
    float highest = -infinity();
    bool is_biased = false;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if (32 * step + threadIdx.x % 32 < P::stage_keys) {
        message().biases[place(step)] = unmasked_in_log2_units(biases[step]);
      }
      highest = max_or_nan(highest, biases[step]);
      is_biased |= biases[step] != 0;
    }
    return {warp_any(is_biased) ? TileBias::by_key : TileBias::zero,
            !warp_any(highest != -infinity()), !warp_any(!(highest < masking_bias)),
            warp_any(is_open(highest))};
  }

  /// Whether each query may see its own key, which is the last that a causal mask leaves it.
  QUENCH_INLINE bool has_open_diagonal(const QueryBlock<P>& block, I last_query) const {
    if constexpr (P::bias_kind != Bias::by_position) return false;
    bool is_closed = false;
#pragma unroll 1
    for (I query = block.first + threadIdx.x % 32; query <= last_query; query += 32) {
      const I own = greater<I>(query + problem_.keys() - problem_.queries(), 0);
      is_closed |=
          !is_open(bias_at(block.batch, query, own)) & !is_open(bias_at(block.batch, query, 0));
    }
    return !warp_any(is_closed);
  }

  const P& problem_;
  Ring ring_;
  int tile_ = 0;
  TileBias bias_ = TileBias::zero;
  bool has_message_ = false;
};
