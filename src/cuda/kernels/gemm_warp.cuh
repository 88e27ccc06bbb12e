#pragma once

// GEMM with mma.sync, for every GPU. All threads load with cp.async, and the pipeline goes on into
// the registers: a warp reads the fragments of its next slice while it multiplies the present one.
//
// A K step has 128 bytes for each team of warps. A streams through the stages as B does, unless it
// is *resident*: a convolution's patch with its halo is loaded once, with all its channels, and
// each position of the window reads it at another offset.

#include "gemm_mma.cuh"
#include "gemm_split.cuh"

/// An operand that passes through a ring of stages, which starts at `offset` in shared memory.
template <typename P, typename Operand, int rows, int offset>
class StreamedOperand {
  using index_t = typename P::index_t;

 public:
  static constexpr bool loads_early = Operand::constant && launches_early;

  QUENCH_INLINE StreamedOperand(const P& problem, index_t batch, index_t first, index_t end)
      : loader_(problem, batch, first, end) {}

  QUENCH_INLINE void load(int stage, int step) { loader_.load(tile(stage, 0), step); }

  /// The same in the main loop. Without cp.async, `land` must follow.
  QUENCH_INLINE void refill(int stage, int step) {
    loader_.template load<P::through_registers>(tile(stage, 0), step);
  }
  QUENCH_INLINE void land(int stage) const { loader_.release(tile(stage, 0)); }

  static QUENCH_INLINE unsigned tile(int stage, int team) {
    return offset + (stage * P::teams + team) * rows * 128;
  }

 private:
  TileLoader<P, Operand, rows, P::teams> loader_;
};

template <typename P>
class StreamedRows : public StreamedOperand<P, typename P::A, P::tile_rows, 0> {
  using Base = StreamedOperand<P, typename P::A, P::tile_rows, 0>;

 public:
  QUENCH_INLINE StreamedRows(const P& problem, const Tile<P>& tile)
      : Base(problem, tile.batch, tile.row_tile * P::tile_rows, problem.rows()) {}

  QUENCH_INLINE void read(typename WarpMma<P>::Fragments& fragments, int stage, int,
                          int slice) const {
    WarpMma<P>::load_rows(fragments, Base::tile(stage, WarpMma<P>::team()), slice);
  }

  QUENCH_INLINE void add_moments(RowMoments<P>& moments, int stage, int) const {
#pragma unroll
    for (int team = 0; team < P::teams; ++team) moments.add(Base::tile(stage, team));
  }
};

/// In the place of a StreamedOperand, for one that lies in shared memory.
struct LoadedOperand {
  static constexpr bool loads_early = false;

  QUENCH_INLINE void load(int, int) const {}
  QUENCH_INLINE void refill(int, int) const {}
  QUENCH_INLINE void land(int) const {}
};

template <typename P>
class ChainedRows : public LoadedOperand {
 public:
  QUENCH_INLINE ChainedRows(const P&, const Tile<P>&) {}

  QUENCH_INLINE void read(typename WarpMma<P>::Fragments& fragments, int, int step,
                          int slice) const {
    WarpMma<P>::load_rows(fragments, tile(step), slice);
  }

  QUENCH_INLINE void add_moments(RowMoments<P>& moments, int, int step) const {
    moments.add(tile(step));
  }

  static QUENCH_INLINE unsigned tile(int step) {
    return P::chained_offset + step * P::tile_rows * 128;
  }
};

template <typename P>
class ResidentRows : public LoadedOperand {
  using Mma = WarpMma<P>;

 public:
  QUENCH_INLINE ResidentRows(const P&, const Tile<P>&) {
#pragma unroll
    for (int i = 0; i < Mma::height; ++i) rows_[i] = P::offset_of_row(Mma::row_to_load(i));
  }

  QUENCH_INLINE void add_moments(RowMoments<P>&, int, int) const {}

  QUENCH_INLINE void read(typename Mma::Fragments& fragments, int, int step, int slice) const {
    const int first = (step * P::teams + Mma::team()) * 8 + 2 * slice;
    const int half = threadIdx.x % 32 / 16;
    // Where both chunks are of one pixel, the division is the same in a whole warp.
    const int offset = P::pixel_chunks % 2 == 0 ? P::offset_of_chunk(first) + 16 * half
                                                : P::offset_of_chunk(first + half);
    const bool exists = P::k_chunks % (8 * P::teams) == 0 || first + half < P::k_chunks;
#pragma unroll
    for (int i = 0; i < Mma::height; ++i) {
      Mma::load(fragments.rows[i], exists ? rows_[i] + offset : P::zeros_offset);
    }
  }

 private:
  unsigned rows_[Mma::height];
};

/// Starts loading a convolution's patch, to the start of shared memory.
template <typename P>
QUENCH_INLINE void load_patch(const P& problem, const Tile<P>& tile) {
  const unsigned base = shared_address(shared_memory());
  if (threadIdx.x == 0) *shared_pointer<Vector<unsigned, 4>>(base + P::zeros_offset) = {};
  // A few adjacent threads share a pixel, and each finds its address once for several chunks.
  constexpr int chunks = P::pixel_chunks;
  constexpr int sharers = chunks >= 16 ? 8 : chunks >= 8 ? 4 : chunks >= 2 ? 2 : 1;
  constexpr int pixels_per_pass = P::threads / sharers;
  const int first_chunk = threadIdx.x % sharers;
#pragma unroll 2
  for (int first = 0; first < P::patch_pixels; first += pixels_per_pass) {
    const int pixel = opaque(first) + threadIdx.x / sharers;
    if (pixel >= P::patch_pixels) break;
    bool inside;
    const auto* from = reinterpret_cast<const Vector<unsigned, 4>*>(
        problem.patch_pixel(tile.batch, tile.row_tile, pixel, inside));
    const unsigned to = base + pixel * P::pixel_pitch + first_chunk * 16;
#pragma unroll
    for (int chunk = 0; chunk < chunks; chunk += sharers) {
      if (chunk + sharers > chunks && first_chunk + chunk >= chunks) break;
      cp_async(to + chunk * 16, from + first_chunk + chunk, inside);
    }
  }
}

/// The K steps of one tile, or of the block's split of them.
template <typename P>
class WarpMainloop {
  using Mma = WarpMma<P>;
  using Fragments = typename Mma::Fragments;
  static constexpr bool streams_rows = P::row_source == RowSource::streamed;
  using Rows =
      Either<streams_rows, StreamedRows<P>,
             Either<P::row_source == RowSource::resident, ResidentRows<P>, ChainedRows<P>>>;
  using Columns = StreamedOperand<P, typename P::B, P::tile_columns, P::b_offset>;
  /// The steps that are loaded before the first is multiplied.
  static constexpr int ahead = P::refills ? P::stages - 1 : P::stages;

 public:
  /// The inputs need not be ready. A kernel that has started early loads its weights here.
  QUENCH_INLINE WarpMainloop(const P& problem, const Tile<P>& tile)
      : a_(problem, tile),
        b_(problem, tile.batch, tile.first_column, problem.columns()),
        all_steps_(ceil_div<typename P::index_t>(problem.k_size(),
                                                 P::row_bytes / sizeof(typename P::Element))),
        first_(split_start(split())),
        end_(split_start(split() + 1)) {
    if constexpr (Rows::loads_early || Columns::loads_early) {
#pragma unroll 1
      for (int stage = 0; stage < ahead; ++stage) load<true>(opaque(stage));
    }
  }

  /// Fills the stages.
  QUENCH_INLINE void start() {
#pragma unroll 2
    for (int stage = 0; stage < ahead; ++stage) {
      load<false>(opaque(stage));
      cp_async_commit();
    }
  }

  QUENCH_INLINE void run(Mma& mma, RowMoments<P>& moments) {
    await_step();
    Fragments fragments[2];
    int stage = 0;
    int free_stage = P::stages - 1;
    read(fragments[0], stage, first_, 0);
#pragma unroll 1
    for (int step = first_; step < end_; ++step) {
      const int later = or_past_k(step + ahead);
      a_.add_moments(moments, stage, step);
#pragma unroll
      for (int slice = 0; slice < 3; ++slice) {
        read(fragments[1 - slice % 2], stage, step, slice + 1);
        // Issued here, the copies have products to hide behind.
        if (P::refills && slice == 0) a_.refill(free_stage, later);
        if (P::refills && slice == (streams_rows && !P::through_registers ? 1 : 0)) {
          b_.refill(free_stage, later);
        }
        mma.multiply(fragments[slice % 2]);
      }
      // The last slice is in registers, so after the barrier no warp needs this stage.
      if constexpr (P::stages > 1) {
        if constexpr (P::through_registers && P::refills) {
          a_.land(free_stage);
          b_.land(free_stage);
        }
        cp_async_commit();
        await_step();
        free_stage = stage;
        stage = stage == P::stages - 1 ? 0 : stage + 1;
        read(fragments[0], stage, lesser(step + 1, end_ - 1), 0);
      }
      mma.multiply(fragments[1]);
    }
    cp_async_wait<0>();
  }

 private:
  static QUENCH_INLINE int split() { return P::scratch_splits == 1 ? 0 : blockIdx.y; }
  QUENCH_INLINE int split_start(int split) const { return all_steps_ * split / P::scratch_splits; }

  /// Steps past the block's last load zeros, which keeps branches out of the loop.
  QUENCH_INLINE int or_past_k(int step) const { return step < end_ ? step : all_steps_; }

  template <bool early>
  QUENCH_INLINE void load(int stage) {
    const int step = or_past_k(first_ + stage);
    if constexpr (Rows::loads_early == early) a_.load(stage, step);
    if constexpr (Columns::loads_early == early) b_.load(stage, step);
  }

  static QUENCH_INLINE void await_step() {
    cp_async_wait<ahead - 1>();
    __syncthreads();
  }

  QUENCH_INLINE void read(Fragments& fragments, int stage, int step, int slice) const {
    a_.read(fragments, stage, step, slice);
    Mma::load_columns(fragments, Columns::tile(stage, Mma::team()), slice);
  }

  Rows a_;
  Columns b_;
  int all_steps_;
  int first_;
  int end_;
};

template <typename P>
QUENCH_INLINE void compute_tile(const P& problem, const Tile<P>& tile) {
  static_assert(WarpGemmProblem<P>);
  WarpMainloop<P> mainloop(problem, tile);
  Either<P::scratch_splits == 1, Epilogue<P>, PartialEpilogue<P>> epilogue(problem, tile);
  WarpMma<P> mma;
  RowMoments<P> moments;
  wait_for_inputs();
  if constexpr (P::row_source == RowSource::resident) load_patch(problem, tile);
  mainloop.start();
  epilogue.start();
  mainloop.run(mma, moments);
  epilogue.run(mma, moments);
}

template <typename P>
QUENCH_INLINE void warp_gemm(const P& problem) {
  const Tile<P> tile(problem, problem.block);
  if (!tile.exists) return wait_for_inputs();
  compute_tile(problem, tile);
}
