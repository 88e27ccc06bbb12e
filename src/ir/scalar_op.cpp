#include "ir/scalar_op.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace quench {
namespace {

struct Row {
  std::string_view name;
  int operands;
  int cost;
};

// In the order of ScalarOp.
constexpr auto rows = std::to_array<Row>({
    {"cast", 1, 1},     {"neg", 1, 1},        {"abs", 1, 1},        {"sqrt", 1, 4},
    {"exp", 1, 6},      {"expm1", 1, 12},     {"log", 1, 10},       {"log1p", 1, 14},
    {"sin", 1, 20},     {"cos", 1, 20},       {"tan", 1, 24},       {"asin", 1, 20},
    {"acos", 1, 20},    {"atan", 1, 20},      {"sinh", 1, 20},      {"cosh", 1, 20},
    {"asinh", 1, 30},   {"acosh", 1, 30},     {"atanh", 1, 24},     {"tanh", 1, 12},
    {"sigmoid", 1, 10}, {"erf", 1, 16},       {"floor", 1, 1},      {"ceil", 1, 1},
    {"round", 1, 1},    {"round_e4m3", 1, 1}, {"bit_not", 1, 1},    {"add", 2, 1},
    {"sub", 2, 1},      {"mul", 2, 1},        {"div", 2, 4},        {"rem", 2, 16},
    {"pow", 2, 30},     {"min", 2, 1},        {"max", 2, 1},        {"bit_and", 2, 1},
    {"bit_or", 2, 1},   {"bit_xor", 2, 1},    {"shift_left", 2, 1}, {"shift_right", 2, 1},
    {"equal", 2, 1},    {"less", 2, 1},       {"less_equal", 2, 1}, {"select", 3, 1},
});
static_assert(rows.size() == static_cast<size_t>(ScalarOp::select) + 1);

const Row& row_of(ScalarOp op) { return rows.at(static_cast<size_t>(op)); }

[[noreturn]] void undefined_on(ScalarOp op, DType dtype) {
  fail("{} is not defined on {}", op_name(op), dtype_name(dtype));
}

int64_t wrap(uint64_t bits, DType dtype) {
  if (dtype == DType::boolean) return bits != 0 ? 1 : 0;
  const auto spare = static_cast<unsigned>(64 - bit_width(dtype));
  if (is_signed(dtype)) return static_cast<int64_t>(bits << spare) >> spare;
  return static_cast<int64_t>((bits << spare) >> spare);
}

template <typename Number>
double round_to_float(Number value, DType dtype) {
  if (dtype == DType::f64) return static_cast<double>(value);
  const auto single = static_cast<float>(value);
  if (dtype == DType::f16) return half_to_float(float_to_half(single));
  if (dtype == DType::bf16) return bfloat_to_float(float_to_bfloat(single));
  return single;
}

Scalar cast_scalar(Scalar value, DType from, DType to) {
  if (!is_float(from)) {
    const int64_t whole = to_integer(value);
    const auto bits = static_cast<uint64_t>(whole);
    if (!is_float(to)) return wrap(bits, to);
    return from == DType::u64 ? round_to_float(bits, to) : round_to_float(whole, to);
  }
  const double real = to_double(value);
  if (is_float(to)) return round_to_float(real, to);
  if (to == DType::boolean) return int64_t{real != 0 ? 1 : 0};
  if (to == DType::u64 && real >= 0x1p63) {
    return real >= 0x1p64 ? int64_t{-1} : static_cast<int64_t>(static_cast<uint64_t>(real));
  }
  return wrap(static_cast<uint64_t>(to_integer(value)), to);
}

template <typename Number>
int64_t compare(ScalarOp op, Number a, Number b) {
  if (op == ScalarOp::equal) return a == b ? 1 : 0;
  return (op == ScalarOp::less ? a < b : a <= b) ? 1 : 0;
}

double apply_real(ScalarOp op, DType dtype, double a, double b) {
  switch (op) {
      // clang-format off
    case ScalarOp::neg: return -a;
    case ScalarOp::abs: return std::fabs(a);
    case ScalarOp::sqrt: return std::sqrt(a);
    case ScalarOp::exp: return std::exp(a);
    case ScalarOp::expm1: return std::expm1(a);
    case ScalarOp::log: return std::log(a);
    case ScalarOp::log1p: return std::log1p(a);
    case ScalarOp::sin: return std::sin(a);
    case ScalarOp::cos: return std::cos(a);
    case ScalarOp::tan: return std::tan(a);
    case ScalarOp::asin: return std::asin(a);
    case ScalarOp::acos: return std::acos(a);
    case ScalarOp::atan: return std::atan(a);
    case ScalarOp::sinh: return std::sinh(a);
    case ScalarOp::cosh: return std::cosh(a);
    case ScalarOp::asinh: return std::asinh(a);
    case ScalarOp::acosh: return std::acosh(a);
    case ScalarOp::atanh: return std::atanh(a);
    case ScalarOp::tanh: return std::tanh(a);
    case ScalarOp::sigmoid: return 1 / (1 + std::exp(-a));
    case ScalarOp::erf: return std::erf(a);
    case ScalarOp::floor: return std::floor(a);
    case ScalarOp::ceil: return std::ceil(a);
    case ScalarOp::round: return std::nearbyint(a);
    case ScalarOp::round_e4m3: return round_to_e4m3(static_cast<float>(a));
    case ScalarOp::add: return a + b;
    case ScalarOp::sub: return a - b;
    case ScalarOp::mul: return a * b;
    case ScalarOp::div: return a / b;
    case ScalarOp::rem: return std::fmod(a, b);
    case ScalarOp::pow: return std::pow(a, b);
    case ScalarOp::min: return std::isnan(b) ? b : std::min(a, b);
    case ScalarOp::max: return std::isnan(b) ? b : std::max(a, b);
    default: undefined_on(op, dtype);
      // clang-format on
  }
}

uint64_t integer_power(uint64_t base, uint64_t exponent, bool has_sign) {
  const auto signed_base = static_cast<int64_t>(base);
  const bool reciprocal = has_sign && static_cast<int64_t>(exponent) < 0;
  if (reciprocal && signed_base != 1 && signed_base != -1) return 0;
  uint64_t result = 1;
  for (; exponent != 0; exponent >>= 1U, base *= base) {
    if ((exponent & 1U) != 0) result *= base;
  }
  return result;
}

uint64_t integer_quotient(uint64_t a, uint64_t b, bool has_sign) {
  if (b == 0) return 0;
  if (!has_sign) return a / b;
  if (static_cast<int64_t>(b) == -1) return 0 - a;  // The least int64 would trap.
  return static_cast<uint64_t>(static_cast<int64_t>(a) / static_cast<int64_t>(b));
}

// On the operands' bits, sign-extended, so that overflow is defined. The caller wraps the result.
uint64_t apply_integer(ScalarOp op, DType dtype, uint64_t a, uint64_t b) {
  const bool has_sign = is_signed(dtype);
  const auto signed_a = static_cast<int64_t>(a);
  const bool a_is_less = has_sign ? signed_a < static_cast<int64_t>(b) : a < b;
  const bool shifts_out = b >= static_cast<uint64_t>(bit_width(dtype));
  switch (op) {
      // clang-format off
    case ScalarOp::neg: return 0 - a;
    case ScalarOp::abs: return has_sign && signed_a < 0 ? 0 - a : a;
    case ScalarOp::floor: case ScalarOp::ceil: case ScalarOp::round: return a;
    case ScalarOp::bit_not: return dtype == DType::boolean ? a ^ 1U : ~a;
    case ScalarOp::add: return a + b;
    case ScalarOp::sub: return a - b;
    case ScalarOp::mul: return a * b;
    case ScalarOp::div: return integer_quotient(a, b, has_sign);
    case ScalarOp::rem: return b == 0 ? 0 : a - integer_quotient(a, b, has_sign) * b;
    case ScalarOp::pow: return integer_power(a, b, has_sign);
    case ScalarOp::min: return a_is_less ? a : b;
    case ScalarOp::max: return a_is_less ? b : a;
    case ScalarOp::bit_and: return a & b;
    case ScalarOp::bit_or: return a | b;
    case ScalarOp::bit_xor: return a ^ b;
    case ScalarOp::shift_left: return shifts_out ? 0 : a << b;
    case ScalarOp::shift_right:
      if (shifts_out) return 0;
      return has_sign ? static_cast<uint64_t>(signed_a >> b) : a >> b;
    default: undefined_on(op, dtype);
      // clang-format on
  }
}

}  // namespace

std::string_view op_name(ScalarOp op) { return row_of(op).name; }
int operand_count(ScalarOp op) { return row_of(op).operands; }
int op_cost(ScalarOp op) { return row_of(op).cost; }

std::string_view op_name(ReduceOp op) {
  constexpr std::array<std::string_view, 4> names = {"sum", "product", "min", "max"};
  return names.at(static_cast<size_t>(op));
}

ScalarOp combiner(ReduceOp op) {
  constexpr std::array ops = {ScalarOp::add, ScalarOp::mul, ScalarOp::min, ScalarOp::max};
  return ops.at(static_cast<size_t>(op));
}

Scalar identity_of(ReduceOp op, DType dtype) {
  if (op == ReduceOp::sum || op == ReduceOp::product) {
    return cast_scalar(int64_t{op == ReduceOp::sum ? 0 : 1}, DType::i64, dtype);
  }
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (is_float(dtype)) return op == ReduceOp::min ? infinity : -infinity;
  const uint64_t least =
      is_signed(dtype) ? uint64_t{1} << static_cast<unsigned>(bit_width(dtype) - 1) : 0;
  return wrap(op == ReduceOp::min ? ~least : least, dtype);
}

Scalar apply_scalar(ScalarOp op, DType from, DType to, std::span<const Scalar> operands) {
  if (op == ScalarOp::cast) return cast_scalar(operands[0], from, to);
  if (op == ScalarOp::select) return operands[to_integer(operands[0]) != 0 ? 1 : 2];
  if (is_float(from)) {
    const double a = to_double(operands.front());
    const double b = to_double(operands.back());
    if (is_comparison(op)) return compare(op, a, b);
    return round_to_float(apply_real(op, from, a, b), is_half(to) ? DType::f32 : to);
  }
  const int64_t a = to_integer(operands.front());
  const int64_t b = to_integer(operands.back());
  const auto a_bits = static_cast<uint64_t>(a);
  const auto b_bits = static_cast<uint64_t>(b);
  if (is_comparison(op)) return is_signed(from) ? compare(op, a, b) : compare(op, a_bits, b_bits);
  return wrap(apply_integer(op, from, a_bits, b_bits), to);
}

}  // namespace quench
