#pragma once

// Between floats and the bytes that hold them in an INT8 engine.

#include "hardware.cuh"
#include "storage.cuh"

/// A float of this size has its units in its last bits, and an addition takes a quarter of the
/// time of a conversion.
constexpr float units_last = 0x1.8p23F;

template <int i, typename Byte, int N>
QUENCH_INLINE float unpack_code(const Vector<Byte, N>& codes) {
  int bits = bit_cast<int>(float{units_last});
  if constexpr (N < 4) {
    bits += codes.at[i];
  } else {
    bits = add_byte<Byte, i % 4>(bits, bit_cast<Vector<unsigned, N / 4>>(codes).at[i / 4]);
  }
  return bit_cast<float>(bits) - units_last;
}

/// Rounds to even, and clamps to the byte's range.
template <typename Byte, int N>
QUENCH_INLINE Vector<Byte, N> pack_codes(const float (&values)[N]) {
  if constexpr (N >= 4 && packs_bytes_quickly) {
    Vector<unsigned, N / 4> words;
#pragma unroll
    for (int i = 0; i < N / 4; ++i) words.at[i] = pack_bytes<Byte>(values + 4 * i);
    return bit_cast<Vector<Byte, N>>(words);
  } else {
    constexpr float low = is_same<Byte, signed char> ? -128 : 0;
    Vector<Byte, N> codes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float clamped = fminf(fmaxf(values[i], low), low + 255);
      codes.at[i] = static_cast<Byte>(bit_cast<int>(clamped + units_last));
    }
    return codes;
  }
}
