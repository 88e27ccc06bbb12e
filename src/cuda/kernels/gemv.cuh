#pragma once

// GEMV, for up to 8 rows, bound by the bandwidth of reading B. The threads of a block divide K, and
// load their part of a constant B into registers before wait_for_inputs().

#include "gemm_multistage.cuh"

/// Sums `count` values over a warp, halving their number at each exchange. Lane l is left with
/// the totals from index l * count / 32 on, in the first max(count / 32, 1) values.
template <int count, int distance = 16>
QUENCH_INLINE void warp_reduce_scatter(float* values) {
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
    if constexpr (distance > 1) warp_reduce_scatter<count / 2, distance / 2>(values);
  }
}

template <int count>
QUENCH_INLINE void store_warp_totals(float* values, float* totals) {
  warp_reduce_scatter<count>(values);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < (count + 31) / 32; ++i) {
    if (lane * count % 32 == 0) totals[lane * count / 32 + i] = values[i];
  }
}

/// A thread's share of one iteration over K, in `rows` rows of an operand.
template <typename P, int rows>
struct GemvSlice {
  using index_t = typename P::index_t;
  static constexpr int chunk_elements = 16 / sizeof(typename P::Element);
  static constexpr int round_elements = P::stages * P::consumer_threads * chunk_elements;
  Vector<typename P::Element, chunk_elements> chunks[P::stages][rows];

  template <typename Operand>
  QUENCH_INLINE void read(const P& problem, Operand operand, index_t batch, index_t first,
                          index_t end, index_t round_start) {
#pragma unroll
    for (int stage = 0; stage < P::stages; ++stage) {
      const index_t k = round_start + (stage * P::consumer_threads + threadIdx.x) * chunk_elements;
      const auto along_k = problem.k_coord(operand, k);
#pragma unroll
      for (int i = 0; i < rows; ++i) {
        const auto row = problem.row_coord(operand, batch, lesser<index_t>(first + i, end - 1));
        chunks[stage][i] =
            load<chunk_elements>(problem.data(operand) + (row.offset + along_k.offset),
                                 k < problem.k_size() && is_inside(problem, operand, row, along_k));
      }
    }
  }
};

template <typename P>
QUENCH_INLINE void gemv(const P& problem) {
  static_assert(GemvProblem<P>);
  using index_t = typename P::index_t;
  using Weight = WeightOf<typename P::Element>;
  using Rows = GemvSlice<P, P::tile_rows>;
  constexpr int count = P::tile_rows * P::tile_columns;
  static_assert(count <= P::consumer_threads);

  const Tile<P> tile(problem, problem.block / P::split_k);
  if (!tile.exists) return wait_for_inputs();
  Rows a;
  GemvSlice<P, P::tile_columns> b;
  const auto read_b = [&](index_t k) {
    b.read(problem, typename P::B{}, tile.batch, tile.first_column, problem.columns(), k);
  };
  if constexpr (P::B::constant) read_b(0);

  // Each of the first threads finishes one vector.
  const int first = threadIdx.x * P::vector_width;
  const index_t column = tile.first_column + first % P::tile_columns;
  const index_t row = first < count && column < problem.columns()
                          ? problem.result_row(tile.batch, tile.row_tile, first / P::tile_columns)
                          : -1;
  const index_t result_column = row < 0 ? 0 : problem.result_column(tile.batch, column);
  const auto constants = problem.constants(result_column);

  wait_for_inputs();
  if constexpr (!P::B::constant) read_b(0);
  const auto fetched = problem.fetch(greater<index_t>(row, 0), result_column, constants);

  float accumulators[count] = {};
  float moments[2 * P::tile_rows] = {};
#pragma unroll 1
  for (index_t k = 0; k < problem.k_size(); k += Rows::round_elements) {
    if (P::refills && k > 0) read_b(k);
    a.read(problem, typename P::A{}, tile.batch, tile.row_tile * P::tile_rows, problem.rows(), k);
#pragma unroll
    for (int i = 0; i < P::stages * Rows::chunk_elements; ++i) {
      const int stage = i / Rows::chunk_elements;
      const int element = i % Rows::chunk_elements;
#pragma unroll
      for (int j = 0; j < count; ++j) {
        accumulators[j] =
            fmaf(float(widen(a.chunks[stage][j / P::tile_columns].at[element])),
                 float(widen(Weight(b.chunks[stage][j % P::tile_columns].at[element]))),
                 accumulators[j]);
      }
#pragma unroll
      for (int j = 0; j < P::tile_rows; ++j) {
        add_to_moments(widen(a.chunks[stage][j].at[element]), moments + 2 * j);
      }
    }
  }

  // Each warp has a line of shared memory, with its accumulators and then its moments.
  auto* lines = reinterpret_cast<float(*)[count + 2 * P::tile_rows]>(shared_memory());
  store_warp_totals<count>(accumulators, lines[threadIdx.x / 32]);
  if constexpr (P::moments > 0) {
    store_warp_totals<2 * P::tile_rows>(moments, lines[threadIdx.x / 32] + count);
  }
  __syncthreads();
  if (row < 0) return;
  float result[P::vector_width + P::moments] = {};
#pragma unroll
  for (int warp = 0; warp < P::consumer_threads / 32; ++warp) {
#pragma unroll
    for (int i = 0; i < P::vector_width; ++i) result[i] += lines[warp][first + i];
#pragma unroll
    for (int i = 0; i < P::moments; ++i) {
      result[P::vector_width + i] += lines[warp][count + first / P::tile_columns * 2 + i];
    }
  }
  centre_moments(problem, row, result + P::vector_width);
  problem.finish(row, result_column, fetched, result, constants);
}
