#include <limits>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// Makes a bias for scores of this shape.
using Masking = std::function<Value(Graph&, const Shape&)>;

Value no_mask(Graph& graph, const Shape& scores) {
  return ir::full(graph, DType::f32, scores, 0.0);
}

Value mask_from(Value is_open, const Shape& scores, double closed) {
  const Value zero = ir::scalar(*is_open->graph, DType::f32, 0.0);
  return ir::broadcast_to(ir::select(is_open, zero, closed), scores);
}

/// Closes random keys of the first batch item, and every key of the others.
Masking padding(double closed) {
  return [=](Graph& graph, const Shape& scores) {
    const Value item = ir::iota(graph, {scores[0], 1, 1, 1}, Expr::variable(0, scores[0]));
    const Value kept = input(graph, DType::boolean, {scores[0], 1, 1, scores[3]});
    return mask_from(ir::apply(ScalarOp::bit_and, {kept, ir::equal(item, 0)}), scores, closed);
  };
}

/// Closes the last third of the keys.
Value late_padding(Graph& graph, const Shape& scores) {
  const Value key = ir::iota(graph, scores, variables_over(scores)[3]);
  return mask_from(ir::less(key, scores[3].constant() * 2 / 3), scores, -1e35);
}

/// A query sees the `window` keys before its own. The first sees none.
Masking causal(double closed, int64_t window = 1 << 20) {
  return [=](Graph& graph, const Shape& scores) {
    const Index at = variables_over(scores);
    const Value distance = ir::iota(graph, scores, at[2] - at[3]);
    return mask_from(
        ir::apply(ScalarOp::bit_and, {ir::less(0, distance), ir::less_equal(distance, window)}),
        scores, closed);
  };
}

Value causal_and_padded(Graph& graph, const Shape& scores) {
  const Value future = causal(-infinity)(graph, scores);
  return ir::add(future, padding(-infinity)(graph, scores));
}

/// As language models have it: the first item is padded on the left, and the second on the right.
/// With a finite mask, the first item's first queries attend to all keys alike.
Masking causal_within_padding(double closed) {
  return [=](Graph& graph, const Shape& scores) {
    const Shape tokens = {scores[0], 1, 1, scores[3]};
    const Index at = variables_over(scores);
    const Value position = ir::iota(graph, tokens, at[3] + at[0] * (scores[3] - 1 - 2 * at[3]));
    // Random signs would leave no tile level, so the loaded values only add to a known mask.
    const Value size = ir::apply(ScalarOp::abs, input(graph, DType::f32, tokens));
    const Value kept =
        ir::less(69.5, ir::add(ir::cast(position, DType::f32), ir::minimum(size, 0.25)));
    const Value is_past = ir::less_equal(0, ir::iota(graph, scores, at[2] - at[3]));
    return mask_from(ir::apply(ScalarOp::bit_and, {is_past, kept}), scores, closed);
  };
}

Value learned(Graph& graph, const Shape& scores) {
  return ir::broadcast_to(input(graph, DType::f32, {scores[1], scores[2], scores[3]}), scores);
}

Masking learned_under(const Masking& mask) {
  return [=](Graph& graph, const Shape& scores) {
    const Value learned = float_input(graph, DType::f16, {scores[2], scores[3]});
    return ir::add(learned, mask(graph, scores));
  };
}

struct Spec {
  std::string name;
  Precision precision = Precision::fp16;
  int64_t queries = 1;
  int64_t keys = 0;  ///< If 0, as many as queries, and dynamic.
  int64_t head_dim = 64;
  int64_t width = 64;
  Masking masking = no_mask;
  bool transposed_keys = false;
  bool scale_by_score = false;
  bool hides_nan = false;  ///< In the keys that the first query may not see.
};

DType storage_for(Precision precision) {
  if (precision == Precision::fp16) return DType::f16;
  return precision == Precision::bf16 ? DType::bf16 : DType::f32;
}

void attend(const Spec& spec, Value q, Value k, Value v) {
  Graph& graph = *q->graph;
  const Shape scores = {q->shape[0], q->shape[1], q->shape[2], k->shape[2]};
  const Value scale =
      input(graph, DType::f32, spec.scale_by_score ? scores : Shape{scores[0], 1, 1, 1});
  const Value bias = spec.masking(graph, scores);
  if (spec.hides_nan) {
    const Value by_key = ir::transpose(ir::slice(bias, 2, 0, 1), {0, 1, 3, 2});
    k = ir::select(ir::less(by_key, -1e30), std::numeric_limits<double>::quiet_NaN(), k);
  }
  const Value y = ir::attention(
      q, k, v,
      ir::broadcast_to(ir::mul(spec.scale_by_score ? scale : ir::add(scale, 1.5), 0.0625), scores),
      bias);
  output(ir::transpose(y, {0, 2, 1, 3}));
}

Value heads_of(Graph& graph, const Spec& spec, const Expr& tokens, int64_t columns,
               bool transposed = false) {
  const DType dtype = storage_for(spec.precision);
  if (transposed) return ir::transpose(input(graph, dtype, {2, 1, columns, tokens}), {0, 1, 3, 2});
  return ir::transpose(input(graph, dtype, {2, tokens, 1, columns}), {0, 2, 1, 3});
}

Sample sample_of(const Spec& spec) {
  return {spec.name,
          [=](Graph& graph) {
            const Expr queries = spec.keys > 0
                                     ? spec.queries
                                     : graph.add_symbol({1, 2 * spec.queries}, spec.queries);
            const Expr keys = spec.keys > 0 ? spec.keys : queries;
            const Value q = heads_of(graph, spec, queries, spec.head_dim);
            const Value k = heads_of(graph, spec, keys, spec.head_dim, spec.transposed_keys);
            attend(spec, q, k, heads_of(graph, spec, keys, spec.width));
          },
          spec.precision};
}

/// Later keys are so much larger that no tile's maxima serve the next.
Sample rising_sample(const Spec& spec) {
  return {
      spec.name,
      [=](Graph& graph) {
        const Value k = heads_of(graph, spec, spec.keys, spec.head_dim);
        const Value rise = ir::iota(graph, k->shape, floor_div(variables_over(k->shape)[2], 150));
        const Value factor = ir::cast(ir::add(ir::mul(rise, int64_t{24}), int64_t{1}), k->dtype);
        attend(spec, heads_of(graph, spec, spec.queries, spec.head_dim), ir::mul(k, factor),
               heads_of(graph, spec, spec.keys, spec.width));
      },
      spec.precision};
}

/// One token, after a cache that has time as its first axis.
Sample step_sample(const Spec& spec) {
  return {spec.name,
          [=](Graph& graph) {
            const Expr past = graph.add_symbol({0, 4096}, spec.keys);
            const auto cached = [&] {
              const Value cache =
                  input(graph, storage_for(spec.precision), {past, 2, 1, spec.head_dim});
              const Value token = heads_of(graph, spec, 1, spec.head_dim);
              return ir::concat({ir::transpose(cache, {1, 2, 0, 3}), token}, 2);
            };
            const Value q = heads_of(graph, spec, 1, spec.head_dim);
            const Value k = cached();
            attend(spec, q, k, cached());
          },
          spec.precision};
}

/// `sharing` heads have each cached one.
Sample returned_cache_sample(const Spec& spec, int64_t sharing) {
  return {spec.name,
          [=](Graph& graph) {
            const Expr past = graph.add_symbol({0, 4096}, spec.keys);
            const auto heads = [&](int64_t count, const Expr& tokens) {
              return input(graph, storage_for(spec.precision), {2, count, tokens, spec.head_dim});
            };
            const auto cached = [&] {
              const Value cache = heads(2, past);
              const Value present = ir::concat({cache, heads(2, spec.queries)}, 2);
              output(present);
              Shape shape = present->shape;
              shape[1] = 2 * sharing;
              Index at = variables_over(shape);
              at[1] = floor_div(at[1], sharing);
              return ir::reindex(present, shape, at);
            };
            const Value q = heads(2 * sharing, spec.queries);
            const Value k = cached();
            attend(spec, q, k, cached());
          },
          spec.precision};
}

/// A cache of fixed size, whose unused places are hidden by a select.
Sample hidden_padding_sample(const Spec& spec) {
  return {spec.name,
          [=](Graph& graph) {
            const Value q = heads_of(graph, spec, 1, spec.head_dim);
            const Value k = heads_of(graph, spec, spec.keys, spec.head_dim);
            const Value v = heads_of(graph, spec, spec.keys, spec.width);
            const Value is_used = input(graph, DType::boolean, {2, 1, spec.keys, 1});
            attend(spec, q, k, ir::select(is_used, v, 0.0));
          },
          spec.precision};
}

Sample shared_head_sample(const Spec& spec) {
  return {spec.name,
          [=](Graph& graph) {
            constexpr int64_t heads = 3;
            const Value all = ir::transpose(
                input(graph, storage_for(spec.precision), {1, spec.keys, heads + 2, spec.head_dim}),
                {0, 2, 1, 3});
            const Shape scores = {1, heads, spec.keys, spec.keys};
            output(ir::attention(ir::slice(all, 1, 0, heads), ir::slice(all, 1, heads, 1),
                                 ir::slice(all, 1, heads + 1, 1),
                                 ir::full(graph, DType::f32, scores, 0.0625),
                                 spec.masking(graph, scores)));
          },
          spec.precision};
}

}  // namespace

std::vector<Sample> shared_head_samples() {
  using enum Precision;
  return {
      shared_head_sample({"shared heads of 128", fp32, 0, 65, 128}),
      shared_head_sample({"shared heads of 256", fp16, 0, 65, 256}),
  };
}

std::vector<Sample> attention_samples() {
  using enum Precision;
  constexpr double least_float = std::numeric_limits<float>::lowest();
  return {
      sample_of({"padding", fp16, 77, 0, 64, 64, padding(-1e10)}),
      sample_of({"padding by infinity", bf16, 20, 1100, 32, 32, padding(-infinity)}),
      sample_of({"padding by the least float", fp32, 20, 70, 16, 24, padding(least_float)}),
      sample_of({"causal", tf32, 75, 0, 32, 32, causal(-infinity)}),
      sample_of({"sliding window", fp16, 150, 150, 16, 16, causal(-infinity, 20)}),
      sample_of({"causal by a number", fp32, 50, 0, 8, 8, causal(-1e10)}),
      sample_of({"causal, heads of 48", tf32, 135, 135, 48, 64, causal(-infinity)}),
      sample_of({"causal and padded", fp16, 70, 200, 64, 40, causal_and_padded}),
      sample_of(
          {"causal within padding", fp16, 270, 270, 64, 64, causal_within_padding(-infinity)}),
      sample_of({"causal within padding by the least float", fp16, 200, 0, 40, 40,
                 causal_within_padding(least_float)}),
      sample_of({"causal by the least float", fp16, 200, 200, 40, 40, causal(least_float)}),
      sample_of(
          {"NaN behind padding", fp16, 40, 90, 64, 64, padding(least_float), false, false, true}),
      sample_of({"learned bias", fp16, 64, 64, 32, 32, learned}),
      sample_of({"no mask", fp16, 130, 140, 64, 64}),
      sample_of({"heads of 7", fp16, 33, 35, 7, 7, no_mask, false, true}),
      sample_of({"heads of 80, transposed", fp16, 18, 45, 80, 80, no_mask, true}),
      sample_of({"heads of 128", bf16, 64, 70, 128, 128}),
      sample_of({"heads of 256 and 300", tf32, 17, 20, 256, 300}),
  };
}

std::vector<Sample> pipelined_samples() {
  using enum Precision;
  constexpr double least_float = std::numeric_limits<float>::lowest();
  return {
      sample_of({"heads of 128", fp16, 140, 300, 128, 128}),
      sample_of({"heads of 96 and 24", bf16, 200, 280, 96, 24, padding(-1e35)}),
      sample_of({"a band far from the first tile", fp16, 600, 600, 16, 16, causal(-infinity, 30)}),
      sample_of({"a causal mask by the least float", fp16, 300, 0, 16, 16, causal(least_float)}),
      sample_of({"a learned bias", fp16, 70, 301, 32, 32, learned}),
      // With so many keys, the stages of the bias are refilled.
      sample_of({"a learned bias in aligned rows", fp16, 70, 552, 32, 32, learned}),
      sample_of({"a half bias under padding", fp16, 60, 520, 16, 16, learned_under(padding(-1e4))}),
      sample_of({"a bias whose first tiles are closed", fp16, 400, 400, 16, 16,
                 learned_under(causal(-infinity, 150))}),
      sample_of({"NaN behind a bias and padding", fp16, 60, 520, 16, 16,
                 learned_under(late_padding), false, false, true}),
      sample_of({"a scale for each score", fp16, 66, 150, 16, 16, no_mask, false, true}),
      sample_of({"causal in TF32", tf32, 150, 0, 20, 64, causal(-infinity)}),
      sample_of({"a learned bias in TF32", tf32, 70, 200, 64, 32, learned}),
      rising_sample({"rising scores", fp16, 70, 530, 96, 16}),
      rising_sample({"rising scores under a bias", fp16, 70, 528, 16, 16, learned}),
      rising_sample({"rising scores in TF32", tf32, 70, 330, 32, 32}),
  };
}

std::vector<Sample> cache_copy_samples() {
  using enum Precision;
  return {
      returned_cache_sample({"two heads to a cache", fp16, 1, 300, 32, 32}, 2),
      returned_cache_sample({"six heads to a cache", bf16, 1, 70, 24, 24, padding(-1e10)}, 6),
      returned_cache_sample({"two tokens, heads of 80", fp16, 2, 100, 80, 80, learned}, 3),
      returned_cache_sample({"two tokens, heads of 7", fp32, 2, 40, 7, 7}, 1),
  };
}

std::vector<Sample> decoding_samples() {
  using enum Precision;
  return {
      step_sample({"step", tf32, 1, 200, 64}),
      step_sample({"step after a long cache", fp16, 1, 1200, 32, 32, padding(-infinity)}),
      sample_of({"transposed cache", fp32, 1, 128, 64, 64, padding(-1e10), true}),
      sample_of(
          {"NaN behind padding", fp32, 1, 90, 16, 16, padding(-infinity), false, false, true}),
      sample_of(
          {"NaN behind padding in half", fp16, 1, 90, 16, 40, padding(-1e35), false, false, true}),
      hidden_padding_sample({"hidden padding", fp16, 1, 60, 16, 16}),
      sample_of({"four tokens", fp16, 4, 4, 7, 7, causal(-infinity)}),
      sample_of({"wide heads", fp32, 3, 5, 600, 600, learned}),
  };
}

}  // namespace quench::testing
