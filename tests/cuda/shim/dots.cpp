#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "shim.h"

namespace shim {
namespace {

template <typename Bits, typename Widen>
float dot_of(const void* a, const void* b, Widen widen) {
  std::array<Bits, 32 / sizeof(Bits)> left{};
  std::array<Bits, 32 / sizeof(Bits)> right{};
  std::memcpy(left.data(), a, sizeof left);
  std::memcpy(right.data(), b, sizeof right);
  float sum = 0;
  for (size_t i = 0; i < left.size(); ++i) sum += widen(left[i]) * widen(right[i]);
  return sum;
}

template <typename Left>
float dot_of_bytes(const void* a, const void* b) {
  const auto* left = static_cast<const Left*>(a);
  return static_cast<float>(std::inner_product(left, left + 32, static_cast<const int8_t*>(b), 0));
}

const auto halves = [] {
  std::array<float, 1 << 16> table{};
  for (size_t bits = 0; bits < table.size(); ++bits) {
    table[bits] = std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  }
  return table;
}();

/// The finite ones that are not negative, by their bits.
const auto e4m3_numbers = [] {
  std::array<float, 127> table{};
  for (int bits = 0; bits < 127; ++bits) {
    table[bits] = std::ldexp(bits < 8 ? bits : 8 + bits % 8, std::max(bits / 8, 1) - 10);
  }
  return table;
}();

}  // namespace

float e4m3_to_float(unsigned char bits) {
  if (bits % 128 == 127) return NAN;
  return bits < 128 ? e4m3_numbers[bits] : -e4m3_numbers[bits - 128];
}

unsigned char float_to_e4m3(float value) {
  if (std::isnan(value)) return 127;
  const float size = std::abs(value);
  auto bits = std::lower_bound(&e4m3_numbers[1], &e4m3_numbers.back(), size) - e4m3_numbers.data();
  const float middle = (e4m3_numbers[bits - 1] + e4m3_numbers[bits]) / 2;
  if (size < middle || (size == middle && bits % 2 == 1)) --bits;
  return bits + (std::signbit(value) ? 128 : 0);
}

float dot_of_e4m3(const void* a, const void* b) { return dot_of<uint8_t>(a, b, e4m3_to_float); }

float dot_of_s8_s8(const void* a, const void* b) { return dot_of_bytes<int8_t>(a, b); }

float dot_of_u8_s8(const void* a, const void* b) { return dot_of_bytes<uint8_t>(a, b); }

float dot_of_f16(const void* a, const void* b) {
  return dot_of<uint16_t>(a, b, [](uint16_t bits) { return halves[bits]; });
}

float dot_of_bf16(const void* a, const void* b) {
  return dot_of<uint16_t>(a, b, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
}

float dot_of_tf32(const void* a, const void* b) {
  return dot_of<uint32_t>(a, b,
                          [](uint32_t bits) { return std::bit_cast<float>(bits & ~0x1FFFU); });
}

}  // namespace shim
