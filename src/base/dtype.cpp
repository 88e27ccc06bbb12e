#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"

namespace quench {
namespace {

enum class Family : std::uint8_t { boolean, unsigned_integer, signed_integer, floating };

struct Traits {
  std::string_view name;
  int bits;
  Family family;
};

Traits traits_of(DType dtype) {
  using enum Family;
  // clang-format off
  switch (dtype) {
    case DType::boolean:    return {"bool", 8, boolean};
    case DType::u4:         return {"u4", 4, unsigned_integer};
    case DType::u8:         return {"u8", 8, unsigned_integer};
    case DType::u16:        return {"u16", 16, unsigned_integer};
    case DType::u32:        return {"u32", 32, unsigned_integer};
    case DType::u64:        return {"u64", 64, unsigned_integer};
    case DType::i4:         return {"i4", 4, signed_integer};
    case DType::i8:         return {"i8", 8, signed_integer};
    case DType::i16:        return {"i16", 16, signed_integer};
    case DType::i32:        return {"i32", 32, signed_integer};
    case DType::i64:        return {"i64", 64, signed_integer};
    case DType::f4e2m1:     return {"f4e2m1", 4, floating};
    case DType::f8e4m3fn:   return {"f8e4m3fn", 8, floating};
    case DType::f8e4m3fnuz: return {"f8e4m3fnuz", 8, floating};
    case DType::f8e5m2:     return {"f8e5m2", 8, floating};
    case DType::f8e5m2fnuz: return {"f8e5m2fnuz", 8, floating};
    case DType::f8e8m0:     return {"f8e8m0", 8, floating};
    case DType::f16:        return {"f16", 16, floating};
    case DType::bf16:       return {"bf16", 16, floating};
    case DType::f32:        return {"f32", 32, floating};
    case DType::f64:        return {"f64", 64, floating};
  }
  // clang-format on
  fail("element type {} is not supported", static_cast<int>(dtype));
}

constexpr uint32_t float_sign = 0x80000000U;
constexpr uint32_t float_infinity = 0x7f800000U;
/// The difference between the exponent biases of float and half, in a float's exponent field.
constexpr uint32_t half_rebias = (127U - 15U) << 23U;

/// Drops the low `count` bits, rounding to nearest even.
uint32_t round_off(uint32_t bits, uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

/// Without branches, so that a loop over it is vectorised.
[[gnu::always_inline]] inline uint16_t half_bits_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & ~float_sign;
  const auto from = [&](uint32_t least, uint32_t above, uint32_t below) {
    const uint32_t mask = 0 - static_cast<uint32_t>(magnitude >= least);
    return (above & mask) | (below & ~mask);
  };
  // Floats just above 0.5 are spaced as half's subnormals are, so the addition does the rounding.
  const float shifted = std::bit_cast<float>(magnitude) + 0.5F;
  uint32_t half = std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(0.5F);
  half = from(std::bit_cast<uint32_t>(0x1p-14F), round_off(magnitude - half_rebias, 13), half);
  half = from(std::bit_cast<uint32_t>(65536.0F), 0x7c00U, half);
  return (bits & float_sign) >> 16U | from(float_infinity + 1, 0x7e00U, half);
}

}  // namespace

std::string_view dtype_name(DType dtype) { return traits_of(dtype).name; }

int bit_width(DType dtype) { return traits_of(dtype).bits; }

size_t byte_size(DType dtype, int64_t elements) {
  size_t bits = 0;
  if (elements < 0 || __builtin_mul_overflow(elements, bit_width(dtype), &bits)) {
    fail("a tensor of {} {} elements cannot be held in memory", elements, dtype_name(dtype));
  }
  return bits / 8 + (bits % 8 == 0 ? 0 : 1);
}

bool is_float(DType dtype) { return traits_of(dtype).family == Family::floating; }

bool is_integer(DType dtype) { return dtype != DType::boolean && !is_float(dtype); }

bool is_signed(DType dtype) {
  return traits_of(dtype).family >= Family::signed_integer && dtype != DType::f8e8m0;
}

bool is_native(DType dtype) { return bit_width(dtype) >= (is_float(dtype) ? 16 : 8); }

float half_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16U;
  const uint32_t magnitude = bits & 0x7fffU;
  uint32_t result = (magnitude << 13U) + half_rebias;
  if (magnitude >= 0x7c00U) result |= float_infinity;
  if (magnitude < 0x400U)
    result = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | result);
}

uint16_t float_to_half(float value) { return half_bits_of(value); }

void floats_to_halves(const std::byte* floats, std::byte* halves, int64_t count) {
  // At -O2, only a loop of a fixed length is vectorised.
  constexpr int64_t batch = 256;
  std::array<float, batch> from = {};
  std::array<uint16_t, batch> to = {};
  for (int64_t first = 0; first < count; first += batch) {
    const int64_t length = std::min(batch, count - first);
    std::memcpy(from.data(), floats + first * sizeof(float), length * sizeof(float));
    for (int64_t i = 0; i < batch; ++i) to[i] = half_bits_of(from[i]);
    std::memcpy(halves + first * sizeof(uint16_t), to.data(), length * sizeof(uint16_t));
  }
}

float bfloat_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & ~float_sign) > float_infinity) return (bits >> 16U) | 0x40U;
  return round_off(bits, 16);
}

/// But for NaN, its bits are those of a half that is 256 times smaller.
float e4m3_to_float(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fU;
  return 256 * half_to_float((bits & 0x80U) << 8U | (magnitude == 0x7fU ? 0xfcU : magnitude) << 7U);
}

uint8_t float_to_e4m3(float value) {
  constexpr uint32_t rebias = (127U - 7U) << 23U;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits & float_sign) >> 24U;
  if ((bits & ~float_sign) > float_infinity) return 0x7fU;
  const uint32_t magnitude = std::min(bits & ~float_sign, std::bit_cast<uint32_t>(largest_e4m3));
  if (magnitude >= std::bit_cast<uint32_t>(0x1p-6F))
    return sign | round_off(magnitude - rebias, 20);
  const float shifted = std::bit_cast<float>(magnitude) + 0x1p14F;  // As for half.
  return sign | (std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(0x1p14F));
}

}  // namespace quench
