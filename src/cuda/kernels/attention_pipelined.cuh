#pragma once

// Persistent, warp-specialised flash attention for Hopper, in the manner of FlashAttention-3.
//
// A producer warp loads q, k and v with TMA. Each consumer warpgroup has 64 queries, and runs the
// softmax of one tile of keys while the tensor cores multiply the tile before it by its values.
//
// Where there are too few queries to fill the chip, `kv_splits` warpgroups have the same ones. Each
// takes its own tile of a stage's keys, and they combine their results at the end.

#include "attention_schedule.cuh"
#include "attention_transposed.cuh"

/// The rings in shared memory, and one thread's place in each.
template <typename P>
struct AttentionStages {
  static constexpr int element_bytes = sizeof(typename P::Element);
  static constexpr bool is_tf32 = element_bytes == 4;
  using Queries = TmaTile<QueryBlock<P>::size, P::key_columns, P::key_row_bytes, P::key_bytes>;
  using Keys = TmaTile<P::stage_keys, P::key_columns, P::key_row_bytes, P::key_bytes>;
  using Values = Either<is_tf32, TransposedValues<P>,
                        TmaTile<P::stage_keys, P::value_columns, P::value_row_bytes>>;

  using Biases = TmaTile<QueryBlock<P>::size, P::stage_keys, 128, P::staged_bias_bytes>;
  static constexpr bool stages_biases = P::bias_stages > 0;

  static constexpr int rings = P::barrier_offset + 32;
  TmaPipeline<P::query_stages, rings> q;
  TmaPipeline<P::stages, rings + 16 * P::query_stages> k;
  TmaPipeline<P::stages, rings + 16 * (P::query_stages + P::stages)> v;
  TmaPipeline<stages_biases ? P::bias_stages : 1, rings + 16 * (P::query_stages + 2 * P::stages)>
      bias;

  QUENCH_INLINE unsigned q_offset() const { return q.stage() * Queries::bytes; }
  QUENCH_INLINE unsigned k_offset() const {
    return P::query_stages * Queries::bytes + k.stage() * Keys::bytes;
  }
  QUENCH_INLINE unsigned v_offset() const {
    return P::query_stages * Queries::bytes + P::stages * Keys::bytes + v.stage() * Values::bytes;
  }

  QUENCH_INLINE unsigned bias_offset() const {
    return P::query_stages * Queries::bytes + P::stages * (Keys::bytes + Values::bytes) +
           bias.stage() * Biases::bytes;
  }

  static QUENCH_INLINE unsigned turn_barrier(int group) {
    return shared_address(shared_memory()) + P::barrier_offset + 8 * group;
  }

  static QUENCH_INLINE void init() {
    constexpr int consumer_warps = 4 * P::consumer_groups;
    decltype(q)::init(consumer_warps);
    decltype(k)::init(consumer_warps);
    decltype(v)::init(consumer_warps);
    if constexpr (stages_biases) decltype(bias)::init(consumer_warps);
    if constexpr (is_tf32) Values::init();
    KeyTiles<P>::init(consumer_warps + 1 + (is_tf32 ? TransposedValues<P>::warps : 0));
    for (int group = 0; group < P::consumer_groups; ++group) mbarrier_init(turn_barrier(group), 4);
    fence_async_proxy();
  }
};

template <typename P>
class AttentionProducer {
  using I = typename P::index_t;
  using Stages = AttentionStages<P>;

 public:
  QUENCH_INLINE explicit AttentionProducer(const P& problem) : problem_(problem), tiles_(problem) {}

  QUENCH_INLINE void run(const QueryBlock<P>& block) {
    bool inside;
    load<typename Stages::Queries>(stages_.q, stages_.q_offset(), problem_.q_map(),
                                   problem_.q(block.batch, block.first, 0, inside), P::q_pitch,
                                   problem_.queries() - block.first);
    tiles_.restart();
#pragma unroll 1
    do {
      const I key = tiles_.first_key();
      load<typename Stages::Keys>(stages_.k, stages_.k_offset(), problem_.k_map(),
                                  problem_.k(block.batch, key, 0, inside), P::k_pitch,
                                  problem_.keys() - key);
      if constexpr (Stages::stages_biases) {
        load<typename Stages::Biases>(stages_.bias, stages_.bias_offset(), problem_.bias_map(),
                                      problem_.staged_bias(block.batch, block.first, 0, inside),
                                      P::bias_pitch, problem_.queries() - block.first, key);
      }
      load<typename Stages::Values>(stages_.v, stages_.v_offset(), problem_.v_map(),
                                    problem_.v(block.batch, key, 0, inside), P::v_pitch,
                                    problem_.keys() - key);
    } while (tiles_.next());
  }

 private:
  template <typename Tile, typename Pipeline>
  QUENCH_INLINE void load(Pipeline& pipeline, unsigned offset, const TensorMap* map,
                          const void* first_row, int pitch, I rows, I column = 0) const {
    if (elect_one()) {
      pipeline.wait_until_empty();
      Tile::load(pipeline, offset, map, problem_.map_origin, first_row, pitch, rows,
                 static_cast<int>(column));
    }
    __syncwarp();
    pipeline.advance();
  }

  const P& problem_;
  Stages stages_;
  KeyTiles<P> tiles_;
};

/// One warpgroup. A thread's scores and outputs are laid out as wgmma leaves its accumulators.
template <typename P>
class AttentionConsumer {
  using I = typename P::index_t;
  using Stages = AttentionStages<P>;
  using Softmax = WarpSoftmax<P>;
  static constexpr int score_count = P::tile_keys / 2;
  static constexpr int output_count = P::value_columns / 2;
  using Scores = float[score_count];
  using Output = float[output_count];
  static constexpr int depth = 32 / Stages::element_bytes;  ///< Of one wgmma.
  using Weights = unsigned[P::tile_keys / depth][4];

 public:
  QUENCH_INLINE AttentionConsumer(const P& problem, int warp)
      : problem_(problem), tiles_(problem), warp_(warp), turn_phase_(warp < 4) {}

  QUENCH_INLINE void run(const QueryBlock<P>& block) {
    tiles_.restart();
    if (P::query_groups > 1 && block.first + slab() * 64 >= problem_.queries()) return idle();
    Softmax softmax = {problem_, block.batch, block.first + first_row()};
    softmax.start();
    Scores scores;
    Weights weights;
    float factors[2];

    stages_.q.wait_until_full();
    stages_.k.wait_until_full();
    wait_for_turn();
    multiply_keys(scores);
    pass_turn();
    weigh<0>(softmax, scores, factors);

    Output output = {};
#pragma unroll 1
    while (tiles_.next()) {
      round_weights(weights, scores);
      stages_.k.wait_until_full();
      stages_.v.wait_until_full();
      wait_for_turn();
      fence_operands(output);
      multiply_keys(scores);
      multiply_values(output, weights);
      pass_turn();
      const bool rescales = weigh<1>(softmax, scores, factors);
      // The compilers would move the exponentials behind the wait for the values, and so lose the
      // overlap. They move nothing across a loop, even this one that ends at once.
      fence_operands(scores);
      stages_.v.wait_until_full();
      await_values(output);
      if (rescales) {
#pragma unroll
        for (int i = 0; i < output_count; ++i) output[i] *= factors[row_of(i)];
      }
    }
    stages_.q.release_and_advance();
    round_weights(weights, scores);
    stages_.v.wait_until_full();
    fence_operands(output);
    wgmma_fence();
    multiply_values(output, weights);
    await_values(output);
    if constexpr (P::kv_splits > 1) combine_splits(softmax, output);
    if (split() == 0) finish(softmax, output);
  }

 private:
  // Where a thread's `i`-th accumulator is, from its first.
  static constexpr int row_of(int i) { return i / 2 % 2; }
  static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  static QUENCH_INLINE int first_column() { return threadIdx.x % 4 * 2; }

  QUENCH_INLINE int group() const { return warp_ / 4; }
  QUENCH_INLINE int slab() const { return P::query_groups == 1 ? 0 : group() / P::kv_splits; }
  QUENCH_INLINE int split() const { return P::kv_splits == 1 ? 0 : group() % P::kv_splits; }
  /// Of this warp in the block's queries, and of this warpgroup in a stage's keys.
  QUENCH_INLINE int first_row() const { return 64 * slab() + warp_ % 4 * 16; }
  QUENCH_INLINE int first_key() const { return split() * P::tile_keys; }

  static QUENCH_INLINE unsigned tile_at(unsigned offset) {
    return shared_address(shared_memory()) % (1 << 18) / 16 + offset / 16;
  }

  // Ping-pong: the warpgroups take turns at starting their products, so that one's softmax runs
  // beside another's products.

  QUENCH_INLINE void wait_for_turn() {
    if constexpr (P::takes_turns) {
      mbarrier_wait(Stages::turn_barrier(group()), turn_phase_);
      turn_phase_ ^= 1;
    }
  }
  QUENCH_INLINE void pass_turn() const {
    if constexpr (P::takes_turns) {
      __syncwarp();
      const int next = group() == P::consumer_groups - 1 ? 0 : group() + 1;
      if (threadIdx.x % 32 == 0) mbarrier_arrive(Stages::turn_barrier(next));
    }
  }

  /// A warpgroup that has no queries only keeps the rings turning.
  QUENCH_INLINE void idle() {
    stages_.q.wait_until_full();
    stages_.q.release_and_advance();
#pragma unroll 1
    do {
      wait_for_turn();
      pass_turn();
      stages_.k.wait_until_full();
      stages_.k.release_and_advance();
      if constexpr (Stages::stages_biases) {
        stages_.bias.wait_until_full();
        stages_.bias.release_and_advance();
      }
      stages_.v.wait_until_full();
      stages_.v.release_and_advance();
    } while (tiles_.next());
  }

  QUENCH_INLINE void multiply_keys(Scores& scores) const {
    const unsigned q = tile_at(stages_.q_offset() + slab() * 64 * P::key_row_bytes);
    const unsigned k = tile_at(stages_.k_offset() + first_key() * P::key_row_bytes);
    fence_operands(scores);
    wgmma_fence();
    P::template multiply_keys<false>(scores, Stages::Queries::along_columns(q, 0),
                                     Stages::Keys::along_columns(k, 0));
#pragma unroll
    for (int step = 1; 32 * step < P::key_columns * P::key_bytes; ++step) {
      P::multiply_keys(scores, Stages::Queries::along_columns(q, step),
                       Stages::Keys::along_columns(k, step));
    }
    wgmma_commit();
  }

  /// The same in this warp alone, with mma.sync.
  QUENCH_INLINE void multiply_keys_again(Scores& scores) const {
    const unsigned q = shared_address(shared_memory()) + stages_.q_offset();
    const unsigned k = shared_address(shared_memory()) + stages_.k_offset();
    const int lane = threadIdx.x % 32;
    auto& fragments = reinterpret_cast<typename Softmax::Scores&>(scores)[0];
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll 1
    for (int byte = 0; byte < P::key_columns * P::key_bytes; byte = opaque(byte + 32)) {
      unsigned queries[4];
      ldmatrix(queries,
               Stages::Queries::address_of(q, first_row() + lane % 16, byte + lane / 16 * 16));
      const unsigned first = Stages::Keys::address_of(k, first_key() + lane / 16 * 8 + lane % 8,
                                                      byte + (lane & 8) * 2);
#pragma unroll
      for (int key = 0; key < P::tile_keys; key += 16) {
        unsigned keys[4];
        ldmatrix(keys, first + key * P::key_row_bytes);
        mma_sync<typename P::KeyType>(fragments[key / 8], queries, keys[0], keys[1]);
        mma_sync<typename P::KeyType>(fragments[key / 8 + 1], queries, keys[2], keys[3]);
      }
    }
    fence_async_proxy();
  }

  static QUENCH_INLINE void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < P::tile_keys / depth * 4; ++i) {
      if constexpr (Stages::is_tf32) {
        weights[i / 4][i % 4] = round_to_tf32(scores[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
      } else {
        weights[i / 4][i % 4] = pack_pair<typename P::Element>(scores[2 * i], scores[2 * i + 1]);
      }
      fence_operand(weights[i / 4][i % 4]);
    }
  }

  QUENCH_INLINE void multiply_values(Output& output, const Weights& weights) const {
    const unsigned v = tile_at(stages_.v_offset() + first_key() * P::value_row_bytes);
#pragma unroll
    for (int step = 0; step < P::tile_keys / depth; ++step) {
      P::multiply_values(output, weights[step], Stages::Values::along_rows(v, step));
    }
    wgmma_commit();
  }

  QUENCH_INLINE void await_values(Output& output) {
    wgmma_wait<0>();
    fence_operands(output);
    stages_.v.release_and_advance();
  }

  /// The `part`-th `bias_keys` keys of the tile. A warp past the last query repeats the one before.
  template <typename Evaluate>
  QUENCH_INLINE void evaluate(const Softmax& softmax, int part, Evaluate function) const {
    const I row_tile = lesser<I>(softmax.first_query, problem_.queries() - 1) / 16;
    const I parts = greater<I>(ceil_div<I>(problem_.keys(), P::bias_keys), 1);
    const I tile = I(tiles_.tile()) * P::kv_splits + split();
    function(softmax.batch, row_tile,
             lesser<I>(tile * (P::tile_keys / P::bias_keys) + part, parts - 1));
  }

  /// What the bias loads for each score.
  QUENCH_INLINE void read_staged_biases(Scores& loaded) const {
    stages_.bias.wait_until_full();
    Stages::Biases::template read_fragment<typename P::StagedBias>(
        loaded, shared_address(shared_memory()) + stages_.bias_offset(), first_row(), first_key());
  }

  /// Waits for the scores, behind which `pending` groups of wgmmas may still run, and turns them
  /// into weights. Returns whether the output must be multiplied by `factors`.
  template <int pending>
  QUENCH_INLINE bool weigh(Softmax& softmax, Scores& scores, float (&factors)[2]) {
    float biases[P::bias_keys / 2];
    const auto evaluate_biases = [&](auto... at) { problem_.bias_fragment(at..., biases); };
    const TileBias bias = tiles_.bias();
    if constexpr (Stages::stages_biases) read_staged_biases(biases);
    if constexpr (P::bias_kind == Bias::by_score) evaluate(softmax, 0, evaluate_biases);
    wgmma_wait<pending>();
    fence_operands(scores);
    const bool is_unbiased =
        (bias == TileBias::zero) & softmax.scales_are_positive & !softmax.has_huge_scores;
    if constexpr (Stages::stages_biases) {
      fence_async_proxy();
      stages_.bias.release_and_advance();
    }
    if constexpr (P::reuses_maxima && pending > 0 && P::bias_kind == Bias::by_score) {
      if (try_old_maxima(softmax, scores, biases)) return false;
    } else if constexpr (P::reuses_maxima && pending > 0) {
      if (is_unbiased && try_old_maxima(softmax, scores)) return false;
    }
    stages_.k.release_and_advance();

    if constexpr (P::bias_kind == Bias::by_score) {
      add_score_biases(softmax, scores, biases);
    } else if (P::bias_kind == Bias::by_position && bias == TileBias::by_score) {
#pragma unroll
      for (int i = 0; i < score_count; ++i) {
        constexpr int count = P::bias_keys / 2;
        if (i % count == 0) evaluate(softmax, i / count, evaluate_biases);
        scores[i] =
            biased(scores[i], softmax.scales[row_of(i)], unmasked_in_log2_units(biases[i % count]));
      }
    } else if (!is_unbiased) {
      add_key_biases(softmax, scores);
    }
    hide_missing_keys(scores);

    bool rescales = false;
    softmax.template weigh<false>(reinterpret_cast<typename Softmax::Scores&>(scores), is_unbiased,
                                  [&](int row, float factor) {
                                    factors[row] = factor;
                                    rescales = true;
                                  });
    return rescales;
  }

  /// The first tile's maxima nearly always serve the others too. If not, the scores come back.
  QUENCH_INLINE bool try_old_maxima(Softmax& softmax, Scores& scores) {
    hide_missing_keys(scores);
    if (softmax.weigh_by_old_maxima(reinterpret_cast<typename Softmax::Scores&>(scores))) {
      stages_.k.release_and_advance();
      return true;
    }
    multiply_keys_again(scores);
    return false;
  }

  /// The same with a bias for each score. A masked key needs no select here, as its weight is 0 or
  /// else not finite. A bias that rises along the keys, as ALiBi does, would fail in every tile, so
  /// a warp gives up at its first failure.
  QUENCH_INLINE bool try_old_maxima(Softmax& softmax, Scores& scores, const Scores& biases) {
    if (softmax.has_huge_scores | has_bias_risen_) return false;
#pragma unroll
    for (int i = 0; i < score_count; ++i) {
      scores[i] = fmaf(scores[i], softmax.scales[row_of(i)], biases[i]);
    }
    has_bias_risen_ = !try_old_maxima(softmax, scores);
    return !has_bias_risen_;
  }

  /// As score_of(), in a form that leaves the score in its register.
  static QUENCH_INLINE float biased(float dot, float scale, float bias) {
    return fmaf((bias < masking_bias) | (P::scale_masks && scale == 0) ? 0 : dot, scale, bias);
  }

  QUENCH_INLINE void add_key_biases(const Softmax& softmax, Scores& scores) const {
#pragma unroll
    for (int i = 0; i < score_count; i += 4) {
      Vector<float, 2> pair = {};
      if constexpr (KeyTiles<P>::are_scheduled) {
        pair = *reinterpret_cast<const Vector<float, 2>*>(tiles_.key_biases() + first_key() +
                                                          first_column() + column_of(i));
      }
#pragma unroll
      for (int j = i; j < i + 4; ++j) {
        scores[j] = biased(scores[j], softmax.scales[row_of(j)], pair.at[j % 2]);
      }
    }
  }

  QUENCH_INLINE void add_score_biases(const Softmax& softmax, Scores& scores,
                                      const Scores& biases) const {
    Scores scales;
    if constexpr (P::scale_varies_by_key) {
      evaluate(softmax, 0, [&](auto... at) { problem_.scale_fragment(at..., scales); });
    }
#pragma unroll
    for (int i = 0; i < score_count; ++i) {
      const float scale = P::scale_varies_by_key ? scales[i] : softmax.scales[row_of(i)];
      scores[i] = score_of<P::scale_masks>(scores[i], scale, biases[i]);
    }
  }

  QUENCH_INLINE void hide_missing_keys(Scores& scores) const {
    const I remaining = problem_.keys() - tiles_.first_key() - first_key();
    if (P::has_whole_tiles || remaining >= P::tile_keys) return;
    const int mine = static_cast<int>(remaining) - first_column();
#pragma unroll
    for (int i = 0; i < score_count; ++i) {
      if (column_of(i) >= P::fewest_last_keys / 8 * 8 && column_of(i) >= mine) {
        scores[i] = -infinity();
      }
    }
  }

  /// Adds the other splits' outputs to the first one's. Threads with the same place in their
  /// warpgroups have the same rows and columns, so each has slots of its own.
  QUENCH_INLINE void combine_splits(Softmax& softmax, Output& output) const {
    using Four = Vector<float, 4>;
    constexpr int slots = output_count / 4 + 1;
    const auto slot = [&](int split, int i) -> Four& {
      const int other = slab() * (P::kv_splits - 1) + split - 1;
      return reinterpret_cast<Four*>(
          shared_memory() + P::partials_offset)[(other * slots + i) * 128 + threadIdx.x % 128];
    };
    named_barrier_sync<128 * P::kv_splits>(slab());  // The last partials have been read.
    if (split() > 0) {
#pragma unroll
      for (int i = 0; i < output_count; i += 4) {
        slot(split(), i / 4) = {{output[i], output[i + 1], output[i + 2], output[i + 3]}};
      }
      slot(split(), slots - 1) = {
          {softmax.row_max[0], softmax.row_max[1], softmax.row_sums[0], softmax.row_sums[1]}};
    }
    named_barrier_sync<128 * P::kv_splits>(slab());
    if (split() > 0) return;
#pragma unroll 1
    for (int other = 1; other < P::kv_splits; ++other) {
      const Four totals = slot(other, slots - 1);
      float own[2];
      float theirs[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float highest = max_or_nan(softmax.row_max[row], totals.at[row]);
        own[row] = weight_of<Softmax::log2_units>(softmax.row_max[row], highest);
        theirs[row] = weight_of<Softmax::log2_units>(totals.at[row], highest);
        softmax.row_max[row] = highest;
        softmax.row_sums[row] = softmax.row_sums[row] * own[row] + totals.at[2 + row] * theirs[row];
      }
#pragma unroll
      for (int i = 0; i < output_count; i += 4) {
        const Four four = slot(other, i / 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          output[i + j] = output[i + j] * own[row_of(j)] + four.at[j] * theirs[row_of(j)];
        }
      }
    }
  }

  /// Each 8 rows of 32 columns pass through the warp's own shared memory, which leaves a thread
  /// 8 adjacent columns. Odd rows swap their groups of four, to avoid bank conflicts.
  QUENCH_INLINE void finish(const Softmax& softmax, const Output& output) const {
    constexpr int pitch = 40;
    const int lane = threadIdx.x % 32;
    float* line = reinterpret_cast<float*>(shared_memory() + P::exchange_offset) +
                  (first_row() / 2 + lane / 4) * pitch;
    const int swap = lane & 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = normaliser(warp_reduce<scalar::Sum, 4>(softmax.row_sums[row]));
      const I query = softmax.first_query + Softmax::row_in_warp(row);
#pragma unroll
      for (int first = 0; first < P::value_columns; first += 32) {
        __syncwarp();
#pragma unroll
        for (int column = 0; column < 32 && first + column < P::value_columns; column += 8) {
          const float* pair = output + (first + column) / 2 + 2 * row;
          *reinterpret_cast<Vector<float, 2>*>(line + column +
                                               (first_column() ^ swap)) = {{pair[0], pair[1]}};
        }
        __syncwarp();
        const int column = lane % 4 * 8;
        if (query >= problem_.queries() || first + column >= P::value_columns) continue;
        const auto fetched = problem_.fetch(softmax.batch, query, first + column);
        const Vector<float, 4> halves[] = {
            *reinterpret_cast<const Vector<float, 4>*>(line + column + swap),
            *reinterpret_cast<const Vector<float, 4>*>(line + column + (swap ^ 4))};
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[i] = P::zeroes_nan_rows && factor != factor ? 0 : halves[i / 4].at[i % 4] * factor;
        }
        problem_.finish(softmax.batch, query, first + column, fetched, values);
      }
    }
  }

  const P& problem_;
  Stages stages_;
  KeyTiles<P> tiles_;
  int warp_;
  int turn_phase_;
  bool has_bias_risen_ = false;
};

template <typename P, typename Work>
QUENCH_INLINE void for_each_query_block(const P& problem, Work work) {
#pragma unroll 1
  for (typename P::index_t round = 0;; ++round) {
    const QueryBlock<P> block(problem, round);
    if (!block.exists) return;
    work(block);
  }
}

/// The consumers come first in the block. Then one warp loads, and one schedules the tiles of keys.
template <typename P>
QUENCH_INLINE void pipelined_attention(const P& problem) {
  static_assert(PipelinedAttentionProblem<P>);
  const int warp = shuffle<int>(threadIdx.x / 32, 0);
  const int helper = warp - 4 * P::consumer_groups;
  if (helper == 0 && elect_one()) {
    prefetch_tensor_map(problem.q_map());
    prefetch_tensor_map(problem.k_map());
    prefetch_tensor_map(problem.v_map());
    AttentionStages<P>::init();
  }
  __syncthreads();
  if (helper < 0) {
    if constexpr (P::consumer_registers > 0) setmaxnreg_inc<P::consumer_registers>();
    AttentionConsumer<P> consumer(problem, warp);
    wait_for_inputs();
    for_each_query_block(problem, [&](const QueryBlock<P>& block) { consumer.run(block); });
  } else {
    if constexpr (P::consumer_registers > 0) setmaxnreg_dec<P::producer_registers>();
    wait_for_inputs();
    if (helper == 0) {
      AttentionProducer<P> producer(problem);
      for_each_query_block(problem, [&](const QueryBlock<P>& block) { producer.run(block); });
    } else if (helper > 1) {
      if constexpr (AttentionStages<P>::is_tf32) {
        AttentionStages<P> stages;
        TransposedValues<P> values(problem, helper - 2);
        for_each_query_block(problem, [&](const QueryBlock<P>&) { values.run(stages); });
      }
    } else if constexpr (KeyTiles<P>::are_scheduled) {
      KeyTiles<P> tiles(problem);
      for_each_query_block(problem, [&](const QueryBlock<P>& block) { tiles.schedule(block); });
    }
  }
}
