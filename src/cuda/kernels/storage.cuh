#pragma once

// The types that lie in memory. Kernels include no CUDA header: those dominate NVRTC's time.

#define QUENCH_INLINE __device__ __forceinline__

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
/// FP8. Only GPUs from Ada on store it.
struct e4m3 {
  unsigned char bits;
};

/// Contiguous elements that move as one access, or as several of 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <typename A, typename B>
inline constexpr bool is_same = false;
template <typename A>
inline constexpr bool is_same<A, A> = true;
template <typename T>
inline constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <typename T>
inline constexpr bool is_byte = is_same<T, signed char> || is_same<T, unsigned char>;

template <bool condition, typename A, typename B>
struct Choose {
  using type = A;
};
template <typename A, typename B>
struct Choose<false, A, B> {
  using type = B;
};
template <bool condition, typename A, typename B>
using Either = typename Choose<condition, A, B>::type;

/// The unsigned type that holds T and is not promoted.
template <typename T>
using Unsigned = Either<(sizeof(T) > 4), unsigned long long, unsigned>;
/// The type that T computes in.
template <typename T>
using Wide = Either<is_half<T> || is_same<T, e4m3>, float, T>;
/// The tensor cores' accumulator type for T, and the type of the weights that they multiply T by.
template <typename T>
using AccumulatorOf = Either<is_byte<T>, int, float>;
template <typename T>
using WeightOf = Either<is_byte<T>, signed char, T>;

template <typename To, typename From>
QUENCH_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
