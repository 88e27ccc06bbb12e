#pragma once

// Warp-specialised GEMM with one tile for each block. A producer warp loads the operands with TMA,
// and consumers multiply them: with wgmma on Hopper, and with mma.sync on later GPUs.

#include "gemm_wgmma.cuh"
#include "tma_pipeline.cuh"

/// A K step and its pipeline stage, tracked without dividing.
///
/// Every step has a tile of B. A tile of A serves `a_reuse` steps: where it is a convolution's
/// patch with its halo, each position of the window reads it at another row offset.
template <typename P>
struct MainloopState {
  using Pipeline = TmaPipeline<P::stages, P::barrier_offset + 16>;  // After split-K's barrier.

  int step = 0;
  Pipeline pipeline;
  int position = 0;
  int a_stage = 0;

  QUENCH_INLINE void advance() {
    ++step;
    pipeline.advance();
    if (wraps<P::a_reuse>(position)) wraps<P::a_stages>(a_stage);
  }

  QUENCH_INLINE unsigned a_tile() const {
    return (P::a_reuse == 1 ? pipeline.stage() : a_stage) * P::A::stage_bytes;
  }
  QUENCH_INLINE unsigned b_tile() const {
    return P::a_stages * P::A::stage_bytes + pipeline.stage() * P::B::stage_bytes;
  }

 private:
  template <int count>
  static QUENCH_INLINE bool wraps(int& counter) {
    counter = count == 1 || counter == count - 1 ? 0 : counter + 1;
    return counter == 0;
  }
};

/// The main loop. A and B share one pipeline, so each K step waits at one full barrier.
template <typename P>
class TmaMainloop {
  using A = typename P::A;
  using B = typename P::B;

 public:
  QUENCH_INLINE TmaMainloop(const P& problem, const Tile<P>& tile)
      : problem_(problem),
        tile_(tile),
        first_(Tile<P>::split_start(P::k_steps / P::a_reuse, tile.split) * P::a_reuse),
        k_steps_(Tile<P>::split_start(P::k_steps / P::a_reuse, tile.split + 1) * P::a_reuse -
                 first_) {}

  /// In the producer, before wait_for_inputs(). Also starts loading the constant operands.
  QUENCH_INLINE void init() const {
    prefetch_tensor_map(a_box(0).map);
    prefetch_tensor_map(b_box(0).map);
    MainloopState<P>::Pipeline::template init<P::refills>(P::consumer_threads / 32);
    fence_async_proxy();
#pragma unroll 1
    for (MainloopState<P> at; at.step < lesser(k_steps_, P::stages); at.advance()) {
      copy(at, true, false);
    }
  }

  /// In any one thread. Prefetches into L2 the weights that no stage has room for yet. The row
  /// tiles divide that work.
  QUENCH_INLINE void prefetch_weights() const {
    for (auto step = P::stages + tile_.row_tile; step < k_steps_; step += problem_.row_tiles()) {
      tma_prefetch(b_box(step));
    }
  }

  /// In the producer.
  QUENCH_INLINE void produce() const {
    MainloopState<P> at;
#pragma unroll
    for (int i = 0; i < P::stages; ++i, at.advance()) {
      if (has(i)) copy(at, false, true);
    }
    if constexpr (P::refills) {
#pragma unroll 1
      for (; at.step < k_steps_; at.advance()) {
        at.pipeline.wait_until_empty();
        copy(at, true, true);
      }
    }
  }

  /// In the consumers. The last steps have the last channels, which may not fill a row.
  template <typename Mma>
  QUENCH_INLINE void consume(Mma& mma, RowMoments<P>& moments) const {
    MainloopState<P> at;
    if constexpr (P::whole_k_steps == P::k_steps) {
      multiply<P::row_bytes>(mma, moments, at, k_steps_);
    } else {
      if constexpr (P::whole_k_steps > 0) {
        multiply<P::row_bytes>(mma, moments, at, lesser(P::whole_k_steps - first_, k_steps_));
      }
      multiply<P::last_bytes>(mma, moments, at, k_steps_);
    }
    if constexpr (Mma::asynchronous) mma.drain();
  }

 private:
  QUENCH_INLINE bool has(int step) const {
    return step < P::k_steps / P::a_reuse / P::split_k * P::a_reuse || step < k_steps_;
  }

  QUENCH_INLINE auto a_box(int step) const {
    return problem_.box(A{}, tile_.batch, tile_.row_tile, first_ + step);
  }
  QUENCH_INLINE auto b_box(int step) const {
    return problem_.box(B{}, tile_.batch, tile_.first_column, first_ + step);
  }

  QUENCH_INLINE void copy(const MainloopState<P>& at, bool constants, bool others) const {
    const bool has_a = at.position == 0;
    if (constants) at.pipeline.expect_bytes(B::box_bytes + (has_a ? A::box_bytes : 0));
    if (has_a && (A::constant ? constants : others)) {
      at.pipeline.load(at.a_tile(), a_box(at.step));
    }
    if (B::constant ? constants : others) at.pipeline.load(at.b_tile(), b_box(at.step));
  }

  template <int bytes, typename Mma>
  QUENCH_INLINE void multiply(Mma& mma, RowMoments<P>& moments, MainloopState<P>& at,
                              int end) const {
#pragma unroll P::unroll
    for (int i = 0; i < P::block_k_steps && at.step < end; ++i, at.advance()) {
      at.pipeline.wait_until_full();
      mma.template multiply<bytes>(at.a_tile() + P::window_offset(at.position), at.b_tile());
      moments.add(at.a_tile());
      if constexpr (P::refills && Mma::asynchronous) {
        wgmma_wait<1>();
        if constexpr (sums_staged_rows<P>) fence_async_proxy();
        __syncwarp();
        if (at.step > 0) at.pipeline.release_previous();
      } else if constexpr (P::refills) {
        fence_async_proxy();
        auto finished = at.pipeline;
        finished.release_and_advance();
      }
    }
  }

  const P& problem_;
  const Tile<P>& tile_;
  int first_;
  int k_steps_;
};

/// The block's last warp is the producer.
template <template <typename> class MmaOf = WarpgroupMma, typename P>
QUENCH_INLINE void tma_gemm(const P& problem) {
  static_assert(TmaGemmProblem<P>);
  const Tile<P> tile(problem, problem.block / P::split_k);
  if (!tile.exists) return wait_for_inputs();
  const TmaMainloop<P> mainloop(problem, tile);
  const int warp = shuffle<int>(threadIdx.x / 32, 0);
  const bool is_consumer = warp < P::consumer_threads / 32;
  if (!is_consumer && elect_one()) mainloop.init();
  if (P::prefetches_weights && warp == 0 && elect_one()) mainloop.prefetch_weights();
  Epilogue<P> epilogue(problem, tile);
  MmaOf<P> mma;
  RowMoments<P> moments;
  __syncthreads();
  if (is_consumer) {
    wait_for_inputs();
    epilogue.start();
    mainloop.consume(mma, moments);
  } else {
    wait_for_inputs();
    if (elect_one()) mainloop.produce();
    __syncwarp();
  }
  epilogue.run(mma, moments, is_consumer);
}
