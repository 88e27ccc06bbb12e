#pragma once

// A product whose threads gather both operands into shared memory, 128 bytes of depth at a step.
// It takes any strides, sizes and pointers. A Core multiplies (see product_cores.cuh).

#include "product_tile.cuh"

/// An element of an operand lies at the sum of the place of its row and that of its depth.
/// It exists if every summed coordinate is within the operand's limits.
template <typename Index, int axes>
struct Place {
  Index offset;
  Index at[axes + 1];
};

template <typename P, typename Operand, typename Place>
QUENCH_INLINE bool is_inside(const P& problem, Operand operand, const Place& row,
                             const Place& depth) {
  using Index = Unsigned<typename P::index_t>;
  const Place limits = problem.limits(operand);
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < Operand::axes; ++axis) {
    inside &=
        static_cast<Index>(row.at[axis] + depth.at[axis]) < static_cast<Index>(limits.at[axis]);
  }
  return inside;
}

/// Where a 16-byte chunk lies in a tile with rows of 128 bytes. This is wgmma's swizzle.
QUENCH_INLINE unsigned chunk_offset(int row, int chunk) {
  return row * 128 + ((chunk ^ (row % 8)) * 16);
}

/// Loads the tiles of one operand. A thread has one chunk in each of several rows.
template <typename P, typename Operand, int rows>
class Gather {
  using index_t = typename P::index_t;
  using Element = typename P::Element;
  using Spot = Place<index_t, Operand::axes>;
  static constexpr int rows_per_pass = P::workers / 8;
  static constexpr int passes = (rows + rows_per_pass - 1) / rows_per_pass;
  static constexpr int chunk_elements = 16 / sizeof(Element);
  static constexpr int piece_elements = Operand::piece_bytes / sizeof(Element);
  static constexpr int pieces = chunk_elements / piece_elements;

 public:
  /// Rows past `end` are zeros.
  QUENCH_INLINE Gather(const P& problem, index_t batch, index_t first, index_t end)
      : problem_(problem),
        row_(Operand::rows_adjacent ? threadIdx.x % rows_per_pass : threadIdx.x / 8),
        chunk_(Operand::rows_adjacent ? threadIdx.x / rows_per_pass : threadIdx.x % 8),
        first_chunk_(shared_address(shared_memory()) + chunk_offset(row_, chunk_)),
        rows_left_(lesser<index_t>(end - first, rows) - row_) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const index_t row = lesser<index_t>(first + row_ + pass * rows_per_pass, end - 1);
      rows_[pass] = problem.row_place(Operand{}, batch, row);
    }
  }

  QUENCH_INLINE void load(unsigned tile, int step) const {
    Spot depths[pieces];
    bool exists[pieces];
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      const index_t k = (index_t{step} * 8 + chunk_) * chunk_elements + piece * piece_elements;
      exists[piece] = k < problem_.depth();
      depths[piece] = problem_.depth_place(Operand{}, k);
    }
    for_each_chunk(tile, [&](int pass, unsigned to) {
      Vector<Element, chunk_elements> singles;
#pragma unroll
      for (int piece = 0; piece < pieces; ++piece) {
        const Element* from =
            problem_.data(Operand{}) + (rows_[pass].offset + depths[piece].offset);
        const bool inside = exists[piece] & (pass * rows_per_pass < rows_left_) &
                            is_inside(problem_, Operand{}, rows_[pass], depths[piece]);
        if constexpr (Operand::piece_bytes < 4) {
          singles.at[piece] = read_global<Element>(from, inside);
        } else {
          copy_async<Operand::piece_bytes, Operand::reused>(to + piece * Operand::piece_bytes, from,
                                                            inside);
        }
      }
      if constexpr (Operand::piece_bytes < 4) *shared_pointer<decltype(singles)>(to) = singles;
    });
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
  Spot rows_[passes];
};

template <template <typename> class CoreOf, typename P>
QUENCH_INLINE void gathered_product(const P& problem) {
  using Core = CoreOf<P>;
  using A = typename P::A;
  using B = typename P::B;
  constexpr int a_bytes = P::tile_rows * 128;
  constexpr int stage_bytes = a_bytes + P::tile_columns * 128;
  // A stage is free for the next load when no thread can still be multiplying it.
  constexpr int ahead = P::refills ? P::stages - (Core::asynchronous ? 2 : 1) : P::stages;

  const Tile<P> tile(problem, problem.block / P::splits);
  if (!tile.exists) return wait_for_inputs();
  const int all_steps =
      ceil_div<typename P::index_t>(problem.depth(), 128 / sizeof(typename P::Element));
  const int first = Tile<P>::share_start(all_steps, tile.split);
  const int steps = Tile<P>::share_start(all_steps, tile.split + 1) - first;
  const Gather<P, A, P::tile_rows> a(problem, tile.batch, tile.row_tile * P::tile_rows,
                                     problem.rows());
  const Gather<P, B, P::tile_columns> b(problem, tile.batch, tile.first_column, problem.columns());
  const auto stage_of = [](unsigned step) { return step % P::stages * stage_bytes; };
  const auto load = [&](int step, bool constants, bool others) {
    if (step >= steps) return;
    if (A::constant ? constants : others) a.load(stage_of(step), first + step);
    if (B::constant ? constants : others) b.load(stage_of(step) + a_bytes, first + step);
  };

#pragma unroll 1
  for (int step = 0; step < ahead; ++step) load(step, true, false);
  Epilogue<P> epilogue(problem, tile);
  Core core;
  RowMoments<P> moments;
  wait_for_inputs();
#pragma unroll 2
  for (int step = 0; step < ahead; ++step) {
    load(step, false, true);
    commit_copies();
  }
  epilogue.start();

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const unsigned stage = stage_of(step);
    wait_for_copies<ahead - 1>();
    if constexpr (Core::asynchronous) {
      if constexpr (is_same<typename P::Type, tf32>) {
        a.round(stage);
        b.round(stage + a_bytes);
      }
      core.make_ready();
    }
    __syncthreads();
    if constexpr (Core::asynchronous) core.multiply(stage, stage + a_bytes);
    if constexpr (P::refills) load(step + ahead, true, true);
    commit_copies();
    if constexpr (!Core::asynchronous) core.multiply(stage, stage + a_bytes);
    moments.add(stage);
  }
  if constexpr (Core::asynchronous) core.drain();
  epilogue.run(core, moments);
}
