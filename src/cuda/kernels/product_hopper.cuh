#pragma once

// Products on Hopper: a core of warpgroups, and a main loop that the copy engine feeds.

#include "hopper.cuh"
#include "product_tile.cuh"

/// A core (see product_cores.cuh) whose products run while its threads go on.
///
/// The left operand of wgmma has exactly 64 rows and the right one any multiple of 8. Each
/// warpgroup takes some slabs of 64 rows of A and all of B; or, if swapped, the other way round.
template <typename P>
class WarpgroupCore {
  static constexpr int width = P::swapped ? P::tile_rows : P::tile_columns;

 public:
  static constexpr int slabs = (P::swapped ? P::tile_columns : P::tile_rows) / (P::workers / 2);
  static constexpr bool asynchronous = true;

  QUENCH_INLINE WarpgroupCore() {
    // The shuffle tells the compiler that descriptors are the same in a whole warp.
    if constexpr (P::workers > 128)
      first_slab_ = shuffle<int>(threadIdx.x % P::workers / 128, 0) * slabs;
    right_ = shared_address(shared_memory()) % (1 << 18) / 16;
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const int slab = first_slab_ + i;
      left_[i] = right_ + (P::swapped ? slab * 64 * P::row_bytes : P::slab_offset(slab)) / 16U;
    }
  }

  /// Multiplies the first `bytes` of each row.
  template <int bytes = P::row_bytes>
  QUENCH_INLINE void multiply(unsigned a, unsigned b) {
    pin_sums();
    begin_wgmma();
#pragma unroll
    for (int k = 0; k < bytes; k += 32) {
#pragma unroll
      for (int i = 0; i < slabs; ++i) {
        const auto rows =
            describe((P::swapped ? right_ : left_[i]) + a / 16 + k / 16, P::a_group_bytes);
        const auto columns =
            describe((P::swapped ? left_[i] : right_) + b / 16 + k / 16, 8 * P::row_bytes);
        P::multiply(sums_[i], P::swapped ? columns : rows, P::swapped ? rows : columns);
      }
    }
    commit_wgmma();
  }

  /// For threads that fill the stages themselves: shows their writes to wgmma, and waits until
  /// only the latest product may be running.
  QUENCH_INLINE void make_ready() const {
    publish_shared();
    if constexpr (P::refills) wait_for_wgmma<1>();
  }

  QUENCH_INLINE void drain() {
    wait_for_wgmma<0>();
    pin_sums();
  }

  // Unless swapped, a thread has two rows of each slab and a quarter of their columns.

  QUENCH_INLINE int tile_row(int row) const {
    return (first_slab_ + row / 2) * 64 + threadIdx.x / 32 % 4 * 16 + row % 2 * 8 +
           threadIdx.x % 32 / 4;
  }
  QUENCH_INLINE float sum(int row, int i) const {
    return sums_[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
  }

  QUENCH_INLINE void stage() const {
#pragma unroll
    for (int i = 0; i < slabs; ++i) {
      const int left = (first_slab_ + i) * 64 + threadIdx.x / 32 % 4 * 16;
#pragma unroll
      for (int right = 0; right < width; right += 8) {
        if constexpr (P::swapped) {
          StagedSums<P>::put_transposed_fragment(right, left, sums_[i] + right / 2);
        } else {
          StagedSums<P>::put_fragment(left, right, sums_[i] + right / 2);
        }
      }
    }
  }

 private:
  /// Rows come in groups of 8 that are `group_bytes` apart. The swizzle goes by the address alone,
  /// so an operand may start at any row of a tile.
  static QUENCH_INLINE Descriptor describe(unsigned start, unsigned group_bytes) {
    constexpr unsigned long long swizzle = P::row_bytes == 128 ? 1 : P::row_bytes == 64 ? 2 : 3;
    return swizzle << 62 | (group_bytes / 16ULL) << 32 | start;
  }

  QUENCH_INLINE void pin_sums() {
#pragma unroll
    for (auto& slab : sums_) {
#pragma unroll
      for (auto& sum : slab) pin(sum);
    }
  }

  int first_slab_ = 0;
  unsigned left_[slabs];  ///< Where the operands are at offset 0, in units of 16 bytes.
  unsigned right_;
  SumOf<typename P::Type> sums_[slabs][width / 2] = {};
};

/// A step of the main loop and its place in the stages, kept without dividing.
///
/// Every step has a tile of B. A tile of A serves `reuse` steps: where it is a convolution's patch
/// with its halo, each position of the window reads it from another row on.
template <typename P>
struct Cursor {
  int step = 0;
  int stage = 0;
  int parity = 0;
  int position = 0;
  int a_stage = 0;

  QUENCH_INLINE void advance() {
    ++step;
    if (wraps<P::stages>(stage)) parity ^= 1;
    if (wraps<P::reuse>(position)) wraps<P::a_stages>(a_stage);
  }

  QUENCH_INLINE unsigned a_tile() const {
    return (P::reuse == 1 ? stage : a_stage) * P::A::stage_bytes;
  }
  QUENCH_INLINE unsigned b_tile() const {
    return P::a_stages * P::A::stage_bytes + stage * P::B::stage_bytes;
  }

 private:
  template <int count>
  static QUENCH_INLINE bool wraps(int& counter) {
    counter = count == 1 || counter == count - 1 ? 0 : counter + 1;
    return counter == 0;
  }
};

/// The stages between the thread that starts copies and the workers.
template <typename P>
class BoxRing {
  using A = typename P::A;
  using B = typename P::B;

 public:
  QUENCH_INLINE BoxRing(const P& problem, const Tile<P>& tile)
      : problem_(problem),
        tile_(tile),
        base_(shared_address(shared_memory())),
        first_(Tile<P>::share_start(P::steps / P::reuse, tile.split) * P::reuse),
        steps_(Tile<P>::share_start(P::steps / P::reuse, tile.split + 1) * P::reuse - first_) {}

  /// In the copying thread, before the inputs are ready.
  QUENCH_INLINE void open() const {
    prefetch_map(a_box(0).map);
    prefetch_map(b_box(0).map);
#pragma unroll
    for (int stage = 0; stage < P::stages; ++stage) {
      init_barrier(filled(stage), 1);
      if constexpr (P::refills) init_barrier(emptied(stage), P::workers / 32);
    }
    publish_shared();
#pragma unroll 1
    for (Cursor<P> at; at.step < lesser(steps_, P::stages); at.advance()) copy(at, true, false);
  }

  /// In any one thread. The row tiles share out the weights that no stage has room for yet.
  QUENCH_INLINE void prefetch_weights() const {
    for (auto step = P::stages + tile_.row_tile; step < steps_; step += problem_.row_tiles()) {
      prefetch_box(b_box(step));
    }
  }

  /// In the copying thread.
  QUENCH_INLINE void produce() const {
    Cursor<P> at;
#pragma unroll
    for (int i = 0; i < P::stages; ++i, at.advance()) {
      if (has(i)) copy(at, false, true);
    }
    if constexpr (P::refills) {
#pragma unroll 1
      for (; at.step < steps_; at.advance()) {
        wait_for_phase(emptied(at.stage), at.parity ^ 1);
        copy(at, true, true);
      }
    }
  }

  /// In the workers. The last steps have the last channels, which may not fill a row.
  QUENCH_INLINE void consume(WarpgroupCore<P>& core, RowMoments<P>& moments) const {
    Cursor<P> at;
    if constexpr (P::whole_steps == P::steps) {
      multiply<P::row_bytes>(core, moments, at, steps_);
    } else {
      if constexpr (P::whole_steps > 0) {
        multiply<P::row_bytes>(core, moments, at, lesser(P::whole_steps - first_, steps_));
      }
      multiply<P::last_bytes>(core, moments, at, steps_);
    }
    core.drain();
  }

 private:
  QUENCH_INLINE unsigned filled(int stage) const {
    return base_ + P::barrier_offset + (stage + 1) * 16;
  }
  QUENCH_INLINE unsigned emptied(int stage) const { return filled(stage) + 8; }
  QUENCH_INLINE bool has(int step) const {
    return step < P::steps / P::reuse / P::splits * P::reuse || step < steps_;
  }

  QUENCH_INLINE auto a_box(int step) const {
    return problem_.box(A{}, tile_.batch, tile_.row_tile, first_ + step);
  }
  QUENCH_INLINE auto b_box(int step) const {
    return problem_.box(B{}, tile_.batch, tile_.first_column, first_ + step);
  }

  QUENCH_INLINE void copy(const Cursor<P>& at, bool constants, bool others) const {
    const unsigned barrier = filled(at.stage);
    const bool has_a = at.position == 0;
    if (constants) arrive_and_expect(barrier, B::box_bytes + (has_a ? A::box_bytes : 0));
    if (has_a && (A::constant ? constants : others)) {
      copy_box(base_ + at.a_tile(), a_box(at.step), barrier);
    }
    if (B::constant ? constants : others) copy_box(base_ + at.b_tile(), b_box(at.step), barrier);
  }

  template <int bytes>
  QUENCH_INLINE void multiply(WarpgroupCore<P>& core, RowMoments<P>& moments, Cursor<P>& at,
                              int end) const {
#pragma unroll P::unroll
    for (int i = 0; i < P::block_steps && at.step < end; ++i, at.advance()) {
      wait_for_phase(filled(at.stage), at.parity);
      core.template multiply<bytes>(at.a_tile() + P::window_offset(at.position), at.b_tile());
      moments.add(at.a_tile());
      if constexpr (P::refills) {
        wait_for_wgmma<1>();
        __syncwarp();
        const int previous = (at.stage == 0 ? P::stages : at.stage) - 1;
        if (at.step > 0 && threadIdx.x % 32 == 0) arrive(emptied(previous));
      }
    }
  }

  const P& problem_;
  const Tile<P>& tile_;
  unsigned base_;
  int first_;
  int steps_;
};

/// The block has one warp beyond its workers, which drives the copy engine.
template <typename P>
QUENCH_INLINE void boxed_product(const P& problem) {
  const Tile<P> tile(problem, problem.block / P::splits);
  if (!tile.exists) return wait_for_inputs();
  const BoxRing<P> ring(problem, tile);
  const int warp = shuffle<int>(threadIdx.x / 32, 0);
  const bool is_worker = warp < P::workers / 32;
  if (!is_worker && is_elected()) ring.open();
  if (P::prefetches_weights && warp == 0 && is_elected()) ring.prefetch_weights();
  Epilogue<P> epilogue(problem, tile);
  WarpgroupCore<P> core;
  RowMoments<P> moments;
  __syncthreads();
  if (is_worker) {
    wait_for_inputs();
    epilogue.start();
    ring.consume(core, moments);
  } else {
    wait_for_inputs();
    if (is_elected()) ring.produce();
    __syncwarp();
  }
  epilogue.run(core, moments, is_worker);
}
