#pragma once

// Stands in for src/cuda/kernels/half_pairs.cuh.

#include "hardware.cuh"

template <typename Half>
unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const auto in_half = [&](int shift) {
    const auto part = [&](unsigned pair) {
      const auto bits = static_cast<unsigned short>(pair >> shift);
      return is_same<Half, f16> ? widen(f16{bits}) : bit_cast<float>(unsigned{bits} << 16);
    };
    return part(a) * part(b) + part(c);
  };
  return pack_pair<Half>(in_half(0), in_half(16));
}

inline unsigned repeat_half(unsigned pair, bool high) {
  return (high ? pair >> 16 : pair & 0xFFFFU) * 0x10001U;
}

inline unsigned mask_and_set(unsigned word, unsigned mask, unsigned bits) {
  return (word & mask) | bits;
}
