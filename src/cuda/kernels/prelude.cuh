#pragma once

// What every generated kernel includes.

#include "hardware.cuh"
#include "scalar.cuh"
#include "storage.cuh"

// Global memory. An address is aligned as its Vector is; where `inside` is false it may be invalid.

template <int N, bool constant = false, typename T>
QUENCH_INLINE Vector<T, N> load(const T* address, bool inside = true) {
  if constexpr (sizeof(T) * N > 16) {
    const Vector<Vector<T, N / 2>, 2> halves = {
        {load<N / 2, constant>(address, inside), load<N / 2, constant>(address + N / 2, inside)}};
    return bit_cast<Vector<T, N>>(halves);
  } else if constexpr (constant) {
    return read_constant<Vector<T, N>>(address, inside);
  } else {
    return read_global<Vector<T, N>>(address, inside);
  }
}

template <typename T, int N>
QUENCH_INLINE void store(T* address, const Vector<T, N>& values, bool inside = true) {
  if constexpr (sizeof(T) * N > 16) {
    const auto halves = bit_cast<Vector<Vector<T, N / 2>, 2>>(values);
    store(address, halves.at[0], inside);
    store(address + N / 2, halves.at[1], inside);
  } else {
    write_global(address, values, inside);
  }
}

/// Converts values to the storage type T.
template <typename T, int N>
QUENCH_INLINE Vector<T, N> pack(const Wide<T> (&values)[N]) {
  if constexpr (is_half<T> && N > 1) {
    Vector<unsigned, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else if constexpr (is_same<T, e4m3> && N > 1) {
    Vector<unsigned short, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack_e4m3_pair(values[2 * i], values[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else {
    Vector<T, N> packed;
#pragma unroll
    for (int i = 0; i < N; ++i) packed.at[i] = narrow<T>(values[i]);
    return packed;
  }
}

/// Combines a value into memory, atomically.
template <typename Combine, typename T>
QUENCH_INLINE void merge(T* address, Wide<T> value, bool inside) {
  if (!inside) return;
  if constexpr (is_same<Combine, scalar::Sum> && is_same<T, float>) {
    atomic_add(address, value);
  } else {
    atomic_update(address, [=](T old) { return narrow<T>(Combine::apply(widen(old), value)); });
  }
}

// Warps. All 32 threads take part.

template <typename T, typename Move>
QUENCH_INLINE T move_by_words(T value, Move move) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(move(static_cast<unsigned>(value)));
  } else {
    auto words = bit_cast<Vector<unsigned, sizeof(T) / 4>>(value);
#pragma unroll
    for (unsigned& word : words.at) word = move(word);
    return bit_cast<T>(words);
  }
}

template <typename T>
QUENCH_INLINE T shuffle(T value, int lane) {
  return move_by_words(value, [=](unsigned word) { return shuffle_word(word, lane); });
}
template <typename T>
QUENCH_INLINE T shuffle_xor(T value, int mask) {
  return move_by_words(value, [=](unsigned word) { return shuffle_word_xor(word, mask); });
}

/// Combines the values of `count` lanes that are `stride` apart. Each of them gets the result.
template <typename Combine, int count, int stride = 1, typename T>
QUENCH_INLINE T warp_reduce(T value) {
#pragma unroll
  for (int step = 1; step < count; step *= 2) {
    value = Combine::apply(value, shuffle_xor(value, step * stride));
  }
  return value;
}

// Index arithmetic. Divisors are positive, or 0 in a kernel that has no work.

template <typename I>
QUENCH_INLINE I lesser(I a, I b) {
  return a < b ? a : b;
}
template <typename I>
QUENCH_INLINE I greater(I a, I b) {
  return a > b ? a : b;
}
template <typename I>
QUENCH_INLINE I ceil_div(I a, I b) {
  return (a + b - 1) / b;
}
/// For a dividend that is not negative.
template <typename I>
QUENCH_INLINE I quotient(I a, I b) {
  return static_cast<I>(static_cast<Unsigned<I>>(a) / static_cast<Unsigned<I>>(greater<I>(b, 1)));
}
/// Takes the innermost coordinate, whose extent is `base`, off a flat index.
template <typename I>
QUENCH_INLINE I peel_coordinate(I& index, I base) {
  const I number = index;
  index = quotient(number, base);
  return number - index * base;
}
template <typename I>
QUENCH_INLINE I floor_quotient(I a, I b) {
  const I sign = a >> (8 * sizeof(I) - 1);
  return quotient<I>(a ^ sign, b) ^ sign;
}
/// A position that was read from a tensor, forced into [0, extent).
template <typename I, typename Position>
QUENCH_INLINE I clamp_position(Position position, I extent) {
  using Wider = decltype(position + extent);
  return static_cast<I>(greater<Wider>(lesser<Wider>(position, extent - 1), 0));
}

/// As Hints in codegen/kernel.h.
struct Hints {
  const char* later_weights;
  int bytes;
  int block_share;
  int backwards;
};

QUENCH_INLINE void prefetch_later_weights(const Hints& hints) {
  const long long first = static_cast<long long>(blockIdx.x) * hints.block_share;
  if (blockIdx.y > 0 || first >= hints.bytes) return;
  const int bytes = lesser<int>(hints.block_share, hints.bytes - first);
  // The GPUs that start kernels early are those with bulk prefetches.
  if constexpr (launches_early) {
    if (threadIdx.x == 0) prefetch_range(hints.later_weights + first, bytes);
  } else {
    constexpr int fetched_bytes = 64;
#pragma unroll 1
    for (int at = threadIdx.x * fetched_bytes; at < bytes; at += blockDim.x * fetched_bytes) {
      prefetch(hints.later_weights + first + at, true);
    }
  }
}
