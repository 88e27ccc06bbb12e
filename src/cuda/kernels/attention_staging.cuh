#pragma once

// How tiles of q, k and v reach shared memory. Beyond an operand's rows and columns they hold
// zeros.

#include "attention_problem.cuh"
#include "prelude.cuh"
#include "tensor_core.cuh"

/// An MMA leaves a thread two columns of every eight. Keys are permuted within each sixteen so that
/// its four are consecutive, and their biases load as one vector.
QUENCH_INLINE unsigned row_of_key(unsigned key) {
  return (key & ~14U) | (key & 2) << 2 | (key & 12) >> 1;
}

/// Calls `visit(step, row, piece)` for this thread's pieces of 16 bytes.
template <Source source, int threads, int rows, int pieces, int unrolled, typename Visit>
QUENCH_INLINE void for_each_piece(Visit visit) {
  constexpr int fast = source == Source::transposed ? rows : pieces;
  const unsigned thread = threadIdx.x % threads;
  constexpr int steps = (rows * pieces + threads - 1) / threads;
  constexpr int batches = (steps + unrolled - 1) / unrolled;
#pragma unroll 1
  for (int batch = 0; batch < batches; ++batch) {
    const unsigned first = batches == 1 ? 0 : opaque(batch) * unrolled;
#pragma unroll
    for (int j = 0; j < (batches == 1 ? steps : unrolled); ++j) {
      const unsigned step = first + j;
      const unsigned i = step * threads;
      if (rows * pieces % (batches == 1 ? threads : threads * unrolled) != 0 &&
          i + thread >= rows * pieces)
        break;
      const int major =
          threads % fast == 0 ? thread / fast + step * (threads / fast) : (thread + i) / fast;
      const int minor = threads % fast == 0 ? thread % fast : (thread + i) % fast;
      const bool by_rows = source != Source::transposed;
      visit(step, by_rows ? major : minor, by_rows ? minor : major);
    }
  }
}

/// Each stager fills a tile of `rows` by `columns` with `threads` threads. `start` begins the
/// loads, and `finish` does what has to wait for them.
///
/// `operand(row, column, ..)` is the Problem's method, and `exists(row, column)` tests the bounds.
template <typename Mma, Source source, int threads, int rows, int columns, bool is_keyed>
struct DirectStager {
  using T = typename Mma::Element;
  static constexpr int vector_width = 16 / sizeof(T);

  /// Prefetches the first line, which also warms the TLB, while the previous kernel still runs.
  template <typename Operand, typename Exists>
  static QUENCH_INLINE void prefetch_first(Operand operand, Exists exists) {
    if constexpr (source == Source::copied) {
      for_each_piece<source, threads, rows, columns / vector_width, 64>(
          [&](int step, int row, int piece) {
            bool inside;
            const T* from = operand(row, piece * vector_width, inside);
            if (step == 0) prefetch(from, exists(row, piece * vector_width) & inside);
          });
    }
  }

  template <typename Operand, typename Exists>
  QUENCH_INLINE void start(unsigned tile, Operand operand, Exists exists) {
    constexpr int unrolled = source == Source::copied ? 16 : 4;
    for_each_piece<source, threads, rows, columns / vector_width, unrolled>(
        [&](int, int row, int piece) {
          const unsigned to =
              tile + Mma::template offset<rows, columns>(is_keyed ? row_of_key(row) : row, piece);
          if constexpr (source == Source::copied) {
            bool inside;
            const T* from = operand(row, piece * vector_width, inside);
            cp_async(to, from, exists(row, piece * vector_width) & inside);
          } else {
            float values[vector_width];
            operand(row, piece * vector_width, values, exists(row, piece * vector_width));
            *shared_pointer<Vector<T, vector_width>>(to) = pack<T>(values);
          }
        });
  }

  QUENCH_INLINE void finish(unsigned) const {}
};

QUENCH_INLINE void store_as_tf32(unsigned to, float a, float b, float c, float d) {
  *shared_pointer<Vector<unsigned, 4>>(to) = {
      {round_to_tf32(a), round_to_tf32(b), round_to_tf32(c), round_to_tf32(d)}};
}

/// Stages floats through registers, to round them to TF32.
template <typename Mma, Source source, int threads, int rows, int columns, bool is_keyed>
struct RoundingStager {
  static constexpr int steps = rows * columns / 4 / threads;
  float held[steps][4];

  template <typename Operand, typename Exists>
  static QUENCH_INLINE void prefetch_first(Operand, Exists) {}

  template <typename Operand, typename Exists>
  QUENCH_INLINE void start(unsigned, Operand operand, Exists exists) {
    for_each_piece<source, threads, rows, columns / 4, steps>([&](int step, int row, int piece) {
      operand(row, 4 * piece, held[step], exists(row, 4 * piece));
    });
  }

  QUENCH_INLINE void finish(unsigned tile) const {
    for_each_piece<source, threads, rows, columns / 4, steps>([&](int step, int row, int piece) {
      const float* four = held[step];
      store_as_tf32(
          tile + Mma::template offset<rows, columns>(is_keyed ? row_of_key(row) : row, piece),
          four[0], four[1], four[2], four[3]);
    });
  }
};

/// Also transposes a tile of v, in 4 x 4 squares, so that keys are contiguous in the order that
/// threads hold their weights. Column 4 g + i of each 32 becomes row 8 i + g, to avoid bank
/// conflicts.
template <typename Mma, int threads, int rows, int columns>
struct TransposingStager {
  static constexpr int steps = rows * columns / 16 / threads;
  float held[steps][4][4];

  template <typename Operand, typename Exists>
  static QUENCH_INLINE void prefetch_first(Operand, Exists) {}

  template <typename Visit>
  static QUENCH_INLINE void for_each_square(Visit visit) {
    for_each_piece<Source::computed, threads, rows / 4, columns / 4, steps>(visit);
  }

  template <typename Operand, typename Exists>
  QUENCH_INLINE void start(unsigned, Operand operand, Exists exists) {
    for_each_square([&](int step, unsigned keys, int group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = keys / 4 * 16 + keys % 4 + 4 * i;
        operand(key, 4 * group, held[step][i], exists(key, 4 * group));
      }
    });
  }

  QUENCH_INLINE void finish(unsigned tile) const {
    for_each_square([&](int step, int keys, unsigned group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = group / 8 * 32 + 8 * i + group % 8;
        store_as_tf32(tile + Mma::template offset<columns, rows>(row, keys), held[step][0][i],
                      held[step][1][i], held[step][2][i], held[step][3][i]);
      }
    });
  }
};
