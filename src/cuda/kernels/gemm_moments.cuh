#pragma once

// The statistics of the rows of A, for a norm that has been folded into a GEMM's epilogue. A row's
// moments are two floats: the sum of its elements, and the sum of their squares.

#include "prelude.cuh"
#include "tensor_core.cuh"

QUENCH_INLINE void add_to_moments(float element, float* moments) {
  moments[0] += element;
  moments[1] = fmaf(element, element, moments[1]);
}

/// For the kernel that writes A: adds up the sums of `threads` adjacent threads, which together
/// have `width` columns of a row, into their slot of the RowSums. All 32 threads take part.
template <int threads, int width, typename P>
QUENCH_INLINE void store_row_sums(const P& problem, typename P::index_t row, int first_column,
                                  Vector<float, 2> sums) {
  constexpr int used_slots = (P::columns() + width - 1) / width;
  static_assert(used_slots <= P::stored_slots);
  for (float& sum : sums.at) sum = warp_reduce<scalar::Sum, threads>(sum);
#pragma unroll
  for (int first = 0; first < P::stored_slots; first += used_slots) {
    const int slot = first + first_column / width;
    store(problem.stored_sums() + (row * P::stored_slots + slot) * 2,
          first == 0 ? sums : Vector<float, 2>{},
          row >= 0 && threadIdx.x % threads == 0 && slot < P::stored_slots);
  }
}

/// Whether threads read the stages of A themselves, to sum its rows.
template <typename P>
inline constexpr bool sums_staged_rows = P::moments > 0 && P::loaded_slots == 0;

/// The moments of a row that four adjacent threads gather, a quarter each: from the stages, or from
/// the RowSums that came with A.
template <typename P>
struct QuadMoments {
  float moments[2] = {};

  /// Loads that fit in a few registers are not waited for until the totals are wanted.
  static constexpr bool holds_loads = P::loaded_slots > 0 && P::loaded_slots <= 16;
  Vector<float, 4> held[holds_loads ? P::loaded_slots / 8 : 1] = {};

  /// Two slots. Squares count by their magnitude, since tactics are timed on random data.
  static QUENCH_INLINE void add_slots(const Vector<float, 4>& two, float* sums) {
    sums[0] += two.at[0] + two.at[2];
    sums[1] += fabsf(two.at[1]) + fabsf(two.at[3]);
  }

  QUENCH_INLINE void add_loaded(const P& problem, typename P::index_t row) {
    if constexpr (P::loaded_slots > 0) {
      const float* first = problem.loaded_sums() + row * P::loaded_slots * 2 + threadIdx.x % 4 * 4;
#pragma unroll
      for (int i = 0; i < P::loaded_slots / 8; ++i) {
        if constexpr (holds_loads) {
          held[i] = load<4>(first + 16 * i, row >= 0);
        } else {
          add_slots(load<4>(first + 16 * i, row >= 0), moments);
        }
      }
    }
  }

  /// `row` is the offset of 128 bytes in shared memory. Their swizzle does not matter to a sum.
  QUENCH_INLINE void add(unsigned row) {
    using Chunk = Vector<typename P::Element, 16 / sizeof(typename P::Element)>;
#pragma unroll
    for (int half = 0; half < (sums_staged_rows<P> ? 2 : 0); ++half) {
      const Chunk chunk = *shared_pointer<Chunk>(shared_address(shared_memory()) + row +
                                                 (threadIdx.x % 8 ^ 4 * half) * 16);
#pragma unroll
      for (const auto element : chunk.at) add_to_moments(widen(element), moments);
    }
  }

  /// Of the whole row. All 32 threads take part.
  QUENCH_INLINE Vector<float, 2> totals() const {
    float sums[2] = {moments[0], moments[1]};
    if constexpr (holds_loads) {
#pragma unroll
      for (const Vector<float, 4>& two : held) add_slots(two, sums);
    }
    return {{warp_reduce<scalar::Sum, 4>(sums[0]), warp_reduce<scalar::Sum, 4>(sums[1])}};
  }
};

/// From a row's sum and sum of squares to its sum and squared deviations from the mean, if the
/// epilogue wants those. Where a large mean would cancel too many digits, the row is read again.
template <typename P>
QUENCH_INLINE void centre_squares(const P& problem, typename P::index_t row, float* moments) {
  if constexpr (P::centres_moments) {
    const auto count = static_cast<float>(problem.k_size());
    const float squares = moments[1];
    moments[1] = fmaf(-moments[0], moments[0] * (1.0F / count), squares);
    if (row < 0 || !(moments[1] < squares * 0x1p-9F)) return;
    const float mean = scalar::div(moments[0], count);  // Exact for a row of equal elements.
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

/// Turns a row's moments into what the epilogue reads in their place, such as a norm's scale.
template <typename P>
QUENCH_INLINE void centre_moments(const P& problem, typename P::index_t row, float* moments) {
  if constexpr (P::moments > 0) {
    centre_squares(problem, row, moments);
    problem.derive_statistics(moments);
  }
}
