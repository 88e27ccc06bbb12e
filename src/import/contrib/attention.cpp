// ONNX Runtime's attention operators, over ONNX's own.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "import/contrib/caches.h"
#include "import/contrib/options.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/attention.h"
#include "import/ops/quantization.h"

namespace quench::importer {
namespace {

struct Attended {
  Value result;  ///< [batch, time, heads * depth]
  Value scores;  ///< With the bias, before the softmax.
};

/// The operands' heads are split.
Attended attend(const OnnxNode& node, Value q, Value k, Value v, Value bias) {
  std::vector<Setting> settings = {{"softcap", node.real("softcap", 0)},
                                   {"qk_matmul_output_mode", 2}};
  if (node.real("scale", 0) != 0) settings.emplace_back("scale", node.real("scale"));
  const Shape scores = {q->shape[0], q->shape[1], q->shape[2], k->shape[2]};
  const Item mask = bias == nullptr ? Item() : Item(broadcast_to(bias, scores));
  const Items y = node.call("Attention", {q, k, v, mask}, settings);
  return {merge_heads(y[0].tensor), y[3].tensor};
}

/// Whether a query may see a key, by a mask of 0 and 1, or by lengths, or by ends and then starts.
Value unpadded(Value mask, const Expr& batch, const Expr& keys) {
  if (mask->rank() == 2) return unsqueeze(unsqueeze(less(0, mask), 1), 1);
  if (mask->rank() == 3) return unsqueeze(less(0, mask), 1);
  const bool has_starts = mask->size() == batch * 2;
  const Value bounds = with_shape(mask, {batch * (has_starts ? 2 : 1)}, "the mask");
  const Value key = count_up(*mask->graph, keys, mask->dtype);
  const auto bound = [&](const Expr& first) { return along(slice(bounds, 0, first, batch), 0, 4); };
  return has_starts ? both(less_equal(bound(batch), key), less(key, bound(0)))
                    : less(key, bound(0));
}

/// What Attention and MultiHeadAttention add to the scores, or null. Input `mask` is the padding,
/// `given` may be a bias, and `past` keys precede the first query.
Value score_bias(const OnnxNode& node, int mask, const Item& given, Value q, const Expr& past,
                 const Expr& keys) {
  Graph& graph = node.graph();
  const bool is_causal = node.flag("unidirectional");
  if (!node.has_input(mask) && given.is_nothing() && !is_causal) return nullptr;
  const Value zero = scalar(graph, DType::f32, 0.0);
  Value bias = given.is_nothing() ? zero : cast(given.as_tensor(), DType::f32);
  if (node.has_input(mask)) {
    bias = add(bias, select(unpadded(node.input(mask), q->shape[0], keys), zero,
                            node.real("mask_filter_value", -10000)));
  }
  if (!is_causal) return bias;
  const Value query = add(along(count_up(graph, q->shape[2]), 0, 2), size_value(graph, past));
  return select(less_equal(count_up(graph, keys), query), bias, -infinity);
}

/// `all` is the projection, without its bias. Input `cache` and the present stack the keys and the
/// values.
Outputs attend_to_projection(const OnnxNode& node, Value all, int mask, int cache,
                             const Item& bias) {
  const int64_t heads = node.integer("num_heads");
  if (node.has_input(2)) all = add(all, with_shape(node.input(2), {all->shape[2]}, "the bias"));
  const Shape widths = node.has("qkv_hidden_sizes")
                           ? to_shape(node.integers("qkv_hidden_sizes", 3, 0))
                           : Shape(3, floor_div(all->shape[2], 3));
  const std::vector<Value> parts = split(all, 2, widths);
  const Value q = split_heads(parts[0], heads);
  Value k = split_heads(parts[1], heads);
  Value v = split_heads(parts[2], heads);
  Expr earlier = 0;
  if (node.has_input(cache)) {
    earlier = node.input_of_rank(cache, 5)->shape[3];
    const Value past =
        with_shape(node.input(cache), {2, k->shape[0], heads, earlier, k->shape[3]}, "the past");
    k = concat({pick(past, 0, 0), k}, 2);
    v = concat({pick(past, 0, 1), v}, 2);
  }
  const Value y =
      attend(node, q, k, v, score_bias(node, mask, bias, q, earlier, k->shape[2])).result;
  return node.has_output(1) ? Outputs{y, stack({k, v}, 0)} : y;
}

Outputs projected_attention(const OnnxNode& node) {
  refuse_extras(node, 6, {"do_rotary", "past_present_share_buffer"});
  const Value all = matmul(node.input_of_rank(0, 3), node.input_of_rank(1, 2));
  return attend_to_projection(node, all, 3, 4, node.optional_item(5));
}

/// Only its projection is quantized.
Outputs quantized_attention(const OnnxNode& node) {
  refuse_extras(node, 9, {"do_rotary", "past_present_share_buffer"});
  const Value sums = matmul_of_codes(codes_of(node, node.input_of_rank(0, 3), 6, -1),
                                     codes_of(node, node.input_of_rank(1, 2), 7, -1));
  const Value all = scaled_sums(sums, node.scalar_input(3), node.input(4));
  return attend_to_projection(node, cast(all, node.input(2)->dtype), 5, 8, {});
}

Outputs multi_head_attention(const OnnxNode& node) {
  refuse_extras(node, 8, {});
  const int64_t heads = node.integer("num_heads");
  // Packed operands are [batch, time, heads, 3 or 2, depth].
  const auto unpacked = [&](int i, int count, int part) {
    const Value packed = node.input_of_rank(i, 5);
    node.graph().require_equal(packed->shape[3], count, "the packed operands must all be there");
    return merge_axes(pick(packed, 3, part), 2, 4);
  };
  std::vector<Value> x;
  for (int i = 0; i < 3; ++i) {
    x.push_back(!node.has_input(1)            ? unpacked(0, 3, i)
                : i > 0 && !node.has_input(2) ? unpacked(1, 2, i - 1)
                                              : node.input(i, 3));
  }
  Expr start = 0;
  for (Value& operand : x) {
    // Keys and values whose heads are split come from a cache, and have their bias already.
    if (node.has_input(3) && operand->rank() == 3) {
      const Value bias = node.input_of_rank(3, 1);
      node.graph().require_at_least(bias->size(), start + operand->shape[2],
                                    "the bias must cover the queries, keys and values");
      operand = add(operand, slice(bias, 0, start, operand->shape[2]));
    }
    operand = split_heads(operand, heads);
    start = start + operand->shape[1] * operand->shape[3];
  }
  const Expr earlier = node.has_input(6) ? node.input_of_rank(6, 4)->shape[2] : 0;
  const Value k = node.has_input(6) ? concat({node.input(6), x[1]}, 2) : x[1];
  const Value v = node.has_input(6) ? concat({node.input_of_rank(7, 4), x[2]}, 2) : x[2];
  const Value bias = score_bias(node, 4, node.optional_item(5), x[0], earlier, k->shape[2]);
  const auto [y, scores] = attend(node, x[0], k, v, bias);
  return {y, k, v, scores};
}

/// T5's bucket for each distance up to `farthest`: one each at first, and then ever wider ones.
std::vector<float> distance_buckets(int64_t count, int64_t farthest) {
  constexpr int64_t longest_table = int64_t{1} << 20;
  const int64_t exact = count / 2;
  if (exact < 1 || farthest <= exact || farthest > longest_table) {
    fail("max_distance cannot be {}, with {} buckets in each direction", farthest, count);
  }
  const auto growth = [&](int64_t distance) {
    return std::log(static_cast<float>(distance) / static_cast<float>(exact));
  };
  std::vector<float> buckets;
  for (int64_t distance = 0; distance <= farthest; ++distance) {
    int64_t bucket = distance;
    if (distance > exact) {
      const float wide = growth(distance) / growth(farthest) * static_cast<float>(count - exact);
      bucket = std::min(exact + static_cast<int64_t>(wide), count - 1);
    }
    buckets.push_back(static_cast<float>(bucket));
  }
  return buckets;
}

/// The table is declared as [buckets, heads], but its elements are those of the transpose.
Value relative_position_bias(const OnnxNode& node) {
  const Shape& declared = node.input_of_rank(0, 2)->shape;
  if (!declared[0].is_constant()) fail("the number of buckets must be fixed");
  const bool has_two_sides = node.flag("is_bidirectional");
  const int64_t count = declared[0].constant() / (has_two_sides ? 2 : 1);
  const Value offset =
      sub(count_up(node.graph(), node.size(2)), along(count_up(node.graph(), node.size(1)), 0, 2));
  Value bucket =
      cast(look_up(distance_buckets(count, node.integer("max_distance")), abs(offset)), DType::i32);
  if (has_two_sides) bucket = select(less(0, offset), add(bucket, count), bucket);
  return take(reshape(node.input(0), {1, declared[1], declared[0]}), 2, bucket);
}

/// x is [batch, heads, time, depth]. The first of the two tables is input `cosines`.
Value rotated(const OnnxNode& node, Value x, int cosines, Value positions, bool interleaved) {
  const Expr pairs = node.input_of_rank(cosines, 2)->shape[1];
  int64_t depth = node.integer("rotary_embedding_dim", 0);
  if (depth == 0 && pairs.is_constant()) depth = 2 * pairs.constant();
  return node
      .call("RotaryEmbedding", {x, node.item(cosines), node.item(cosines + 1), positions},
            {{"interleaved", interleaved}, {"rotary_embedding_dim", depth}})[0]
      .tensor;
}

/// Input 0 of a rotary embedding, with its heads split.
Value rotary_operand(const OnnxNode& node) {
  refuse_extras(node, 4, {"is_packed_batching"});
  const Value given = node.input(0, 3);
  int64_t heads = node.integer("num_heads", 0);
  if (heads == 0 && given->rank() == 3) {
    const Expr implied = floor_div(given->shape[2], max(node.input_of_rank(2, 2)->shape[1] * 2, 1));
    if (!implied.is_constant()) fail("with a dynamic width, the node needs num_heads");
    heads = implied.constant();
  }
  return split_heads(given, heads);
}

Value contrib_rotary_embedding(const OnnxNode& node) {
  const Value x = rotary_operand(node);
  Value positions = cast(node.input(1), DType::i64);
  if (positions->rank() < 2) {
    const Value first = cast(node.scalar_input(1), DType::i64);
    positions = unsqueeze(add(count_up(node.graph(), x->shape[2]), first), 0);
  }
  const Value y = rotated(node, x, 2, positions, node.flag("interleaved"));
  return node.input(0)->rank() == 3 ? merge_heads(y) : y;
}

/// Which of a token's three positions (time, row and column) turns each pair.
Value position_of_pairs(const OnnxNode& node, const Expr& pairs) {
  const Dims counts = node.integers("mrope_section", 3, 0);
  if (std::ranges::any_of(counts, [](int64_t n) { return n < 0 || n > INT32_MAX / 3; })) {
    fail("mrope_section must hold numbers of pairs");
  }
  node.graph().require_equal(counts[0] + counts[1] + counts[2], pairs,
                             "mrope_section must add up to the number of pairs");
  const int64_t layout = node.integer("mrope_layout", 0);
  if (layout != 0 && layout != 1) fail("mrope_layout must be 0 or 1, but it is {}", layout);
  const Value pair = count_up(node.graph(), pairs);
  if (layout == 0) {
    return add(cast(less_equal(counts[0], pair), DType::i64),
               cast(less_equal(counts[0] + counts[1], pair), DType::i64));
  }
  const Value turn = tabulate(node.graph(), {pairs}, mod(Expr::variable(0, pairs), 3));
  const Value has_run_out =
      select(equal(turn, 1), less_equal(3 * counts[1], pair), less_equal(3 * counts[2], pair));
  return select(has_run_out, 0, turn);
}

Value multimodal_rotary_embedding(const OnnxNode& node) {
  const Value x = rotary_operand(node);
  const Shape& tables = node.input_of_rank(2, 2)->shape;
  if (!tables[1].is_constant()) fail("the width of the tables must be fixed");
  const Value given = with_shape(node.input(1), {3, x->shape[0], x->shape[2]}, "the positions");
  const auto [positions, is_valid] =
      checked_between(node.flow(), given, 0, tables[0] - 1, "position");
  const Value source = position_of_pairs(node, tables[1]);
  const auto for_pairs = [&](Value three) { return take(move_axis(three, 0, 2), 2, source); };
  const auto angles = [&](int i) {
    const Value table = with_shape(node.input(i), tables, "a table");
    const Value rows = merge_axes(for_pairs(positions), 0, 2);
    const Value found = split_axis(take_along(table, 0, rows), 0, {x->shape[0], x->shape[2]});
    return zero_unless(is_valid != nullptr ? for_pairs(is_valid) : nullptr,
                       mul(found, node.real("scale", 1)));
  };
  const Value y = node.call("RotaryEmbedding", {x, angles(2), angles(3)},
                            {{"interleaved", node.flag("interleaved")},
                             {"rotary_embedding_dim", 2 * tables[1].constant()}})[0]
                      .tensor;
  return node.input(0)->rank() == 3 ? merge_heads(y) : y;
}

/// The queries, keys and values, with their heads split. Inputs 14 and 15 normalize the first two.
std::vector<Value> grouped_operands(const OnnxNode& node) {
  const int64_t heads = node.integer("num_heads");
  const int64_t key_heads = node.integer("kv_num_heads");
  if (heads < 1 || key_heads < 1 || heads > INT32_MAX || key_heads > heads) {
    fail("there cannot be {} heads and {} key heads", heads, key_heads);
  }
  std::vector<Value> x;
  if (node.has_input(1)) {
    x = {split_heads(node.input(0), heads), split_heads(node.input(1), key_heads),
         split_heads(node.input(2), key_heads)};
  } else {
    x = split(split_heads(node.input(0), heads + 2 * key_heads), 1, {heads, key_heads, key_heads});
  }
  for (const int i : {0, 1}) {
    if (!node.has_input(14 + i)) continue;
    const double epsilon =
        node.real(i == 0 ? "q_norm_epsilon" : "k_norm_epsilon", node.real("qk_norm_epsilon", 1e-6));
    x[i] =
        node.call("RMSNormalization", {x[i], node.item(14 + i)}, {{"epsilon", epsilon}})[0].tensor;
  }
  return x;
}

/// A sink takes a share of each softmax and gives nothing. So it is one more key and value, both
/// zero, whose bias is its score.
Value attend_with_sinks(const OnnxNode& node, Value q, Value k, Value v, Value bias) {
  Graph& graph = node.graph();
  if (!node.has_input(11) && node.integer("smooth_softmax", 0) <= 0) {
    return attend(node, q, k, v, bias).result;
  }
  const Value sinks =
      node.has_input(11)
          ? along(with_shape(cast(node.input(11), DType::f32), {q->shape[1]}, "the sinks"), 1, 4)
          : scalar(graph, DType::f32, 0.0);
  const Expr keys = k->shape[2];
  const Value is_key = less(count_up(graph, keys + 1), size_value(graph, keys));
  const auto longer = [](Value x) { return pad(x, Shape(4), {0, 0, 1, 0}); };
  const Value all = select(is_key, pad(bias, Shape(4), {0, 0, 0, 1}), sinks);
  return attend(node, q, longer(k), longer(v), all).result;
}

/// Each row of the batch has a length of its own, so the cache may be longer than what it holds.
Outputs group_query_attention(const OnnxNode& node) {
  refuse_extras(node, 16, {"qk_output"});
  for (const int cache_scale : {12, 13}) refuse_input(node, cache_scale);
  std::vector<Value> x = grouped_operands(node);
  const CacheStep step = cache_step(node, x[0], x[1], x[2]);
  if (node.flag("do_rotary")) {
    const Value positions = node.has_input(9) ? node.input(9) : step.places;
    for (int i = 0; i < (step.appends ? 2 : 1); ++i)
      x[i] = rotated(node, x[i], 7, positions, node.flag("rotary_interleaved"));
  }
  const Cache cache = cache_after(node, step, x[1], x[2]);

  const Value query = unsqueeze(unsqueeze(step.places, 1), 3);
  Value sees = cache.is_filled;
  if (node.flag("causal", true)) sees = both(sees, less_equal(cache.places, query));
  if (const int64_t window = node.integer("local_window_size", -1); window >= 0) {
    sees = both(sees, less(sub(query, window), cache.places));
  }
  Value bias = scalar(node.graph(), DType::f32, 0.0);
  if (node.has_input(10)) {
    bias = cast(node.input_of_rank(10, 4), DType::f32);
    bias = pad(bias, Shape(4), {0, 0, 0, step.length - bias->shape[3]});
  }
  return {attend_with_sinks(node, x[0], cache.keys, cache.values, select(sees, bias, -infinity)),
          cache.present[0], cache.present[1]};
}

}  // namespace

Operators contrib_attention_operators() {
  return {
      {"Attention", projected_attention, Types::as_given, microsoft},
      {"GroupQueryAttention", group_query_attention, Types::as_given, microsoft},
      {"MRotaryEmbedding", multimodal_rotary_embedding, Types::widened, microsoft},
      {"MultiHeadAttention", multi_head_attention, Types::as_given, microsoft},
      {"QAttention", quantized_attention, Types::as_given, microsoft},
      {"RelativePositionBias", relative_position_bias, Types::as_given, microsoft},
      {"RotaryEmbedding", contrib_rotary_embedding, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
