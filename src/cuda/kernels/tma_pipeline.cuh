#pragma once

#include "hopper.cuh"

/// One thread's position in a ring of shared-memory stages, which a producer fills with TMA and
/// consumer warps read. Each stage has two mbarriers, in 16 bytes from `barrier_offset` on:
///
///   full   completes when the producer has arrived and the bytes that it expects have come
///   empty  completes when every consumer warp has released the stage
///
/// The phase flips with each trip round the ring.
///
/// A `multicast` ring has the same contents in both blocks of a cluster. Both producers wait for
/// the consumers of both blocks, and they take turns at loading.
template <int stages, int barrier_offset, bool multicast = false>
class TmaPipeline {
 public:
  /// In one thread. A ring that is filled only once needs no empty barriers.
  template <bool refills = true>
  static QUENCH_INLINE void init(int consumer_warps, int producers = 1) {
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) {
      mbarrier_init(full_barrier(stage), producers);
      if constexpr (refills)
        mbarrier_init(empty_barrier(stage), consumer_warps * (multicast ? 2 : 1));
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
    const unsigned to = shared_address(shared_memory()) + offset;
    if constexpr (!multicast) {
      tma_load(to, box, full_barrier(stage_));
    } else if ((stage_ + stages * phase_ + blockIdx.x) % 2 == 0) {
      tma_multicast(to, box, full_barrier(stage_));
    }
  }

  /// Last of all. A block must outlive the other's arrivals at its barriers.
  QUENCH_INLINE void drain() {
    if constexpr (multicast) {
#pragma unroll 1
      for (int i = 0; i < stages; ++i, advance()) wait_until_empty();
    }
  }

  /// Instead of those, in a whole warp that has written the stage itself.
  QUENCH_INLINE void commit_and_advance() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(full_barrier(stage_));
    advance();
  }

  // For a ring whose barriers count threads, not warps. Those that have written or read a stage
  // then arrive themselves, which racecheck can follow.

  QUENCH_INLINE void commit_as_thread_and_advance() {
    mbarrier_arrive(full_barrier(stage_));
    advance();
  }

  QUENCH_INLINE void release_as_threads_and_advance(bool all_have_read) {
    __syncwarp();
    if (all_have_read | (threadIdx.x % 32 == 0)) {
      mbarrier_arrive(empty_barrier(stage_), all_have_read ? 1 : 32);
    }
    advance();
  }

  // In a whole consumer warp. One whose threads have read the stage themselves, and not only by
  // wgmma, must call fence_async_proxy() before it releases the stage.

  QUENCH_INLINE void wait_until_full() const { mbarrier_wait(full_barrier(stage_), phase_); }

  QUENCH_INLINE void release_and_advance() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty_barrier(stage_));
    advance();
  }

  /// One group of wgmmas stays in flight, so a warp releases the stage before its current one.
  QUENCH_INLINE void release_previous() const {
    const unsigned barrier = empty_barrier((stage_ == 0 ? stages : stage_) - 1);
    if constexpr (multicast) {
      if (threadIdx.x % 32 < 2) mbarrier_arrive_in_block(barrier, threadIdx.x % 32);
    } else {
      if (threadIdx.x % 32 == 0) mbarrier_arrive(barrier);
    }
  }

 private:
  static QUENCH_INLINE unsigned full_barrier(int stage) {
    return shared_address(shared_memory()) + barrier_offset + 16 * stage;
  }
  static QUENCH_INLINE unsigned empty_barrier(int stage) { return full_barrier(stage) + 8; }

  int stage_;
  int phase_;
};
