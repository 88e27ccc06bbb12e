#pragma once

// Hopper's mbarriers, TMA and wgmma. The tests replace this file.

#include "tensor_core.cuh"

/// True in one thread of the warp, and the compiler knows it. All 32 take part.
QUENCH_INLINE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Orders this thread's accesses to shared memory before those of TMA and wgmma, which go through
/// the async proxy. An mbarrier alone does not: TMA can overtake a load that is still queued.
QUENCH_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Moving registers between the warpgroups of a block. All 128 threads take part.

template <int count>
QUENCH_INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count>
QUENCH_INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// An mbarrier takes 8 bytes of shared memory. A phase completes when all arrivals and all expected
// bytes have come.

QUENCH_INLINE void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

QUENCH_INLINE void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Counts as that many arrivals.
QUENCH_INLINE void mbarrier_arrive(unsigned barrier, int count) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

QUENCH_INLINE void mbarrier_arrive_expect_tx(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Waits until the current or the previous phase, whichever has this parity, has completed.
QUENCH_INLINE void mbarrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::
          "r"(barrier),
      "r"(parity)
      : "memory");
}

// Clusters. The relaxed arrival orders only the initialisation of mbarriers, and so does not wait
// for this thread's stores. All threads take part, and each arrives before it waits.

QUENCH_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
QUENCH_INLINE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
QUENCH_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Arrives at the barrier that block `rank` has at this address.
QUENCH_INLINE void mbarrier_arrive_in_block(unsigned barrier, int rank) {
  asm volatile(
      "{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

/// Starts a copy from this block's shared memory. `to` and `barrier` are those of block `rank`.
QUENCH_INLINE void copy_to_peer_block(int rank, unsigned to, unsigned from, int bytes,
                                      unsigned barrier) {
  asm volatile(
      "{ .reg .b32 far_to, far_barrier;\n"
      "mapa.shared::cluster.u32 far_to, %1, %0;\n"
      "mapa.shared::cluster.u32 far_barrier, %4, %0;\n"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[far_to], [%2], %3, [far_barrier]; }" ::"r"(rank),
      "r"(to), "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

/// Starts a store of 16 bytes, which count on the barrier. Both addresses are those of block
/// `rank`.
QUENCH_INLINE void store_in_peer_block(int rank, unsigned to, const float (&values)[4],
                                       unsigned barrier) {
  asm volatile(
      "{ .reg .b32 far_to, far_barrier;\n"
      "mapa.shared::cluster.u32 far_to, %1, %0;\n"
      "mapa.shared::cluster.u32 far_barrier, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[far_to], {%3, %4, %5, %6}, [far_barrier]; }" ::"r"(rank),
      "r"(to), "r"(barrier), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

// TMA, the Tensor Memory Accelerator.

/// A CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

/// The box of a tensor that starts at `corner`, innermost coordinate first.
template <int rank>
struct TmaBox {
  const TensorMap* map;
  int corner[rank];
};

QUENCH_INLINE void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

#define QUENCH_ON_BOX(instruction, before, after, to, barrier)                                     \
  const auto at = [&](int axis) { return box.corner[axis < rank ? axis : 0]; };                    \
  if constexpr (rank == 2) QUENCH_ASM(instruction ".2d" before "{%3, %4}" after, to, barrier);     \
  if constexpr (rank == 3) QUENCH_ASM(instruction ".3d" before "{%3, %4, %5}" after, to, barrier); \
  if constexpr (rank == 4)                                                                         \
    QUENCH_ASM(instruction ".4d" before "{%3, %4, %5, %6}" after, to, barrier);                    \
  if constexpr (rank == 5)                                                                         \
  QUENCH_ASM(instruction ".5d" before "{%3, %4, %5, %6, %7}" after, to, barrier)
#define QUENCH_ASM(text, to, barrier)                                                          \
  asm volatile(text ::"r"(to), "r"(barrier), "l"(box.map), "r"(at(0)), "r"(at(1)), "r"(at(2)), \
               "r"(at(3)), "r"(at(4))                                                          \
               : "memory")

/// Starts a copy whose bytes, the zeros from outside the tensor included, count on the barrier.
template <int rank>
QUENCH_INLINE void tma_load(unsigned to, const TmaBox<rank>& box, unsigned barrier) {
#if __CUDA_ARCH__ >= 1200  // There, a destination that may be another block's is a slow call.
#define QUENCH_OWN_SHARED ".shared::cta"
#else
#define QUENCH_OWN_SHARED ".shared::cluster"
#endif
  QUENCH_ON_BOX("cp.async.bulk.tensor",
                QUENCH_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%2, ", "], [%1];",
                to, barrier);
#undef QUENCH_OWN_SHARED
}

/// The same copy into both blocks of a cluster of two, each with its own barrier.
template <int rank>
QUENCH_INLINE void tma_multicast(unsigned to, const TmaBox<rank>& box, unsigned barrier) {
  QUENCH_ON_BOX(
      "{ .reg .b16 both; mov.b16 both, 3; cp.async.bulk.tensor",
      ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%2, ",
      "], [%1], both; }", to, barrier);
}

/// Into the L2 cache.
template <int rank>
QUENCH_INLINE void tma_prefetch(const TmaBox<rank>& box) {
  QUENCH_ON_BOX("cp.async.bulk.prefetch.tensor", ".L2.global [%2, ", "];", 0, 0);
}

#undef QUENCH_ASM
#undef QUENCH_ON_BOX

// Warpgroup MMA. All 128 threads take part.

/// An operand's address, strides and swizzle in shared memory.
using MatrixDescriptor = unsigned long long;

/// accumulators[64, n] (+)= left[64, k] * right, where k is 32 bytes and the operands are
/// descriptors. codegen/wgmma.h spells out the text and the registers for each n.
#define QUENCH_WGMMA(Type, accumulators, left, right, accumulates, text, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." text ";"                       \
               : __VA_ARGS__                                                  \
               : "l"(left), "l"(right), "n"(int{accumulates}))

/// The same where `left` is four registers, as for wgmma_from_registers().
#define QUENCH_WGMMA_FROM_REGISTERS(Type, accumulators, left, right, accumulates, text, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." text ";"                                      \
               : __VA_ARGS__                                                                 \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right),         \
                 "n"(int{accumulates}))

/// accumulators[64, 64] (+)= left[64, k] * right, where k is 32 bytes. Each warp holds 16 rows of
/// `left` and of the accumulators, as for mma_sync(). `right` is [64, k], or for halves
/// [k, 64] if `transposed`. Load `left` anew in each round of a loop: ptxas 13.0 can give registers
/// that a loop carries for this operand alone to other values.
template <typename Type, bool transposed, bool accumulates>
QUENCH_INLINE void wgmma_from_registers(float (*accumulators)[4], const unsigned (&left)[4],
                                        MatrixDescriptor right) {
#define QUENCH_FOUR(i)                                                          \
  "+f"(accumulators[i][0]), "+f"(accumulators[i][1]), "+f"(accumulators[i][2]), \
      "+f"(accumulators[i][3])
#define QUENCH_WGMMA_64(shape, last)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned." shape                                             \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "   \
               "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "    \
               "{%32, %33, %34, %35}, %36, %37, 1, 1" last                                       \
               : QUENCH_FOUR(0), QUENCH_FOUR(1), QUENCH_FOUR(2), QUENCH_FOUR(3), QUENCH_FOUR(4), \
                 QUENCH_FOUR(5), QUENCH_FOUR(6), QUENCH_FOUR(7)                                  \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right),             \
                 "n"(int{accumulates}), "n"(int{transposed}))
  if constexpr (is_same<Type, f16>) {
    QUENCH_WGMMA_64("m64n64k16.f32.f16.f16", ", %38;");
  } else if constexpr (is_same<Type, bf16>) {
    QUENCH_WGMMA_64("m64n64k16.f32.bf16.bf16", ", %38;");
  } else {
    QUENCH_WGMMA_64("m64n64k8.f32.tf32.tf32", ";");
  }
#undef QUENCH_WGMMA_64
#undef QUENCH_FOUR
}

QUENCH_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QUENCH_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all committed groups but the latest `pending`.
template <int pending>
QUENCH_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving a use of the register across the instructions above.
QUENCH_INLINE void fence_operand(float& accumulator) {
  asm volatile("" : "+f"(accumulator)::"memory");
}
QUENCH_INLINE void fence_operand(int& accumulator) {
  asm volatile("" : "+r"(accumulator)::"memory");
}
QUENCH_INLINE void fence_operand(unsigned& operand) { asm volatile("" : "+r"(operand)::"memory"); }
template <typename Register, int count>
QUENCH_INLINE void fence_operands(Register (&registers)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) fence_operand(registers[i]);
}
