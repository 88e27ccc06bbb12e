#include "passes/precision.h"

#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "passes/codes.h"

namespace quench {
namespace {

/// Smaller constants (biases, scales) cost nothing to keep exact.
constexpr double large_constant = 1 << 16;
constexpr double many_repeats = 16;
/// A sum of no more terms than this is of the size of a product's.
constexpr int64_t short_sum = 64;

bool magnifies_errors(Value node) {
  using enum ScalarOp;
  return ir::is_any_op(node, {sin, cos, tan, floor, ceil, round}) ||
         (ir::is_op(node, cast) && is_integer(node->dtype));
}

bool moves(Value node) { return node->is<op::Reindex>() || node->is<op::Concat>(); }

/// Whether a huge element of an operand may be one of the result.
bool keeps_size(Value node) {
  return moves(node) || node->is<op::Gather>() || (node->is<op::Pointwise>() && !is_bounded(node));
}

bool accumulates(Value node) {
  const auto* scatter = node->as<op::Scatter>();
  return node->is<op::Scan>() || (scatter != nullptr && scatter->combine) ||
         (node->is<op::Reduce>() && !is_extremum(node));
}

bool accumulates_many(Value node) {
  const auto* reduce = node->as<op::Reduce>();
  if (reduce == nullptr || reduce->combine != ReduceOp::sum) return accumulates(node);
  return product(std::span(node->operands[0]->shape).last(reduce->axes)).range().max > short_sum;
}

/// One number for all channels is no bias: it may be there to keep the sum from zero.
bool adds_bias(Value node) {
  const auto is_bias = [](Value x) { return x->is_fixed() && !ir::known_uniform(x); };
  return ir::is_op(node, ScalarOp::add) && std::ranges::any_of(node->operands, ir::is_gemm) &&
         std::ranges::any_of(node->operands, is_bias);
}

/// Integers serve such a node at least as well as float32 does.
bool is_exact_sum(Value node) { return node->origin && node->origin->needs_float32; }

DType narrow_type(Precision precision) {
  if (is_wide(precision)) return DType::f32;
  return precision == Precision::bf16 ? DType::bf16 : DType::f16;
}

}  // namespace

PrecisionPolicy::PrecisionPolicy(const Graph& graph, const std::vector<Value>& nodes,
                                 Precisions precisions)
    : precisions_(std::move(precisions)),
      half_(narrowest_half(precisions_)),
      decisions_(graph, nodes, precisions_),
      range_(graph, half_.value_or(DType::f16), precisions_.boundary.inputs_beyond_half),
      facts_(graph) {
  for (const Value node : nodes) {
    facts_[node].statistic = is_statistic(node);
    if (is_exact_sum(node) || !precisions_.pinned(node->origin).arithmetic) {
      const std::optional<Math> math = code_math(node);
      facts_[node].code_math = math == Math::e4m3 && !precisions_.multiplies_fp8 ? Math::f16 : math;
    }
    if (half_ == DType::f16 && scales_sums(node)) {
      range_.add_scaled_sums(node);
    } else if (half_) {
      range_.add(node, normalises(node));
    }
    facts_[node].long_sum =
        accumulates_many(node) || (moves(node) && std::ranges::any_of(node->operands, [&](Value x) {
                                     return facts_[x].long_sum;
                                   }));
    facts_[node].beyond_half = is_float(node->dtype) && is_beyond_half(node);
    facts_[node].scaled_down = is_scaled_down(node);
    facts_[node].is_normalised = is_normalised(node);
    facts_[node].kept_wide = is_kept_wide(node);
    facts_[node].carries_input = carries_input(node);
  }
  for (const Port& output : graph.outputs) facts_[output.value].is_used_whole = true;
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Value node) { mark_operands(node); });
}

bool PrecisionPolicy::is_kept_wide(Value node) const {
  const std::optional<Precision> asked = precisions_.pinned(node->origin).result;
  if (asked && is_wide(*asked)) return true;
  // Passes make and merge views, so a view's origin says little.
  return moves(node) && std::ranges::any_of(node->operands, [&](Value x) {
           return x->reads_inputs && facts_[x].kept_wide;
         });
}

bool PrecisionPolicy::carries_input(Value node) const {
  if (node->dtype != DType::f32) return false;
  return node->is<op::Input>() ||
         (keeps_size(node) &&
          std::ranges::any_of(node->operands, [&](Value x) { return facts_[x].carries_input; }));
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
  return ir::is_any_op(node, {ScalarOp::mul, ScalarOp::div}) &&
         is_spread(node->operands[0]) != is_spread(node->operands[1]);
}

/// The sums of a product of codes times their scales: only that is of a product's ordinary size.
bool PrecisionPolicy::scales_sums(Value node) const {
  if (!ir::is_op(node, ScalarOp::mul)) return false;
  const Value sums = ir::source_of(node->operands[0]);
  return facts_[sums].code_math && !is_exact_sum(sums) &&
         ir::source_of(node->operands[1])->is_fixed();
}

bool PrecisionPolicy::is_normalised(Value node) const {
  if (normalises(node) || is_bounded(node)) return true;
  const auto qualifies = [&](Value x) { return facts_[x].is_normalised || !x->reads_inputs; };
  return (node->is<op::Pointwise>() || moves(node)) &&
         std::ranges::all_of(node->operands, qualifies);
}

bool PrecisionPolicy::is_beyond_half(Value node) const {
  if (range_.is_exceeded_by(node) || (is_exact_sum(node) && facts_[node].code_math)) return true;
  if (ir::is_product(node) || scales_sums(node) || is_bounded(node) || normalises(node))
    return false;
  if (grows_fast(node)) return true;
  if (ir::is_op(node, ScalarOp::cast)) {
    const DType from = node->operands[0]->dtype;
    // A lone size is a count to divide by, not a coordinate.
    if (is_integer(from)) return bit_width(from) > 8 && (node->reads_inputs || node->size() != 1);
    if (is_half(node->dtype)) return false;
  }
  const auto* view = node->as<op::Reindex>();
  if (view != nullptr && half_cannot_hold(std::abs(to_double(view->fill)))) return true;
  // A tiny activation, as a layer scale makes, is lost in an ordinary sum in any precision. A tiny
  // constant may be there to keep the sum from zero.
  const bool sums = ir::is_any_op(node, {ScalarOp::add, ScalarOp::sub});
  return std::ranges::any_of(node->operands, [&](Value x) {
    return facts_[x].beyond_half && !(sums && x->reads_inputs && facts_[x].scaled_down);
  });
}

bool PrecisionPolicy::is_scaled_down(Value node) const {
  const bool scales = ir::is_product(node) || (ir::is_op(node, ScalarOp::mul) && !grows_fast(node));
  const auto qualifies = [&](Value x) { return facts_[x].scaled_down || !facts_[x].beyond_half; };
  const bool is_tiny =
      range_.is_only_tiny(node) && (node->is<op::Constant>() || moves(node) || scales);
  const bool has_tiny_bias =
      facts_[node].beyond_half && !range_.is_exceeded_by(node) && adds_bias(node);
  return (is_tiny || has_tiny_bias) && !ir::is_guarded(node) &&
         std::ranges::all_of(node->operands, qualifies);
}

void PrecisionPolicy::mark_operands(Value node) {
  const bool ends_chain = ir::is_product(node) || is_bounded(node) || normalises(node);
  const bool sensitive = (magnifies_errors(node) && !decisions_.quantizes(node)) ||
                         (facts_[node].sensitive && !ends_chain);
  const bool converts = node->is<op::Reindex>() || ir::is_op(node, ScalarOp::cast);
  const bool summed =
      (node->is<op::Reduce>() && accumulates(node)) || (converts && !facts_[node].is_used_whole);
  for (const Value operand : node->operands) {
    facts_[operand].is_used_whole |= !summed;
    facts_[operand].is_mask |= node->is<op::Attention>() ? operand == node->operands[4]
                                                         : facts_[node].is_mask && keeps_size(node);
    facts_[operand].sensitive |= sensitive && is_float(operand->dtype);
    const Value source = ir::source_of(operand);
    if (ir::is_broadcast(operand) && !ir::is_product(node) &&
        (facts_[source].statistic ||
         ir::typical_size(source) * many_repeats <= ir::typical_size(operand))) {
      facts_[source].repeated = true;
    }
    facts_[source].kept_wide |= source->is<op::Constant>() && facts_[node].kept_wide;
  }
  if (const std::optional<Math> math = facts_[node].code_math) {
    for (int i : {0, 1}) facts_[ir::source_of(node->operands[i])].codes = operand_type(*math, i);
  }
  if (node->is<op::Attention>() && precisions_.multiplies_fp8 &&
      is_half(operand_type(math(node), 0)) && is_e4m3(node->operands[0]) &&
      is_e4m3(node->operands[1])) {
    for (int i : {0, 1}) facts_[ir::source_of(node->operands[i])].codes = DType::f8e4m3fn;
  }
}

DType PrecisionPolicy::storage_type(Value value) const {
  const DType dtype = value->dtype;
  if (value->is<op::Input>() || (dtype != DType::f32 && !is_half(dtype))) return dtype;
  const Facts& facts = facts_[value];
  if (facts.codes) return *facts.codes;
  const bool wide = facts.beyond_half || facts.sensitive || facts.repeated || facts.kept_wide ||
                    facts.code_math || decisions_.feeds_decision(value) ||
                    (facts.is_mask && facts.carries_input);
  const DType narrow =
      narrow_type(precisions_.pinned(value->origin).result.value_or(precisions_.floats));
  if (value->is<op::Constant>()) {
    return wide || is_half(dtype) || ir::typical_size(value) < large_constant ? dtype : narrow;
  }
  const bool is_partial_sum = ir::is_product(value) && !facts.is_used_whole;
  if (wide || accumulates(value) || is_partial_sum) return DType::f32;
  return is_half(dtype) ? dtype : narrow;
}

bool PrecisionPolicy::needs_range(Value factor) const {
  return range_.is_exceeded_by(factor) || (half_ == DType::f16 && facts_[factor].long_sum);
}

Math PrecisionPolicy::math(Value product) const {
  // In a half-precision model, queries and keys that are codes are still f32.
  const DType dtype = product->operands[product->is<op::Attention>() ? 2 : 0]->dtype;
  if (const std::optional<Math> math = facts_[product].code_math) return *math;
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
  if (asked == Precision::tf32) return Math::tf32;
  // A precision that is asked of the product itself holds, unless its weights do not fit.
  const auto must_stay_wide = [&](Value x) {
    const bool is_free = !pinned || x->is_fixed();
    return is_free && ((narrow_type(asked) == half_ && needs_range(x)) ||
                       (x->reads_inputs && facts_[x].kept_wide && !facts_[x].is_normalised));
  };
  if (std::ranges::any_of(factors, must_stay_wide)) return Math::tf32;
  return asked == Precision::fp16 ? Math::f16 : Math::bf16;
}

}  // namespace quench
