#include <array>
#include <bit>
#include <cstdint>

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

const auto halves = [] {
  std::array<float, 1 << 16> table{};
  for (size_t bits = 0; bits < table.size(); ++bits) {
    table[bits] = std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  }
  return table;
}();

}  // namespace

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
