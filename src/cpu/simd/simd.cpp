// Highway includes this file again for each instruction set.

#include "cpu/simd/simd.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"
#include "cpu/simd/packed.h"

// The baseline is whatever the compiler may assume, which on aarch64 is NEON. Beside it only AVX2
// and AVX-512 are built.
#ifndef HWY_TARGET_INCLUDE
#define HWY_TARGETS (HWY_STATIC_TARGET | (HWY_ARCH_X86 * (HWY_AVX2 | HWY_AVX3)))
// The kernels keep vectors in arrays and members, which SVE's cannot be.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_TARGET_INCLUDE "cpu/simd/simd.cpp"
#endif
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quench::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> d;
using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr hn::Rebind<int32_t, D> d_int;
constexpr hn::Rebind<uint8_t, D> d_bool;
constexpr int64_t lanes = hn::MaxLanes(d);
constexpr float infinity = std::numeric_limits<float>::infinity();

#include "cpu/simd/maps.inc"
#include "cpu/simd/products.inc"
#include "cpu/simd/winograd.inc"
// It uses the tiles of products.inc.
#include "cpu/simd/packed.inc"
// It uses parts of those above.
#include "cpu/simd/chains.inc"

}  // namespace

constexpr Simd kernels = {HWY_TARGET == HWY_AVX3   ? "avx512"
                          : HWY_TARGET == HWY_AVX2 ? "avx2"
                          : HWY_ARCH_ARM_A64 != 0  ? "neon"
                                                   : "baseline",
                          lanes,
                          panel_vectors* lanes,
                          find_map,
                          find_fold,
                          find_widening,
                          find_narrowing,
                          find_quantizer,
                          run_chain,
                          transpose,
                          multiply,
                          multiply_row,
                          multiply_depthwise,
                          finish,
                          score_keys,
                          soften,
                          {winograd_form<4, 4>, winograd_form<2, 2>, winograd_form<1, 4>},
                          &packed_kernels};

}  // namespace quench::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quench::cpu {

std::vector<const Simd*> supported_simd() {
  std::vector<const Simd*> supported;
#if HWY_ARCH_X86
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw")) {
    supported.push_back(&N_AVX3::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    supported.push_back(&N_AVX2::kernels);
  }
#endif
  supported.push_back(&HWY_STATIC_DISPATCH(kernels));
  return supported;
}

const Simd& simd() {
  static const Simd* const chosen = [] {
    const char* wanted = std::getenv("QUENCH_CPU_ISA");
    std::string names;
    for (const Simd* candidate : supported_simd()) {
      if (wanted == nullptr || *wanted == '\0' || candidate->name == wanted) return candidate;
      names += fmt::format("{}{}", names.empty() ? "" : ", ", candidate->name);
    }
    fail("QUENCH_CPU_ISA is \"{}\", but this processor has only: {}", wanted, names);
  }();
  return *chosen;
}

}  // namespace quench::cpu
#endif
