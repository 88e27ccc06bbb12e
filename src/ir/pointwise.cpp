// The builder's leaves and pointwise operations.

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/query.h"

namespace quench::ir {
namespace {

bool is_uniformly(Value value, double number) {
  const auto uniform = known_uniform(value);
  return uniform && to_double(*uniform) == number;
}

/// Whether every value of `from` is also one of `to`.
bool widens(DType from, DType to) {
  if (from == DType::boolean) return true;
  if (is_float(from) != is_float(to) || bit_width(to) <= bit_width(from)) return false;
  return is_signed(to) || !is_signed(from);
}

std::optional<Value> simplify_power(Value x, Value exponent) {
  if (is_uniformly(exponent, 1)) return x;
  if (is_uniformly(exponent, 2)) return mul(x, x);
  if (is_uniformly(exponent, 3) && !is_half(x->dtype)) return mul(mul(x, x), x);
  if (is_uniformly(exponent, 0.5)) return apply(ScalarOp::sqrt, x);
  return std::nullopt;
}

std::optional<Expr> as_formula(Value value) {
  if (const auto* iota = value->as<op::Iota>()) return iota->element;
  const auto uniform = value->dtype == DType::i64 ? known_uniform(value) : std::nullopt;
  // Far from the limits, so that a difference cannot overflow.
  if (!uniform || std::abs(to_double(*uniform)) > 1e12) return std::nullopt;
  return to_integer(*uniform);
}

/// Exporters give a mask an axis by a test that always holds, such as position >= 0.
std::optional<Value> decide_order(Value a, Value b, bool strictly) {
  const auto low = as_formula(a);
  const auto high = as_formula(b);
  if (!low || !high) return std::nullopt;
  const Expr slack = *high - *low - (strictly ? 1 : 0);
  if (!provably_nonnegative(slack) && !provably_less(slack, 0)) return std::nullopt;
  return full(*a->graph, DType::boolean, a->shape, int64_t{provably_nonnegative(slack) ? 1 : 0});
}

std::optional<Value> simplify(ScalarOp op, DType dtype, const std::vector<Value>& operands) {
  const Value a = operands[0];
  const Value b = operands.back();
  switch (op) {
    case ScalarOp::cast: {
      const auto* inner = a->as<op::Pointwise>();
      if (inner == nullptr || inner->scalar != ScalarOp::cast) break;
      if (widens(a->operands[0]->dtype, a->dtype)) return cast(a->operands[0], dtype);
      break;
    }
    case ScalarOp::add:
      if (is_uniformly(a, 0)) return b;
      [[fallthrough]];
    case ScalarOp::sub:
      if (is_uniformly(b, 0)) return a;
      break;
    case ScalarOp::mul:
      if (is_uniformly(a, 1)) return b;
      [[fallthrough]];
    case ScalarOp::div:
      if (is_uniformly(b, 1)) return a;
      break;
    case ScalarOp::less:
    case ScalarOp::less_equal:
      return decide_order(a, b, op == ScalarOp::less);
    case ScalarOp::pow:
      return simplify_power(a, b);
    case ScalarOp::select:
      if (is_uniformly(a, 1) || operands[1] == b) return operands[1];
      if (is_uniformly(a, 0)) return b;
      break;
    default:
      break;
  }
  return std::nullopt;
}

/// Whether the value would read inside its source even if it had more elements along the axes that
/// its index does not use. A view need only be right where it has elements.
bool is_inside_regardless(Value value) {
  const auto* view = value->as<op::Reindex>();
  if (view == nullptr) return value->is<op::Iota>();
  Guard unproved;
  for (size_t axis = 0; axis < view->index.size(); ++axis) {
    add_bounds(unproved, view->index[axis], value->operands[0]->shape[axis]);
  }
  return std::ranges::all_of(unproved, [&](const Expr& condition) {
    return std::ranges::count(view->guard, condition) != 0;
  });
}

/// The one operand that is not uniform, if it is a view that shows its source more than once.
Value sole_repeating_view(const std::vector<Value>& operands) {
  Value view = nullptr;
  for (const Value operand : operands) {
    if (operand == view || known_uniform(operand)) continue;
    if (view != nullptr) return nullptr;
    view = operand;
  }
  const bool qualifies = view != nullptr && view->is<op::Reindex>() && !is_guarded(view) &&
                         typical_size(view) > typical_size(source_of(view));
  return qualifies ? view : nullptr;
}

/// The operands have one shape.
Value pointwise(ScalarOp op, DType dtype, std::vector<Value> operands) {
  if (const auto simpler = simplify(op, dtype, operands)) return *simpler;
  const Shape shape = operands[0]->shape;

  // Work that is the same all along an axis is done once, and broadcast afterwards.
  std::vector<bool> varies(shape.size());
  for (const Value operand : operands) {
    const std::vector<bool> own = varying_axes(operand);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      varies[axis] = varies[axis] || own[axis] || shape[axis] == 1 || shape[axis] == 0;
    }
  }
  if (std::ranges::find(varies, false) != varies.end()) {
    for (Value& operand : operands) operand = narrow(operand, varies);
    return broadcast_to(pointwise(op, dtype, std::move(operands)), shape);
  }
  const Value view = sole_repeating_view(operands);
  if (view == nullptr) return make(op::Pointwise{op}, dtype, shape, std::move(operands));
  const Value source = source_of(view);
  for (Value& operand : operands) {
    const auto uniform = operand == view ? std::nullopt : known_uniform(operand);
    operand = uniform ? full(*source->graph, operand->dtype, source->shape, *uniform) : source;
  }
  return reindex(pointwise(op, dtype, std::move(operands)), shape, view_of(view).index);
}

}  // namespace

Value constant(Graph& graph, Tensor tensor) {
  const DType dtype = tensor.dtype;
  Shape shape = to_shape(tensor.dims);
  return graph.intern(op::Constant{std::move(tensor)}, dtype, std::move(shape), {});
}

Value scalar(Graph& graph, DType dtype, Scalar value) {
  return constant(graph, Tensor::filled(dtype, {}, value));
}

Value full(Graph& graph, DType dtype, const Shape& shape, Scalar value) {
  return reindex(scalar(graph, dtype, value), shape, {});
}

std::vector<bool> varying_axes(Value value) {
  std::vector<Expr> dependencies;
  if (const auto* view = value->as<op::Reindex>()) {
    dependencies = view->index;
    dependencies.insert(dependencies.end(), view->guard.begin(), view->guard.end());
  } else if (const auto* iota = value->as<op::Iota>()) {
    dependencies = {iota->element};
  } else {
    dependencies = variables_over(value->shape);
  }
  std::vector<bool> varies(value->rank());
  for (int axis = 0; axis < value->rank(); ++axis) {
    varies[axis] = std::ranges::any_of(dependencies, [&](const Expr& e) { return e.uses(axis); }) ||
                   (!provably_less(0, value->shape[axis]) && !is_inside_regardless(value));
  }
  return varies;
}

Value apply(ScalarOp op, std::vector<Operand> operands) {
  ensure(std::ssize(operands) == operand_count(op), "an operation gets all its operands");
  const size_t first_data = op == ScalarOp::select ? 1 : 0;
  Graph* graph = nullptr;
  std::optional<DType> data_type;
  Shape shape;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value value = operands[i].value;
    if (value == nullptr) continue;
    graph = value->graph;
    shape = broadcast_shapes(*graph, shape, value->shape);
    const DType expected = i < first_data ? DType::boolean : data_type.value_or(value->dtype);
    if (value->dtype != expected) {
      fail("{} needs an operand of type {}, not {}", op_name(op), dtype_name(expected),
           dtype_name(value->dtype));
    }
    if (i >= first_data) data_type = expected;
  }
  ensure(graph != nullptr, "an operation has a tensor among its operands");
  const bool whole = std::holds_alternative<int64_t>(operands.back().number);
  const DType dtype = data_type.value_or(whole ? DType::i64 : DType::f32);

  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Operand& operand : operands) {
    values.push_back(operand.value != nullptr ? broadcast_to(operand.value, shape)
                                              : full(*graph, dtype, shape, operand.number));
  }
  return pointwise(op, is_comparison(op) ? DType::boolean : dtype, std::move(values));
}

Value cast(Value x, DType dtype) {
  return x->dtype == dtype ? x : pointwise(ScalarOp::cast, dtype, {x});
}

}  // namespace quench::ir
