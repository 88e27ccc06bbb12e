#pragma once

// The operations of ir/scalar_op.h, by the same names.

#include "hardware.cuh"
#include "storage.cuh"

QUENCH_INLINE float infinity() { return bit_cast<float>(0x7F800000U); }
QUENCH_INLINE float not_a_number() { return bit_cast<float>(0x7FC00000U); }
inline constexpr float log2_e = 1.4426950408889634F;

/// From a storage type to the type that it computes in, and back.
template <typename T>
QUENCH_INLINE T widen(T x) {
  return x;
}
QUENCH_INLINE float widen(bf16 x) { return bit_cast<float>(unsigned{x.bits} << 16); }

template <typename T>
QUENCH_INLINE T narrow(Wide<T> x) {
  if constexpr (is_half<T>) {
    return {static_cast<unsigned short>(pack_pair<T>(x, 0.0F))};
  } else if constexpr (is_same<T, e4m3>) {
    return {static_cast<unsigned char>(pack_e4m3_pair(x, 0.0F))};
  } else {
    return x;
  }
}

namespace scalar {

template <typename T>
inline constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <typename T>
inline constexpr bool is_signed = T(-1) < T(0);
/// Floats as they are; integers in a type that wraps.
template <typename T>
using Wrapping = Either<is_float<T>, T, Unsigned<T>>;

template <typename To, typename From>
QUENCH_INLINE Wide<To> cast(From x) {
  if constexpr (is_half<To>) {
    return widen(narrow<To>(static_cast<float>(x)));
  } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
    if (is_same<To, unsigned long long> && x >= From(0x1p63)) {
      return static_cast<To>(x >= From(0x1p64) ? ~0ULL : static_cast<unsigned long long>(x));
    }
    return static_cast<To>(saturating_cast(x != x ? From(0) : x));
  } else {
    return static_cast<To>(x);
  }
}

#define QUENCH_FROM_LIBRARY(name, function)               \
  template <typename T>                                   \
  QUENCH_INLINE T name(T x) {                             \
    if constexpr (is_same<T, float>)                      \
      return ::function##f(x);                            \
    else                                                  \
      return cast<T>(::function(static_cast<double>(x))); \
  }
QUENCH_FROM_LIBRARY(sqrt, sqrt)
QUENCH_FROM_LIBRARY(exp, exp)
QUENCH_FROM_LIBRARY(expm1, expm1)
QUENCH_FROM_LIBRARY(log, log)
QUENCH_FROM_LIBRARY(log1p, log1p)
QUENCH_FROM_LIBRARY(sin, sin)
QUENCH_FROM_LIBRARY(cos, cos)
QUENCH_FROM_LIBRARY(tan, tan)
QUENCH_FROM_LIBRARY(asin, asin)
QUENCH_FROM_LIBRARY(acos, acos)
QUENCH_FROM_LIBRARY(atan, atan)
QUENCH_FROM_LIBRARY(sinh, sinh)
QUENCH_FROM_LIBRARY(cosh, cosh)
QUENCH_FROM_LIBRARY(asinh, asinh)
QUENCH_FROM_LIBRARY(acosh, acosh)
QUENCH_FROM_LIBRARY(atanh, atanh)
QUENCH_FROM_LIBRARY(tanh, tanh)
QUENCH_FROM_LIBRARY(erf, erf)
QUENCH_FROM_LIBRARY(floor, floor)
QUENCH_FROM_LIBRARY(ceil, ceil)
QUENCH_FROM_LIBRARY(round, rint)
#undef QUENCH_FROM_LIBRARY

QUENCH_INLINE float exp(float x) { return gradual_exp2(x * log2_e); }

/// Floats that are 2^20 times as large as a number are spaced as FP8 is around it.
QUENCH_INLINE float round_e4m3(float x) {
  const float size = min_or_nan(fabsf(x), 448.0F);
  const float power = fmaxf(bit_cast<float>(bit_cast<unsigned>(size) & 0x7F800000U), 0x1p-6F);
  return copysignf(fmaf(power, -0x1p20F, fmaf(power, 0x1p20F, size)), x);
}

/// A power of two for both sides of a division, after which the divisor's reciprocal is normal.
QUENCH_INLINE float division_scale(float divisor) {
  return fabsf(divisor) < 0x1p-126F ? 0x1p24F : fabsf(divisor) > 0x1p126F ? 0.25F : 1.0F;
}

// One Newton step makes these exact where the result can be, without the branch and the call of the
// library's versions. It gives NaN at zeros and infinities.
QUENCH_INLINE float sqrt(float x) {
  const float inverse = approximate_rsqrt(x);
  const float root = x * inverse;
  return x == 0 || x == infinity() ? x : fmaf(fmaf(-root, root, x), 0.5F * inverse, root);
}
QUENCH_INLINE float div(float a, float b) {
  a *= division_scale(b);
  b *= division_scale(b);
  const float inverse = flushed_reciprocal(b);
  const float first = a * inverse;
  const float refined = fmaf(fmaf(-first, b, a), inverse, first);
  return refined != refined ? first : refined;
}

template <typename T>
QUENCH_INLINE T sigmoid(T x) {
  if constexpr (is_same<T, float>)
    return flushed_reciprocal(1.0F + approximate_exp2(-x * log2_e));
  else
    return cast<T>(1.0 / (1.0 + ::exp(-static_cast<double>(x))));
}

/// tanh(log(1 + e^x)) is n / (n + 2) for n = e^x (e^x + 2), in which nothing cancels.
QUENCH_INLINE float tanh_softplus(float x) {
  const float power = exp(x);
  const float n = power * (power + 2);
  const float ratio = n * flushed_reciprocal(n + 2);
  return x > 9 ? 1.0F : ratio;
}

template <typename T>
QUENCH_INLINE T neg(T x) {
  return static_cast<T>(-static_cast<Wrapping<T>>(x));
}
template <typename T>
QUENCH_INLINE T abs(T x) {
  if constexpr (is_same<T, float>)
    return fabsf(x);
  else if constexpr (is_same<T, double>)
    return fabs(x);
  else if constexpr (is_signed<T>)
    return x < 0 ? neg(x) : x;
  else
    return x;
}

#define QUENCH_OPERATOR(name, sign)                                                      \
  template <typename T>                                                                  \
  QUENCH_INLINE T name(T a, T b) {                                                       \
    return static_cast<T>(static_cast<Wrapping<T>>(a) sign static_cast<Wrapping<T>>(b)); \
  }
QUENCH_OPERATOR(add, +)
QUENCH_OPERATOR(sub, -)
QUENCH_OPERATOR(mul, *)
QUENCH_OPERATOR(bit_and, &)
QUENCH_OPERATOR(bit_or, |)
QUENCH_OPERATOR(bit_xor, ^)
#undef QUENCH_OPERATOR

template <typename T>
QUENCH_INLINE T bit_not(T x) {
  if constexpr (is_same<T, bool>)
    return !x;
  else
    return static_cast<T>(~x);
}

template <typename T>
QUENCH_INLINE T div(T a, T b) {
  if constexpr (is_float<T>)
    return a / b;
  else
    return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? neg(a) : static_cast<T>(a / b);
}
template <typename T>
QUENCH_INLINE T rem(T a, T b) {
  if constexpr (is_same<T, float>)
    return fmodf(a, b);
  else if constexpr (is_same<T, double>)
    return fmod(a, b);
  else
    return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : static_cast<T>(a % b);
}

template <typename T>
QUENCH_INLINE T pow(T base, T exponent) {
  if constexpr (is_same<T, float>) {
    return powf(base, exponent);
  } else if constexpr (is_same<T, double>) {
    return ::pow(base, exponent);
  } else {
    if constexpr (is_signed<T>) {
      if (exponent < 0 && base != 1 && base != -1) return 0;
    }
    T power = 1;
    for (auto bits = static_cast<Unsigned<T>>(exponent); bits != 0; bits /= 2) {
      if (bits % 2 != 0) power = mul(power, base);
      base = mul(base, base);
    }
    return power;
  }
}

template <typename T>
QUENCH_INLINE T min(T a, T b) {
  if constexpr (is_same<T, float>)
    return min_or_nan(a, b);
  else
    return a < b || a != a ? a : b;
}
template <typename T>
QUENCH_INLINE T max(T a, T b) {
  if constexpr (is_same<T, float>)
    return max_or_nan(a, b);
  else
    return a > b || a != a ? a : b;
}

template <typename T>
QUENCH_INLINE T shift_left(T a, T b) {
  const bool too_far = static_cast<Unsigned<T>>(b) >= 8 * sizeof(T);
  return too_far ? T(0) : static_cast<T>(static_cast<Unsigned<T>>(a) << b);
}
template <typename T>
QUENCH_INLINE T shift_right(T a, T b) {
  const bool too_far = static_cast<Unsigned<T>>(b) >= 8 * sizeof(T);
  return too_far ? T(0) : static_cast<T>(a >> b);
}

template <typename T>
QUENCH_INLINE bool equal(T a, T b) {
  return a == b;
}
template <typename T>
QUENCH_INLINE bool less(T a, T b) {
  return a < b;
}
template <typename T>
QUENCH_INLINE bool less_equal(T a, T b) {
  return a <= b;
}
template <typename T>
QUENCH_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

#define QUENCH_COMBINER(name, operation)     \
  struct name {                              \
    template <typename T>                    \
    static QUENCH_INLINE T apply(T a, T b) { \
      return operation(a, b);                \
    }                                        \
  };
QUENCH_COMBINER(Sum, add)
QUENCH_COMBINER(Product, mul)
QUENCH_COMBINER(Min, min)
QUENCH_COMBINER(Max, max)
#undef QUENCH_COMBINER

}  // namespace scalar

/// For values whose last digit matters: correctly rounded, or as good as the library has them.
namespace exact {

template <typename T>
QUENCH_INLINE T add(T a, T b) {
  return unfused_add(a, b);
}
template <typename T>
QUENCH_INLINE T sub(T a, T b) {
  return unfused_add(a, -b);
}
template <typename T>
QUENCH_INLINE T mul(T a, T b) {
  return unfused_mul(a, b);
}
template <typename T>
QUENCH_INLINE T div(T a, T b) {
  return a / b;
}
/// The bits of `a / divisor`, without the branch to its slow path, across which the compiler cannot
/// interleave a thread's elements. This is Markstein's correction: the remainder is exact, and for
/// a divisor of up to 2^20 the corrected error is too small to reach a midpoint of two floats.
template <int divisor>
QUENCH_INLINE float div_by(float a) {
  constexpr auto b = static_cast<float>(divisor);
  constexpr float inverse = 1 / b;
  const float first = mul(a, inverse);
  if constexpr ((divisor & (divisor - 1)) == 0) return first;
  const float excess = fmaf(first, b, -a);
  float refined = fmaf(-excess, inverse, first);
  if constexpr (divisor % 2 == 0) {
    // Among the subnormals a quotient can be a midpoint itself, and must round to even.
    constexpr float least = 0x1p-149F;
    if (fabsf(excess) == b / 2 * least) refined = fmaf(copysignf(least, excess), -0.5F, first);
  }
  return fabsf(a) < infinity() ? refined : first;
}
template <typename T>
QUENCH_INLINE T sqrt(T x) {
  return scalar::sqrt<T>(x);
}
template <typename T>
QUENCH_INLINE T exp(T x) {
  return scalar::exp<T>(x);
}

}  // namespace exact

/// For values that will be rounded to half: the same functions, to 5e-7 rather than the last place.
/// For tanh and erf that error is absolute, so they serve only where a constant is added next.
namespace coarse {

QUENCH_INLINE float div(float a, float b) {
  const float scale = scalar::division_scale(b);
  return a * scale * flushed_reciprocal(b * scale);
}

QUENCH_INLINE float tanh(float x) {
  return 1.0F - 2.0F * flushed_reciprocal(1.0F + approximate_exp2(2.0F * log2_e * x));
}

// A minimax fit of log2(erfc(t)) / t on [0, 4].
QUENCH_INLINE float erf(float x) {
  const float t = min_or_nan(fabsf(x), 4.0F);
  float slope = fmaf(0.000210263999F, t, -0.00396976154F);
  slope = fmaf(slope, t, 0.0313759521F);
  slope = fmaf(slope, t, -0.150020465F);
  slope = fmaf(slope, t, -0.918078005F);
  slope = fmaf(slope, t, -1.62793219F);
  return copysignf(1.0F - approximate_exp2(slope * t), x);
}

/// max(x, 0) - t * Phi(-t) at t = |x|, with a minimax fit of log2(Phi(-t)). Its relative error is
/// under 1e-4, a fifth of half's rounding, wherever the result is a normal half.
QUENCH_INLINE float gelu(float x) {
  const float t = min_or_nan(fabsf(x), 8.5F);
  float exponent = fmaf(-0.00032824262F, t, 0.00591998486F);
  exponent = fmaf(exponent, t, -0.048640255F);
  exponent = fmaf(exponent, t, -0.463358179F);
  exponent = fmaf(exponent, t, -1.14975888F);
  return fmaf(-t, approximate_exp2(fmaf(exponent, t, -1.0F)), max_or_nan(x, 0.0F));
}

/// x * (1 + tanh(linear * x + cubic * x^3)) / 2, which is x times a sigmoid.
QUENCH_INLINE float tanh_gelu(float x, float linear, float cubic) {
  const float slope = fmaf(-2 * log2_e * cubic, x * x, -2 * log2_e * linear);
  return x * flushed_reciprocal(1.0F + approximate_exp2(slope * x));
}

}  // namespace coarse
