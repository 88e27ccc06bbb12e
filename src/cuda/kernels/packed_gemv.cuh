#pragma once

// GEMV on packed weights, for up to 8 rows, bound by the bandwidth of reading them. The warps of a
// block divide K. Each keeps its part of the activations in shared memory, and streams the weights
// of one tile after another through a ring of its own, which it fills before wait_for_inputs().

#include "packed_mma.cuh"

/// One warp's part of K, in steps of one stage.
template <typename P>
struct GemvShare {
  using Stage = PackedStage<P>;
  static constexpr int warps = P::threads / 32;
  static constexpr int all_steps = P::padded_k / Stage::depth;
  static constexpr int most_steps = (all_steps + warps - 1) / warps;

  int warp = shuffle<int>(threadIdx.x / 32, 0);
  int first_step = warp * most_steps;
  /// May be 0 or less.
  int steps = all_steps % warps == 0 ? most_steps : lesser(all_steps - first_step, most_steps);
};

template <typename P>
class WeightRing {
  using index_t = typename P::index_t;
  using Stage = typename GemvShare<P>::Stage;

 public:
  QUENCH_INLINE WeightRing(const P& problem, const GemvShare<P>& share, index_t first_tile,
                           int tiles)
      : problem_(problem),
        share_(share),
        first_(shared_address(shared_memory()) + P::weights_offset +
               share.warp * P::stages * Stage::bytes),
        tile_(first_tile),
        end_tile_(share.steps > 0 ? first_tile + tiles : first_tile) {
#pragma unroll
    for (int stage = 0; stage + 1 < P::stages; ++stage) load(first_ + stage * Stage::bytes);
    current_ = first_ + (P::stages - 1) * Stage::bytes;
  }

  /// The address of the next step's stage. The one before it is refilled.
  QUENCH_INLINE unsigned next() {
    cp_async_wait<P::stages - 2>();
    __syncwarp();
    load(current_);
    current_ += Stage::bytes;
    if (current_ == first_ + P::stages * Stage::bytes) current_ = first_;
    return current_;
  }

 private:
  QUENCH_INLINE void load(unsigned to) {
    if (tile_ < end_tile_) Stage::load(problem_, to, tile_, share_.first_step + step_);
    cp_async_commit();
    if (++step_ == share_.steps) {
      step_ = 0;
      ++tile_;
    }
  }

  const P& problem_;
  const GemvShare<P>& share_;
  unsigned first_;
  unsigned current_;
  index_t tile_;
  index_t end_tile_;
  int step_ = 0;
};

/// A warp's sums for a row. The row's moments follow them.
template <typename P>
QUENCH_INLINE float* warp_sums(int warp, int row) {
  return reinterpret_cast<float*>(shared_memory() + P::sums_offset) +
         (warp * P::tile_rows + row) * (P::tile_columns + 2);
}

/// Brings a warp's part of the activations to shared memory, times the gains, and sums its moments.
template <typename P>
class ActivationStager {
  using index_t = typename P::index_t;
  using Element = typename P::Element;
  using Share = GemvShare<P>;
  static constexpr int width = 16 / sizeof(Element);
  static constexpr int passes = (Share::most_steps * Share::Stage::depth / width + 31) / 32;
  using Piece = Vector<Element, width>;

 public:
  /// The inputs need not be ready.
  QUENCH_INLINE ActivationStager(const P& problem, const Share& share)
      : problem_(problem), share_(share) {
#pragma unroll
    for (int pass = 0; P::has_gains && pass < passes; ++pass) {
      gains_[pass] = read_global<Piece>(problem.gains() + k_of(pass), has(pass));
    }
  }

  QUENCH_INLINE void run(index_t first_row) const {
    const typename P::A a;
    Piece pieces[P::tile_rows][passes];
#pragma unroll
    for (int i = 0; i < P::tile_rows * passes; ++i) {
      const index_t row = lesser<index_t>(first_row + i / passes, problem_.rows() - 1);
      const int k = k_of(i % passes);
      pieces[i / passes][i % passes] = load<width>(
          problem_.data(a) + (problem_.row_coord(a, 0, row).offset + problem_.k_coord(a, k).offset),
          has(i % passes) && k < problem_.k_size());
    }
#pragma unroll
    for (int row = 0; row < P::tile_rows; ++row) {
      float moments[2] = {};
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) stage(row, pass, pieces[row][pass], moments);
#pragma unroll
      for (int i = 0; i < P::moments; ++i) {
        const float total = warp_reduce<scalar::Sum, 32>(moments[i]);
        if (threadIdx.x % 32 == 0) warp_sums<P>(share_.warp, row)[P::tile_columns + i] = total;
      }
    }
  }

 private:
  QUENCH_INLINE int k_of(int pass) const {
    return share_.first_step * Share::Stage::depth + (pass * 32 + threadIdx.x % 32) * width;
  }
  QUENCH_INLINE bool has(int pass) const {
    return int(pass * 32 + threadIdx.x % 32) * width < share_.steps * Share::Stage::depth;
  }

  QUENCH_INLINE void stage(int row, int pass, Piece piece, float* moments) const {
    float values[width];
#pragma unroll
    for (int i = 0; i < width; ++i) {
      values[i] = widen(piece.at[i]);
      add_to_moments(values[i], moments);
      if constexpr (P::has_gains) values[i] *= widen(gains_[pass].at[i]);
    }
    if constexpr (P::has_gains) piece = pack<Element>(values);
    if (has(pass)) {
      *reinterpret_cast<Piece*>(shared_memory() + activation_offset<P>(row, k_of(pass))) = piece;
    }
  }

  const P& problem_;
  const Share& share_;
  Piece gains_[passes];
};

template <template <typename, int> class Mma, typename P>
QUENCH_INLINE void packed_gemv(const P& problem) {
  static_assert(PackedGemvProblem<P>);
  static_assert(P::tile_rows * P::tile_columns <= P::threads * P::vector_width);
  using index_t = typename P::index_t;
  using Stage = typename GemvShare<P>::Stage;

  const Tile<P> tile(problem, problem.block);
  if (!tile.exists) return wait_for_inputs();
  const int tiles = ceil_div<index_t>(
      lesser<index_t>(problem.columns() - tile.first_column, P::tile_columns), packed_tile);
  const GemvShare<P> share;
  const ActivationStager<P> stager(problem, share);
  WeightRing<P> ring(problem, share, tile.first_column / packed_tile, tiles);

  // Each of the first threads finishes one vector.
  const int own_row = threadIdx.x * P::vector_width / P::tile_columns;
  const int own_column = threadIdx.x * P::vector_width % P::tile_columns;
  const index_t row = own_row < P::tile_rows && tile.first_column + own_column < problem.columns()
                          ? problem.result_row(0, tile.row_tile, own_row)
                          : -1;
  const index_t column = row < 0 ? 0 : tile.first_column + own_column;
  const auto factors = load<P::vector_width>(problem.factors() + column);
  const auto constants = problem.constants(column);

  wait_for_inputs();
  const auto fetched = problem.fetch(greater<index_t>(row, 0), column, constants);
  stager.run(tile.row_tile * P::tile_rows);

#pragma unroll 1
  for (int i = 0; i < tiles; ++i) {
    Mma<P, 1> mma;
    unsigned a =
        shared_address(shared_memory()) + activation_offset<P>(0, share.first_step * Stage::depth);
#pragma unroll 1
    for (int step = 0; step < share.steps; ++step) {
      const unsigned stage = ring.next();
      PackedChunk<P, false> chunks[P::step_chunks][1];
#pragma unroll
      for (int j = 0; j < P::step_chunks; ++j) chunks[j][0].read(stage, j);
#pragma unroll
      for (const auto& chunk : chunks) {
        mma.multiply(chunk, a);
        a += activation_offset<P>(0, packed_chunk);
      }
    }
    mma.for_each_pair([&](int sums_row, int /*tile*/, float first, float second) {
      float* sums = warp_sums<P>(share.warp, sums_row) + i * packed_tile;
      reinterpret_cast<Vector<float, 2>*>(sums)[threadIdx.x % 32 / 4] = {{first, second}};
    });
  }

  __syncthreads();
  if (row < 0) return;
  float result[P::vector_width + P::moments] = {};
#pragma unroll
  for (int warp = 0; warp < GemvShare<P>::warps; ++warp) {
    const float* sums = warp_sums<P>(warp, own_row);
#pragma unroll
    for (int i = 0; i < P::vector_width; ++i) result[i] += sums[own_column + i];
#pragma unroll
    for (int i = 0; i < P::moments; ++i) result[P::vector_width + i] += sums[P::tile_columns + i];
  }
#pragma unroll
  for (int i = 0; i < P::vector_width; ++i) result[i] *= factors.at[i];
  centre_moments(problem, row, result + P::vector_width);
  problem.finish(row, column, fetched, result, constants);
}
