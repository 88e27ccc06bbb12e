#pragma once

#include "hopper.cuh"

/// One thread's position in a ring of shared-memory stages, which a producer fills with TMA and
/// consumer warps read. Each stage has two mbarriers, in 16 bytes from `barrier_offset` on:
///
///   full   completes when the producer has arrived and the bytes that it expects have come
///   empty  completes when every consumer warp has released the stage
///
/// The phase flips with each trip round the ring.
template <int stages, int barrier_offset>
class TmaPipeline {
 public:
  /// In one thread. A ring that is filled only once needs no empty barriers.
  template <bool refills = true>
  static QUENCH_INLINE void init(int consumer_warps) {
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) {
      mbarrier_init(full_barrier(stage), 1);
      if constexpr (refills) mbarrier_init(empty_barrier(stage), consumer_warps);
    }
  }

  /// At the `count`-th tile that passes through.
  QUENCH_INLINE explicit TmaPipeline(unsigned count = 0)
      : stage_(count % stages), phase_(count / stages % 2) {}

  QUENCH_INLINE int stage() const { return stage_; }

  QUENCH_INLINE void advance() {
    stage_ = stages == 1 || stage_ == stages - 1 ? 0 : stage_ + 1;
    phase_ ^= stage_ == 0;
  }

  // In the producer.

  /// Returns at once on the first trip.
  QUENCH_INLINE void wait_until_empty() const { mbarrier_wait(empty_barrier(stage_), phase_ ^ 1); }

  /// Once for each filling, with the bytes of all its loads.
  QUENCH_INLINE void expect_bytes(int bytes) const {
    mbarrier_arrive_expect_tx(full_barrier(stage_), bytes);
  }

  /// `offset` is in shared memory.
  template <int rank>
  QUENCH_INLINE void load(unsigned offset, const TmaBox<rank>& box) const {
    tma_load(shared_address(shared_memory()) + offset, box, full_barrier(stage_));
  }

  // In a whole consumer warp.

  QUENCH_INLINE void wait_until_full() const { mbarrier_wait(full_barrier(stage_), phase_); }

  /// One group of wgmmas stays in flight, so a warp releases the stage before its current one.
  QUENCH_INLINE void release_previous() const {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty_barrier((stage_ == 0 ? stages : stage_) - 1));
  }

 private:
  static QUENCH_INLINE unsigned full_barrier(int stage) {
    return shared_address(shared_memory()) + barrier_offset + 16 * stage;
  }
  static QUENCH_INLINE unsigned empty_barrier(int stage) { return full_barrier(stage) + 8; }

  int stage_;
  int phase_;
};
