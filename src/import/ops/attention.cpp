#include "import/ops/attention.h"

#include "base/error.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/loops.h"
#include "import/operators.h"

namespace quench::importer {

Value split_heads(Value x, int64_t heads) {
  if (x->rank() == 4) return x;
  if (x->rank() != 3) fail("the inputs must have 3 or 4 axes, but one has {}", x->rank());
  if (heads < 1) fail("the number of heads must be positive, but it is {}", heads);
  return move_axis(split_axis(x, 2, {heads, floor_div(x->shape[2], heads)}), 2, 1);
}

Value merge_heads(Value x) { return merge_axes(move_axis(x, 1, 2), 2, 4); }

namespace {

/// Consecutive heads of the queries share a head of the keys and values.
Value repeat_heads(Value x, const Expr& heads) {
  const Expr sharing = floor_div(heads, max(x->shape[1], 1));
  x->graph->require_equal(sharing * x->shape[1], heads,
                          "the query heads must be a multiple of the key heads");
  Shape shape = x->shape;
  shape[1] = heads;
  Index index = variables_over(shape);
  index[1] = floor_div(index[1], max(sharing, 1));
  return reindex(x, shape, index);
}

/// What is added to the scores: -infinity where a query may not see a key.
Value attention_bias(const OnnxNode& node, const Expr& queries, const Expr& keys, DType dtype) {
  Graph& graph = node.graph();
  Value bias = scalar(graph, dtype, 0.0);
  const auto allow = [&](Value allowed) { bias = select(allowed, bias, -infinity); };
  if (node.has_input(3)) {
    const Value mask = node.input(3, 1);
    const bool is_boolean = mask->dtype == DType::boolean;
    Shape missing(mask->rank());
    missing.back() = at_least(graph, keys - mask->shape.back(), 0);
    if (graph.assume_equal(keys, mask->shape.back())) missing.back() = 0;
    const Value padded = pad(mask, Shape(mask->rank()), missing, is_boolean ? 0 : -infinity);
    bias = is_boolean ? select(padded, bias, -infinity) : cast(padded, dtype);
  }
  const Value key = count_up(graph, keys);
  Value earlier = size_value(graph, node.has_input(4) ? node.input(4)->shape[2] : 0);
  if (node.has_input(6)) {
    const Value length =
        along(checked_between(node.flow(), node.input(6), 0, keys, "length").value, 0, 4);
    allow(less(key, length));
    earlier = sub(length, size_value(graph, queries));
  }
  const Value query = add(along(count_up(graph, queries), 0, 2), earlier);
  const int64_t left = node.integer("left_window_size", -1);
  const int64_t right = node.flag("is_causal") ? 0 : node.integer("right_window_size", -1);
  if (left >= 0) allow(less_equal(sub(query, left), key));
  if (right >= 0) allow(less_equal(key, add(query, right)));
  return bias;
}

/// A weight of 0 does not stop a NaN, and padding may hold anything. So where the mask is the same
/// for all queries, the values that it hides become zeros.
Value without_padding(const OnnxNode& node, Value values) {
  const Expr& keys = values->shape[2];
  if (node.has_input(6)) {
    const Value key = along(count_up(node.graph(), keys, node.input(6)->dtype), 2, 4);
    values = select(less(key, along(node.input(6), 0, 4)), values, 0);
  }
  if (!node.has_input(3)) return values;
  const Value given = node.input(3, 1);
  if (given->rank() > 4) return values;
  const Value mask = reshape(given, joined({Shape(4 - given->rank(), 1), given->shape}));
  const std::vector<bool> varies = varying_axes(mask);
  if (varies[1] || varies[2] || !provably_less(0, mask->shape[1] * mask->shape[2])) return values;
  const Value row = narrow(mask, {true, false, false, true});
  const Value shows = row->dtype == DType::boolean ? row : inverted(equal(row, -infinity));
  const Expr missing = at_least(node.graph(), keys - row->shape[3], 0);
  return select(move_axis(pad(shows, Shape(4), {0, 0, 0, missing}), 3, 2), values, 0);
}

/// The result, and the scores at the stage that the node asks for.
std::pair<Value, Value> attention_in_steps(const OnnxNode& node, Value q, Value k, Value v,
                                           Value scale, Value bias) {
  Value scores = mul(matmul_transposed(widen(q), widen(k)), scale);
  std::vector<Value> stages = {scores};
  if (const double cap = node.real("softcap", 0); cap > 0)
    scores = mul(tanh(div(scores, cap)), cap);
  stages.push_back(scores);
  bias = broadcast_to(bias, scores->shape);
  stages.push_back(select(equal(bias, -infinity), bias, add(scores, bias)));
  const Value sees_nothing = equal(reduce(ReduceOp::max, bias, {3}, true), -infinity);
  stages.push_back(select(sees_nothing, 0, softmax(stages.back(), 3)));
  const int64_t stage = node.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages)) fail("there is no qk_matmul_output_mode {}", stage);
  return {matmul(cast(stages.back(), v->dtype), v), cast(stages[stage], q->dtype)};
}

Value scale_of(const OnnxNode& node, Value q, DType dtype) {
  return node.has("scale") ? scalar(node.graph(), dtype, node.real("scale"))
                           : div(1, sqrt(size_value(node.graph(), q->shape[3], dtype)));
}

Outputs attention_node(const OnnxNode& node) {
  const Value q = split_heads(node.input(0), node.integer("q_num_heads", 0));
  Value keys = split_heads(node.input(1), node.integer("kv_num_heads", 0));
  Value values = split_heads(node.input(2), node.integer("kv_num_heads", 0));
  if (node.has_input(4)) keys = concat({node.input_of_rank(4, 4), keys}, 2);
  if (node.has_input(5)) values = concat({node.input_of_rank(5, 4), values}, 2);
  const Value k = repeat_heads(keys, q->shape[1]);
  const Value v = repeat_heads(without_padding(node, values), q->shape[1]);

  const DType dtype = widen(q)->dtype;
  const Value scale = scale_of(node, q, dtype);
  const Value bias = attention_bias(node, q->shape[2], k->shape[2], dtype);
  const bool is_plain = dtype == DType::f32 && v->dtype == q->dtype && q->shape[3].is_constant() &&
                        v->shape[3].is_constant() && node.real("softcap", 0) <= 0;
  auto [y, scores] = attention_in_steps(node, q, k, v, scale, bias);
  y = is_plain ? attention(q, k, v, scale, bias) : cast(y, q->dtype);
  return {node.input(0)->rank() == 3 ? merge_heads(y) : y, keys, values, scores};
}

/// Attention whose scores and probabilities pass through subgraphs.
Value flex_attention(const OnnxNode& node) {
  const Value q = node.input_of_rank(0, 4);
  const Value k = repeat_heads(node.input_of_rank(1, 4), q->shape[1]);
  const Value v = repeat_heads(node.input_of_rank(2, 4), q->shape[1]);
  const DType dtype = node.dtype("softmax_precision", q->dtype);
  const auto modified = [&](std::string_view subgraph, Value x) {
    if (!node.has(subgraph)) return x;
    const Items results = node.run(node.subgraph(subgraph), {cast(x, dtype)});
    if (results.size() != 1) fail("{} must give one tensor", subgraph);
    return cast(with_shape(results[0].as_tensor(), x->shape, subgraph), x->dtype);
  };
  const Value scores = mul(matmul_transposed(q, k), scale_of(node, q, q->dtype));
  return matmul(modified("prob_mod", softmax(modified("score_mod", scores), 3)), v);
}

/// The state, [batch, heads, key depth, value depth], after the token at `time`.
Value linear_attention_step(const OnnxNode& node, Value state, Value k, Value v, const Expr& time) {
  const std::string rule = node.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const auto token = [&](int i) { return widen(pick(node.input_of_rank(i, 3), 1, time)); };
  const Value key = unsqueeze(pick(k, 2, time), 3);
  Value value = slice(v, 2, time, 1);
  if (rule.starts_with("gated")) {
    const Expr& heads = state->shape[1];
    state =
        mul(state, split_axis(exp(token(4)), 1, {heads, floor_div(token(4)->shape[1], heads), 1}));
  }
  if (rule.ends_with("delta")) {
    value = mul(unsqueeze(unsqueeze(token(5), 2), 3), sub(value, sum(mul(state, key), {2}, true)));
  }
  return add(state, mul(key, value));
}

Outputs linear_attention(const OnnxNode& node) {
  Graph& graph = node.graph();
  const int64_t key_heads = node.integer("kv_num_heads");
  const int64_t heads = node.flag("v_num_heads") ? node.integer("v_num_heads") : key_heads;
  const Value q = split_heads(widen(node.input(0)), node.integer("q_num_heads"));
  const Value v = split_heads(widen(node.input(2)), heads);
  const Value k = repeat_heads(split_heads(widen(node.input(1)), key_heads), heads);
  for (const int i : {1, 2, 4, 5}) {
    if (!node.has_input(i)) continue;
    const Value x = node.input(i, 3);
    graph.require_equal(x->shape[x->rank() - 2], q->shape[2],
                        "each input must have all the tokens");
  }
  const Shape state_shape = {q->shape[0], heads, q->shape[3], v->shape[3]};
  const Value first = node.has_input(3) ? with_shape(node.input(3), state_shape, "the state")
                                        : full(graph, node.input(0)->dtype, state_shape, 0.0);
  const auto step = [&](const Expr& time, const std::vector<Value>& state) {
    const Value next = linear_attention_step(node, state[0], k, v, time);
    return ControlFlow::Trip{{next}, {next}};
  };
  const ControlFlow::Trip steps = iterate(node.flow(), q->shape[2], {widen(first)}, step);
  const Value history = move_axis(steps.layers[0], 0, 2);
  const Expr readers = max(q->shape[1], heads);
  const Value read =
      sum(mul(unsqueeze(repeat_heads(q, readers), 4), repeat_heads(history, readers)), {3}, false);
  const Value y = node.real("scale", 0) != 0
                      ? mul(read, node.real("scale"))
                      : div(read, sqrt(size_value(graph, q->shape[3], q->dtype)));
  return {cast(merge_heads(y), node.input(0)->dtype), cast(steps.state[0], first->dtype),
          cast(move_axis(history, 2, 1), first->dtype)};
}

/// Each element is paired with another, and the pair is turned through an angle.
Value rotary_embedding(const OnnxNode& node) {
  const Value x = split_heads(node.input(0), node.integer("num_heads", 0));
  const int64_t limit = node.integer("rotary_embedding_dim", 0);
  const Expr depth = limit > 0 ? limit : x->shape[3];
  const Expr half = floor_div(depth, 2);
  const std::vector<Value> parts = split(x, 3, {half * 2, x->shape[3] - depth});
  const bool interleaved = node.flag("interleaved");
  const int member = interleaved ? 4 : 3;
  const Value pairs = split_axis(parts[0], 3, interleaved ? Shape{half, 2} : Shape{2, half});
  const auto per_pair = [&](int i) {
    Value table = node.input_of_rank(i, node.has_input(3) ? 2 : 3);
    if (node.has_input(3)) {
      const auto [positions, is_valid] = checked_between(node.flow(), node.input_of_rank(3, 2), 0,
                                                         table->shape[0] - 1, "position");
      table = zero_unless(is_valid, take(table, 0, positions));
    }
    return broadcast_to(unsqueeze(unsqueeze(table, 1), member), pairs->shape);
  };
  const Value signs = along(constant(node.graph(), Tensor::of_floats({2}, {-1, 1})), member, 5);
  const Value turned = add(mul(pairs, per_pair(1)),
                           mul(flip(pairs, member), mul(per_pair(2), cast(signs, x->dtype))));
  const Value y = concat({merge_axes(turned, 3, 5), parts[1]}, 3);
  return node.input(0)->rank() == 3 ? merge_heads(y) : y;
}

}  // namespace

Operators attention_operators() {
  return {
      {"Attention", attention_node},
      {"FlexAttention", flex_attention, Types::widened, "ai.onnx.preview"},
      {"LinearAttention", linear_attention},
      {"RotaryEmbedding", rotary_embedding, Types::widened},
  };
}

}  // namespace quench::importer
