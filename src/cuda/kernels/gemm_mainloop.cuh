#pragma once

// The main loop of the persistent GEMMs, over operands that stream through shared memory or stay.

#include "gemm_register_epilogue.cuh"
#include "tma_pipeline.cuh"

/// The pipeline of P::A or P::B, whose stages start at `first_stage` in shared memory.
template <typename Operand, int stages, int first_stage, int barrier_offset>
struct OperandPipeline : TmaPipeline<stages, barrier_offset, Operand::multicast> {
  static constexpr bool is_resident = false;

  QUENCH_INLINE explicit OperandPipeline(unsigned count = 0)
      : TmaPipeline<stages, barrier_offset, Operand::multicast>(count) {}

  QUENCH_INLINE unsigned offset() const {
    return first_stage + this->stage() * Operand::stage_bytes;
  }

  template <int rank>
  QUENCH_INLINE void produce(const TmaBox<rank>& box, int bytes) {
    this->wait_until_empty();
    this->expect_bytes(bytes);
    this->load(offset(), box);
    this->advance();
  }
};

/// In the place of a pipeline, for an operand whose K steps all lie in shared memory.
template <int step_bytes>
struct ResidentOperand {
  static constexpr bool is_resident = true;
  unsigned next;

  QUENCH_INLINE unsigned offset() const { return next; }
  QUENCH_INLINE void wait_until_full() const {}
  QUENCH_INLINE void release_previous() const {}
  QUENCH_INLINE void advance() { next += step_bytes; }
};

/// Multiplies by one tile of A, at each position of the window that it serves.
template <int bytes, typename P, typename Left, typename Right>
QUENCH_INLINE void multiply_a_tile(WarpgroupMma<P>& mma, RegisterEpilogue<P>& epilogue, Left& a,
                                   Right& b, bool is_first) {
  a.wait_until_full();
#pragma unroll P::unroll
  for (int position = 0; position < P::a_reuse; ++position, b.advance()) {
    b.wait_until_full();
    mma.template multiply<bytes>(a.offset() + P::window_offset(position), b.offset());
    epilogue.add_moments(a.offset());
    if (Right::is_resident && (Left::is_resident || position > 0)) continue;
    wgmma_wait<1>();
    if constexpr (sums_staged_rows<P> && !Left::is_resident) fence_async_proxy();
    __syncwarp();
    if (position == 0 && !is_first) a.release_previous();
    if (position > 0 || !is_first) b.release_previous();
  }
  a.advance();
}

/// Adds `steps` K steps to the accumulators. `on_issued()` is called once all have been started.
template <typename P, int steps, typename Left, typename Right, typename OnIssued>
QUENCH_INLINE void multiply_tile(WarpgroupMma<P>& mma, RegisterEpilogue<P>& epilogue, Left& a,
                                 Right& b, OnIssued on_issued) {
  constexpr int a_tiles = steps / P::a_reuse;
  constexpr int whole_a_tiles = a_tiles - (P::k_steps - P::whole_k_steps) / P::a_reuse;
#pragma unroll 1
  for (int a_tile = 0; a_tile < whole_a_tiles; ++a_tile) {
    multiply_a_tile<P::row_bytes>(mma, epilogue, a, b, a_tile == 0);
  }
  if constexpr (whole_a_tiles < a_tiles) {
#pragma unroll 1
    for (int a_tile = whole_a_tiles; a_tile < a_tiles; ++a_tile) {
      multiply_a_tile<P::last_bytes>(mma, epilogue, a, b, a_tile == 0);
    }
  }
  on_issued();
  mma.drain();
  __syncwarp();
  a.release_previous();
  b.release_previous();
}
