#include "passes/precision.h"

#include <algorithm>
#include <cmath>

#include "passes/codes.h"

namespace quench {
namespace {

constexpr double smallest_normal_half = 6.2e-5;
/// Smaller constants (biases, scales) cost nothing to keep exact.
constexpr double large_constant = 1 << 16;
constexpr double many_repeats = 16;

bool half_cannot_hold(double magnitude) {
  return std::isfinite(magnitude) &&
         (magnitude > largest_half || (magnitude > 0 && magnitude < smallest_normal_half));
}

bool is_any_of(Value node, std::initializer_list<ScalarOp> ops) {
  return std::ranges::any_of(ops, [&](ScalarOp op) { return ir::is_op(node, op); });
}

bool is_bounded(Value node) {
  using enum ScalarOp;
  const bool is_fraction = ir::is_op(node, sub) && ir::is_op(node->operands[1], floor) &&
                           node->operands[1]->operands[0] == node->operands[0];
  return is_fraction || is_any_of(node, {tanh, sigmoid, erf, sin, cos, atan});
}

bool grows_fast(Value node) {
  using enum ScalarOp;
  const bool is_square = ir::is_op(node, mul) && node->operands[0] == node->operands[1];
  return is_square || is_any_of(node, {pow, exp, expm1, sinh, cosh});
}

bool magnifies_errors(Value node) {
  using enum ScalarOp;
  return is_any_of(node, {sin, cos, tan, floor, ceil, round}) ||
         (ir::is_op(node, cast) && is_integer(node->dtype));
}

/// What may stand between the rounding of codes and their product.
bool keeps_codes(Value node) {
  using enum ScalarOp;
  return node->is<op::Reindex>() || node->is<op::Concat>() ||
         (is_any_of(node, {min, max, add, sub, cast}) && whole_range(node));
}

DType narrow_type(Precision precision) {
  if (is_wide(precision)) return DType::f32;
  return precision == Precision::bf16 ? DType::bf16 : DType::f16;
}

}  // namespace

PrecisionPolicy::PrecisionPolicy(const Graph& graph, const std::vector<Value>& nodes,
                                 Precisions precisions)
    : precisions_(std::move(precisions)), uses_f16_(uses_f16(precisions_)), facts_(graph) {
  for (const Value node : nodes) {
    facts_[node].statistic = is_statistic(node);
    facts_[node].beyond_half = is_float(node->dtype) && is_beyond_half(node);
    facts_[node].kept_wide = is_kept_wide(node);
    if (precisions_.may_use_integers(node->origin) && multiplies_codes(node)) {
      const bool is_signed = code_type(node->operands[0]) == DType::i8;
      facts_[node].integer_math = is_signed ? Math::i8 : Math::u8;
    }
  }
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) { mark_operands(node); });
}

bool PrecisionPolicy::is_kept_wide(Value node) const {
  const std::optional<Precision> asked = precisions_.pinned(node->origin).result;
  if (asked && is_wide(*asked)) return true;
  // Passes make and merge views, so a view's origin says little.
  const bool moves = node->is<op::Reindex>() || node->is<op::Concat>();
  return moves && std::ranges::any_of(node->operands, [&](Value x) {
           return x->reads_inputs && facts_[x].kept_wide;
         });
}

bool PrecisionPolicy::is_statistic(Value node) const {
  if (node->is<op::Reduce>()) return true;
  if (!node->is<op::Pointwise>() && !node->is<op::Reindex>()) return false;
  const auto qualifies = [&](Value x) { return facts_[x].statistic || !x->reads_inputs; };
  return node->reads_inputs && std::ranges::all_of(node->operands, qualifies);
}

/// Scaling by a broadcast statistic is the last step of a norm or a softmax.
bool PrecisionPolicy::normalises(Value node) const {
  const auto is_spread = [&](Value x) { return facts_[x].statistic && ir::repeats(x); };
  return is_any_of(node, {ScalarOp::mul, ScalarOp::div}) &&
         is_spread(node->operands[0]) != is_spread(node->operands[1]);
}

bool PrecisionPolicy::is_beyond_half(Value node) const {
  if (const auto* constant = node->as<op::Constant>()) {
    return uses_f16_ && half_cannot_hold(largest_magnitude(constant->tensor));
  }
  if (ir::is_product(node) || is_bounded(node) || normalises(node)) return false;
  if (grows_fast(node)) return true;
  if (ir::is_op(node, ScalarOp::cast)) {
    const DType from = node->operands[0]->dtype;
    // A lone size is a count to divide by, not a coordinate.
    if (is_integer(from)) return bit_width(from) > 8 && (node->reads_inputs || node->size() != 1);
    if (is_half(node->dtype)) return false;
  }
  const auto* view = node->as<op::Reindex>();
  if (view != nullptr && half_cannot_hold(std::abs(to_double(view->fill)))) return true;
  return std::ranges::any_of(node->operands, [&](Value x) { return facts_[x].beyond_half; });
}

void PrecisionPolicy::mark_operands(Value node) {
  const bool ends_chain = ir::is_product(node) || is_bounded(node) || normalises(node);
  // Quantizing loses far more than half precision before it does.
  const bool becomes_codes = facts_[node].becomes_codes;
  const bool sensitive =
      (magnifies_errors(node) && !becomes_codes) || (facts_[node].sensitive && !ends_chain);
  for (const Value operand : node->operands) {
    facts_[operand].becomes_codes |= becomes_codes && keeps_codes(node);
    facts_[operand].sensitive |= sensitive && is_float(operand->dtype);
    const Value source = ir::source_of(operand);
    if (ir::is_broadcast(operand) && !ir::is_product(node) &&
        ir::typical_size(source) * many_repeats <= ir::typical_size(operand)) {
      facts_[source].repeated = true;
    }
    facts_[source].kept_wide |= source->is<op::Constant>() && facts_[node].kept_wide;
  }
  if (const std::optional<Math> math = facts_[node].integer_math) {
    facts_[node->operands[0]].becomes_codes = true;
    for (int i : {0, 1}) facts_[ir::source_of(node->operands[i])].codes = operand_type(*math, i);
  }
}

DType PrecisionPolicy::storage_type(Value value) const {
  const DType dtype = value->dtype;
  if (value->is<op::Input>() || (dtype != DType::f32 && !is_half(dtype))) return dtype;
  const Facts& facts = facts_[value];
  if (facts.codes) return *facts.codes;
  const bool wide = facts.beyond_half || facts.sensitive || facts.repeated || facts.kept_wide ||
                    facts.integer_math;
  const DType narrow =
      narrow_type(precisions_.pinned(value->origin).result.value_or(precisions_.floats));
  if (value->is<op::Constant>()) {
    return wide || is_half(dtype) || ir::typical_size(value) < large_constant ? dtype : narrow;
  }
  const auto* reduce = value->as<op::Reduce>();
  const auto* scatter = value->as<op::Scatter>();
  const bool accumulates =
      value->is<op::Scan>() || (scatter != nullptr && scatter->combine) ||
      (reduce != nullptr && reduce->combine != ReduceOp::min && reduce->combine != ReduceOp::max);
  if (wide || accumulates) return DType::f32;
  return is_half(dtype) ? dtype : narrow;
}

Math PrecisionPolicy::math(Value product) const {
  const DType dtype = product->operands[0]->dtype;
  if (const std::optional<Math> math = facts_[product].integer_math) return *math;
  const std::optional<Precision> pinned = precisions_.pinned(product->origin).arithmetic;
  if (is_half(dtype) && !(pinned && is_wide(*pinned))) {
    return dtype == DType::f16 ? Math::f16 : Math::bf16;
  }
  const Precision asked = pinned.value_or(precisions_.floats);
  const auto factors = std::span(product->operands).first(product->is<op::Attention>() ? 3 : 2);
  const auto beyond_half = [&](Value x) { return facts_[x].beyond_half; };
  // Positions times frequencies, on their way to a sine.
  const bool exact = facts_[product].sensitive && std::ranges::any_of(factors, beyond_half);
  if (asked == Precision::fp32 || exact) return Math::f32;
  const bool odd_weights =
      std::ranges::any_of(factors, [&](Value x) { return x->is_fixed() && beyond_half(x); });
  if (asked == Precision::tf32 || odd_weights) return Math::tf32;
  return asked == Precision::fp16 ? Math::f16 : Math::bf16;
}

}  // namespace quench
