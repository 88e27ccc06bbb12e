#pragma once

// Multistage GEMM on packed weights. The warps divide the columns, so each
// weight is expanded once for all of the block's rows. All threads load the activations, and each
// warp its own weights, with cp.async. The MMA policy comes from packed_mma.cuh.

#include "packed_mma.cuh"

/// A warp's tiles of the weights. A stage has those of all warps, and then the gains.
template <template <typename, int> class MmaOf, typename P>
class PackedColumns {
  using index_t = typename P::index_t;
  using Stage = PackedStage<P>;
  static constexpr int tiles = P::tile_columns / packed_tile / (P::threads / 32);
  static constexpr int gains_offset = P::tile_columns / packed_tile * Stage::bytes;
  static constexpr int gains_bytes = P::has_gains ? Stage::depth * sizeof(typename P::Element) : 0;

 public:
  using Mma = MmaOf<P, tiles>;

  /// Tiles past the last one repeat it.
  QUENCH_INLINE PackedColumns(const P& problem, index_t first_column)
      : problem_(problem), first_(shuffle<int>(threadIdx.x / 32, 0) * tiles) {
    const index_t last = (problem.columns() - 1) / packed_tile;
#pragma unroll
    for (int i = 0; i < tiles; ++i) {
      tiles_[i] = lesser<index_t>(first_column / packed_tile + first_ + i, last);
      factors_[i] = ::load<2>(problem.factors() + tiles_[i] * packed_tile + own_column());
    }
  }

  QUENCH_INLINE void load(int stage, int step) const {
#pragma unroll
    for (int i = 0; i < tiles; ++i) {
      Stage::load(problem_, start_of(stage) + (first_ + i) * Stage::bytes, tiles_[i], step);
    }
    if (P::has_gains && first_ == 0) {
      Stage::template copy<gains_bytes>(start_of(stage) + gains_offset,
                                        problem_.gains() + step * Stage::depth);
    }
  }

  QUENCH_INLINE void multiply(int stage, int chunk, unsigned a) {
    PackedChunk<P, P::has_gains != 0> chunks[tiles];
#pragma unroll
    for (int i = 0; i < tiles; ++i) {
      chunks[i].read(start_of(stage) + (first_ + i) * Stage::bytes, chunk,
                     start_of(stage) + gains_offset);
    }
    mma_.multiply(chunks, shared_address(shared_memory()) + a +
                              activation_offset<P>(0, chunk * packed_chunk));
  }

  QUENCH_INLINE void drain() {
    if constexpr (Mma::asynchronous) mma_.drain();
  }

  /// For the Epilogue.
  QUENCH_INLINE void stage() const {
    mma_.for_each_pair([&](int row, int i, float first, float second) {
      float* sums = StagedAccumulators<P>::at(row, (first_ + i) * packed_tile + own_column());
      *reinterpret_cast<Vector<float, 2>*>(sums) = {
          {first * factors_[i].at[0], second * factors_[i].at[1]}};
    });
  }

 private:
  static QUENCH_INLINE int own_column() { return threadIdx.x % 32 / 4 * 2; }
  static QUENCH_INLINE unsigned start_of(int stage) {
    return shared_address(shared_memory()) + P::weights_offset +
           stage * (gains_offset + gains_bytes);
  }

  const P& problem_;
  int first_;  ///< Among the block's tiles.
  index_t tiles_[tiles];
  Vector<float, 2> factors_[tiles];
  Mma mma_;
};

template <template <typename, int> class MmaOf, typename P>
QUENCH_INLINE void packed_gemm(const P& problem) {
  static_assert(PackedGemmProblem<P>);
  constexpr bool asynchronous = PackedColumns<MmaOf, P>::Mma::asynchronous;
  constexpr int all_steps = P::padded_k / PackedStage<P>::depth;
  constexpr int parts = PackedStage<P>::depth * sizeof(typename P::Element) / 128;
  // A stage is free for the next load when no thread can still be multiplying it.
  constexpr int ahead = P::stages - (asynchronous ? 2 : 1);

  const Tile<P> tile(problem, problem.block / P::split_k);
  if (!tile.exists) return wait_for_inputs();
  const int first = Tile<P>::split_start(all_steps, tile.split);
  const int steps = Tile<P>::split_start(all_steps, tile.split + 1) - first;
  PackedColumns<MmaOf, P> columns(problem, tile.first_column);
  TileLoader<P, typename P::A, P::tile_rows> a(problem, 0, tile.row_tile * P::tile_rows,
                                               problem.rows());
  const auto a_offset = [](int stage, int part = 0) {
    return (stage * parts + part) * (P::tile_rows * 128);
  };
  const auto load_a = [&](int stage, int step) {
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      a.load(a_offset(stage, part), (first + step) * parts + part);
    }
  };

#pragma unroll 1
  for (int step = 0; step < lesser(ahead, steps); ++step) columns.load(opaque(step), first + step);
  Epilogue<P> epilogue(problem, tile);
  RowMoments<P> moments;
  wait_for_inputs();
#pragma unroll 1
  for (int step = 0; step < ahead; ++step) {
    if (step < steps) load_a(opaque(step), step);
    cp_async_commit();
  }
  epilogue.start();

  int stage = 0;
  int free_stage = ahead;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cp_async_wait<ahead - 1>();
    if constexpr (asynchronous) fence_async_proxy();
    __syncthreads();
    if constexpr (asynchronous) columns.multiply(stage, 0, a_offset(stage));
    if (step + ahead < steps) {
      columns.load(free_stage, first + step + ahead);
      load_a(free_stage, step + ahead);
    }
    cp_async_commit();
#pragma unroll
    for (int chunk = asynchronous ? 1 : 0; chunk < P::step_chunks; ++chunk) {
      columns.multiply(stage, chunk, a_offset(stage));
    }
#pragma unroll
    for (int part = 0; part < parts; ++part) moments.add(a_offset(stage, part));
    stage = stage + 1 == P::stages ? 0 : stage + 1;
    free_stage = free_stage + 1 == P::stages ? 0 : free_stage + 1;
  }
  columns.drain();
  epilogue.run(columns, moments);
}
