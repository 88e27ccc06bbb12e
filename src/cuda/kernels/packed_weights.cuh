#pragma once

// Weights of 4 or 8 bits, from global memory to the registers of an MMA.
//
// The weights are the *left* operand, whose fragments mma.sync and wgmma lay out alike, so a few
// rows of activations waste little of the tensor cores. A *tile* is 16 columns, and a *chunk* is 64
// of its K: four fragments. Thread 4 g + q of a warp has columns 2 g and 2 g + 1, and word j of its
// 16 bytes has k = 16 j + 2 q + {0, 8, 1, 9}. With 4 bits the two columns share those bytes, and
// with 8 the second follows 512 bytes later. So one mask gives a register of a fragment.

#include "half_pairs.cuh"
#include "packed_problem.cuh"
#include "prelude.cuh"

inline constexpr int packed_tile = 16;
inline constexpr int packed_chunk = 64;

/// One step's chunks of one tile in shared memory: the codes, the scales and the zeros.
template <typename P>
struct PackedStage {
  using index_t = typename P::index_t;
  static constexpr int depth = P::step_chunks * packed_chunk;
  static constexpr int blocks = depth > P::block_size ? depth / P::block_size : 1;
  static constexpr int chunk_bytes = packed_tile * packed_chunk * P::bits / 8;
  static constexpr int scales_offset = P::step_chunks * chunk_bytes;
  static constexpr int zeros_offset =
      scales_offset + blocks * packed_tile * sizeof(typename P::Element);
  static constexpr int bytes =
      zeros_offset + (P::common_zero < 0 ? blocks * packed_tile * sizeof(typename P::Zero) : 0);

  /// In a whole warp.
  static QUENCH_INLINE void load(const P& problem, unsigned to, index_t tile, unsigned step) {
    constexpr int all_blocks = (P::padded_k + P::block_size - 1) / P::block_size;
    const index_t block = tile * all_blocks + step * depth / P::block_size;
    copy<scales_offset>(to,
                        problem.codes() + (tile * (P::padded_k / depth) + step) * scales_offset);
    copy<zeros_offset - scales_offset>(to + scales_offset, problem.scales() + block * packed_tile);
    if constexpr (P::common_zero < 0) {
      copy<bytes - zeros_offset>(to + zeros_offset, problem.zeros() + block * packed_tile);
    }
  }

  template <int count>
  static QUENCH_INLINE void copy(unsigned to, const void* from) {
#pragma unroll
    for (int first = 0; first < count; first += 512) {
      const unsigned offset = first + threadIdx.x % 32 * 16;
      if (count % 512 == 0 || offset < count) {
        cp_async(to + offset, static_cast<const char*>(from) + offset);
      }
    }
  }
};

/// A thread's part of one chunk, in registers.
template <typename P, bool applies_gains>
class PackedChunk {
  using Element = typename P::Element;
  using Pair = Vector<Element, 2>;
  using ZeroPair = Vector<typename P::Zero, 2>;
  using Stage = PackedStage<P>;
  static constexpr int blocks = packed_chunk > P::block_size ? packed_chunk / P::block_size : 1;
  static constexpr unsigned code_mask = (1U << P::bits) - 1;
  static constexpr bool has_whole_zeros = is_byte<typename P::Zero>;

 public:
  /// `stage` is the address of a Stage, and `gains` that of its step's.
  QUENCH_INLINE void read(unsigned stage, int chunk, unsigned gains = 0) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int plane = 0; plane < P::bits / 4; ++plane) {
      words_[plane] = *shared_pointer<Vector<unsigned, 4>>(stage + chunk * Stage::chunk_bytes +
                                                           plane * 512 + lane * 16);
    }
#pragma unroll
    for (int i = 0; i < blocks; ++i) {
      const unsigned pair = (chunk * packed_chunk / P::block_size + i) * 8 + lane / 4;
      scales_[i] = *shared_pointer<Pair>(stage + Stage::scales_offset + pair * sizeof(Pair));
      if constexpr (P::common_zero < 0) {
        zeros_[i] =
            *shared_pointer<ZeroPair>(stage + Stage::zeros_offset + pair * sizeof(ZeroPair));
      } else {
        zeros_[i] = {{P::common_zero, P::common_zero}};
      }
    }
    gains_ = gains + (chunk * packed_chunk + lane % 4 * 2) * sizeof(Element);
  }

  /// Fragment j in floats. Pair i is in column i % 2, at k = 2 q + i / 2 * 8.
  QUENCH_INLINE void expand(int j, float (&pairs)[4][2]) const {
    const int block = j * blocks / 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = i / 2 % 2;
      // A code in a float's fraction, at the bit that is worth 1, adds itself to a power of two.
      const int bit = first_bit(i / 2);
      const float power = 1 << (23 - bit);
      const float raised = bit_cast<float>(
          mask_and_set(word(j, column) >> i % 2 * 16, code_mask << bit, bit_cast<unsigned>(power)));
      const float zero = zeros_[block].at[column];
      float weight = has_whole_zeros ? raised - (power + zero) : raised - power - zero;
      weight *= widen(scales_[block].at[column]);
      if constexpr (applies_gains) weight *= widen(gain(j, i / 4).at[i % 2]);
      pairs[i / 2][i % 2] = weight;
    }
  }

  /// The same as the four registers of an MMA's left operand in half.
  QUENCH_INLINE void expand(int j, unsigned (&fragment)[4]) const {
    if constexpr (has_whole_zeros && (is_same<Element, f16> || P::bits == 4)) {
      expand_in_half(j, fragment);
    } else {
      float pairs[4][2];
      expand(j, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = pack_pair<Element>(pairs[i][0], pairs[i][1]);
    }
  }

 private:
  QUENCH_INLINE unsigned word(int j, int column) const {
    return words_[P::bits == 8 ? column : 0].at[j];
  }
  /// Of pair i, in each half of its word.
  static QUENCH_INLINE int first_bit(int i) { return P::bits == 8 ? i / 2 * 8 : 4 * i; }
  QUENCH_INLINE Pair gain(int j, int half) const {
    return *shared_pointer<Pair>(gains_ + (16 * j + 8 * half) * sizeof(Element));
  }

  /// The same trick in halves, where taking away the zero is exact too. An f16 has room for the
  /// second column's 4 bits where they lie, as 16 times the code, which saves a shift.
  QUENCH_INLINE void expand_in_half(int j, unsigned (&fragment)[4]) const {
    constexpr bool is_f16 = is_same<Element, f16>;
    constexpr unsigned power = is_f16 ? 0x6400 : 0x4300;  // 1024 and 128.
    constexpr unsigned one = is_f16 ? 0x3C00 : 0x3F80;
    constexpr int second_bit = is_f16 && P::bits == 4 ? 4 : 0;
    constexpr unsigned second_exponent = second_bit << 10;
    const int block = j * blocks / 4;
    const unsigned offsets =
        (0x8000 + power + zeros_[block].at[0]) |
        (0x8000 + power - second_exponent + (zeros_[block].at[1] << second_bit)) << 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_second = i % 2 == 1;
      const int bit = is_second ? second_bit : 0;
      const unsigned raised = mask_and_set(word(j, i % 2) >> (first_bit(i) - bit),
                                           (code_mask << bit) * 0x10001, power * 0x10001);
      const unsigned codes =
          fma_pairs<Element>(raised, (one - (is_second ? second_exponent : 0)) * 0x10001,
                             repeat_half(offsets, is_second));
      fragment[i] =
          fma_pairs<Element>(codes, repeat_half(bit_cast<unsigned>(scales_[block]), is_second), 0);
      if constexpr (applies_gains) {
        fragment[i] = fma_pairs<Element>(fragment[i], bit_cast<unsigned>(gain(j, i / 2)), 0);
      }
    }
  }

  Vector<unsigned, 4> words_[P::bits / 4];
  Pair scales_[blocks];
  ZeroPair zeros_[blocks];
  unsigned gains_;
};
