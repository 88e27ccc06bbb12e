#pragma once

// cp.async, ldmatrix and mma.sync, from Turing on. The tests replace this file.

#include "hardware.cuh"

/// The type of an MMA whose operands are floats in memory and have 10 bits of fraction.
struct tf32 {};

/// Shared memory is addressed with 32 bits here.
QUENCH_INLINE unsigned shared_address(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

template <typename T>
QUENCH_INLINE T* shared_pointer(unsigned address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies from global to shared memory. On Turing they are synchronous.

/// Starts a copy of 4, 8 or 16 aligned bytes, or of zeros unless `inside`. If `reused`, other
/// copies of this block will read the same bytes, so they stay in the L1 cache.
template <int bytes = 16, bool reused = false>
QUENCH_INLINE void cp_async(unsigned to, const void* from, bool inside = true) {
#if __CUDA_ARCH__ >= 800
  const int size = inside ? bytes : 0;
  if constexpr (bytes == 16 && !reused) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(size),
                 "n"(bytes)
                 : "memory");
  }
#else
  using Words = Vector<unsigned, bytes / 4>;
  *shared_pointer<Words>(to) = read_global<Words>(from, inside);
#endif
}

/// Closes a group of this thread's copies, which may be empty.
QUENCH_INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all of this thread's groups but the latest `pending`.
template <int pending>
QUENCH_INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
#endif
}

// Fragments. All 32 threads take part. Below, g is lane / 4 and q is lane % 4.

/// Reads four matrices of 8 rows of 16 bytes. Lane 8 i + r gives the address of row r of matrix i.
/// Word i of a thread is word q of row g of matrix i; or if `transposed`, its halves are
/// element g of rows 2 q and 2 q + 1.
template <bool transposed = false>
QUENCH_INLINE void ldmatrix(unsigned (&words)[4], unsigned row) {
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  }
}

/// The nearest TF32 number. Tensor cores would drop the extra bits, and that error has a bias
/// which grows from layer to layer. From Ampere on.
QUENCH_INLINE unsigned round_to_tf32(float x) {
  unsigned rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

/// accumulators[16, 8] += a[16, k] * b[8, k], where k is 8 words. Turing has f16 and bytes. If the
/// type is a byte, that of b is signed. FP8 is there from Ada on.
///
///   a:            word q of row g, word q of row g + 8, word q + 4 of row g, word q + 4 of row g +
///   8 b0/b1:        words q and q + 4 of row g accumulators: columns 2 q and 2 q + 1 of row g,
///   then of row g + 8
template <typename Type>
QUENCH_INLINE void mma_sync(AccumulatorOf<Type> (&accumulators)[4], const unsigned (&a)[4],
                            unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
#define QUENCH_MMA(shape, types, kind)                                                             \
  asm("mma.sync.aligned." shape ".row.col." types                                                  \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : kind(accumulators[0]), kind(accumulators[1]), kind(accumulators[2]), kind(accumulators[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<Type, f16>) {
    QUENCH_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (is_same<Type, bf16>) {
    QUENCH_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (is_same<Type, signed char>) {
    QUENCH_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (is_same<Type, unsigned char>) {
    QUENCH_MMA("m16n8k32", "s32.u8.s8.s32", "+r");
  } else if constexpr (is_same<Type, e4m3>) {
    // Ada keeps only 14 digits of these sums, so they are added to the accumulators separately.
    float sums[4];
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.0F));
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulators[i] += sums[i];
  } else {
    QUENCH_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  }
#undef QUENCH_MMA
#else
#define QUENCH_MMA(type)                                                                     \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(accumulators[2 * rows]), "+r"(accumulators[2 * rows + 1])                       \
      : "r"(a[2 * half + rows]), "r"(half == 0 ? b0 : b1))
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (is_same<Type, f16>) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]),
            "+f"(accumulators[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    } else {
#pragma unroll
      for (int rows = 0; rows < 2; ++rows) {
        if constexpr (is_same<Type, signed char>) {
          QUENCH_MMA("s8");
        } else {
          static_assert(is_same<Type, unsigned char>);
          QUENCH_MMA("u8");
        }
      }
    }
  }
#undef QUENCH_MMA
#endif
}
