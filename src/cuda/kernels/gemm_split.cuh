#pragma once

// Split-K without clusters. Block (tile, split) of a first kernel leaves its accumulators in
// scratch. A second kernel adds the splits, always in the same order, and runs the epilogue.

#include "gemm_tile.cuh"

/// Of one tile in scratch, where it lies as it did in shared memory.
template <typename P>
inline constexpr int staged_floats = P::tile_rows* P::accumulator_pitch;

template <typename P>
QUENCH_INLINE float* partial_tile(const P& problem, int split) {
  const long long tile = problem.block;
  return reinterpret_cast<float*>(problem.scratch) +
         (tile * P::scratch_splits + split) * staged_floats<P>;
}

/// Takes the place of the Epilogue in the first kernel.
template <typename P>
class PartialEpilogue {
 public:
  QUENCH_INLINE PartialEpilogue(const P& problem, const Tile<P>&) : problem_(problem) {}

  QUENCH_INLINE void start() const {}

  template <typename Mma>
  QUENCH_INLINE void run(const Mma& mma, const RowMoments<P>& moments) const {
    __syncthreads();
    mma.stage();
    moments.stage();
    __syncthreads();
    const float* staged = StagedAccumulators<P>::row_start(0);
    float* partial = partial_tile(problem_, blockIdx.y);
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < staged_floats<P>; i += 4 * P::threads) {
      store(partial + i, *reinterpret_cast<const Vector<float, 4>*>(staged + i));
    }
  }

 private:
  const P& problem_;
};

/// Of the floats at that place in a staged tile.
template <int width, typename P>
QUENCH_INLINE void sum_over_splits(const P& problem, const float* staged, bool exists,
                                   float* sums) {
  const int offset = staged - StagedAccumulators<P>::row_start(0);
#pragma unroll
  for (int split = 0; split < P::scratch_splits; ++split) {
    const auto part = load<width>(partial_tile(problem, split) + offset, exists);
#pragma unroll
    for (int i = 0; i < width; ++i) sums[i] = split == 0 ? part.at[i] : sums[i] + part.at[i];
  }
}

/// The second kernel. A thread has one vector, and the grid's second axis runs through a tile.
template <typename P>
QUENCH_INLINE void finish_splits(const P& problem) {
  using index_t = typename P::index_t;
  using Staged = StagedAccumulators<P>;
  constexpr int vectors = P::tile_columns / P::vector_width;
  const int vector = blockIdx.y * blockDim.x + threadIdx.x;
  const int tile_row = lesser(vector / vectors, P::tile_rows - 1);
  const int tile_column = vector % vectors * P::vector_width;
  const Tile<P> tile(problem, problem.block);
  if (!tile.exists || tile.first_column + tile_column >= problem.columns()) {
    return wait_for_inputs();
  }
  const index_t row = problem.result_row(tile.batch, tile.row_tile, tile_row);
  const index_t column = problem.result_column(tile.batch, tile.first_column + tile_column);
  const bool exists = vector < P::tile_rows * vectors && row >= 0;
  const auto constants = problem.constants(column);
  wait_for_inputs();
  const auto fetched = problem.fetch(greater<index_t>(row, 0), column, constants);
  float sums[P::vector_width + P::moments];
  constexpr int width = P::vector_width < 4 ? P::vector_width : 4;
#pragma unroll
  for (int i = 0; i < P::vector_width; i += width) {
    sum_over_splits<width>(problem, Staged::at(tile_row, tile_column + i), exists, sums + i);
  }
  if constexpr (P::moments > 0) {
    sum_over_splits<P::moments>(problem, Staged::row_start(tile_row) + P::tile_columns, exists,
                                sums + P::vector_width);
  }
  if (!exists) return;
  centre_moments(problem, row, sums + P::vector_width);
  problem.finish(row, column, fetched, sums, constants);
}
