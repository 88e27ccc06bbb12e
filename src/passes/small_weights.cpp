// FP16 has few digits below 2^-14. A filter that small, as folding a small scale into it can make
// it, is scaled up by a power of two, and the epilogue scales its results back.

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "passes/passes.h"
#include "passes/ranges.h"
#include "passes/rewrite.h"

namespace quench::passes {
namespace {

/// A filter whose largest weight is below this loses more than one rounding.
constexpr double small_filter = 0x1p-12;
/// Small filters are brought to this binary exponent, which is far from either end of the range.
constexpr int scaled_exponent = -8;
/// The largest power of two that float32 can undo.
constexpr int largest_shift = 126;

/// For each filter, the exponent of the power of two to multiply it by.
std::vector<int> shifts_for(const Tensor& weights, int64_t filters) {
  const int64_t length = weights.size() / filters;
  std::vector<int> shifts(filters);
  for (int64_t filter = 0; filter < filters; ++filter) {
    double largest = 0;
    for (int64_t i = 0; i < length && largest < small_filter; ++i) {
      largest = std::max(largest, std::abs(to_double(weights.get(filter * length + i))));
    }
    if (largest == 0 || largest >= small_filter) continue;
    shifts[filter] = std::min(scaled_exponent - std::ilogb(largest), largest_shift);
  }
  return shifts;
}

struct Rescaled {
  Value weights = nullptr;  ///< Null if they are best left as they are.
  Value factors = nullptr;  ///< For the product's columns.
};

/// The same rule as formulas, for a refit.
Rescaled rescale_recipe(Value w) {
  if (w == nullptr) return {};
  const Value rows = ir::reshape(w, {w->shape[0], product(std::span(w->shape).subspan(1))});
  const Value largest = ir::reduce(ReduceOp::max, ir::apply(ScalarOp::abs, rows), {1}, true);
  const Value exponent =
      ir::apply(ScalarOp::floor, ir::div(ir::apply(ScalarOp::log, largest), std::log(2.0)));
  const Value is_small =
      ir::apply(ScalarOp::bit_and, {ir::less(0.0, largest), ir::less(largest, small_filter)});
  const Value shift =
      ir::select(is_small, ir::minimum(ir::sub(scaled_exponent, exponent), largest_shift), 0.0);
  const Value factors = ir::apply(ScalarOp::pow, {2.0, ir::apply(ScalarOp::neg, shift)});
  return {ir::reshape(ir::mul(rows, ir::apply(ScalarOp::pow, {2.0, shift})), w->shape),
          ir::reshape(factors, {w->shape[0]})};
}

Rescaled rescale(Value w) {
  const Value source = ir::source_of(w);
  const int64_t filters = w->shape[0].constant();
  // Weights that half cannot hold as a whole are multiplied in TF32.
  if (!ir::test_range(source, {.low = small_filter, .groups = filters}).below ||
      !compare_with_half(source).is_within()) {
    return {};
  }

  const Tensor& weights = source->as<op::Constant>()->peek();
  const std::vector<int> shifts = shifts_for(weights, filters);
  const Tensor scaled = {DType::f32, evaluate(w->shape, {}),
                         Bytes::copy_of(weights.bytes.data(), weights.bytes.size())};
  const int64_t length = weights.size() / filters;
  std::vector<float> factors;
  for (int64_t filter = 0; filter < filters; ++filter) {
    factors.push_back(std::ldexp(1.0F, -shifts[filter]));
    for (int64_t i = filter * length; shifts[filter] != 0 && i < (filter + 1) * length; ++i) {
      scaled.set(i, std::ldexp(to_double(weights.get(i)), shifts[filter]));
    }
  }
  const Rescaled recipes = rescale_recipe(ir::recipes_of({w})[0]);
  return {ir::derived_constant(*w->graph, scaled, recipes.weights),
          ir::derived_constant(*w->graph, Tensor::of_floats({filters}, factors), recipes.factors)};
}

bool has_float_weights(Value node) {
  if (!node->is<op::Conv>() && !(node->is<op::MatMul>() && node->rank() == 2)) return false;
  const Value w = node->operands[1];
  return w->dtype == DType::f32 && ir::source_of(w)->is<op::Constant>() && ir::is_reshape(w) &&
         w->size() != 0;
}

}  // namespace

void rescale_small_weights(Graph& graph, const PassOptions& options) {
  if (!uses_f16(options.precision)) return;
  std::unordered_map<Value, Rescaled> known;
  rewrite(graph, [&](const Site& site) -> Value {
    const Value node = site.node;
    if (!has_float_weights(node) || options.precision.arithmetic(node->origin) != Precision::fp16) {
      return nullptr;
    }
    const auto [entry, is_new] = known.try_emplace(node->operands[1]);
    if (is_new) entry->second = rescale(node->operands[1]);
    const auto [weights, factors] = entry->second;
    if (weights == nullptr) return nullptr;
    return ir::mul(ir::rebuild(node, {node->operands[0], weights}), factors);
  });
}

}  // namespace quench::passes
