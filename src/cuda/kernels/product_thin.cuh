#pragma once

// A product with a few rows, which takes as long as reading B does. The threads of a block share
// out the depth, and hold their part of B in registers before the inputs are ready.

#include "product_gather.cuh"

/// Sums `count` values over a warp, halving their number at each exchange. Lane l is left with
/// the totals from index l * count / 32 on, in the first max(count / 32, 1) values.
template <int count, int distance = 16>
QUENCH_INLINE void sum_and_spread(float* values) {
  if constexpr (count == 1) {
    values[0] = warp_reduce<scalar::Sum, 2 * distance>(values[0]);
  } else {
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int i = 0; i < count / 2; ++i) {
      const float low = values[i];
      const float high = values[i + count / 2];
      values[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, distance);
    }
    if constexpr (distance > 1) sum_and_spread<count / 2, distance / 2>(values);
  }
}

template <int count>
QUENCH_INLINE void store_warp_totals(float* values, float* totals) {
  sum_and_spread<count>(values);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < (count + 31) / 32; ++i) {
    if (lane * count % 32 == 0) totals[lane * count / 32 + i] = values[i];
  }
}

/// A thread's share of one round of the depth, in `rows` rows of an operand.
template <typename P, int rows>
struct ThinSlice {
  using index_t = typename P::index_t;
  static constexpr int chunk_elements = 16 / sizeof(typename P::Element);
  static constexpr int round_elements = P::stages * P::workers * chunk_elements;
  Vector<typename P::Element, chunk_elements> chunks[P::stages][rows];

  template <typename Operand>
  QUENCH_INLINE void read(const P& problem, Operand operand, index_t batch, index_t first,
                          index_t end, index_t round_start) {
#pragma unroll
    for (int stage = 0; stage < P::stages; ++stage) {
      const index_t k = round_start + (stage * P::workers + threadIdx.x) * chunk_elements;
      const auto depth = problem.depth_place(operand, k);
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        const auto row = problem.row_place(operand, batch, lesser<index_t>(first + i, end - 1));
        chunks[stage][i] =
            load<chunk_elements>(problem.data(operand) + (row.offset + depth.offset),
                                 k < problem.depth() && is_inside(problem, operand, row, depth));
      }
    }
  }
};

template <typename P>
QUENCH_INLINE void thin_product(const P& problem) {
  using index_t = typename P::index_t;
  using Weight = WeightOf<typename P::Element>;
  using Rows = ThinSlice<P, P::tile_rows>;
  constexpr int count = P::tile_rows * P::tile_columns;
  static_assert(count <= P::workers);

  const Tile<P> tile(problem, problem.block / P::splits);
  if (!tile.exists) return wait_for_inputs();
  Rows a;
  ThinSlice<P, P::tile_columns> b;
  const auto read_b = [&](index_t k) {
    b.read(problem, typename P::B{}, tile.batch, tile.first_column, problem.columns(), k);
  };
  if constexpr (P::B::constant) read_b(0);

  // Each of the first threads finishes one element.
  const index_t column = tile.first_column + threadIdx.x % P::tile_columns;
  const index_t row =
      threadIdx.x < count && column < problem.columns()
          ? problem.result_row(tile.batch, tile.row_tile, threadIdx.x / P::tile_columns)
          : -1;
  const index_t result_column = row < 0 ? 0 : problem.result_column(tile.batch, column);
  const auto constants = problem.constants(result_column);

  wait_for_inputs();
  if constexpr (!P::B::constant) read_b(0);
  const auto fetched = problem.fetch(greater<index_t>(row, 0), result_column, constants);

  float sums[count] = {};
  float moments[2 * P::tile_rows] = {};
#pragma unroll 1
  for (index_t k = 0; k < problem.depth(); k += Rows::round_elements) {
    if (P::refills && k > 0) read_b(k);
    a.read(problem, typename P::A{}, tile.batch, tile.row_tile * P::tile_rows, problem.rows(), k);
#pragma unroll
    for (int i = 0; i < P::stages * Rows::chunk_elements; ++i) {
      const int stage = i / Rows::chunk_elements;
      const int element = i % Rows::chunk_elements;
#pragma unroll
      for (int j = 0; j < count; ++j) {
        sums[j] =
            fmaf(float(widen(a.chunks[stage][j / P::tile_columns].at[element])),
                 float(widen(Weight(b.chunks[stage][j % P::tile_columns].at[element]))), sums[j]);
      }
#pragma unroll
      for (int j = 0; j < P::tile_rows; ++j) {
        const float value = widen(a.chunks[stage][j].at[element]);
        moments[2 * j] += value;
        moments[2 * j + 1] = fmaf(value, value, moments[2 * j + 1]);
      }
    }
  }

  // Each warp has a line of shared memory, with its sums and then its moments.
  auto* lines = reinterpret_cast<float(*)[count + 2 * P::tile_rows]>(shared_memory());
  store_warp_totals<count>(sums, lines[threadIdx.x / 32]);
  if constexpr (P::moments > 0) {
    store_warp_totals<2 * P::tile_rows>(moments, lines[threadIdx.x / 32] + count);
  }
  __syncthreads();
  if (row < 0) return;
  float result[1 + P::moments] = {};
#pragma unroll
  for (int warp = 0; warp < P::workers / 32; ++warp) {
    result[0] += lines[warp][threadIdx.x];
#pragma unroll
    for (int i = 0; i < P::moments; ++i) {
      result[1 + i] += lines[warp][count + threadIdx.x / P::tile_columns * 2 + i];
    }
  }
  centre_moments(problem, row, result + 1);
  problem.finish(row, result_column, fetched, result, constants);
}
