#pragma once

// The values of attention_pipelined.cuh in TF32. wgmma transposes only halves, so two spare warps
// transpose each tile where TMA has put it, before the consumers see it.

#include "attention_schedule.cuh"
#include "tma_tile.cuh"

/// Stands in for a TmaTile. It is made of squares of 32 keys and 32 columns, which keep their
/// places.
template <typename P>
class TransposedValues {
  using Arriving = TmaTile<32, P::value_columns, 128, 4>;
  using Transposed = TmaTile<P::value_columns, P::stage_keys, 128, 4>;
  static constexpr int square_bytes = Arriving::panel_bytes;
  static constexpr int barrier_offset =
      P::barrier_offset + 32 + 16 * (P::query_stages + 2 * P::stages + P::bias_stages);
  /// TMA fills this ring. Its stages are those of the consumers' ring, which the two warps fill.
  using Arrivals = TmaPipeline<P::stages, barrier_offset>;

 public:
  static constexpr int bytes = Transposed::bytes;
  static constexpr int warps = 2;

  static QUENCH_INLINE void init() {
    for (int stage = 0; stage < P::stages; ++stage) {
      mbarrier_init(shared_address(shared_memory()) + barrier_offset + 16 * stage,
                    P::stage_keys / 32);
    }
  }

  template <typename Pipeline, typename I>
  static QUENCH_INLINE void load(const Pipeline& pipeline, unsigned offset, const TensorMap* map,
                                 const void* origin, const void* first_row, long long pitch,
                                 I count, int column) {
#pragma unroll 1
    for (int key = 0; key < P::stage_keys; key += 32) {
      Arriving::load(Arrivals(pipeline.stage()), offset + key / 32 * Arriving::bytes, map, origin,
                     static_cast<const float*>(first_row) + key * pitch, pitch,
                     greater<I>(count - key, 0), column);
    }
  }

  /// The `step`-th 8 keys, as wgmma's K.
  static QUENCH_INLINE MatrixDescriptor along_rows(unsigned tile, int step) {
    return Transposed::along_columns(tile, step);
  }

  QUENCH_INLINE TransposedValues(const P& problem, int warp) : tiles_(problem), warp_(warp) {}

  /// The tiles of one block of queries.
  template <typename Stages>
  QUENCH_INLINE void run(Stages& stages) {
    tiles_.restart();
#pragma unroll 1
    do {
      arrivals_.wait_until_full();
      arrivals_.advance();
      const unsigned tile = shared_address(shared_memory()) + stages.v_offset();
#pragma unroll 1
      for (int square = 0; square < bytes; square = opaque(square + square_bytes)) {
        transpose_quadrants(tile + square);
      }
      fence_async_proxy();
      named_barrier_sync<32 * warps>(P::query_groups);
      if (warp_ == 0) {
        stages.v.commit_and_advance();
      } else {
        stages.v.advance();
      }
    } while (tiles_.next());
  }

 private:
  /// One warp has the two on the diagonal, and the other the two off it. A thread moves 4 x 4
  /// elements, which are chosen to avoid bank conflicts. Of each 8 keys the even ones come first,
  /// as threads hold their weights.
  QUENCH_INLINE void transpose_quadrants(unsigned square) const {
    const unsigned lane = threadIdx.x % 32;
    const unsigned columns = (lane & 6) | lane >> 4;
    const unsigned keys = lane % 8 ^ (lane & 8) >> 2 ^ warp_ << 2;
    const auto offset = [](unsigned row, unsigned chunk) {
      return row * 128 + (chunk ^ row % 8) * 16;
    };
    // The other three rows differ in a few bits, so their addresses need no registers.
    const unsigned from = square + offset(keys / 2 * 8 + keys % 2, columns);
    const unsigned to = square + offset(4 * columns, keys);
    using Four = Vector<float, 4>;
    Four rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = *shared_pointer<Four>(from ^ offset(2 * i, 0));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *shared_pointer<Four>(to ^ offset(i, 0)) = {
          {rows[0].at[i], rows[1].at[i], rows[2].at[i], rows[3].at[i]}};
    }
  }

  KeyTiles<P> tiles_;
  Arrivals arrivals_;
  int warp_;
};
