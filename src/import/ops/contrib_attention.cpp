// ONNX Runtime's attention operators, over ONNX's own.

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/operators.h"
#include "import/ops/attention.h"
#include "import/ops/indexing.h"
#include "import/ops/quantization.h"

namespace quench::importer {
namespace {

/// For the options and later inputs that would change the result, and are not written.
void refuse_extras(const OnnxNode& node, int inputs,
                   std::initializer_list<std::string_view> flags) {
  constexpr std::string_view remedy = "is not supported. Export the model without it";
  for (int i = inputs; i < std::ssize(node.items()); ++i) {
    if (node.has_input(i)) fail("input {} {}", i, remedy);
  }
  for (const std::string_view flag : flags) {
    if (node.integer(flag, 0) > 0) fail("{} {}", flag, remedy);
  }
}

/// Gives [batch, time, heads * depth]. The operands' heads are split.
Value attend(const OnnxNode& node, Value q, Value k, Value v, Value bias) {
  std::vector<Setting> settings = {{"softcap", node.real("softcap", 0)}};
  if (node.real("scale", 0) != 0) settings.emplace_back("scale", node.real("scale"));
  const Shape scores = {q->shape[0], q->shape[1], q->shape[2], k->shape[2]};
  const Item mask = bias == nullptr ? Item() : Item(broadcast_to(bias, scores));
  return merge_heads(node.call("Attention", {q, k, v, mask}, settings)[0].tensor);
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
  const Value y = attend(node, q, k, v, score_bias(node, mask, bias, q, earlier, k->shape[2]));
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
  return {attend(node, x[0], k, v, bias), k, v};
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

Value contrib_rotary_embedding(const OnnxNode& node) {
  refuse_extras(node, 4, {"is_packed_batching"});
  const Value given = node.input(0, 3);
  int64_t heads = node.integer("num_heads", 0);
  if (heads == 0 && given->rank() == 3) {
    const Expr implied = floor_div(given->shape[2], max(node.input_of_rank(2, 2)->shape[1] * 2, 1));
    if (!implied.is_constant()) fail("with a dynamic width, the node needs num_heads");
    heads = implied.constant();
  }
  const Value x = split_heads(given, heads);
  Value positions = cast(node.input(1), DType::i64);
  if (positions->rank() < 2) {
    const Value first = cast(node.scalar_input(1), DType::i64);
    positions = unsqueeze(add(count_up(node.graph(), x->shape[2]), first), 0);
  }
  const Value y = rotated(node, x, 2, positions, node.flag("interleaved"));
  return given->rank() == 3 ? merge_heads(y) : y;
}

/// Input `past`, with zeros after it up to `length` tokens.
Value lengthened_past(const OnnxNode& node, int past, Shape shape, const Expr& length) {
  shape[2] = node.input_of_rank(past, 4)->shape[2];
  const Value old = with_shape(node.input(past), shape, "the past");
  return pad(old, Shape(4), {0, 0, length - shape[2], 0});
}

/// A cache of `length` tokens: each row's first `earlier` of input `past`, then the new ones, then
/// zeros.
Value updated_cache(const OnnxNode& node, int past, Value fresh, Value earlier,
                    const Expr& length) {
  Graph& graph = node.graph();
  const Shape shape = {fresh->shape[0], fresh->shape[1], length, fresh->shape[3]};
  const Value step = sub(along(count_up(graph, length), 2, 4), along(earlier, 0, 4));
  const Value added = select(less(step, size_value(graph, fresh->shape[2])),
                             take_along(fresh, 2, broadcast_to(step, shape)), 0);
  if (!node.has_input(past)) return added;
  return select(less(step, 0), lengthened_past(node, past, shape, length), added);
}

/// Each row of the batch has a length of its own, so the cache may be longer than what it holds.
Outputs group_query_attention(const OnnxNode& node) {
  refuse_extras(node, 11, {"smooth_softmax", "qk_output", "sliding_window_cache"});
  Graph& graph = node.graph();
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
  const Expr batch = x[0]->shape[0];
  const Expr tokens = x[0]->shape[2];
  const Expr held = node.has_input(3) ? node.input_of_rank(3, 4)->shape[2] : 0;
  if (node.has_input(4)) {
    graph.require_equal(node.input_of_rank(4, 4)->shape[2], held,
                        "the past keys and values must be equally long");
  }
  const Expr length = max(node.size(6), held);
  const Value given = add(reshape(cast(node.input(5), DType::i64), {batch}), 1);
  const auto [totals, is_valid] =
      checked_between(node.flow(), given, 0, min(length, held + tokens), "sequence length");
  // A prompt may be padded at its end, and has no past.
  const Value earlier = maximum(sub(totals, size_value(graph, tokens)), 0);
  const Value places = add(unsqueeze(earlier, 1), count_up(graph, tokens));

  if (node.flag("do_rotary")) {
    const Value positions = node.has_input(9) ? node.input(9) : places;
    for (const int i : {0, 1})
      x[i] = rotated(node, x[i], 7, positions, node.flag("rotary_interleaved"));
  }
  const Value query = reshape(places, {batch, 1, tokens, 1});
  const bool is_shared = node.shares_caches() && node.has_input(3) && node.has_input(4);
  if (is_shared) graph.require_at_least(length, tokens, "the new tokens must fit in the cache");
  const Positions written = {query, is_valid != nullptr ? along(is_valid, 0, 4) : nullptr};
  const auto present = [&](int past, Value fresh) {
    if (!is_shared) return updated_cache(node, past, fresh, earlier, length);
    return put_along(lengthened_past(node, past, fresh->shape, length), 2, written, fresh);
  };
  const Value k = present(3, x[1]);
  const Value v = present(4, x[2]);

  const Value key = count_up(graph, length);
  // What follows a row's tokens may be anything, and a weight of 0 does not stop a NaN.
  const Value values = is_shared ? select(less(along(key, 2, 4), along(totals, 0, 4)), v, 0) : v;
  Value sees = less(key, along(totals, 0, 4));
  if (node.flag("causal", true)) sees = both(sees, less_equal(key, query));
  if (const int64_t window = node.integer("local_window_size", -1); window >= 0) {
    sees = both(sees, less(sub(query, window), key));
  }
  Value bias = scalar(graph, DType::f32, 0.0);
  if (node.has_input(10)) {
    bias = cast(node.input_of_rank(10, 4), DType::f32);
    bias = pad(bias, Shape(4), {0, 0, 0, length - bias->shape[3]});
  }
  return {attend(node, x[0], k, values, select(sees, bias, -infinity)), k, v};
}

}  // namespace

Operators contrib_attention_operators() {
  return {
      {"Attention", projected_attention, Types::as_given, microsoft},
      {"GroupQueryAttention", group_query_attention, Types::as_given, microsoft},
      {"MultiHeadAttention", multi_head_attention, Types::as_given, microsoft},
      {"QAttention", quantized_attention, Types::as_given, microsoft},
      {"RotaryEmbedding", contrib_rotary_embedding, Types::as_given, microsoft},
  };
}

}  // namespace quench::importer
