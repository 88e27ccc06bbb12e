#pragma once

// Multistage GEMM: all threads load both operands with cp.async, 128 bytes of K at a step, and all
// multiply. It takes any strides, sizes and pointers, and a convolution as an implicit GEMM. The
// MMA policy is SimtMma or WarpgroupMma. For mma.sync, see gemm_warp.cuh.

#include "gemm_tile.cuh"

template <typename P, typename Operand, typename Coord>
QUENCH_INLINE bool is_inside(const P& problem, Operand operand, const Coord& row,
                             const Coord& along_k) {
  using Index = Unsigned<typename P::index_t>;
  const Coord limits = problem.limits(operand);
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < Operand::axes; ++axis) {
    inside &=
        static_cast<Index>(row.at[axis] + along_k.at[axis]) < static_cast<Index>(limits.at[axis]);
  }
  return inside;
}

/// Where a 16-byte chunk lies in a tile with rows of 128 bytes. This is wgmma's swizzle.
QUENCH_INLINE unsigned chunk_offset(int row, int chunk) {
  return row * 128 + ((chunk ^ (row % 8)) * 16);
}

/// Loads the tiles of one operand. A thread has one chunk in each of several rows. A K step has
/// `tiles` of them, one after another in K and in shared memory.
template <typename P, typename Operand, int rows, int tiles = 1>
class TileLoader {
  using index_t = typename P::index_t;
  using Element = typename P::Element;
  using Coord = OperandCoord<index_t, Operand::axes>;
  static constexpr int rows_per_pass = P::consumer_threads / 8;
  static constexpr int passes = (rows + rows_per_pass - 1) / rows_per_pass;
  static constexpr int chunk_elements = 16 / sizeof(Element);
  static constexpr int piece_elements = Operand::piece_bytes / sizeof(Element);
  static constexpr int pieces = chunk_elements / piece_elements;
  /// cp.async moves at least 4 bytes.
  static constexpr bool is_narrow = Operand::piece_bytes < 4;
  using Piece = Either<is_narrow, Element, Vector<unsigned, (Operand::piece_bytes + 3) / 4>>;
  using Chunk = Vector<Piece, pieces>;

 public:
  /// Rows past `end` are zeros.
  QUENCH_INLINE TileLoader(const P& problem, index_t batch, index_t first, index_t end)
      : problem_(problem),
        row_(Operand::rows_adjacent ? threadIdx.x % rows_per_pass : threadIdx.x / 8),
        chunk_(Operand::rows_adjacent ? threadIdx.x / rows_per_pass : threadIdx.x % 8),
        first_chunk_(shared_address(shared_memory()) + chunk_offset(row_, chunk_)),
        rows_left_(lesser<index_t>(end - first, rows) - row_) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const index_t row = lesser<index_t>(first + row_ + pass * rows_per_pass, end - 1);
      rows_[pass] = problem.row_coord(Operand{}, batch, row);
    }
  }

  /// If it `holds`, the elements stay in registers until `release`. Steps past K give zeros.
  template <bool holds = false>
  QUENCH_INLINE void load(unsigned stage, int step) {
#pragma unroll
    for (int i = 0; i < tiles; ++i) {
      load_tile<holds>(stage + i * rows * 128, index_t{step} * tiles + i, held_[i]);
    }
  }

  QUENCH_INLINE void release(unsigned stage) const {
#pragma unroll
    for (int i = 0; i < tiles; ++i) {
      for_each_chunk(stage + i * rows * 128,
                     [&](int pass, unsigned to) { *shared_pointer<Chunk>(to) = held_[i][pass]; });
    }
  }

  /// Rounds what this thread has loaded.
  QUENCH_INLINE void round(unsigned tile) const {
    for_each_chunk(tile, [](int, unsigned address) {
      auto chunk = *shared_pointer<Vector<unsigned, 4>>(address);
#pragma unroll
      for (unsigned& word : chunk.at) word = round_to_tf32(bit_cast<float>(word));
      *shared_pointer<Vector<unsigned, 4>>(address) = chunk;
    });
  }

 private:
  template <bool holds>
  QUENCH_INLINE void load_tile(unsigned tile, index_t place_in_k, Chunk (&held)[passes]) {
    Coord along_k[pieces];
    bool exists[pieces];
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const index_t k = (place_in_k * 8 + chunk_) * chunk_elements + piece * piece_elements;
      exists[piece] = k < problem_.k_size();
      along_k[piece] = problem_.k_coord(Operand{}, k);
    }
    for_each_chunk(tile, [&](int pass, unsigned to) {
#pragma unroll
      for (int piece = 0; piece < pieces; ++piece) {
        // With a fixed pitch, the passes share one address, and the instructions add the rest.
        const Element* from =
            problem_.data(Operand{}) +
            (rows_[Operand::row_pitch > 0 ? 0 : pass].offset + along_k[piece].offset) +
            static_cast<long long>(pass * rows_per_pass) * Operand::row_pitch;
        const bool inside = exists[piece] & (pass * rows_per_pass < rows_left_) &
                            is_inside(problem_, Operand{}, rows_[pass], along_k[piece]);
        if constexpr (holds || is_narrow) {
          held[pass].at[piece] = read_global<Piece>(from, inside);
        } else {
          cp_async<Operand::piece_bytes, Operand::reused>(to + piece * Operand::piece_bytes, from,
                                                          inside);
        }
      }
      if constexpr (is_narrow && !holds) *shared_pointer<Chunk>(to) = held[pass];
    });
  }

  template <typename Visit>
  QUENCH_INLINE void for_each_chunk(unsigned tile, Visit visit) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if ((pass + 1) * rows_per_pass > rows && row_ + pass * rows_per_pass >= rows) break;
      visit(pass, first_chunk_ + tile + pass * rows_per_pass * 128);
    }
  }

  const P& problem_;
  int row_;
  int chunk_;
  unsigned first_chunk_;
  int rows_left_;
  Coord rows_[passes];
  Chunk held_[tiles][passes];
};

template <template <typename> class MmaOf, typename P>
QUENCH_INLINE void multistage_gemm(const P& problem) {
  static_assert(MultistageGemmProblem<P>);
  using Mma = MmaOf<P>;
  using A = typename P::A;
  using B = typename P::B;
  constexpr int a_bytes = P::tile_rows * 128;
  constexpr int stage_bytes = a_bytes + P::tile_columns * 128;
  // A stage is free for the next load when no thread can still be multiplying it.
  constexpr int ahead = P::refills ? P::stages - (Mma::asynchronous ? 2 : 1) : P::stages;

  const Tile<P> tile(problem, problem.block / P::split_k);
  if (!tile.exists) return wait_for_inputs();
  const int all_k_steps =
      ceil_div<typename P::index_t>(problem.k_size(), 128 / sizeof(typename P::Element));
  const int first = Tile<P>::split_start(all_k_steps, tile.split);
  const int k_steps = Tile<P>::split_start(all_k_steps, tile.split + 1) - first;
  TileLoader<P, A, P::tile_rows> a(problem, tile.batch, tile.row_tile * P::tile_rows,
                                   problem.rows());
  TileLoader<P, B, P::tile_columns> b(problem, tile.batch, tile.first_column, problem.columns());
  const auto stage_of = [](unsigned step) { return step % P::stages * stage_bytes; };
  const auto load = [&](int step, bool constants, bool others) {
    if (step >= k_steps) return;
    if (A::constant ? constants : others) a.load(stage_of(step), first + step);
    if (B::constant ? constants : others) b.load(stage_of(step) + a_bytes, first + step);
  };

#pragma unroll 1
  for (int step = 0; step < ahead; ++step) load(step, true, false);
  Epilogue<P> epilogue(problem, tile);
  Mma mma;
  RowMoments<P> moments;
  wait_for_inputs();
#pragma unroll 2
  for (int step = 0; step < ahead; ++step) {
    load(step, false, true);
    cp_async_commit();
  }
  epilogue.start();

#pragma unroll 1
  for (int step = 0; step < k_steps; ++step) {
    const unsigned stage = stage_of(step);
    cp_async_wait<ahead - 1>();
    if constexpr (Mma::asynchronous) {
      if constexpr (is_same<typename P::Type, tf32>) {
        a.round(stage);
        b.round(stage + a_bytes);
      }
      mma.make_ready();
    }
    __syncthreads();
    if constexpr (Mma::asynchronous) mma.multiply(stage, stage + a_bytes);
    const int next = step + ahead;
    const bool holds_next = P::refills && P::through_registers && next < k_steps;
    if constexpr (P::refills && !P::through_registers) load(next, true, true);
    if constexpr (P::through_registers) {
      if (holds_next) a.template load<true>(0, first + next);
      if (holds_next) b.template load<true>(0, first + next);
    }
    cp_async_commit();
    if constexpr (!Mma::asynchronous) mma.multiply(stage, stage + a_bytes);
    moments.add(stage);
    if (holds_next) {
      a.release(stage_of(next));
      b.release(stage_of(next) + a_bytes);
    }
  }
  if constexpr (Mma::asynchronous) mma.drain();
  epilogue.run(mma, moments);
}
