#include "base/error.h"
#include "import/formulas.h"
#include "import/narrow_types.h"
#include "import/operators.h"

namespace quench::importer {
namespace {

template <ScalarOp op>
Value unary(const OnnxNode& node) {
  return apply(op, node.input(0));
}

/// For a function of real numbers, which early operator sets allow on integers too.
template <ScalarOp op>
Value real_function(const OnnxNode& node) {
  return cast(apply(op, as_float(node.input(0))), node.input(0)->dtype);
}

template <ScalarOp op>
Value binary(const OnnxNode& node) {
  return apply(op, {node.input(0), node.input(1)});
}

template <ScalarOp op>
Value swapped(const OnnxNode& node) {
  return apply(op, {node.input(1), node.input(0)});
}

template <ScalarOp op>
Value variadic(const OnnxNode& node) {
  Value result = nullptr;
  for (const Value x : node.inputs()) {
    result = result == nullptr ? x : node.flow().abbreviate(apply(op, {result, x}));
  }
  return result;
}

Value integer_input(const OnnxNode& node, int i) {
  const Value x = node.input(i);
  if (is_float(x->dtype))
    fail("input {} must be of an integer type or bool, not {}", i, dtype_name(x->dtype));
  return x;
}

template <ScalarOp op>
Value bitwise(const OnnxNode& node) {
  return apply(op, {integer_input(node, 0), node.input(1)});
}

Value bitwise_not(const OnnxNode& node) { return inverted(integer_input(node, 0)); }

Value bit_shift(const OnnxNode& node) {
  const Value x = integer_input(node, 0);
  const Value amount = node.input(1);
  if (node.choice("direction", {"LEFT", "RIGHT"}) == "LEFT")
    return apply(ScalarOp::shift_left, {x, amount});
  if (!is_signed(x->dtype)) return apply(ScalarOp::shift_right, {x, amount});
  // An amount that is out of range leaves only copies of the sign.
  const int most = bit_width(x->dtype) - 1;
  return apply(ScalarOp::shift_right, {x, select(less(amount, 0), most, minimum(amount, most))});
}

Value average(const OnnxNode& node) {
  return div(variadic<ScalarOp::add>(node), std::ssize(node.items()));
}

Value reciprocal(const OnnxNode& node) { return div(1, node.input(0)); }

Value sign(const OnnxNode& node) {
  const Value x = node.input(0);
  return select(less(0, x), 1, select(less(x, 0), -1, x));
}

Value power(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value exponent = node.input(1);
  const Value base = is_float(exponent->dtype) ? as_float(x) : x;
  return cast(pow(base, cast(exponent, base->dtype)), x->dtype);
}

Value modulo(const OnnxNode& node) {
  const Value divisor = node.input(1);
  const Value rest = apply(ScalarOp::rem, {node.input(0), divisor});
  if (node.flag("fmod") || !is_signed(rest->dtype)) return rest;
  // The result takes the divisor's sign.
  const Value is_opposite = select(less(divisor, 0), less(0, rest), less(rest, 0));
  return select(is_opposite, add(rest, divisor), rest);
}

Value clip(const OnnxNode& node) {
  Value x = node.input(0);
  if (node.has("min")) x = maximum(x, node.real("min"));
  if (node.has_input(1)) x = maximum(x, node.scalar_input(1));
  if (node.has("max")) x = minimum(x, node.real("max"));
  if (node.has_input(2)) x = minimum(x, node.scalar_input(2));
  return x;
}

Value where(const OnnxNode& node) { return select(node.input(0), node.input(1), node.input(2)); }

Value detect_nan(const OnnxNode& node) { return is_nan(node.input(0)); }

Value detect_infinity(const OnnxNode& node) {
  const Value x = as_float(node.input(0));
  Value found = full(node.graph(), DType::boolean, x->shape, int64_t{0});
  if (node.flag("detect_positive", true)) found = equal(x, infinity);
  return node.flag("detect_negative", true) ? either(found, equal(x, -infinity)) : found;
}

Item cast_input(const OnnxNode& node, DType dtype) {
  using enum Rounding::Direction;
  const std::string mode = node.choice("round_mode", {"up", "down", "nearest"});
  const Rounding::Direction direction = mode == "up" ? up : mode == "down" ? down : nearest;
  return convert_to(node.input(0), dtype, {node.flag("saturate", true), direction});
}

Item cast_to(const OnnxNode& node) { return cast_input(node, node.dtype("to")); }
Item cast_like(const OnnxNode& node) { return cast_input(node, node.item(1).dtype); }

Item identity(const OnnxNode& node) {
  return node.items().empty() ? node.item(0) : node.items().front();
}

}  // namespace

Operators elementwise_operators() {
  return {
      {"Abs", unary<ScalarOp::abs>},
      {"Acos", real_function<ScalarOp::acos>},
      {"Acosh", real_function<ScalarOp::acosh>},
      {"Add", binary<ScalarOp::add>},
      {"And", bitwise<ScalarOp::bit_and>},
      {"Asin", real_function<ScalarOp::asin>},
      {"Asinh", real_function<ScalarOp::asinh>},
      {"Atan", real_function<ScalarOp::atan>},
      {"Atanh", real_function<ScalarOp::atanh>},
      {"BitShift", bit_shift},
      {"BitwiseAnd", bitwise<ScalarOp::bit_and>},
      {"BitwiseNot", bitwise_not},
      {"BitwiseOr", bitwise<ScalarOp::bit_or>},
      {"BitwiseXor", bitwise<ScalarOp::bit_xor>},
      {"Cast", cast_to},
      {"CastLike", cast_like},
      {"Ceil", unary<ScalarOp::ceil>},
      {"Clip", clip},
      {"Cos", real_function<ScalarOp::cos>},
      {"Cosh", real_function<ScalarOp::cosh>},
      {"Div", binary<ScalarOp::div>},
      {"Equal", binary<ScalarOp::equal>},
      {"Erf", real_function<ScalarOp::erf>},
      {"Exp", real_function<ScalarOp::exp>},
      {"Expm1", real_function<ScalarOp::expm1>},
      {"Floor", unary<ScalarOp::floor>},
      {"Greater", swapped<ScalarOp::less>},
      {"GreaterOrEqual", swapped<ScalarOp::less_equal>},
      {"Identity", identity},
      {"IsInf", detect_infinity},
      {"IsNaN", detect_nan},
      {"Less", binary<ScalarOp::less>},
      {"LessOrEqual", binary<ScalarOp::less_equal>},
      {"Log", real_function<ScalarOp::log>},
      {"Log1p", real_function<ScalarOp::log1p>},
      {"Max", variadic<ScalarOp::max>},
      {"Mean", average, Types::widened},
      {"Min", variadic<ScalarOp::min>},
      {"Mod", modulo},
      {"Mul", binary<ScalarOp::mul>},
      {"Neg", unary<ScalarOp::neg>},
      {"Not", bitwise_not},
      {"Or", bitwise<ScalarOp::bit_or>},
      {"Pow", power, Types::widened},
      {"Reciprocal", reciprocal},
      {"Round", unary<ScalarOp::round>},
      {"Sigmoid", real_function<ScalarOp::sigmoid>},
      {"Sign", sign},
      {"Sin", real_function<ScalarOp::sin>},
      {"Sinh", real_function<ScalarOp::sinh>},
      {"Sqrt", real_function<ScalarOp::sqrt>},
      {"Sub", binary<ScalarOp::sub>},
      {"Sum", variadic<ScalarOp::add>},
      {"Tan", real_function<ScalarOp::tan>},
      {"Tanh", real_function<ScalarOp::tanh>},
      {"Where", where},
      {"Xor", bitwise<ScalarOp::bit_xor>},
  };
}

}  // namespace quench::importer
