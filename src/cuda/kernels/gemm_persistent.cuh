#pragma once

// Persistent, warp-specialised Hopper GEMM. TMA producers prefetch the next tile while one group of
// consumers, or two in ping-pong, multiply. Small weights stay in shared memory for all tiles.
//
// Two blocks may form a cluster, whose tiles share A or B. Multicast then halves the L2 cache's
// traffic for that operand.

#include "gemm_mainloop.cuh"
#include "gemm_prologue.cuh"

template <typename P>
inline constexpr bool is_clustered = P::A::multicast || P::B::multicast;

/// The consumer groups come first in the block, and next the prologue's warpgroup, if there are
/// `Steps` for one. Then one producer warp loads A, and another B.
template <typename P, typename Steps>
class PersistentGemm {
  using index_t = typename P::index_t;
  using A = typename P::A;
  using B = typename P::B;
  static constexpr int group_warps = P::consumer_threads / 32;
  static constexpr int a_tiles = P::k_steps / P::a_reuse;  ///< For each tile of the result.
  static constexpr int b_offset = P::a_stages * A::stage_bytes;
  static constexpr int cluster_rows = P::B::multicast ? 2 : 1;  ///< In tiles.
  static constexpr int cluster_columns = P::A::multicast ? 2 : 1;
  using PipelineOfA = OperandPipeline<A, P::a_stages, 0, P::barrier_offset + 32>;
  using PipelineOfB =
      OperandPipeline<B, P::stages, b_offset, P::barrier_offset + 32 + 16 * P::a_stages>;
  static constexpr int prologue_warps = is_same<Steps, void> ? 0 : 4;
  /// With a prologue, TMA fills this ring. Its stages are those of PipelineOfA, which the prologue
  /// then fills.
  using Arrivals =
      OperandPipeline<A, P::a_stages, 0, P::barrier_offset + 32 + 16 * (P::a_stages + P::stages)>;

 public:
  QUENCH_INLINE explicit PersistentGemm(const P& problem)
      : problem_(problem),
        all_tiles_(Tile<P>::template count_in_clusters<cluster_rows, cluster_columns>(problem)) {}

  QUENCH_INLINE void run() const {
    const int warp = shuffle<int>(threadIdx.x / 32, 0);
    if (!has_tile(0)) return start_consuming(warp);
    const int producer = warp - P::consumer_groups * group_warps - prologue_warps;
    if (producer == 0 && elect_one()) init();
    __syncthreads();
    if constexpr (is_clustered<P>) {
      cluster_arrive();
      cluster_wait();
    }
    if (producer < -prologue_warps) {
      if constexpr (P::consumer_registers > 0) setmaxnreg_inc<P::consumer_registers>();
      start_consuming(warp);
      consume(warp / group_warps);
    } else if (producer < 0) {
      if constexpr (prologue_warps > 0) run_prologue();
    } else {
      if constexpr (P::consumer_registers > 0) setmaxnreg_dec<P::producer_registers>();
      if (producer == 1 && elect_one()) produce_b();
      __syncwarp();
      wait_for_inputs();
      if (producer == 0 && elect_one()) produce_a();
    }
  }

 private:
  static QUENCH_INLINE unsigned order_barrier(int group) {
    return shared_address(shared_memory()) + P::barrier_offset + 8 * group;
  }
  static QUENCH_INLINE unsigned weights_barrier() { return order_barrier(2); }

  QUENCH_INLINE void start_consuming(int warp) const {
    wait_for_inputs();
    if constexpr (P::column_slots > 0) ColumnSums<P>::clear(problem_, warp);
  }

  QUENCH_INLINE bool has_tile(index_t count) const {
    return index_t(blockIdx.x) + count * index_t(gridDim.x) < all_tiles_;
  }

  /// The block's `count`-th tile. With stationary weights, the grid is such that all of a block's
  /// tiles have the same columns.
  QUENCH_INLINE Tile<P> tile(index_t count) const {
    const index_t id = index_t(blockIdx.x) + count * index_t(gridDim.x);
    return Tile<P>(problem_, problem_.backwards ? all_tiles_ - 1 - id : id, cluster_rows,
                   cluster_columns);
  }

  QUENCH_INLINE void init() const {
    prefetch_tensor_map(problem_.box(A{}, 0, 0, 0).map);
    prefetch_tensor_map(problem_.box(B{}, 0, 0, 0).map);
    for (int group = 0; group < P::consumer_groups; ++group) {
      mbarrier_init(order_barrier(group), group_warps);
    }
    PipelineOfA::init(group_warps, prologue_warps > 0 ? prologue_warps : 1);
    if constexpr (prologue_warps > 0) Arrivals::template init<false>(0);
    if constexpr (P::stationary_weights) {
      mbarrier_init(weights_barrier(), 1);
    } else {
      PipelineOfB::init(group_warps);
    }
    if constexpr (is_clustered<P>) fence_mbarrier_init();
    fence_async_proxy();
  }

  QUENCH_INLINE void produce_a() const {
    PipelineOfA pipeline;
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
      const index_t row_tile = tile(count).row_tile;
#pragma unroll 1
      for (int a_tile = 0; a_tile < a_tiles; ++a_tile) {
        const auto box = problem_.box(A{}, 0, row_tile, a_tile * P::a_reuse);
        if constexpr (prologue_warps == 0) {
          pipeline.produce(box, A::box_bytes);
        } else {
          pipeline.wait_until_empty();
          const Arrivals arrival(pipeline.stage());
          arrival.expect_bytes(A::box_bytes);
          arrival.load(pipeline.offset(), box);
          pipeline.advance();
        }
      }
    }
    pipeline.drain();
  }

  QUENCH_INLINE void run_prologue() const {
    if constexpr (P::consumer_registers > 0) setmaxnreg_dec<P::prologue_registers>();
    wait_for_inputs();
    const GemmPrologue<P, Steps> prologue(problem_);
    Arrivals arrivals;
    PipelineOfA pipeline;
    auto next = prologue.fetch(tile(0).row_tile, 0);
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
      const index_t next_row_tile = tile(has_tile(count + 1) ? count + 1 : count).row_tile;
#pragma unroll 1
      for (int a_tile = 1; a_tile <= a_tiles; ++a_tile, arrivals.advance()) {
        const auto operands = next;
        next =
            prologue.fetch(a_tile < a_tiles ? operands.row_tile : next_row_tile, a_tile % a_tiles);
        arrivals.wait_until_full();
        prologue.apply(arrivals.offset(), operands);
        fence_async_proxy();
        pipeline.commit_and_advance();
      }
    }
  }

  QUENCH_INLINE void produce_b() const {
    if constexpr (P::stationary_weights) {
      const index_t column = tile(0).first_column;
      mbarrier_arrive_expect_tx(weights_barrier(), P::k_steps * B::box_bytes);
#pragma unroll 1
      for (int step = 0; step < P::k_steps; ++step) {
        tma_load(shared_address(shared_memory()) + b_offset + step * B::stage_bytes,
                 problem_.box(B{}, 0, column, step), weights_barrier());
      }
    } else {
      PipelineOfB pipeline;
#pragma unroll 1
      for (index_t count = 0; has_tile(count); ++count) {
        const index_t column = tile(count).first_column;
#pragma unroll 1
        for (int step = 0; step < P::k_steps; ++step) {
          pipeline.produce(problem_.box(B{}, 0, column, step), B::box_bytes);
        }
      }
      pipeline.drain();
    }
  }

  static QUENCH_INLINE auto weights_of(index_t count) {
    if constexpr (P::stationary_weights) {
      return ResidentOperand<B::stage_bytes>{b_offset};
    } else {
      return PipelineOfB(count % (2 * P::stages) * P::k_steps);
    }
  }

  QUENCH_INLINE void consume(int group) const {
    if constexpr (P::stationary_weights) mbarrier_wait(weights_barrier(), 0);
#pragma unroll 1
    for (index_t count = group; has_tile(count); count += P::consumer_groups) {
      const Tile<P> own = tile(count);
      WarpgroupMma<P> mma;
      RegisterEpilogue<P> epilogue(problem_, problem_,
                                   !is_clustered<P> || own.exists ? own.row_tile : -1,
                                   own.first_column, mma);
      epilogue.start();
      PipelineOfA a(count % (2 * P::a_stages) * a_tiles);
      auto b = weights_of(count);
      // Ping-pong order. It also keeps the waits below unambiguous: a parity identifies a phase
      // only once the other group has seen the previous one complete.
      if (P::consumer_groups > 1 && count > 0) {
        mbarrier_wait(order_barrier(group), (count - 1) / 2 % 2);
      }
      multiply_tile<P, P::k_steps>(mma, epilogue, a, b, [&] {
        if (P::consumer_groups > 1 && threadIdx.x % 32 == 0) {
          mbarrier_arrive(order_barrier(1 - group));
        }
      });
      epilogue.finish();
    }
  }

  const P& problem_;
  index_t all_tiles_;
};

template <typename P, typename Steps = void>
QUENCH_INLINE void persistent_gemm(const P& problem) {
  static_assert(PersistentGemmProblem<P>);
  PersistentGemm<P, Steps>(problem).run();
}
