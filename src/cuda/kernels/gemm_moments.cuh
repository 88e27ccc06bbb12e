#pragma once

// The statistics of the rows of A, for a norm that has been folded into a GEMM's epilogue. A row's
// moments are two floats: the sum of its elements, and the sum of their squares.

#include "prelude.cuh"

QUENCH_INLINE void add_to_moments(float element, float* moments) {
  moments[0] += element;
  moments[1] = fmaf(element, element, moments[1]);
}

/// The moments of a row that four adjacent threads read from the stages, a quarter each.
template <typename P>
struct QuadMoments {
  float moments[2] = {};

  /// `row` is the offset of 128 bytes in shared memory. Their swizzle does not matter to a sum.
  QUENCH_INLINE void add(unsigned row) {
    using Chunk = Vector<typename P::Element, 16 / sizeof(typename P::Element)>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk chunk = *reinterpret_cast<const Chunk*>(shared_memory() + row +
                                                          (threadIdx.x % 8 ^ 4 * half) * 16);
#pragma unroll
      for (const auto element : chunk.at) add_to_moments(widen(element), moments);
    }
  }

  /// Of the whole row. All 32 threads take part.
  QUENCH_INLINE Vector<float, 2> totals() const {
    return {{warp_reduce<scalar::Sum, 4>(moments[0]), warp_reduce<scalar::Sum, 4>(moments[1])}};
  }
};

/// From a row's sum and sum of squares to its sum and squared deviations from the mean, if the
/// epilogue wants those. Where a large mean would cancel too many digits, the row is read again.
template <typename P>
QUENCH_INLINE void centre_moments(const P& problem, typename P::index_t row, float* moments) {
  if constexpr (P::centres_moments) {
    const float mean = scalar::div(moments[0], float(problem.k_size()));
    const float squares = moments[1];
    moments[1] = fmaf(-moments[0], mean, squares);
    if (row < 0 || !(moments[1] < squares * 0x1p-9F)) return;
    moments[1] = 0;
#pragma unroll 1
    for (int k = 0; k < problem.k_size(); k += 8) {
      float elements[8];
      problem.row_elements(row, k, elements);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float deviation = k + i < problem.k_size() ? elements[i] - mean : 0;
        moments[1] = fmaf(deviation, deviation, moments[1]);
      }
    }
  }
}
