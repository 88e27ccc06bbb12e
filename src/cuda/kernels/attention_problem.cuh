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

template <typename P>
concept DecodeAttentionProblem = AttentionProblem<P, 1> &&
    requires(const P& problem, typename P::index_t i, float (&vector)[P::vector_width],
             float (&one)[1], bool inside) {
  typename Constant<P::vector_width>;   // The adjacent columns that a thread loads.
  typename Constant<P::group_threads>;  // The threads that share a dot product.
  typename Constant<P::value_steps>;    // The vectors of v in a thread, for each key.
  typename Constant<P::unrolled_keys>;  // The keys that a group has in flight.
  typename Constant<P::groups>;         // In a block, for each query.
  typename Constant<P::block_rows>;     // The queries of a block.
  typename Constant<P::kv_splits>;      // The blocks that divide a query's keys.
  typename Constant<P::is_clustered>;   // Whether those form a cluster, or need a second kernel.
  problem.q(i, i, i, vector);
  problem.k(i, i, i, vector);
  problem.v(i, i, i, vector);
  problem.scale(i, i, i, one);
  problem.bias(i, i, i, one);
  problem.prefetch_k(i, i, i, inside);  // These may precede wait_for_inputs().
  problem.prefetch_v(i, i, i, inside);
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

// clang-format on
