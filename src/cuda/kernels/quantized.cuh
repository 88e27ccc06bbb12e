#pragma once

// Conversions between floats and quantized 8-bit values.

#include "hardware.cuh"
#include "storage.cuh"

/// Adding this moves a small whole number into a float's low mantissa bits. An addition takes a
/// quarter of the time of a conversion instruction.
constexpr float magic_addend = 0x1.8p23F;

template <int i, typename Byte, int N>
QUENCH_INLINE float unpack_quantized(const Vector<Byte, N>& bytes) {
  int bits = bit_cast<int>(float{magic_addend});
  if constexpr (N < 4) {
    bits += bytes.at[i];
  } else {
    bits = add_byte<Byte, i % 4>(bits, bit_cast<Vector<unsigned, N / 4>>(bytes).at[i / 4]);
  }
  return bit_cast<float>(bits) - magic_addend;
}

/// Rounds to even, and clamps to the byte's range.
template <typename Byte, int N>
QUENCH_INLINE Vector<Byte, N> pack_quantized(const float (&values)[N]) {
  if constexpr (N >= 4 && packs_bytes_quickly) {
    Vector<unsigned, N / 4> words;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) words.at[i] = pack_bytes<Byte>(values + 4 * i);
    return bit_cast<Vector<Byte, N>>(words);
  } else {
    constexpr float low = is_same<Byte, signed char> ? -128 : 0;
    Vector<Byte, N> bytes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float clamped = fminf(fmaxf(values[i], low), low + 255);
      bytes.at[i] = static_cast<Byte>(bit_cast<int>(clamped + magic_addend));
    }
    return bytes;
  }
}
