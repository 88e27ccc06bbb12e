#pragma once

// What the attention templates read of a generated Problem. codegen/attention/ writes it.
//
// The result is softmax(q k^T * scale + bias) v, and heads count as batches. `q`, `k` and `v` take
// (batch, token, column); `scale` and `bias` take (batch, query, key). Each gives one vector along
// its last axis, with zeros past the end.

#include "problem.cuh"

/// How a Problem gives q, k or v.
enum class Source {
  copied,      ///< As addresses of 16 bytes that have the MMA's type, for cp.async.
  computed,    ///< As values.
  transposed,  ///< As values, and the rows are contiguous in memory.
};

/// What the bias and the scale change with.
enum class Bias {
  none,
  by_key,       ///< Evaluated once for each block, into shared memory.
  by_position,  ///< As a causal mask: the Problem's is_uniform() finds where it does not change.
  by_score,     ///< Loaded for each score.
};

// clang-format off

/// The epilogue takes `width` columns at (batch, query, column).
template <typename P, int width>
concept AttentionProblem = GeneratedProblem<P> &&
    requires(const P& problem, typename P::index_t i, const float (&results)[width]) {
  { problem.batches() } -> IndexOf<P>;
  { problem.queries() } -> IndexOf<P>;
  { problem.keys() } -> IndexOf<P>;
  typename Constant<P::key_columns>;      // The head size of q and k.
  typename Constant<P::value_columns>;    // That of v.
  typename Constant<P::zeroes_nan_rows>;  // Whether a row whose softmax is NaN gives zeros.
  problem.finish(i, i, i, problem.fetch(i, i, i), results);
};

/// What both kernels for few queries have. Vectors of q, k and v have `width` columns.
template <typename P, int width>
concept FewQueriesProblem = AttentionProblem<P, 4> &&
    requires(const P& problem, typename P::index_t i, float (&vector)[width], float (&one)[1],
             bool inside) {
  typename Constant<P::threads>;
  typename Constant<P::block_rows>;     // The queries of a block.
  typename Constant<P::block_columns>;  // Its columns of v, padded.
  typename Constant<P::row_warps>;      // Its warps that divide a query's keys.
  typename Constant<P::kv_splits>;      // The blocks that do.
  typename Constant<P::is_clustered>;   // Whether those form a cluster, or need a second kernel.
  typename Constant<P::inbox_offset>;   // Of what a cluster sends to a block, in bytes.
  typename Constant<P::copies_k>;       // Whether all of k must be written to an output.
  typename Constant<P::copies_v>;
  problem.q(i, i, i, vector);
  problem.scale(i, i, i, one);
  problem.bias(i, i, i, one);
  problem.prefetch_k(i, i, i, inside);  // These may precede wait_for_inputs().
  problem.prefetch_v(i, i, i, inside);
};

template <typename P>
concept DecodeAttentionProblem = FewQueriesProblem<P, P::vector_width> &&
    requires(const P& problem, typename P::index_t i, float (&vector)[P::vector_width],
             bool inside) {
  typename Constant<P::group_threads>;  // The threads that share a dot product.
  typename Constant<P::value_steps>;    // The vectors of v in a thread, for each key.
  typename Constant<P::unrolled_keys>;  // The keys that a group has in flight.
  typename Constant<P::fresh_slots>;    // How many of its first ones must wait for the inputs.
  typename Constant<P::prefetches>;     // Whether the next keys go to the L2 cache meanwhile.
  typename Constant<P::groups>;         // In a block, for each query.
  typename Constant<P::shared_rows>;    // The consecutive queries that have the same k and v.
  problem.k(i, i, i, inside).at;        // A Vector of floats or halves; zeros unless `inside`.
  problem.v(i, i, i, inside).at;
  requires !P::copies_k || requires { problem.copy_k(i, i, i, vector, inside); };
  requires !P::copies_v || requires { problem.copy_v(i, i, i, vector, inside); };
};

/// All rows of a block have the same k and v, which are halves. An address is that of 8 columns, and
/// clears `inside` where there are none.
template <typename P>
concept StreamAttentionProblem = FewQueriesProblem<P, 8> &&
    requires(const P& problem, typename P::index_t i, bool inside) {
  typename Constant<P::stages>;              // The tiles that a warp has in flight.
  { problem.settled_keys() } -> IndexOf<P>;  // The first so many need not wait for the inputs.
  { problem.keeps_k(i, i, inside) } -> SameAs<bool>;  // If not, the key is zeros.
  { problem.keeps_v(i, i, inside) } -> SameAs<bool>;
  { problem.k_address(i, i, i, inside) } -> SameAs<const typename P::Element*>;
  { problem.v_address(i, i, i, inside) } -> SameAs<const typename P::Element*>;
  requires !P::copies_k || requires { *problem.k_copy(i, i, i, inside); };
  requires !P::copies_v || requires { *problem.v_copy(i, i, i, inside); };
};

/// q, k and v, each in the form that its Source names. An address clears `inside` in padding, and
/// values are zeros unless `inside`.
template <typename P, typename Element>
concept HasFlashOperands = requires(const P& problem, typename P::index_t i,
                                    float (&vector)[16 / sizeof(Element)], bool inside) {
  requires (P::q_source == Source::copied ? requires { problem.q(i, i, i, inside); }
                                          : requires { problem.q(i, i, i, vector, inside); });
  requires (P::k_source == Source::copied ? requires { problem.k(i, i, i, inside); }
                                          : requires { problem.k(i, i, i, vector, inside); });
  requires (P::v_source == Source::copied ? requires { problem.v(i, i, i, inside); }
                                          : requires { problem.v(i, i, i, vector, inside); });
};

/// Whether the bias is constant on the rectangle (batch, first query, last query, first key, last
/// key), apart from what it loads for each key.
template <typename P>
concept HasUniformityTest = requires(const P& problem, typename P::index_t i) {
  { problem.is_uniform(i, i, i, i, i) } -> SameAs<bool>;
};

template <typename P, typename Element>
concept FlashAttentionProblem = AttentionProblem<P, 4> && HasFlashOperands<P, Element> &&
    (P::bias_kind != Bias::by_position || HasUniformityTest<P>) &&
    requires(const P& problem, typename P::index_t i, float (&scales)[4],
             float (&biases)[P::bias_kind == Bias::by_key ? 1 : 4]) {
  typename Constant<P::head_dim>;             // `key_columns`, padded for the MMA.
  typename Constant<P::value_dim>;            // The columns of v in one block, padded.
  typename Constant<P::row_tiles>;            // A warp has this many times 16 queries.
  typename Constant<P::query_warps>;          // The warps that divide a block's queries.
  typename Constant<P::kv_splits>;            // The sets of such warps, which divide the keys.
  typename Constant<P::tile_keys>;
  typename Constant<P::stages>;               // 1, or 2 for double buffering.
  typename Constant<P::interleaves_batches>;  // Whether consecutive blocks differ in their batch.

  typename Constant<P::bias_window>;          // The keys whose biases shared memory holds.
  typename Constant<P::bias_loads>;           // Whether the bias reads memory.
  typename Constant<P::scale_varies_by_key>;
  typename Constant<P::scale_masks>;          // Whether a scale may be 0, which hides the score.
  typename Constant<P::skips_masked_tiles>;   // Whether testing for them is worth its cost.
  problem.scale(i, i, i, scales);
  problem.bias(i, i, i, biases);
};

/// q, k and v are halves or TF32, given by address. Their rows are a fixed pitch apart.
template <typename P>
concept PipelinedAttentionProblem = AttentionProblem<P, 8> &&
    (P::bias_kind != Bias::by_position || HasUniformityTest<P>) &&
    requires(const P& problem, typename P::index_t i, bool inside, float (&scales)[4],
             float (&one)[1], float (&fragment)[P::bias_keys / 2], float (&scores)[P::tile_keys / 2],
             float (&output)[P::value_columns / 2], unsigned (&weights)[4],
             unsigned long long descriptor) {
  typename Constant<P::consumer_groups>;     // Warpgroups: `query_groups` of 64 queries,
  typename Constant<P::query_groups>;        // times `kv_splits`.
  typename Constant<P::kv_splits>;
  typename Constant<P::takes_turns>;         // Whether they start their products in ping-pong order.
  typename Constant<P::consumer_registers>;  // For setmaxnreg, which 0 turns off.
  typename Constant<P::producer_registers>;
  typename Constant<P::interleaves_batches>;

  typename Constant<P::tile_keys>;           // Of one warpgroup.
  typename Constant<P::stage_keys>;          // Of all the splits.
  typename Constant<P::has_one_tile>;        // Whether there are never more keys than that.
  typename Constant<P::has_whole_tiles>;
  typename Constant<P::fewest_last_keys>;    // In the last tile.
  typename Constant<P::reuses_maxima>;       // Whether later tiles first try to keep the row maxima.
  typename P::KeyType;                       // Of q and k, for mma_sync().

  typename Constant<P::stages>;              // Of k, and of v.
  typename Constant<P::query_stages>;
  typename Constant<P::key_bytes>;           // Of an element of q or k: 2, or 1 for FP8.
  typename Constant<P::key_row_bytes>;       // Of the swizzle of q and k.
  typename Constant<P::value_row_bytes>;     // In TF32, of a whole row.
  typename Constant<P::exchange_offset>;     // In bytes, as are the next three.
  typename Constant<P::partials_offset>;
  typename Constant<P::schedule_offset>;
  typename Constant<P::barrier_offset>;

  { problem.v(i, i, i, inside) } -> SameAs<const typename P::Element*>;  // Likewise q and k.
  P::q_pitch + P::k_pitch + P::v_pitch;
  problem.q_map(), problem.k_map(), problem.v_map();
  problem.map_origin;  // Where those maps start.

  // wgmmas. The first overwrites the scores if it is given <false>.
  P::multiply_keys(scores, descriptor, descriptor);
  P::multiply_values(output, weights, descriptor);

  problem.scale(i, i, i, scales);
  problem.bias(i, i, i, one);
  // A thread's part of (batch, 16 queries, `bias_keys` keys), as wgmma has its accumulators.
  problem.bias_fragment(i, i, i, fragment);
  requires !P::scale_varies_by_key || requires { problem.scale_fragment(i, i, i, fragment); };
  // Unless this is 0, TMA loads a StagedBias for each score from staged_bias(), as it loads q. The
  // fragment holds those when bias_fragment() is called.
  typename Constant<P::bias_stages>;
  typename Constant<P::staged_bias_bytes>;
  requires P::bias_stages == 0 || requires {
    { problem.staged_bias(i, i, i, inside) } -> SameAs<const typename P::StagedBias*>;
    typename Constant<P::bias_pitch>;
    problem.bias_map();
  };
};

// clang-format on
