#include "passes/codes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "ir/builder.h"
#include "ir/query.h"
#include "ir/recipes.h"

namespace quench {
namespace {

using ir::is_op;

/// Bounds the searches. No spelling of quantization has more steps.
constexpr int deepest = 12;

using Bounds = std::optional<WholeRange>;

template <typename T>
Bounds range_of_elements(const Tensor& tensor) {
  WholeRange range = {INFINITY, -INFINITY};
  for (size_t at = 0; at < tensor.bytes.size(); at += sizeof(T)) {
    T element;
    std::memcpy(&element, tensor.bytes.data() + at, sizeof(T));
    const double value = element;
    if (!(std::abs(value) <= 256) || value != static_cast<int>(value)) return std::nullopt;
    range = {std::min(range.low, value), std::max(range.high, value)};
  }
  return range;
}

Bounds range_of_constant(const Tensor& tensor) {
  if (tensor.dtype == DType::f32) return range_of_elements<float>(tensor);
  if (tensor.dtype == DType::i8) return range_of_elements<int8_t>(tensor);
  return tensor.dtype == DType::u8 ? range_of_elements<uint8_t>(tensor) : std::nullopt;
}

Bounds range_of_number(double value) {
  return value == std::round(value) ? Bounds({value, value}) : std::nullopt;
}

Bounds range_of_type(DType dtype) {
  if (dtype == DType::i8) return WholeRange{-128, 127};
  return dtype == DType::u8 ? Bounds({0, 255}) : std::nullopt;
}

Bounds either(const Bounds& a, const Bounds& b) {
  if (!a || !b) return std::nullopt;
  return WholeRange{std::min(a->low, b->low), std::max(a->high, b->high)};
}

bool lies_within(const Bounds& range, const Bounds& outer) {
  return range && outer && range->low >= outer->low && range->high <= outer->high;
}

/// Of min(max(x, low), high), rounded. Either step may be missing.
WholeRange range_after_clamp(Value value) {
  const auto peel = [&](ScalarOp op, double otherwise) {
    const auto limit = is_op(value, op) ? ir::known_uniform(value->operands[1]) : std::nullopt;
    if (limit) value = value->operands[0];
    return limit ? to_double(*limit) : otherwise;
  };
  const double high = peel(ScalarOp::min, INFINITY);
  return {std::floor(std::min(peel(ScalarOp::max, -INFINITY), high)), std::ceil(high)};
}

Bounds range_of(Value value, int depth);

Bounds range_of_formula(Value value, ScalarOp op, int depth) {
  using enum ScalarOp;
  if (op == round) return range_after_clamp(value->operands[0]);
  if (op == select) {
    const Bounds first = range_of(value->operands[1], depth);
    return first ? either(first, range_of(value->operands[2], depth)) : first;
  }
  if (op != cast && op != min && op != max && op != add && op != sub) return std::nullopt;
  const Bounds a = range_of(value->operands[0], depth);
  if (!a || op == cast) return a;
  const Bounds b = range_of(value->operands[1], depth);
  if (!b) return std::nullopt;
  if (op == min) return WholeRange{std::min(a->low, b->low), std::min(a->high, b->high)};
  if (op == max) return WholeRange{std::max(a->low, b->low), std::max(a->high, b->high)};
  return op == add ? WholeRange{a->low + b->low, a->high + b->high}
                   : WholeRange{a->low - b->high, a->high - b->low};
}

Bounds range_of_node(Value value, int depth) {
  if (const auto* constant = value->as<op::Constant>()) {
    const Bounds range = range_of_constant(constant->peek());
    if (range) ir::pin_value(value);
    return range;
  }
  if (const auto* pointwise = value->as<op::Pointwise>()) {
    return range_of_formula(value, pointwise->scalar, depth);
  }
  if (!value->is<op::Reindex>() && !value->is<op::Concat>()) return std::nullopt;
  Bounds range = range_of(value->operands[0], depth);
  for (size_t i = 1; range && i < value->operands.size(); ++i) {
    range = either(range, range_of(value->operands[i], depth));
  }
  if (!ir::is_guarded(value)) return range;
  return either(range, range_of_number(to_double(value->as<op::Reindex>()->fill)));
}

Bounds range_of(Value value, int depth) {
  const Bounds limits = range_of_type(value->dtype);
  if (depth == 0 || (!limits && value->dtype != DType::f32)) return limits;
  // A view has no cost of its own to bound.
  const Bounds range = range_of_node(value, value->is<op::Reindex>() ? depth : depth - 1);
  return !limits || lies_within(range, limits) ? range : limits;  // Bytes wrap.
}

bool is_e4m3_number(float x) {
  // Most are normal numbers, which show it by their last 20 bits.
  const bool is_normal = std::abs(x) >= 0x1p-6F && std::abs(x) <= largest_e4m3;
  return is_normal ? std::bit_cast<uint32_t>(x) << 12U == 0 : round_to_e4m3(x) == x;
}

bool has_e4m3_elements(const Tensor& tensor) {
  for (size_t at = 0; at < tensor.bytes.size(); at += sizeof(float)) {
    float element = 0;
    std::memcpy(&element, tensor.bytes.data() + at, sizeof element);
    if (!is_e4m3_number(element)) return false;
  }
  return true;
}

bool is_nonnegative(Value value, int depth) {
  if (const auto uniform = ir::known_uniform(value)) return to_double(*uniform) >= 0;
  if (depth == 0) return false;
  const auto qualifies = [&](Value x) { return is_nonnegative(x, depth - 1); };
  using enum ScalarOp;
  if (is_op(value, sigmoid) || is_op(value, exp) || is_op(value, abs)) return true;
  if (is_op(value, max)) return qualifies(value->operands[1]) || qualifies(value->operands[0]);
  if (const auto* reduce = value->as<op::Reduce>()) {
    // What a max pool pads with never wins.
    const Value terms = value->operands[0];
    return qualifies(reduce->combine == ReduceOp::max ? ir::source_of(terms) : terms);
  }
  if (const auto* view = value->as<op::Reindex>()) {
    return (view->guard.empty() || to_double(view->fill) >= 0) && qualifies(value->operands[0]);
  }
  if (is_op(value, cast))
    return is_float(value->operands[0]->dtype) && qualifies(value->operands[0]);
  const bool keeps_sign = value->is<op::Concat>() || is_op(value, min) || is_op(value, add) ||
                          is_op(value, mul) || is_op(value, div);
  return keeps_sign && std::ranges::all_of(value->operands, qualifies);
}

}  // namespace

std::optional<WholeRange> whole_range(Value value) { return range_of(value, deepest); }

std::optional<DType> code_type(Value value) {
  const Bounds range = whole_range(value);
  for (const DType dtype : {DType::i8, DType::u8}) {
    if (lies_within(range, range_of_type(dtype))) return dtype;
  }
  return std::nullopt;
}

bool is_e4m3(Value value) {
  if (value->dtype != DType::f32) return false;
  if (const auto* constant = value->as<op::Constant>()) {
    const bool qualifies = has_e4m3_elements(constant->peek());
    if (qualifies) ir::pin_value(value);
    return qualifies;
  }
  if (ir::is_guarded(value) &&
      !is_e4m3_number(static_cast<float>(to_double(value->as<op::Reindex>()->fill)))) {
    return false;
  }
  const bool moves = value->is<op::Reindex>() || value->is<op::Concat>();
  return moves ? std::ranges::all_of(value->operands, is_e4m3) : is_op(value, ScalarOp::round_e4m3);
}

std::optional<Math> code_math(Value node) {
  const auto* conv = node->as<op::Conv>();
  const bool is_plain =
      conv != nullptr ? conv->groups == 1 : node->is<op::MatMul>() && node->rank() == 2;
  if (!is_plain || !node->operands[1]->is_fixed()) return std::nullopt;
  const std::optional<DType> byte = code_type(node->operands[0]);
  if (byte && code_type(node->operands[1]) == DType::i8) {
    return byte == DType::i8 ? Math::i8 : Math::u8;
  }
  const bool is_fp8 = node->reads_inputs && std::ranges::all_of(node->operands, is_e4m3);
  return is_fp8 ? std::optional(Math::e4m3) : std::nullopt;
}

Value quantize_and_restore(Value x, float scale) {
  const bool is_unsigned = is_nonnegative(x, deepest);
  const double step = is_unsigned ? scale * 127.0 / 255 : scale;
  const double low = is_unsigned ? 0 : -128;
  // The clamp does a ReLU's work too.
  const auto floor = is_op(x, ScalarOp::max) ? ir::known_uniform(x->operands[1]) : std::nullopt;
  if (floor && to_double(*floor) == 0) x = x->operands[0];
  // Rounding comes last, where storing a byte does it for free.
  const Value clamped = ir::minimum(ir::maximum(ir::mul(x, 1 / step), low), low + 255);
  return ir::mul(ir::apply(ScalarOp::round, clamped), step);
}

Value quantize_to_fp8_and_restore(Value x, float scale) {
  const double step = scale * 127.0 / largest_e4m3;
  return ir::mul(ir::apply(ScalarOp::round_e4m3, ir::mul(x, 1 / step)), step);
}

}  // namespace quench
