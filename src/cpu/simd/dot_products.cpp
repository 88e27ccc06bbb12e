// Highway has no dot products of bytes, so these use the compiler's vectors and intrinsics.

#include "cpu/simd/dot_products.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#if HWY_ARCH_X86
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif HWY_ARCH_ARM_A64
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

namespace quench::cpu {
namespace {

// Unsigned, so that sums wrap.
using Words4 [[gnu::vector_size(16)]] = uint32_t;
using Words8 [[gnu::vector_size(32)]] = uint32_t;
using Words16 [[gnu::vector_size(64)]] = uint32_t;

/// Unless a kernel says otherwise.
constexpr int largest_weight = 128;

/// Fetches the next panel bit by bit, since a burst would stall the kernel.
class Lookahead {
 public:
  /// For a kernel that passes over this one several times, and fetches once for each group.
  Lookahead(const DotProduct& product, int64_t group_bytes, int64_t passes)
      : address_(reinterpret_cast<uintptr_t>(product.upcoming)),
        step_(std::min<int64_t>((group_bytes + passes - 1) / passes, 64)) {
    if (product.upcoming == nullptr) address_ = reinterpret_cast<uintptr_t>(product.b);
  }

  HWY_INLINE void fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += step_;
  }
  void skip(int64_t fetches) { address_ += fetches * step_; }

 private:
  uintptr_t address_;
  uintptr_t step_;
};

namespace portable {
using Sums = Words4;
constexpr std::string_view name = "portable";
constexpr int panel_vectors = 2;
constexpr RowFormat format = RowFormat::four_u8;

HWY_INLINE Sums load_weights(const int8_t* from) {
  Sums weights;
  std::memcpy(&weights, from, sizeof(weights));
  return weights;
}

/// The product of two bytes fits 16 bits, which every instruction set can multiply.
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  using Halves [[gnu::vector_size(16)]] = int16_t;
  using Signed [[gnu::vector_size(16)]] = int32_t;
  for (const unsigned shift : {0U, 8U}) {
    const auto x = reinterpret_cast<Halves>((terms >> (8 - shift)) & 0xff00ffU);
    const auto pairs =
        reinterpret_cast<Sums>(x * (reinterpret_cast<Halves>(weights << shift) >> 8));
    sums += reinterpret_cast<Sums>((reinterpret_cast<Signed>(pairs << 16) >> 16) +
                                   (reinterpret_cast<Signed>(pairs) >> 16));
  }
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace portable

#if HWY_ARCH_X86

// Without VNNI the terms are widened first, since vpmaddubsw may saturate. The instructions are
// spelt out because GCC otherwise copies and spills the sums.

HWY_PUSH_ATTRIBUTES("avx2")
namespace avx2 {
using Sums = Words8;
constexpr std::string_view name = "avx2";
constexpr int panel_vectors = 2;
constexpr RowFormat format = RowFormat::two_i16;

HWY_INLINE Sums load_weights(const int8_t* from) {
  return reinterpret_cast<Sums>(
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  Sums pairs;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(terms), "x"(weights));
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace avx2

/// With weights of 7 bits, as quantizers write them for `reduce_range`, it cannot saturate.
namespace avx2_7bit {
using Sums = Words8;
constexpr std::string_view name = "avx2-7bit";
constexpr int largest_weight = largest_7_bit_weight;
constexpr int panel_vectors = 2;
constexpr RowFormat format = RowFormat::four_u8;

HWY_INLINE Sums load_weights(const int8_t* from) {
  return reinterpret_cast<Sums>(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  static constexpr Sums ones = Sums{} + 0x10001U;
  Sums pairs;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(pairs)
      : "x"(terms), "x"(weights), "m"(ones));
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace avx2_7bit

namespace avx_vnni {
using Sums = Words8;
constexpr std::string_view name = "avx-vnni";
constexpr int panel_vectors = 2;
constexpr RowFormat format = RowFormat::four_u8;

HWY_INLINE Sums load_weights(const int8_t* from) {
  return reinterpret_cast<Sums>(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(terms), "x"(weights));
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace avx_vnni
HWY_POP_ATTRIBUTES

HWY_PUSH_ATTRIBUTES("avx512f,avx512bw,avx512vl")
namespace avx512 {
using Sums = Words16;
constexpr std::string_view name = "avx512";
constexpr int panel_vectors = 4;
constexpr RowFormat format = RowFormat::two_i16;

HWY_INLINE Sums load_weights(const int8_t* from) {
  return reinterpret_cast<Sums>(
      _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  Sums pairs;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(pairs)
      : "v"(terms), "v"(weights));
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace avx512

namespace avx512_vnni {
using Sums = Words16;
constexpr std::string_view name = "avx512-vnni";
constexpr int panel_vectors = 4;
constexpr RowFormat format = RowFormat::four_u8;

HWY_INLINE Sums load_weights(const int8_t* from) {
  return reinterpret_cast<Sums>(_mm512_loadu_si512(from));
}
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(terms), "v"(weights));
  return sums;
}
#include "cpu/simd/dot_products.inc"
}  // namespace avx512_vnni
HWY_POP_ATTRIBUTES

HWY_PUSH_ATTRIBUTES("avx512f,amx-tile,amx-int8")
#include "cpu/simd/amx.inc"
HWY_POP_ATTRIBUTES

/// Linux saves the tiles' registers only for a process that has asked, and may refuse.
bool may_use_amx() {
  static const bool is_granted = [] {
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    constexpr unsigned amx_int8 = 1U << 25U;
    unsigned a = 0, b = 0, c = 0, features = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) != 0 && (features & amx_int8) != 0 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }();
  return is_granted;
}

#elif HWY_ARCH_ARM_A64

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
namespace neon_dot {
using Sums = Words4;
constexpr std::string_view name = "neon-dot";
constexpr int panel_vectors = 4;
constexpr RowFormat format = RowFormat::four_i8;

HWY_INLINE Sums load_weights(const int8_t* from) { return reinterpret_cast<Sums>(vld1q_s8(from)); }
HWY_INLINE Sums add_products(Sums sums, Sums terms, Sums weights) {
  return reinterpret_cast<Sums>(vdotq_s32(reinterpret_cast<int32x4_t>(sums),
                                          reinterpret_cast<int8x16_t>(terms),
                                          reinterpret_cast<int8x16_t>(weights)));
}
#include "cpu/simd/dot_products.inc"
}  // namespace neon_dot
HWY_POP_ATTRIBUTES

#endif

}  // namespace

std::vector<const DotKernels*> supported_dot_kernels(
    [[maybe_unused]] std::string_view instruction_set) {
  std::vector<const DotKernels*> supported;
#if HWY_ARCH_X86
  if (instruction_set == "avx512") {
    if (may_use_amx()) supported.push_back(&amx::kernels);
    if (__builtin_cpu_supports("avx512vnni")) supported.push_back(&avx512_vnni::kernels);
    supported.push_back(&avx512::kernels);
  }
  if (instruction_set != "baseline") {
    if (__builtin_cpu_supports("avxvnni")) supported.push_back(&avx_vnni::kernels);
    supported.push_back(&avx2_7bit::kernels);
    supported.push_back(&avx2::kernels);
  }
#elif HWY_ARCH_ARM_A64
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) supported.push_back(&neon_dot::kernels);
#endif
  supported.push_back(&portable::kernels);
  return supported;
}

}  // namespace quench::cpu
