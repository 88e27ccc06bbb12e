#pragma once

// What only a GPU can do. The tests replace this file to run the same kernels on a CPU.

#include "storage.cuh"

// Launching

#ifdef QUENCH_EARLY_LAUNCH
inline constexpr bool launches_early = true;
#else
inline constexpr bool launches_early = false;
#endif

/// Programmatic dependent launch: waits until earlier kernels have finished, and lets the next one
/// start its prologue.
QUENCH_INLINE void wait_for_inputs() {
#ifdef QUENCH_EARLY_LAUNCH
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// The block's dynamic shared memory.
QUENCH_INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

/// The same number, of which the compiler knows nothing.
///
/// ptxas 13.0 miscompiles a loop that reads `base + constant`, computed before it, while `base` has
/// become one of its induction variables: it adds the constant to the moving value. An opaque
/// counter leaves the compiler no induction variable to derive. The tests look for that pattern.
QUENCH_INLINE int opaque(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

/// A barrier for the whole block, which also tells whether the condition holds in any thread.
template <int threads>
QUENCH_INLINE bool sync_block_any(bool condition) {
  return __syncthreads_or(condition) != 0;
}

// Named barriers, for the block's `group`-th set of `count` consecutive threads.

template <int count>
QUENCH_INLINE void named_barrier_sync(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(count) : "memory");
}

/// Also tells whether the condition holds in any of them.
template <int count>
QUENCH_INLINE bool named_barrier_any(int group, bool condition) {
  int any = condition;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(group + 1), "n"(count)
      : "memory");
  return any != 0;
}

// Warps. All 32 threads take part.

QUENCH_INLINE unsigned shuffle_word(unsigned word, int lane) {
  return __shfl_sync(~0U, word, lane);
}
QUENCH_INLINE unsigned shuffle_word_xor(unsigned word, int mask) {
  return __shfl_xor_sync(~0U, word, mask);
}
QUENCH_INLINE bool warp_any(bool condition) { return __any_sync(~0U, condition); }
/// A bit for each lane.
QUENCH_INLINE unsigned warp_ballot(bool condition) { return __ballot_sync(~0U, condition); }
QUENCH_INLINE int bit_count(unsigned word) { return __popc(word); }

// Global memory, 1 to 16 bytes at a time. These are predicated, so a guard costs no branch.

#define QUENCH_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, " instruction "; }"
#define QUENCH_LOAD(assembly, load)                                                           \
  const int on = inside;                                                                      \
  if constexpr (sizeof(V) == 16) {                                                            \
    Vector<unsigned, 4> w = {};                                                               \
    assembly(QUENCH_IF("%5, 0; @p " load ".v4.b32 {%0, %1, %2, %3}, [%4]")                    \
             : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3])                     \
             : "l"(address), "r"(on));                                                        \
    return bit_cast<V>(w);                                                                    \
  } else if constexpr (sizeof(V) == 8) {                                                      \
    Vector<unsigned, 2> w = {};                                                               \
    assembly(QUENCH_IF("%3, 0; @p " load ".v2.b32 {%0, %1}, [%2]")                            \
             : "+r"(w.at[0]), "+r"(w.at[1])                                                   \
             : "l"(address), "r"(on));                                                        \
    return bit_cast<V>(w);                                                                    \
  } else if constexpr (sizeof(V) == 4) {                                                      \
    unsigned w = 0;                                                                           \
    assembly(QUENCH_IF("%2, 0; @p " load ".b32 %0, [%1]") : "+r"(w) : "l"(address), "r"(on)); \
    return bit_cast<V>(w);                                                                    \
  } else if constexpr (sizeof(V) == 2) {                                                      \
    unsigned short w = 0;                                                                     \
    assembly(QUENCH_IF("%2, 0; @p " load ".b16 %0, [%1]") : "+h"(w) : "l"(address), "r"(on)); \
    return bit_cast<V>(w);                                                                    \
  } else {                                                                                    \
    unsigned w = 0;                                                                           \
    assembly(QUENCH_IF("%2, 0; @p " load ".u8 %0, [%1]") : "+r"(w) : "l"(address), "r"(on));  \
    return bit_cast<V>(static_cast<unsigned char>(w));                                        \
  }

/// Zeros unless `inside`. Coherent, and stays on its side of wait_for_inputs().
template <typename V>
QUENCH_INLINE V read_global(const void* address, bool inside) {
  QUENCH_LOAD(asm volatile, "ld.global")
}

/// For constant buffers alone. The compiler may merge and move these.
template <typename V>
QUENCH_INLINE V read_constant(const void* address, bool inside) {
  QUENCH_LOAD(asm, "ld.global.nc")
}

template <typename V>
QUENCH_INLINE void write_global(void* address, const V& value, bool inside) {
  const int on = inside;
  if constexpr (sizeof(V) == 16) {
    const auto w = bit_cast<Vector<unsigned, 4>>(value);
    asm volatile(QUENCH_IF("%1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5}")::"l"(address),
                 "r"(on), "r"(w.at[0]), "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3]));
  } else if constexpr (sizeof(V) == 8) {
    const auto w = bit_cast<Vector<unsigned, 2>>(value);
    asm volatile(QUENCH_IF("%1, 0; @p st.global.v2.b32 [%0], {%2, %3}")::"l"(address), "r"(on),
                 "r"(w.at[0]), "r"(w.at[1]));
  } else if constexpr (sizeof(V) == 4) {
    asm volatile(QUENCH_IF("%1, 0; @p st.global.b32 [%0], %2")::"l"(address), "r"(on),
                 "r"(bit_cast<unsigned>(value)));
  } else if constexpr (sizeof(V) == 2) {
    asm volatile(QUENCH_IF("%1, 0; @p st.global.b16 [%0], %2")::"l"(address), "r"(on),
                 "h"(bit_cast<unsigned short>(value)));
  } else {
    asm volatile(QUENCH_IF("%1, 0; @p st.global.u8 [%0], %2")::"l"(address), "r"(on),
                 "r"(unsigned{bit_cast<unsigned char>(value)}));
  }
}

/// Starts bringing a line into L2. As that cache is coherent, this may precede wait_for_inputs().
QUENCH_INLINE void prefetch(const void* address, bool inside) {
  asm volatile(QUENCH_IF("%1, 0; @p prefetch.global.L2 [%0]")::"l"(address), "r"(int{inside}));
}

/// The same for any multiple of 16 aligned bytes. Does nothing before Hopper.
QUENCH_INLINE void prefetch_range(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

#undef QUENCH_LOAD
#undef QUENCH_IF

/// In global memory.
QUENCH_INLINE void atomic_add(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

/// Adds one, atomically, and returns the old value.
QUENCH_INLINE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }
/// The same for any amount.
template <typename T>
QUENCH_INLINE T atomic_advance(T* counter, T amount) {
  return atomicAdd(counter, amount);
}

/// *address = change(*address), atomically. A narrow element is swapped with its whole word.
template <typename T, typename Change>
QUENCH_INLINE void atomic_update(T* address, Change change) {
  using Word = Unsigned<T>;
  using Bits = Either<sizeof(T) == 1, unsigned char, Either<sizeof(T) == 2, unsigned short, Word>>;
  const auto skew = reinterpret_cast<unsigned long long>(address) % sizeof(Word);
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - skew);
  Word seen = *word;
  Word expected;
  do {
    expected = seen;
    const auto before = static_cast<Bits>(expected >> (8 * skew));
    const Word flipped = before ^ bit_cast<Bits>(change(bit_cast<T>(before)));
    seen = atomicCAS(word, expected, expected ^ (flipped << (8 * skew)));
  } while (seen != expected);
}

// Conversions round to nearest even.

QUENCH_INLINE float widen(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

/// Two floats as the halves of one word, `low` first in memory.
template <typename Half>
QUENCH_INLINE unsigned pack_pair(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<Half, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
#else
  if constexpr (is_same<Half, f16>) {
    asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto rounded = [](float x) {
      const auto bits = bit_cast<unsigned>(x);
      return x != x ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
    };
    pair = rounded(low) | rounded(high) << 16;
  }
#endif
  return pair;
}

QUENCH_INLINE float widen(e4m3 x) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(x.bits)));
  return widen(f16{static_cast<unsigned short>(halves)});
}

/// Two floats as FP8, `low` first in memory. They saturate.
QUENCH_INLINE unsigned short pack_e4m3_pair(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

/// Whether `pack_bytes` takes two instructions. On older GPUs it is slower than plain arithmetic.
inline constexpr bool packs_bytes_quickly = __CUDA_ARCH__ >= 860;

/// Four floats, clamped, as the bytes of one word.
template <typename Byte>
QUENCH_INLINE unsigned pack_bytes(const float* values) {
  unsigned word;
#define QUENCH_PACK(type)                                                     \
  asm("{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
      " cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." type     \
      ".s32.b32 c, d, c, 0;"                                                  \
      " cvt.pack.sat." type ".s32.b32 %0, b, a, c; }"                         \
      : "=r"(word)                                                            \
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
  if constexpr (is_same<Byte, signed char>) {
    QUENCH_PACK("s8");
  } else {
    QUENCH_PACK("u8");
  }
#undef QUENCH_PACK
  return word;
}

/// The sum and byte `i` of the word, in one instruction.
template <typename Byte, int i>
QUENCH_INLINE int add_byte(int sum, unsigned word) {
  if constexpr (is_same<Byte, signed char>) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << 8 * i));
  } else {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << 8 * i));
  }
  return sum;
}

// Rounded separately: the compiler fuses none of these into a multiply-add.

QUENCH_INLINE float unfused_add(float a, float b) { return __fadd_rn(a, b); }
QUENCH_INLINE float unfused_mul(float a, float b) { return __fmul_rn(a, b); }
QUENCH_INLINE double unfused_add(double a, double b) { return __dadd_rn(a, b); }
QUENCH_INLINE double unfused_mul(double a, double b) { return __dmul_rn(a, b); }

// Toward zero, and clamped to the range. What NaN gives is not defined here.

QUENCH_INLINE long long saturating_cast(float x) {
  long long whole = 0;
  asm("cvt.rzi.s64.f32 %0, %1;" : "=l"(whole) : "f"(x));
  return whole;
}
QUENCH_INLINE long long saturating_cast(double x) {
  long long whole = 0;
  asm("cvt.rzi.s64.f64 %0, %1;" : "=l"(whole) : "d"(x));
  return whole;
}

// The special function unit: within two units in the last place.

/// Flushes subnormal results to 0.
QUENCH_INLINE float approximate_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
/// Slower, as it keeps subnormal results.
QUENCH_INLINE float gradual_exp2(float x) {
  float y;
  asm("ex2.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
/// Flushes subnormal operands and results to 0.
QUENCH_INLINE float flushed_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
QUENCH_INLINE float approximate_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// NaN if either operand is.

QUENCH_INLINE float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}
QUENCH_INLINE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}
