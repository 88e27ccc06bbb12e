#pragma once

// What the kernels for packed weights read of a generated Problem. codegen/gemm/packed.cpp writes
// it, and ir/packed_format.h says what the operands mean.

#include "gemm_problem.cuh"

// clang-format off

/// It has one batch and no operand B. Its scales and gains have the type of A's elements.
template <typename P>
concept PackedProblem = GeneratedProblem<P> && HasRowMoments<P> &&
    HasHoistedEpilogue<P, P::vector_width + P::moments> && AddressedOperand<P, typename P::A> &&
    requires(const P& problem) {
  typename Constant<P::bits>;            // Of a code: 4 or 8.
  typename Constant<P::block_size>;      // The weights along K that share a scale.
  typename Constant<P::padded_k>;        // In whole chunks.
  typename Constant<P::step_chunks>;     // Of one stage.
  typename Constant<P::common_zero>;     // -1 if each block has its own.
  typename Constant<P::has_gains>;
  typename Constant<P::weights_offset>;  // In bytes, of their stages in shared memory, after A.
  { problem.codes() } -> SameAs<const unsigned char*>;
  { problem.scales() } -> SameAs<const typename P::Element*>;
  { problem.factors() } -> SameAs<const float*>;
  { problem.zeros() } -> SameAs<const typename P::Zero*>;  // Bytes or floats.
  { problem.gains() } -> SameAs<const typename P::Element*>;
};

template <typename P>
concept PackedGemvProblem = PackedProblem<P> && requires {
  typename Constant<P::sums_offset>;  // In bytes, of the warps' sums in shared memory.
};

template <typename P>
concept PackedGemmProblem = PackedProblem<P> && HasStagedEpilogue<P>;

// clang-format on
