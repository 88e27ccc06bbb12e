#pragma once

// Stands in for src/cuda/kernels/hardware.cuh, and for what CUDA itself declares.

#include "shim.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#include "storage.cuh"

// Declared here because <cmath> takes longer to compile than most kernels.
extern "C" {
#define QUENCH_UNARY(name) \
  float name##f(float);    \
  double name(double);
#define QUENCH_BINARY(name)    \
  float name##f(float, float); \
  double name(double, double);
// clang-format off
QUENCH_UNARY(sqrt) QUENCH_UNARY(exp) QUENCH_UNARY(exp2) QUENCH_UNARY(expm1) QUENCH_UNARY(log)
QUENCH_UNARY(log1p) QUENCH_UNARY(sin) QUENCH_UNARY(cos) QUENCH_UNARY(tan) QUENCH_UNARY(asin)
QUENCH_UNARY(acos) QUENCH_UNARY(atan) QUENCH_UNARY(sinh) QUENCH_UNARY(cosh) QUENCH_UNARY(asinh)
QUENCH_UNARY(acosh) QUENCH_UNARY(atanh) QUENCH_UNARY(tanh) QUENCH_UNARY(erf) QUENCH_UNARY(floor)
QUENCH_UNARY(ceil) QUENCH_UNARY(rint) QUENCH_UNARY(fabs)
QUENCH_BINARY(pow) QUENCH_BINARY(fmod) QUENCH_BINARY(fmax) QUENCH_BINARY(fmin)
QUENCH_BINARY(copysign)
float fmaf(float, float, float);
// clang-format on
#undef QUENCH_BINARY
#undef QUENCH_UNARY
}

inline void __syncthreads(shim::Site site = shim::Site::current()) { shim::sync_block(site); }
inline void __syncwarp(shim::Site site = shim::Site::current()) { shim::sync_group(32, site); }

template <int count>
void named_barrier_sync(int, shim::Site site = shim::Site::current()) {
  shim::sync_group(count, site);
}
template <int count>
bool named_barrier_any(int, bool condition, shim::Site site = shim::Site::current()) {
  return std::memchr(shim::exchange(condition, count, site), 1, count) != nullptr;
}

template <int threads>
bool sync_block_any(bool condition, shim::Site site = shim::Site::current()) {
  return named_barrier_any<threads>(0, condition, site);
}

inline int opaque(int number) { return number; }
inline constexpr bool launches_early = true;
inline void wait_for_inputs() { shim::wait_for_inputs(); }
inline char* shared_memory() { return shim::shared_memory(shim::cluster_rank()); }

template <typename T>
T* map_shared_rank(T* shared, int rank) {
  const auto offset = reinterpret_cast<const char*>(shared) - shared_memory();
  return reinterpret_cast<T*>(shim::shared_memory(rank) + offset);
}

inline unsigned shuffle_word(unsigned word, int lane) { return shim::exchange(word)[lane % 32]; }
inline unsigned shuffle_word_xor(unsigned word, int mask) {
  return shuffle_word(word, static_cast<int>(threadIdx.x % 32) ^ mask);
}
inline bool warp_any(bool condition) {
  return std::memchr(shim::exchange(condition), 1, 32) != nullptr;
}
inline unsigned warp_ballot(bool condition) {
  const bool* votes = shim::exchange(condition);
  unsigned word = 0;
  for (int lane = 0; lane < 32; ++lane) word |= unsigned{votes[lane]} << lane;
  return word;
}
inline int bit_count(unsigned word) { return __builtin_popcount(word); }

template <typename V>
V read_global(const void* address, bool inside) {
  return inside ? *static_cast<const V*>(address) : V{};
}
template <typename V>
V read_constant(const void* address, bool inside) {
  return read_global<V>(address, inside);
}
template <typename V>
void write_global(void* address, const V& value, bool inside) {
  if (inside) *static_cast<V*>(address) = value;
}

inline void prefetch(const void*, bool) {}
inline void prefetch_range(const void*, int) {}

inline void atomic_add(float* address, float value) { *address += value; }
inline int atomic_increment(int* counter) { return (*counter)++; }
template <typename T>
T atomic_advance(T* counter, T amount) {
  return (*counter += amount) - amount;
}
template <typename T, typename Change>
void atomic_update(T* address, Change change) {
  *address = change(*address);
}

inline float widen(f16 x) { return bit_cast<_Float16>(x); }

template <typename Half>
unsigned pack_pair(float low, float high) {
  const auto rounded = [](float x) -> unsigned {
    if (is_same<Half, f16>) return bit_cast<unsigned short>(static_cast<_Float16>(x));
    const auto bits = bit_cast<unsigned>(x);
    return x != x ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline float widen(e4m3 x) { return shim::e4m3_to_float(x.bits); }
inline unsigned short pack_e4m3_pair(float low, float high) {
  return shim::float_to_e4m3(low) | shim::float_to_e4m3(high) << 8;
}

inline constexpr bool packs_bytes_quickly = true;

template <typename Byte>
unsigned pack_bytes(const float* values) {
  const float low = is_same<Byte, signed char> ? -128 : 0;
  Vector<Byte, 4> bytes;
  for (int i = 0; i < 4; ++i) {
    bytes.at[i] = static_cast<Byte>(fminf(fmaxf(rintf(values[i]), low), low + 255));
  }
  return bit_cast<unsigned>(bytes);
}
template <typename Byte, int i>
int add_byte(int sum, unsigned word) {
  return sum + static_cast<Byte>(word >> 8 * i);
}

template <typename T>
T unfused_add(T a, T b) {
  return a + b;
}
template <typename T>
T unfused_mul(T a, T b) {
  return a * b;
}

inline long long saturating_cast(double x) {
  constexpr long long most = 0x7FFFFFFFFFFFFFFFLL;
  return x >= 0x1p63 ? most : x > -0x1p63 ? static_cast<long long>(x) : -most - 1;
}

inline float approximate_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float gradual_exp2(float x) { return exp2f(x); }
inline float flushed_reciprocal(float x) {
  const auto flushed = [](float y) { return fabsf(y) < 0x1p-126F ? y * 0 : y; };
  return flushed(1 / flushed(x));
}
inline float approximate_rsqrt(float x) { return 1 / sqrtf(x); }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
