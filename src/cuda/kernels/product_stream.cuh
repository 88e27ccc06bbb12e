#pragma once

// A product on Hopper whose blocks stay, and take tile after tile. The copy engine runs ahead into
// the next tile, two teams can take turns at the tensor cores, and small weights are loaded once.
//
// The sums go from the registers straight to the epilogue. For that the copy engine shuffles the
// columns of B, so that those which wgmma leaves in one thread are neighbours in the result.

#include "product_hopper.cuh"

/// One thread's place in a ring of stages, each with a barrier for "filled" and one for "emptied".
template <int stages, int stage_bytes, int first_stage, int first_barrier>
class Ring {
 public:
  static QUENCH_INLINE void open(int readers) {
#pragma unroll
    for (int stage = 0; stage < stages; ++stage) {
      init_barrier(filled(stage), 1);
      init_barrier(filled(stage) + 8, readers);
    }
  }

  /// At the `count`-th tile that passes through.
  QUENCH_INLINE explicit Ring(unsigned count = 0)
      : stage_(count % stages), parity_(count / stages % 2) {}

  QUENCH_INLINE unsigned offset() const { return first_stage + stage_ * stage_bytes; }

  QUENCH_INLINE void advance() {
    stage_ = stage_ == stages - 1 ? 0 : stage_ + 1;
    parity_ ^= stage_ == 0;
  }

  template <typename Box>
  QUENCH_INLINE void fill(const Box& box, int bytes) {
    wait_for_phase(filled(stage_) + 8, parity_ ^ 1);
    arrive_and_expect(filled(stage_), bytes);
    copy_box(shared_address(shared_memory()) + offset(), box, filled(stage_));
    advance();
  }

  QUENCH_INLINE void wait() const { wait_for_phase(filled(stage_), parity_); }

  /// For a whole warp.
  QUENCH_INLINE void release_previous() const {
    if (threadIdx.x % 32 == 0) arrive(filled((stage_ == 0 ? stages : stage_) - 1) + 8);
  }

 private:
  static QUENCH_INLINE unsigned filled(int stage) {
    return shared_address(shared_memory()) + first_barrier + 16 * stage;
  }

  int stage_;
  int parity_;
};

/// Runs the generated epilogue on the sums of a core. A thread has two rows of each slab, and in
/// each run of columns `lanes` neighbours.
template <typename P>
class RegisterEpilogue {
  using index_t = typename P::index_t;
  using Core = WarpgroupCore<P>;
  static constexpr int rows = 2 * Core::slabs;
  static constexpr int run_columns = 4 * P::lanes;
  static constexpr int runs = P::tile_columns / run_columns;
  static constexpr int constants_depth =
      P::fetch_uses_constants ? P::fetch_depth : P::constants_depth;

 public:
  QUENCH_INLINE RegisterEpilogue(const P& problem, const Tile<P>& tile, const Core& core)
      : problem_(problem), core_(core), column_(tile.first_column + threadIdx.x % 4 * P::lanes) {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      rows_[row] = problem.result_row(0, tile.row_tile, core.tile_row(row));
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
        add_row_moments<P>(a + core_.tile_row(row) * 128, moments_[row]);
      }
    }
  }

  QUENCH_INLINE void finish() {
#pragma unroll
    for (int i = 0; i < rows * P::moments; ++i) {
      moments_[i / 2][i % 2] = warp_reduce<scalar::Sum, 4>(moments_[i / 2][i % 2]);
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) centre_moments(problem_, rows_[row], moments_[row]);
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

  // What is missing loads as the first row and column do, which keeps branches out.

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
    float sums[P::lanes + P::moments];
#pragma unroll
    for (int lane = 0; lane < P::lanes; ++lane) sums[lane] = core_.sum(row, run * P::lanes + lane);
#pragma unroll
    for (int i = 0; i < P::moments; ++i) sums[P::lanes + i] = moments_[row][i];
    if (rows_[row] < 0 || !has_run(run)) return;
    problem_.finish(rows_[row], column_ + run * run_columns, fetched_[run][row], sums,
                    constants_[run]);
  }

  const P& problem_;
  const Core& core_;
  index_t column_;
  index_t rows_[rows];  ///< Of the result; negative where there is none.
  float moments_[rows][2] = {};
  typename P::Constants constants_[runs];
  typename P::Fetched fetched_[runs][rows];
};

/// After the teams of workers, one warp copies A and another B.
template <typename P>
class StreamedProduct {
  using index_t = typename P::index_t;
  using A = typename P::A;
  using B = typename P::B;
  static constexpr int team_warps = P::workers / 32;
  static constexpr int chunks = P::steps / P::reuse;  ///< The tiles of A for one of the result.
  static constexpr int b_offset = P::a_stages * A::stage_bytes;
  using RingOfA = Ring<P::a_stages, A::stage_bytes, 0, P::barrier_offset + 32>;
  using RingOfB =
      Ring<P::stages, B::stage_bytes, b_offset, P::barrier_offset + 32 + 16 * P::a_stages>;

 public:
  QUENCH_INLINE explicit StreamedProduct(const P& problem)
      : problem_(problem),
        all_tiles_(problem.row_tiles() * ceil_div<index_t>(P::columns(), P::tile_columns)) {}

  QUENCH_INLINE void run() const {
    if (!has_tile(0)) return wait_for_inputs();
    const int warp = shuffle<int>(threadIdx.x / 32, 0);
    const int copier = warp - P::teams * team_warps;
    if (copier == 0 && is_elected()) open();
    __syncthreads();
    if (copier < 0) {
      if constexpr (P::worker_registers > 0) raise_registers<P::worker_registers>();
      wait_for_inputs();
      work(warp / team_warps);
    } else {
      if constexpr (P::worker_registers > 0) lower_registers<P::copier_registers>();
      if (copier == 1 && is_elected()) copy_b();
      __syncwarp();
      wait_for_inputs();
      if (copier == 0 && is_elected()) copy_a();
    }
  }

 private:
  static QUENCH_INLINE unsigned turn_of(int team) {
    return shared_address(shared_memory()) + P::barrier_offset + 8 * team;
  }
  static QUENCH_INLINE unsigned kept_weights() { return turn_of(2); }

  QUENCH_INLINE bool has_tile(index_t count) const {
    return index_t(blockIdx.x) + count * index_t(gridDim.x) < all_tiles_;
  }

  /// The block's `count`-th. If it keeps its weights, the grid is such that all have their columns.
  QUENCH_INLINE Tile<P> tile(index_t count) const {
    const index_t id = index_t(blockIdx.x) + count * index_t(gridDim.x);
    return Tile<P>(problem_, problem_.backwards ? all_tiles_ - 1 - id : id);
  }

  QUENCH_INLINE void open() const {
    prefetch_map(problem_.box(A{}, 0, 0, 0).map);
    prefetch_map(problem_.box(B{}, 0, 0, 0).map);
    for (int team = 0; team < P::teams; ++team) init_barrier(turn_of(team), team_warps);
    RingOfA::open(team_warps);
    if constexpr (P::keeps_weights) {
      init_barrier(kept_weights(), 1);
    } else {
      RingOfB::open(team_warps);
    }
    publish_shared();
  }

  QUENCH_INLINE void copy_a() const {
    RingOfA ring;
#pragma unroll 1
    for (index_t count = 0; has_tile(count); ++count) {
      const index_t row_tile = tile(count).row_tile;
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        ring.fill(problem_.box(A{}, 0, row_tile, chunk * P::reuse), A::box_bytes);
      }
    }
  }

  QUENCH_INLINE void copy_b() const {
    if constexpr (P::keeps_weights) {
      const index_t column = tile(0).first_column;
      arrive_and_expect(kept_weights(), P::steps * B::box_bytes);
#pragma unroll 1
      for (int step = 0; step < P::steps; ++step) {
        copy_box(shared_address(shared_memory()) + b_offset + step * B::stage_bytes,
                 problem_.box(B{}, 0, column, step), kept_weights());
      }
    } else {
      RingOfB ring;
#pragma unroll 1
      for (index_t count = 0; has_tile(count); ++count) {
        const index_t column = tile(count).first_column;
#pragma unroll 1
        for (int step = 0; step < P::steps; ++step) {
          ring.fill(problem_.box(B{}, 0, column, step), B::box_bytes);
        }
      }
    }
  }

  /// Multiplies by one tile of A, at each position of the window that it serves.
  template <int bytes>
  static QUENCH_INLINE void take_chunk(WarpgroupCore<P>& core, RegisterEpilogue<P>& epilogue,
                                       RingOfA& a, RingOfB& b, int chunk) {
    a.wait();
#pragma unroll P::unroll
    for (int position = 0; position < P::reuse; ++position) {
      const unsigned kept = b_offset + (chunk * P::reuse + position) * B::stage_bytes;
      if constexpr (!P::keeps_weights) b.wait();
      core.template multiply<bytes>(a.offset() + P::window_offset(position),
                                    P::keeps_weights ? kept : b.offset());
      epilogue.add_moments(a.offset());
      if (P::keeps_weights && position > 0) continue;
      wait_for_wgmma<1>();
      __syncwarp();
      if (position == 0 && chunk > 0) a.release_previous();
      if constexpr (!P::keeps_weights) {
        if (position > 0 || chunk > 0) b.release_previous();
        b.advance();
      }
    }
    a.advance();
  }

  QUENCH_INLINE void work(int team) const {
    constexpr int whole_chunks = P::whole_steps / P::reuse;
    if constexpr (P::keeps_weights) wait_for_phase(kept_weights(), 0);
#pragma unroll 1
    for (index_t count = team; has_tile(count); count += P::teams) {
      WarpgroupCore<P> core;
      RegisterEpilogue<P> epilogue(problem_, tile(count), core);
      epilogue.start();
      RingOfA a(count % (2 * P::a_stages) * chunks);
      RingOfB b(count % (2 * P::stages) * P::steps);
      // A parity names a phase only once the other team has seen the phase before it end.
      if (P::teams > 1 && count > 0) wait_for_phase(turn_of(team), (count - 1) / 2 % 2);
#pragma unroll 1
      for (int chunk = 0; chunk < whole_chunks; ++chunk) {
        take_chunk<P::row_bytes>(core, epilogue, a, b, chunk);
      }
      if constexpr (whole_chunks < chunks) {
#pragma unroll 1
        for (int chunk = whole_chunks; chunk < chunks; ++chunk) {
          take_chunk<P::last_bytes>(core, epilogue, a, b, chunk);
        }
      }
      if (P::teams > 1 && threadIdx.x % 32 == 0) arrive(turn_of(1 - team));
      core.drain();
      __syncwarp();
      a.release_previous();
      if constexpr (!P::keeps_weights) b.release_previous();
      epilogue.finish();
    }
  }

  const P& problem_;
  index_t all_tiles_;
};

template <typename P>
QUENCH_INLINE void streamed_product(const P& problem) {
  StreamedProduct<P>(problem).run();
}
