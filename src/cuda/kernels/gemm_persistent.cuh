#pragma once

// Persistent, warp-specialised Hopper GEMM. TMA producers prefetch the next tile while one group of
// consumers, or two in ping-pong, multiply. Small weights stay in shared memory for all tiles.
//
// The epilogue runs on the accumulator registers. For that TMA permutes the columns of B, so that
// those which wgmma leaves in one thread are adjacent in the result.

#include "gemm_wgmma.cuh"
#include "tma_pipeline.cuh"

/// The pipeline of P::A or P::B, whose stages start at `first_stage` in shared memory.
template <typename Operand, int stages, int first_stage, int barrier_offset>
struct OperandPipeline : TmaPipeline<stages, barrier_offset> {
  QUENCH_INLINE explicit OperandPipeline(unsigned count = 0)
      : TmaPipeline<stages, barrier_offset>(count) {}

  QUENCH_INLINE unsigned offset() const {
    return first_stage + this->stage() * Operand::stage_bytes;
  }

  template <int rank>
  QUENCH_INLINE void produce(const TmaBox<rank>& box) {
    this->wait_until_empty();
    this->expect_bytes(Operand::box_bytes);
    this->load(offset(), box);
    this->advance();
  }
};

/// Runs the generated epilogue on the accumulator registers. A thread has two rows of each slab,
/// and `vector_width` adjacent columns in each run of four vectors.
template <typename P>
class RegisterEpilogue {
  using index_t = typename P::index_t;
  using Mma = WarpgroupMma<P>;
  static constexpr int rows = 2 * Mma::slabs;
  static constexpr int run_columns = 4 * P::vector_width;
  static constexpr int runs = P::tile_columns / run_columns;
  static constexpr int constants_depth =
      P::fetch_uses_constants ? P::fetch_depth : P::constants_depth;

 public:
  QUENCH_INLINE RegisterEpilogue(const P& problem, const Tile<P>& tile, const Mma& mma)
      : problem_(problem),
        mma_(mma),
        column_(tile.first_column + threadIdx.x % 4 * P::vector_width) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      rows_[row] = problem.result_row(0, tile.row_tile, mma.tile_row(row));
    }
  }

  /// Before the main loop, which hides these loads.
  QUENCH_INLINE void start() {
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      if (run < constants_depth) load_constants(run);
      if (run < P::fetch_depth) fetch(run);
    }
  }

  /// `a` is the offset of a tile in shared memory.
  QUENCH_INLINE void add_moments(unsigned a) {
    if constexpr (P::moments > 0) {
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        partial_moments_[row].add(a + mma_.tile_row(row) * 128);
      }
    }
  }

  QUENCH_INLINE void finish() {
    if constexpr (P::moments > 0) {
#pragma unroll
      for (int row = 0; row < rows; ++row) moments_[row] = partial_moments_[row].totals();
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) centre_moments(problem_, rows_[row], moments_[row].at);
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      load_constants(run + constants_depth);
      fetch(run + P::fetch_depth);
#pragma unroll
      for (int row = 0; row < rows; ++row) finish(run, row);
    }
  }

 private:
  QUENCH_INLINE bool has_run(int run) const {
    return P::columns() % P::tile_columns == 0 || column_ + run * run_columns < P::columns();
  }

  // Out-of-range rows and columns load from row or column 0, which avoids branches.

  QUENCH_INLINE index_t column_to_load(int run) const {
    return has_run(run) ? column_ + run * run_columns : 0;
  }

  QUENCH_INLINE void load_constants(int run) {
    if (run < runs) constants_[run] = problem_.constants(column_to_load(run));
  }

  QUENCH_INLINE void fetch(int run) {
    if (run >= runs) return;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      fetched_[run][row] =
          problem_.fetch(greater<index_t>(rows_[row], 0), column_to_load(run), constants_[run]);
    }
  }

  QUENCH_INLINE void finish(int run, int row) const {
    float accumulators[P::vector_width + P::moments];
#pragma unroll
    for (int element = 0; element < P::vector_width; ++element) {
      accumulators[element] = mma_.accumulator(row, run * P::vector_width + element);
    }
#pragma unroll
    for (int i = 0; i < P::moments; ++i) accumulators[P::vector_width + i] = moments_[row].at[i];
    if (rows_[row] < 0 || !has_run(run)) return;
    problem_.finish(rows_[row], column_ + run * run_columns, fetched_[run][row], accumulators,
                    constants_[run]);
  }

  const P& problem_;
  const Mma& mma_;
  index_t column_;
  index_t rows_[rows];  ///< Of the result; negative where there is none.
  QuadMoments<P> partial_moments_[rows];
  Vector<float, 2> moments_[rows];
  typename P::Constants constants_[runs];
  typename P::Fetched fetched_[runs][rows];
};

/// The consumer groups come first in the block. Then one producer warp loads A, and another B.
template <typename P>
class PersistentGemm {
  using index_t = typename P::index_t;
  using A = typename P::A;
  using B = typename P::B;
  static constexpr int group_warps = P::consumer_threads / 32;
  static constexpr int a_tiles = P::k_steps / P::a_reuse;  ///< For each tile of the result.
  static constexpr int b_offset = P::a_stages * A::stage_bytes;
  using PipelineOfA = OperandPipeline<A, P::a_stages, 0, P::barrier_offset + 32>;
  using PipelineOfB =
      OperandPipeline<B, P::stages, b_offset, P::barrier_offset + 32 + 16 * P::a_stages>;

 public:
  QUENCH_INLINE explicit PersistentGemm(const P& problem)
      : problem_(problem),
        all_tiles_(problem.row_tiles() * ceil_div<index_t>(P::columns(), P::tile_columns)) {}

  QUENCH_INLINE void run() const {
    if (!has_tile(0)) return wait_for_inputs();
    const int warp = shuffle<int>(threadIdx.x / 32, 0);
    const int producer = warp - P::consumer_groups * group_warps;
    if (producer == 0 && elect_one()) init();
    __syncthreads();
    if (producer < 0) {
      if constexpr (P::consumer_registers > 0) setmaxnreg_inc<P::consumer_registers>();
      wait_for_inputs();
      consume(warp / group_warps);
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

  QUENCH_INLINE bool has_tile(index_t count) const {
    return index_t(blockIdx.x) + count * index_t(gridDim.x) < all_tiles_;
  }

  /// The block's `count`-th tile. With stationary weights, the grid is such that all of a block's
  /// tiles have the same columns.
  QUENCH_INLINE Tile<P> tile(index_t count) const {
    const index_t id = index_t(blockIdx.x) + count * index_t(gridDim.x);
    return Tile<P>(problem_, problem_.backwards ? all_tiles_ - 1 - id : id);
  }

  QUENCH_INLINE void init() const {
    prefetch_tensor_map(problem_.box(A{}, 0, 0, 0).map);
    prefetch_tensor_map(problem_.box(B{}, 0, 0, 0).map);
    for (int group = 0; group < P::consumer_groups; ++group) {
      mbarrier_init(order_barrier(group), group_warps);
    }
    PipelineOfA::init(group_warps);
    if constexpr (P::stationary_weights) {
      mbarrier_init(weights_barrier(), 1);
    } else {
      PipelineOfB::init(group_warps);
    }
    fence_async_proxy();
  }

  QUENCH_INLINE void produce_a() const {
    PipelineOfA pipeline;
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
      const index_t row_tile = tile(count).row_tile;
#pragma unroll 1
      for (int a_tile = 0; a_tile < a_tiles; ++a_tile) {
        pipeline.produce(problem_.box(A{}, 0, row_tile, a_tile * P::a_reuse));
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
          pipeline.produce(problem_.box(B{}, 0, column, step));
        }
      }
    }
  }

  /// Multiplies by one tile of A, at each position of the window that it serves.
  template <int bytes>
  static QUENCH_INLINE void consume_a_tile(WarpgroupMma<P>& mma, RegisterEpilogue<P>& epilogue,
                                           PipelineOfA& a, PipelineOfB& b, int a_tile) {
    a.wait_until_full();
#pragma unroll P::unroll
    for (int position = 0; position < P::a_reuse; ++position) {
      const unsigned stationary = b_offset + (a_tile * P::a_reuse + position) * B::stage_bytes;
      if constexpr (!P::stationary_weights) b.wait_until_full();
      mma.template multiply<bytes>(a.offset() + P::window_offset(position),
                                   P::stationary_weights ? stationary : b.offset());
      epilogue.add_moments(a.offset());
      if (P::stationary_weights && position > 0) continue;
      wgmma_wait<1>();
      __syncwarp();
      if (position == 0 && a_tile > 0) a.release_previous();
      if constexpr (!P::stationary_weights) {
        if (position > 0 || a_tile > 0) b.release_previous();
        b.advance();
      }
    }
    a.advance();
  }

  QUENCH_INLINE void consume(int group) const {
    constexpr int whole_a_tiles = P::whole_k_steps / P::a_reuse;
    if constexpr (P::stationary_weights) mbarrier_wait(weights_barrier(), 0);
#pragma unroll 1
    for (index_t count = group; has_tile(count); count += P::consumer_groups) {
      WarpgroupMma<P> mma;
      RegisterEpilogue<P> epilogue(problem_, tile(count), mma);
      epilogue.start();
      PipelineOfA a(count % (2 * P::a_stages) * a_tiles);
      PipelineOfB b(count % (2 * P::stages) * P::k_steps);
      // Ping-pong order. It also keeps the waits below unambiguous: a parity identifies a phase
      // only once the other group has seen the previous one complete.
      if (P::consumer_groups > 1 && count > 0) {
        mbarrier_wait(order_barrier(group), (count - 1) / 2 % 2);
      }
#pragma unroll 1
      for (int a_tile = 0; a_tile < whole_a_tiles; ++a_tile) {
        consume_a_tile<P::row_bytes>(mma, epilogue, a, b, a_tile);
      }
      if constexpr (whole_a_tiles < a_tiles) {
#pragma unroll 1
        for (int a_tile = whole_a_tiles; a_tile < a_tiles; ++a_tile) {
          consume_a_tile<P::last_bytes>(mma, epilogue, a, b, a_tile);
        }
      }
      if (P::consumer_groups > 1 && threadIdx.x % 32 == 0) {
        mbarrier_arrive(order_barrier(1 - group));
      }
      mma.drain();
      __syncwarp();
      a.release_previous();
      if constexpr (!P::stationary_weights) b.release_previous();
      epilogue.finish();
    }
  }

  const P& problem_;
  index_t all_tiles_;
};

template <typename P>
QUENCH_INLINE void persistent_gemm(const P& problem) {
  static_assert(PersistentGemmProblem<P>);
  PersistentGemm<P>(problem).run();
}
