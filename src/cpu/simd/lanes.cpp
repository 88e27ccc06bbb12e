#include "cpu/simd/lanes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

namespace quench::cpu {
namespace {

/// A bool lane. Sums and products of integers are taken unsigned, so that they wrap.
using Flag = uint8_t;
using Word = uint64_t;

template <typename T>
T lane(const Lanes& operand, int64_t i) {
  T value;
  std::memcpy(&value, static_cast<const T*>(operand.data) + (operand.uniform ? 0 : i), sizeof(T));
  return value;
}

template <typename From, auto function>
void map_unary(const MapCall& call) {
  auto* out = static_cast<decltype(function(From{}))*>(call.out);
  const int64_t count = call.count;
  if (call.in[0].uniform) {
    std::fill_n(out, count, function(lane<From>(call.in[0], 0)));
  } else {
    std::transform(static_cast<const From*>(call.in[0].data),
                   static_cast<const From*>(call.in[0].data) + count, out, function);
  }
}

template <typename T, typename Function>
void map_pairs(const MapCall& call, Function function) {
  auto* out = static_cast<decltype(function(T{}, T{}))*>(call.out);
  const auto* a = static_cast<const T*>(call.in[0].data);
  const auto* b = static_cast<const T*>(call.in[1].data);
  const int64_t count = call.count;
  if (!call.in[0].uniform && !call.in[1].uniform) {
    for (int64_t i = 0; i < count; ++i) out[i] = function(a[i], b[i]);
  } else if (!call.in[0].uniform) {
    const T right = lane<T>(call.in[1], 0);
    for (int64_t i = 0; i < count; ++i) out[i] = function(a[i], right);
  } else {
    const T left = lane<T>(call.in[0], 0);
    for (int64_t i = 0; i < count; ++i) out[i] = function(left, lane<T>(call.in[1], i));
  }
}

template <ScalarOp op, typename T>
auto compute(T a, T b) {
  using enum ScalarOp;
  if constexpr (op == add) return a + b;
  if constexpr (op == sub) return a - b;
  if constexpr (op == mul) return a * b;
  if constexpr (op == div) return a / b;
  if constexpr (op == pow) return std::pow(a, b);
  if constexpr (op == min) return a < b || std::isnan(a) ? a : b;
  if constexpr (op == max) return a > b || std::isnan(a) ? a : b;
  if constexpr (op == bit_and) return static_cast<T>(a & b);
  if constexpr (op == bit_or) return static_cast<T>(a | b);
  if constexpr (op == bit_xor) return static_cast<T>(a ^ b);
  if constexpr (op == shift_right) return b < 64 ? a >> b : 0;
  if constexpr (op == equal) return static_cast<Flag>(a == b);
  if constexpr (op == less) return static_cast<Flag>(a < b);
  if constexpr (op == less_equal) return static_cast<Flag>(a <= b);
}

template <ScalarOp op, typename T>
void map_binary(const MapCall& call) {
  map_pairs<T>(call, [](T a, T b) { return compute<op>(a, b); });
}

template <typename T>
void map_select(const MapCall& call) {
  const auto [condition, a, b] = call.in;
  auto* out = static_cast<T*>(call.out);
  for (int64_t i = 0, count = call.count; i < count; ++i) {
    out[i] = lane<Flag>(condition, i) != 0 ? lane<T>(a, i) : lane<T>(b, i);
  }
}

/// Any operation, by its definition.
void map_any(const MapCall& call) {
  const DType from = lane_type(call.from);
  const DType to = lane_type(call.to);
  const auto arity = static_cast<size_t>(operand_count(call.op));
  std::array<Scalar, 3> operands;
  for (int64_t i = 0; i < call.count; ++i) {
    for (size_t j = 0; j < arity; ++j) {
      if (from == DType::f32) operands[j] = double{lane<float>(call.in[j], i)};
      if (from == DType::f64) operands[j] = lane<double>(call.in[j], i);
      if (from == DType::i64) operands[j] = lane<int64_t>(call.in[j], i);
      if (from == DType::boolean) operands[j] = int64_t{lane<Flag>(call.in[j], i)};
    }
    const Scalar result = apply_scalar(call.op, call.from, call.to, {operands.data(), arity});
    if (to == DType::f32) static_cast<float*>(call.out)[i] = static_cast<float>(to_double(result));
    if (to == DType::f64) static_cast<double*>(call.out)[i] = to_double(result);
    if (to == DType::i64) static_cast<int64_t*>(call.out)[i] = to_integer(result);
    if (to == DType::boolean) static_cast<Flag*>(call.out)[i] = to_integer(result) != 0;
  }
}

template <typename From, typename To>
constexpr MapKernel map_conversion = map_unary<From, [](From x) { return static_cast<To>(x); }>;

template <typename From>
MapKernel find_cast(DType to) {
  if (to == DType::boolean) return map_unary<From, [](From x) -> Flag { return x != 0; }>;
  if (to == DType::f64) return map_conversion<From, double>;
  // Two roundings are not one.
  if (is_half(to) && sizeof(From) > sizeof(float)) return map_any;
  if (is_float(to)) return map_conversion<From, float>;
  if constexpr (std::is_floating_point_v<From>) {
    if (to == DType::u64) return map_any;
    return map_unary<From, [](From x) {
      return std::abs(x) < From{0x1p62} ? static_cast<int64_t>(x) : to_integer(double{x});
    }>;
  } else {
    return map_conversion<From, int64_t>;
  }
}

/// `Wrapping` is the type to add and multiply in.
template <typename T, typename Wrapping>
MapKernel find_arithmetic(ScalarOp op) {
  using enum ScalarOp;
  // clang-format off
  switch (op) {
    case add: return map_binary<add, Wrapping>;
    case sub: return map_binary<sub, Wrapping>;
    case mul: return map_binary<mul, Wrapping>;
    case min: return map_binary<min, T>;
    case max: return map_binary<max, T>;
    case equal: return map_binary<equal, Wrapping>;
    case less: return map_binary<less, T>;
    case less_equal: return map_binary<less_equal, T>;
    case select: return map_select<Wrapping>;
    default: return map_any;
  }
  // clang-format on
}

template <typename T>
MapKernel find_bitwise(ScalarOp op) {
  if (op == ScalarOp::bit_and) return map_binary<ScalarOp::bit_and, T>;
  if (op == ScalarOp::bit_or) return map_binary<ScalarOp::bit_or, T>;
  if (op == ScalarOp::bit_xor) return map_binary<ScalarOp::bit_xor, T>;
  return nullptr;
}

template <ScalarOp op, typename T>
void fold(const FoldCall& call) {
  const auto [outer, length, inner] = std::array{call.outer, call.length, call.inner};
  const auto* in = static_cast<const T*>(call.in);
  auto* out = static_cast<T*>(call.out);
  for (int64_t row = 0; row < outer; ++row, in += length * inner) {
    for (int64_t i = 0; i < inner; ++i) {
      T total = in[i];
      for (int64_t k = 1; k < length; ++k) total = compute<op>(total, in[k * inner + i]);
      *out++ = total;
    }
  }
}

template <typename T, typename Wrapping>
FoldKernel find_fold_of(ReduceOp op) {
  if (op == ReduceOp::sum) return fold<ScalarOp::add, Wrapping>;
  if (op == ReduceOp::product) return fold<ScalarOp::mul, Wrapping>;
  return op == ReduceOp::min ? fold<ScalarOp::min, T> : fold<ScalarOp::max, T>;
}

/// The divisor's logarithm, if it is one power of two for all the lanes.
int uniform_shift(const Lanes& divisor) {
  const auto value = lane<Word>(divisor, 0);
  return divisor.uniform && std::has_single_bit(value) ? std::countr_zero(value) : -1;
}

/// Lanes outside a guard may hold anything, so no divisor may trap.
int64_t floor_quotient(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  // Many processors divide 32 bits several times faster than 64.
  if ((a | b) >> 32 == 0) return static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
  return a / b - (a % b < 0 ? 1 : 0);
}

}  // namespace

DType lane_type(DType dtype) {
  if (is_half(dtype) || dtype == DType::f8e4m3fn) return DType::f32;
  return is_integer(dtype) ? DType::i64 : dtype;
}

MapKernel find_map(ScalarOp op, DType from, DType to) {
  const DType lanes = lane_type(from);
  if (op == ScalarOp::cast) {
    if (lanes == DType::f32) return find_cast<float>(to);
    if (lanes == DType::f64) return find_cast<double>(to);
    if (lanes == DType::boolean) return find_cast<Flag>(to);
    return from == DType::u64 ? map_any : find_cast<int64_t>(to);
  }
  if (lanes == DType::f32) {
    if (const MapKernel kernel = simd().find_map(op)) return kernel;
    return op == ScalarOp::pow ? map_binary<ScalarOp::pow, float> : map_any;
  }
  if (lanes == DType::f64) {
    if (op == ScalarOp::div) return map_binary<ScalarOp::div, double>;
    return find_arithmetic<double, double>(op);
  }
  if (lanes == DType::boolean) {
    if (const MapKernel kernel = find_bitwise<Flag>(op)) return kernel;
    if (op == ScalarOp::bit_not) return map_unary<Flag, [](Flag x) -> Flag { return x == 0; }>;
    return op == ScalarOp::select ? map_select<Flag> : map_any;
  }
  if (const MapKernel kernel = find_bitwise<Word>(op)) return kernel;
  if (op == ScalarOp::shift_right && !is_signed(from))
    return map_binary<ScalarOp::shift_right, Word>;
  return from == DType::u64 ? find_arithmetic<Word, Word>(op) : find_arithmetic<int64_t, Word>(op);
}

FoldKernel find_fold(ReduceOp op, DType dtype) {
  if (lane_type(dtype) == DType::f32) return simd().find_fold(op);
  if (dtype == DType::f64) return find_fold_of<double, double>(op);
  return dtype == DType::u64 ? find_fold_of<Word, Word>(op) : find_fold_of<int64_t, Word>(op);
}

MapKernel find_unpack(DType stored) {
  // clang-format off
  switch (stored) {
    case DType::f16: case DType::bf16: return simd().find_widening(stored);
    case DType::f8e4m3fn: return map_unary<uint8_t, e4m3_to_float>;
    case DType::i8: return map_conversion<int8_t, int64_t>;
    case DType::u8: return map_conversion<uint8_t, int64_t>;
    case DType::i16: return map_conversion<int16_t, int64_t>;
    case DType::u16: return map_conversion<uint16_t, int64_t>;
    case DType::i32: return map_conversion<int32_t, int64_t>;
    case DType::u32: return map_conversion<uint32_t, int64_t>;
    default: return nullptr;
  }
  // clang-format on
}

MapKernel find_pack(DType stored) {
  if (is_half(stored)) return simd().find_narrowing(stored);
  if (stored == DType::f8e4m3fn) return map_unary<float, float_to_e4m3>;
  if (!is_integer(stored)) return nullptr;
  // clang-format off
  switch (bit_width(stored)) {
    case 8: return map_conversion<int64_t, uint8_t>;
    case 16: return map_conversion<int64_t, uint16_t>;
    case 32: return map_conversion<int64_t, uint32_t>;
    default: return nullptr;
  }
  // clang-format on
}

void map_floor_div(const MapCall& call) {
  if (const int shift = uniform_shift(call.in[1]); shift >= 0) {
    map_pairs<int64_t>(call, [shift](int64_t a, int64_t /*b*/) { return a >> shift; });
  } else {
    map_pairs<int64_t>(call, [](int64_t a, int64_t b) { return floor_quotient(a, b); });
  }
}

void map_mod(const MapCall& call) {
  if (uniform_shift(call.in[1]) >= 0) {
    map_pairs<Word>(call, [](Word a, Word b) { return a & (b - 1); });
  } else {
    map_pairs<int64_t>(call, [](int64_t a, int64_t b) -> Word {
      return b <= 0 ? 0 : static_cast<Word>(a) - static_cast<Word>(floor_quotient(a, b)) * b;
    });
  }
}

}  // namespace quench::cpu
