#pragma once

// Attention for few queries on tensor cores, at the speed of reading a KV cache of halves. Each
// warp streams its own tiles of 16 keys through shared memory, so warps meet only to merge their
// results.

#include "attention_merge.cuh"

/// Up to 8 rows share the keys. With g for lane / 4 and q for lane % 4, a thread has the scores of
/// row g. The values are multiplied transposed, so it has the outputs of rows 2 q and 2 q + 1.
template <typename Problem>
struct StreamAttention {
  static_assert(StreamAttentionProblem<Problem>);
  using I = typename Problem::index_t;
  using Element = typename Problem::Element;
  using Block = DecodeBlock<Problem>;
  using Chunk = Vector<unsigned, 4>;
  static constexpr int stages = Problem::stages;
  static constexpr int warps = Problem::row_warps;
  static constexpr int tile_keys = 16;
  static constexpr int key_steps = (Problem::key_columns + 31) / 32;
  static constexpr int value_steps = Problem::block_columns / 16;

  /// Of the four keys of a tile that this thread moves.
  static QUENCH_INLINE int own_key(int i) { return 4 * i + threadIdx.x % 32 / 8; }

  /// 16 keys of k or v. Each takes whole lines of 128 bytes, whose chunks of 16 are swizzled.
  template <int columns>
  struct Tile {
    static constexpr int lines = (columns + 63) / 64;
    static constexpr int bytes = tile_keys * lines * 128;
    unsigned start;

    /// No bank conflicts, for one chunk of eight keys or four chunks of two.
    QUENCH_INLINE unsigned at(int key, int chunk) const {
      return start + key * lines * 128 + (chunk ^ (key % 2 * 4 + key / 2 % 4)) * 16;
    }

    /// Calls `visit(i, column, address)` for this thread's chunks of own_key(i).
    template <typename Visit>
    QUENCH_INLINE void for_own_chunks(Visit visit) const {
#pragma unroll
      for (int i = 0; i < 4 * lines; ++i) {
        const int chunk = i % lines * 8 + threadIdx.x % 8;
        visit(i / lines, chunk * 8, at(own_key(i / lines), chunk));
      }
    }
  };
  using Keys = Tile<Problem::key_columns>;
  using Values = Tile<Problem::value_columns>;

  const Problem& problem;
  Block block = {problem};
  int warp = threadIdx.x / 32;
  int g = threadIdx.x % 32 / 4;
  int q = threadIdx.x % 4;
  typename Block::Row first = block.row_at(block.first_row);
  // Threads past the last row repeat it.
  typename Block::Row own = block.row_at(block.first_row + lesser(g, Block::block_rows - 1));

  Chunk query[key_steps] = {};
  float row_max = no_score;
  float row_sum = 0;  ///< Of this thread's keys.
  float output[value_steps][4] = {};

  QUENCH_INLINE I first_key(int tile) const {
    return ((I(tile) * Block::kv_splits + block.split) * warps + warp) * tile_keys;
  }

  QUENCH_INLINE Keys keys_of(int tile) const {
    const int stage = warp * stages + unsigned(tile) % stages;
    return {shared_address(shared_memory()) + stage * (Keys::bytes + Values::bytes)};
  }
  QUENCH_INLINE Values values_of(int tile) const { return {keys_of(tile).start + Keys::bytes}; }

  QUENCH_INLINE bool is_settled(int tile) const {
    return lesser<I>(first_key(tile) + tile_keys, problem.keys()) <= problem.settled_keys();
  }

  QUENCH_INLINE void load_tile(int tile) const {
    const I start = first_key(tile);
    if (start < problem.keys()) {
      bool keeps_k[4];
      bool keeps_v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const I key = start + own_key(i);
        keeps_k[i] = problem.keeps_k(first.batch, key, key < problem.keys());
        keeps_v[i] = problem.keeps_v(first.batch, key, key < problem.keys());
      }
      keys_of(tile).for_own_chunks([&](int i, int column, unsigned to) {
        bool inside = keeps_k[i];
        const Element* from = problem.k_address(first.batch, start + own_key(i), column, inside);
        cp_async(to, from, inside);
      });
      values_of(tile).for_own_chunks([&](int i, int column, unsigned to) {
        bool inside = keeps_v[i];
        const Element* from = problem.v_address(first.batch, start + own_key(i), column, inside);
        cp_async(to, from, inside);
      });
    }
    cp_async_commit();
  }

  QUENCH_INLINE void prefetch_tile(int tile) const {
    const auto key = [&](int i) { return first_key(tile) + own_key(i); };
    keys_of(tile).for_own_chunks([&](int i, int column, unsigned) {
      problem.prefetch_k(first.batch, key(i), column, key(i) < problem.keys());
    });
    values_of(tile).for_own_chunks([&](int i, int column, unsigned) {
      problem.prefetch_v(first.batch, key(i), column, key(i) < problem.keys());
    });
  }

  /// Writes a tile of k or v to the output that is its copy.
  template <int columns, typename Address>
  QUENCH_INLINE void copy_tile(Tile<columns> tile, I start, Address address) const {
    tile.for_own_chunks([&](int i, int column, unsigned from) {
      bool inside = (start + own_key(i) < problem.keys()) & (first.query == 0);
      Element* to = address(first.batch, start + own_key(i), column, inside);
      const Chunk chunk = *shared_pointer<Chunk>(from);
      write_global(to, chunk, inside);
    });
  }

  QUENCH_INLINE void load_query() {
    float columns[key_steps][8];
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      problem.q(own.batch, own.query, (4 * step + q) * 8, columns[step]);
    }
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      query[step] = bit_cast<Chunk>(pack<Element, 8>(columns[step]));
    }
  }

  /// A dot product may take its terms in any order, so each thread gives adjacent ones.
  QUENCH_INLINE void multiply_keys(float (&dots)[2][4], Keys keys) const {
#pragma unroll
    for (int i = 0; i < 2 * key_steps; ++i) {
      const unsigned(&a)[4] = query[i / 2].at;
      const Chunk b = *shared_pointer<Chunk>(keys.at(i % 2 * 8 + g, i / 2 * 4 + q));
      mma_sync<Element>(dots[i % 2], {a[0], 0, a[1], 0}, b.at[0], b.at[1]);
      mma_sync<Element>(dots[i % 2], {a[2], 0, a[3], 0}, b.at[2], b.at[3]);
    }
  }

  /// Turns the scores into weights, and brings what came before to their scale.
  QUENCH_INLINE void update_softmax(float (&scores)[4]) {
    float next = row_max;
#pragma unroll
    for (const float score : scores) next = max_or_nan(next, score);
    next = warp_reduce<scalar::Max, 4>(next);
    const float factor = weight_of(row_max, next);
    row_max = next;
    row_sum *= factor;
#pragma unroll
    for (float& score : scores) {
      score = weight_of(score, next);
      row_sum += score;
    }
    const float factors[2] = {shuffle(factor, 8 * q), shuffle(factor, 8 * q + 4)};
#pragma unroll
    for (int i = 0; i < 4 * value_steps; ++i) output[i / 4][i % 4] *= factors[i % 2];
  }

  QUENCH_INLINE void multiply_values(const float (&weights)[4], Values values) {
    const unsigned low = pack_pair<Element>(weights[0], weights[1]);
    const unsigned high = pack_pair<Element>(weights[2], weights[3]);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < value_steps; ++step) {
      unsigned columns[4];
      ldmatrix<true>(columns, values.at(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      mma_sync<Element>(output[step], columns, low, high);
    }
  }

  QUENCH_INLINE void process_tile(int tile) {
    const auto key_at = [&](int i) { return first_key(tile) + i / 2 * 8 + 2 * q + i % 2; };
    float scales[4][1];
    float biases[4][1];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const I key = lesser<I>(key_at(i), problem.keys() - 1);
      problem.scale(own.batch, own.query, key, scales[i]);
      problem.bias(own.batch, own.query, key, biases[i]);
    }
    cp_async_wait<stages - 1>();
    __syncwarp();
    if constexpr (Problem::copies_k) {
      copy_tile(keys_of(tile), first_key(tile),
                [&](auto&&... at) { return problem.k_copy(at...); });
    }
    if constexpr (Problem::copies_v) {
      copy_tile(values_of(tile), first_key(tile),
                [&](auto&&... at) { return problem.v_copy(at...); });
    }

    float dots[2][4] = {};
    multiply_keys(dots, keys_of(tile));
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = key_at(i) < problem.keys()
                      ? score_of(dots[i / 2][i % 2], scales[i][0], biases[i][0])
                      : -infinity();
    }
    update_softmax(scores);
    multiply_values(scores, values_of(tile));
  }

  QUENCH_INLINE void write_partials() const {
    const float sum = warp_reduce<scalar::Sum, 4>(row_sum);
    if (g < Block::block_rows && q == 0) {
      block.partial(g, warp).row_max = row_max;
      block.partial(g, warp).row_sum = sum;
    }
#pragma unroll
    for (int i = 0; i < 4 * value_steps; ++i) {
      const int row = 2 * q + i % 2;
      if (row < Block::block_rows) {
        block.partial(row, warp).values[i / 2 * 8 + g] = output[i / 4][i % 4];
      }
    }
  }

  QUENCH_INLINE void run() {
    if (!block.exists()) return wait_for_inputs();
    block.start();
    int early = 0;
#pragma unroll 1
    for (; early < stages && is_settled(early); early = opaque(early + 1)) load_tile(early);
#pragma unroll 1
    for (int tile = early; tile < stages && first_key(tile) < problem.keys(); ++tile) {
      prefetch_tile(tile);
    }
    block.wait();
#pragma unroll 1
    for (int tile = early; tile < stages; tile = opaque(tile + 1)) load_tile(tile);
    load_query();

#pragma unroll 1
    for (int tile = 0; first_key(tile) < problem.keys(); tile = opaque(tile + 1)) {
      process_tile(tile);
      __syncwarp();
      load_tile(tile + stages);
    }
    __syncthreads();  // The partial results take the place of the tiles.
    write_partials();
    block.merge();
  }
};
