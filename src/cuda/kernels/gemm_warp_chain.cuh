#pragma once

// Two GEMMs with mma.sync in one kernel. A block takes a tile of rows through all the columns of
// the first, whose epilogue leaves the second's A in shared memory, and then through those of the
// second.

#include "gemm_warp.cuh"

/// The first GEMM at one tile of rows. The epilogue sees rows by their place in that tile.
template <typename First, typename Second>
struct ForwardingProblem : First {
  using index_t = typename First::index_t;
  using Element = typename First::Element;
  using Constants = typename First::Constants;
  index_t row_tile;

  QUENCH_INLINE index_t row_at(index_t place) const {
    return First::result_row(0, row_tile, place);
  }

  QUENCH_INLINE index_t result_row(index_t, index_t, index_t place) const {
    return row_at(place) < 0 ? -1 : place;
  }

  QUENCH_INLINE void row_elements(index_t place, index_t k, float (&values)[8]) const {
    if constexpr (First::centres_moments) First::row_elements(row_at(place), k, values);
  }

  QUENCH_INLINE auto fetch(index_t place, index_t column, const Constants& constants) const {
    return First::fetch(row_at(place), column, constants);
  }

  template <int width>
  QUENCH_INLINE void finish(index_t place, index_t column, const typename First::Fetched& fetched,
                            const float (&results)[width], const Constants& constants) const {
    float forwarded[First::forwarded_width];
    First::finish(row_at(place), column, fetched, results, constants, true, forwarded);
    const unsigned byte =
        unsigned(column) / First::vector_width * First::forwarded_width * sizeof(Element);
    const unsigned offset =
        ChainedRows<Second>::tile(byte / 128) + chunk_offset(place, byte % 128 / 16) + byte % 16;
    *reinterpret_cast<Vector<Element, First::forwarded_width>*>(shared_memory() + offset) =
        pack<Element>(forwarded);
  }
};

/// The second GEMM, whose tiles have the rows of the first's.
template <typename First, typename Second>
struct FollowingProblem : Second {
  using index_t = typename Second::index_t;
  const First& first;

  QUENCH_INLINE index_t result_row(index_t batch, index_t row_tile, index_t place) const {
    return first.result_row(batch, row_tile, place);
  }
};

template <typename P>
QUENCH_INLINE void compute_all_columns(const P& problem, typename P::index_t row_tile) {
  Tile<P> tile(problem, 0);
  tile.batch = 0;
  tile.row_tile = row_tile;
#pragma unroll 1
  for (int column = 0; column < P::columns(); column += P::tile_columns) {
    tile.first_column = P::columns() <= P::tile_columns ? 0 : opaque(column);
    compute_tile(problem, tile);
    __syncthreads();
  }
}

template <typename First, typename Second>
QUENCH_INLINE void chained_warp_gemm(const First& first, const Second& second) {
  static_assert(First::tile_rows == Second::tile_rows && First::threads == Second::threads);
  const typename First::index_t row_tile = first.block;
  if (row_tile >= first.row_tiles()) return wait_for_inputs();
  // The second's last K step may be longer than what the first writes.
  constexpr int k_bytes = Second::k_size() * sizeof(typename Second::Element);
  if constexpr (k_bytes % 128 != 0) {
    auto* last = reinterpret_cast<Vector<unsigned, 4>*>(shared_memory() +
                                                        ChainedRows<Second>::tile(k_bytes / 128));
    for (int i = threadIdx.x; i < Second::tile_rows * 8; i += Second::threads) last[i] = {};
  }
  compute_all_columns(ForwardingProblem<First, Second>{first, row_tile}, row_tile);
  compute_all_columns(FollowingProblem<First, Second>{second, first}, row_tile);
}
