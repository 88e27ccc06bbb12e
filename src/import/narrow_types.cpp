#include "import/narrow_types.h"

#include <bit>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "import/formulas.h"

namespace quench::importer {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// A small float's codes without their sign bit.
struct Format {
  int mantissa_bits;
  int bias;
  int greatest;  ///< The last code of a finite number.
  int overflow;  ///< The code of what is too large.
  int nan;
  int sign;  ///< The sign bit, or 0.

  bool has_infinity() const { return overflow > greatest && overflow != nan; }
  bool has_negative_zero() const { return nan != sign; }

  /// As though every code were finite.
  double magnitude(int code) const {
    const int steps = 1 << mantissa_bits;
    const int exponent = code / steps;
    if (exponent == 0 && mantissa_bits > 0) return std::ldexp(code, 1 - bias - mantissa_bits);
    return std::ldexp(steps + code % steps, exponent - bias - mantissa_bits);
  }

  float number(int code) const {
    const int rest = code & ~sign;
    if (code == sign && !has_negative_zero()) return not_a_number;
    if (rest > greatest && !(rest == overflow && has_infinity())) return not_a_number;
    const auto size = static_cast<float>(rest > greatest ? infinity : magnitude(rest));
    return rest == code ? size : -size;
  }

  /// The least float that rounds to the code, or beyond it.
  float threshold(int code, Rounding::Direction direction) const {
    constexpr double largest = std::numeric_limits<float>::max();
    const auto just_above = [](float x) {
      return std::nextafter(x, std::numeric_limits<float>::infinity());
    };
    const auto middle = static_cast<float>((magnitude(code - 1) + magnitude(code)) / 2);
    if (mantissa_bits > 0) return code % 2 == 0 ? middle : just_above(middle);
    if (direction == Rounding::Direction::nearest) return middle;
    if (direction == Rounding::Direction::up)
      return just_above(static_cast<float>(magnitude(code - 1)));
    return static_cast<float>(magnitude(code) > largest ? infinity : magnitude(code));
  }
};

Format format_of(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::f8e4m3fn:   return {3, 7, 0x7e, 0x7f, 0x7f, 0x80};
    case DType::f8e4m3fnuz: return {3, 8, 0x7f, 0x80, 0x80, 0x80};
    case DType::f8e5m2:     return {2, 15, 0x7b, 0x7c, 0x7e, 0x80};
    case DType::f8e5m2fnuz: return {2, 16, 0x7f, 0x80, 0x80, 0x80};
    case DType::f8e8m0:     return {0, 127, 0xfe, 0xff, 0xff, 0};
    default:                return {1, 1, 0x7, 0x7, 0x0, 0x8};  // f4e2m1, which has no NaN.
  }
  // clang-format on
}

Value encode_float(Value x, const Format& format, Rounding rounding) {
  std::vector<float> thresholds{0};
  for (int code = 1; code <= format.greatest; ++code) {
    thresholds.push_back(format.threshold(code, rounding.direction));
  }
  const Value size = abs(x);
  Value code = scalar(*x->graph, DType::i32, int64_t{0});
  for (auto step = static_cast<int>(std::bit_floor(thresholds.size() - 1)); step > 0; step /= 2) {
    const Value higher = minimum(add(code, step), format.greatest);
    code = select(less_equal(look_up(thresholds, higher), size), higher, code);
  }
  if (!rounding.saturate) {
    const double too_large = format.threshold(format.greatest + 1, rounding.direction);
    code = select(less_equal(too_large, size), format.overflow, code);
  }
  const Value is_negative =
      format.has_negative_zero() ? has_sign_bit(x) : both(less(x, 0), less(0, code));
  code = select(is_negative, either(code, format.sign), code);
  return cast(select(is_nan(x), format.nan, code), DType::u8);
}

Value low_half(Value bytes) { return both(bytes, 0xf); }

/// One byte for each element of a tensor of a 4-bit type.
Value unpack(Value bytes, const Shape& shape) {
  const Value high_half = apply(ScalarOp::shift_right, {bytes, 4});
  const Value pairs = stack({low_half(bytes), high_half}, 1);
  return reshape(slice(reshape(pairs, {pairs->size()}), 0, 0, product(shape)), shape);
}

}  // namespace

DType stored_type(DType dtype) { return is_native(dtype) ? dtype : DType::u8; }

Item decode(Value stored, DType dtype) {
  if (is_native(dtype)) return stored;
  if (bit_width(dtype) == 4) stored = low_half(stored);
  if (dtype == DType::u4) return {stored, dtype};
  if (dtype == DType::i4)
    return {sub(apply(ScalarOp::bit_xor, {cast(stored, DType::i8), 8}), 8), dtype};
  std::vector<float> numbers(size_t{1} << bit_width(dtype));
  for (int code = 0; code < std::ssize(numbers); ++code)
    numbers[code] = format_of(dtype).number(code);
  const Value decoded = look_up(numbers, cast(stored, DType::i32));
  // That changes no number, but shows the passes that FP8 holds them.
  return {dtype == DType::f8e4m3fn ? apply(ScalarOp::round_e4m3, decoded) : decoded, dtype};
}

Value encode(Value numbers, DType dtype, Rounding rounding) {
  if (is_native(dtype)) return cast(numbers, dtype);
  if (is_integer(dtype)) return low_half(cast(numbers, DType::u8));
  return encode_float(cast(numbers, DType::f32), format_of(dtype), rounding);
}

Item convert_to(Value numbers, DType dtype, Rounding rounding) {
  if (dtype == DType::f8e4m3fn && rounding.saturate) {
    return {apply(ScalarOp::round_e4m3, cast(numbers, DType::f32)), dtype};
  }
  return decode(encode(numbers, dtype, rounding), dtype);
}

Item constant_item(Graph& graph, const Tensor& tensor) {
  return constant_item(tensor, [&](const Tensor& stored) { return constant(graph, stored); });
}

Item constant_item(const Tensor& tensor, const std::function<Value(const Tensor&)>& node_of) {
  if (!onnx::is_known(tensor.dtype)) {
    fail("tensors of {} are not supported", onnx::type_name(tensor.dtype));
  }
  if (is_native(tensor.dtype)) return node_of(tensor);
  const Shape shape = to_shape(tensor.dims);
  const Value bytes =
      node_of({DType::u8, {static_cast<int64_t>(tensor.bytes.size())}, tensor.bytes});
  return decode(bit_width(tensor.dtype) == 4 ? unpack(bytes, shape) : reshape(bytes, shape),
                tensor.dtype);
}

}  // namespace quench::importer
