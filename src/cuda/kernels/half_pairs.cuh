#pragma once

// Arithmetic on the two halves of a word. The tests replace this file.

#include "hardware.cuh"

/// a * b + c in each half, rounded once. bf16 needs Ampere.
template <typename Half>
QUENCH_INLINE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  if constexpr (is_same<Half, f16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// The low or the high half, twice. As an operand of fma_pairs() it costs no instruction.
QUENCH_INLINE unsigned repeat_half(unsigned pair, bool high) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(high ? halves[1] : halves[0]));
  return pair;
}

/// (word & mask) | bits, in one instruction. The compiler would take one for each constant.
QUENCH_INLINE unsigned mask_and_set(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}
