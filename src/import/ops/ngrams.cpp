#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

/// How often each row of `grams` occurs in each row of `x`, with its items `step` apart.
Value occurrences(Value x, Value grams, int64_t step) {
  const Expr& length = grams->shape[1];
  const Shape shape = {x->shape[0], grams->shape[0], max(x->shape[1] - (length - 1) * step, 0),
                       length};
  const Index at = variables_over(shape);
  const Value same = equal(reindex(x, shape, {at[0], at[2] + at[3] * step}), unsqueeze(grams, 1));
  return sum(reduce(ReduceOp::min, cast(same, DType::f32), {3}, false), {2}, false);
}

/// A column for each n-gram of the pool, in the pool's order.
Value count_ngrams(const OnnxNode& node, Value x) {
  const Dims pool = node.integers("pool_int64s");
  Dims bounds = node.integers("ngram_counts");
  bounds.push_back(std::ssize(pool));
  if (bounds.size() < 2 || bounds[0] < 0 || !std::ranges::is_sorted(bounds)) {
    fail("ngram_counts must be ascending positions in pool_int64s");
  }
  constexpr int64_t most_skips = 4096;
  const int64_t skips = node.integer("max_skip_count");
  if (skips > most_skips) fail("max_skip_count may be at most {}", most_skips);

  const Value items = constant(node.graph(), Tensor::of_integers({std::ssize(pool)}, pool));
  std::vector<Value> columns;
  for (int64_t n = 1; n < std::ssize(bounds); ++n) {
    const int64_t size = bounds[n] - bounds[n - 1];
    const Value grams = reshape(slice(items, 0, bounds[n - 1], size), {size / n, n});
    Value counts = full(node.graph(), DType::f32, {x->shape[0], size / n}, 0.0);
    const bool is_wanted =
        size > 0 && n >= node.integer("min_gram_length") && n <= node.integer("max_gram_length");
    for (int64_t skip = 0; is_wanted && skip <= (n == 1 ? 0 : skips); ++skip) {
      counts = add(counts, occurrences(x, grams, skip + 1));
    }
    columns.push_back(counts);
  }
  return concat(columns, 1);
}

Value tf_idf_vectorizer(const OnnxNode& node) {
  Graph& graph = node.graph();
  const bool is_batch = node.input(0, 1)->rank() > 1;
  const Value x = is_batch ? node.input_of_rank(0, 2) : unsqueeze(node.input(0), 0);
  const Dims places = node.integers("ngram_indexes");
  if (places.empty() || std::ranges::min(places) < 0 || std::ranges::max(places) >= largest_size) {
    fail("ngram_indexes must give a position for each n-gram");
  }
  const Value counts = with_shape(count_ngrams(node, cast(x, DType::i64)),
                                  {x->shape[0], std::ssize(places)}, "the n-grams' counts");
  const Expr width = std::ranges::max(places) + 1;
  Value y = scatter(full(graph, DType::f32, {x->shape[0], width}, 0.0), counts,
                    {Expr::variable(0, x->shape[0]), Expr::variable(2, width)},
                    {constant(graph, Tensor::of_integers({std::ssize(places)}, places))}, {width},
                    ReduceOp::sum);

  const std::string mode = node.choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == "IDF") y = minimum(y, 1);
  if (const std::vector<float> weights = node.reals("weights"); mode != "TF" && !weights.empty()) {
    y = mul(y, constant(graph, Tensor::of_floats({std::ssize(weights)}, weights)));
  }
  return is_batch ? y : pick(y, 0, 0);
}

}  // namespace

Operators ngram_operators() { return {{"TfIdfVectorizer", tf_idf_vectorizer}}; }

}  // namespace quench::importer
