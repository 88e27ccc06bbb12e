#pragma once

// How tiles of q, k and v reach shared memory. Beyond an operand's rows and columns they hold
// zeros.

#include "prelude.cuh"
#include "tensor_core.cuh"

enum class Source {
  copied,      ///< The Problem gives addresses of 16 bytes, already in the right type.
  computed,    ///< It gives values.
  transposed,  ///< It gives values, and it is rows that lie side by side.
};

/// A product leaves a thread two columns of every eight. Keys are shuffled within each sixteen so
/// that its four are neighbours, whose biases are one vector.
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

/// Each of these fills a tile of `rows` by `columns` with `threads` threads. `start` begins the
/// loads, and `finish` does what has to wait for them.
///
/// `operand(row, column, ..)` is the Problem's method, and `exists(row, column)` tests the bounds.
template <typename Products, Source source, int threads, int rows, int columns, bool is_keyed>
struct DirectStager {
  using T = typename Products::Element;
  static constexpr int lanes = 16 / sizeof(T);

  /// Gets the first address computed and translated while the kernel before still runs.
  template <typename Operand, typename Exists>
  static QUENCH_INLINE void rehearse(Operand operand, Exists exists) {
    if constexpr (source == Source::copied) {
      for_each_piece<source, threads, rows, columns / lanes, 64>([&](int step, int row, int piece) {
        bool inside;
        const T* from = operand(row, piece * lanes, inside);
        if (step == 0) prefetch(from, exists(row, piece * lanes) & inside);
      });
    }
  }

  template <typename Operand, typename Exists>
  QUENCH_INLINE void start(unsigned tile, Operand operand, Exists exists) {
    constexpr int unrolled = source == Source::copied ? 16 : 4;
    for_each_piece<source, threads, rows, columns / lanes, unrolled>([&](int, int row, int piece) {
      const unsigned to =
          tile + Products::template offset<rows, columns>(is_keyed ? row_of_key(row) : row, piece);
      if constexpr (source == Source::copied) {
        bool inside;
        const T* from = operand(row, piece * lanes, inside);
        copy_async(to, from, exists(row, piece * lanes) & inside);
      } else {
        float values[lanes];
        operand(row, piece * lanes, values, exists(row, piece * lanes));
        *shared_pointer<Vector<T, lanes>>(to) = pack<T>(values);
      }
    });
  }

  QUENCH_INLINE void finish(unsigned) const {}
};

QUENCH_INLINE void store_as_tf32(unsigned to, float a, float b, float c, float d) {
  *shared_pointer<Vector<unsigned, 4>>(to) = {
      {round_to_tf32(a), round_to_tf32(b), round_to_tf32(c), round_to_tf32(d)}};
}

/// Holds floats in registers meanwhile, and rounds them to TF32.
template <typename Products, Source source, int threads, int rows, int columns, bool is_keyed>
struct RoundingStager {
  static constexpr int steps = rows * columns / 4 / threads;
  float held[steps][4];

  template <typename Operand, typename Exists>
  static QUENCH_INLINE void rehearse(Operand, Exists) {}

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
          tile + Products::template offset<rows, columns>(is_keyed ? row_of_key(row) : row, piece),
          four[0], four[1], four[2], four[3]);
    });
  }
};

/// Also turns a tile of v, in squares of four, so that keys lie side by side in the order that
/// threads hold their weights. Column 4 g + i of each 32 becomes row 8 i + g, which spares the
/// banks.
template <typename Products, int threads, int rows, int columns>
struct TurningStager {
  static constexpr int steps = rows * columns / 16 / threads;
  float held[steps][4][4];

  template <typename Operand, typename Exists>
  static QUENCH_INLINE void rehearse(Operand, Exists) {}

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
        store_as_tf32(tile + Products::template offset<columns, rows>(row, keys), held[step][0][i],
                      held[step][1][i], held[step][2][i], held[step][3][i]);
      }
    });
  }
};
