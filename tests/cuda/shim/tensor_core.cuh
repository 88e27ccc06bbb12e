#pragma once

// Stands in for src/cuda/kernels/tensor_core.cuh. A copy spoils its destination when it starts
// and lands only when it is waited for, so that using it early or reusing its place shows.

#include "hardware.cuh"

struct tf32 {};

inline unsigned shared_address(const void* shared) {
  return static_cast<unsigned>(static_cast<const char*>(shared) - shared_memory());
}

template <typename T>
T* shared_pointer(unsigned address) {
  if (address % alignof(T) != 0) shim::fault("a misaligned address in shared memory");
  return reinterpret_cast<T*>(shared_memory() + address);
}

namespace shim {

/// One thread's copies in flight, oldest first. One of no bytes closes a group.
struct CopyQueue {
  struct Copy {
    char* to;
    size_t size;
    char bytes[16];
  };
  static constexpr unsigned capacity = 512;
  Copy copies[capacity];
  unsigned first;
  unsigned end;
  int groups;

  Copy& push(char* to, size_t size) {
    if (end - first == capacity) fault("too many copies in flight");
    return copies[end++ % capacity] = {to, size, {}};
  }
};

inline CopyQueue& copy_queue() {
  static CopyQueue queues[8 * 512];
  return queues[thread_in_cluster()];
}

/// Element `i` of a row of an operand, as tensor cores read it.
template <typename Type>
float operand_element(const void* row, int i) {
  if constexpr (is_same<Type, tf32>) {
    return bit_cast<float>(static_cast<const unsigned*>(row)[i] & ~0x1FFFU);
  } else if constexpr (is_same<Type, bf16>) {
    return bit_cast<float>(unsigned{static_cast<const unsigned short*>(row)[i]} << 16);
  } else {
    return widen(f16{static_cast<const unsigned short*>(row)[i]});
  }
}

/// Of two rows of 32 bytes.
template <typename Type>
float dot_product(const void* a, const void* b) {
  float sum = 0;
  for (int i = 0; i < (is_same<Type, tf32> ? 8 : 16); ++i) {
    sum += operand_element<Type>(a, i) * operand_element<Type>(b, i);
  }
  return sum;
}

}  // namespace shim

template <int bytes = 16, bool reused = false>
void copy_async(unsigned to, const void* from, bool inside = true) {
  if (inside && reinterpret_cast<size_t>(from) % bytes != 0) shim::fault("a misaligned copy");
  auto* place = reinterpret_cast<char*>(shared_pointer<Vector<char, bytes>>(to));
  auto& copy = shim::copy_queue().push(place, bytes);
  if (inside) std::memcpy(copy.bytes, from, bytes);
  std::memset(place, 0xFF, bytes);
}

inline void commit_copies() {
  shim::copy_queue().push(nullptr, 0);
  ++shim::copy_queue().groups;
}

template <int pending>
void wait_for_copies() {
  shim::CopyQueue& queue = shim::copy_queue();
  while (queue.groups > pending) {
    const auto& copy = queue.copies[queue.first++ % queue.capacity];
    if (copy.size == 0) {
      --queue.groups;
    } else {
      std::memcpy(copy.to, copy.bytes, copy.size);
    }
  }
}

template <bool transposed = false>
void load_matrices(unsigned (&words)[4], unsigned row, shim::Site site = shim::Site::current()) {
  const auto* rows = shim::exchange(*shared_pointer<Vector<unsigned short, 8>>(row), 32, site);
  const unsigned g = threadIdx.x % 32 / 4;
  const unsigned q = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const auto* matrix = rows + 8 * i;
    const auto half = [&](unsigned h) -> unsigned {
      return transposed ? matrix[2 * q + h].at[g] : matrix[g].at[2 * q + h];
    };
    words[i] = half(0) | half(1) << 16;
  }
}

inline unsigned round_to_tf32(float x) {
  return x != x ? 0x7FFFE000U : (bit_cast<unsigned>(x) + 0x1000U) & ~0x1FFFU;
}

template <typename Type>
void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                        shim::Site site = shim::Site::current()) {
  struct Fragments {
    unsigned a[4];
    unsigned b[2];
  };
  const Fragments* lanes = shim::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, 32, site);
  const unsigned g = threadIdx.x % 32 / 4;
  const unsigned q = threadIdx.x % 4;
  for (unsigned i = 0; i < 4; ++i) {
    unsigned left[8];
    unsigned right[8];
    for (unsigned word = 0; word < 8; ++word) {
      left[word] = lanes[4 * g + word % 4].a[word / 4 * 2 + i / 2];
      right[word] = lanes[4 * (2 * q + i % 2) + word % 4].b[word / 4];
    }
    sums[i] += shim::dot_product<Type>(left, right);
  }
}
