#pragma once

// Stands in for src/cuda/kernels/tensor_core.cuh. A copy spoils its destination when it starts and
// lands only when it is waited for, so that using it early or reusing its destination shows.

#include "hardware.cuh"

struct tf32 {};

inline unsigned shared_address(const void* shared) {
  return static_cast<unsigned>(static_cast<const char*>(shared) - shared_memory());
}

namespace shim {

/// For the stand-ins of TMA, wgmma and mbarriers, whose accesses are not a thread's own.
template <typename T>
T* shared_at(unsigned address) {
  if (address % alignof(T) != 0) fault("a misaligned address in shared memory");
  return reinterpret_cast<T*>(::shared_memory() + address);
}

}  // namespace shim

template <typename T>
T* shared_pointer(unsigned address) {
  shim::note_generic_access(address);
  return shim::shared_at<T>(address);
}

namespace shim {

/// One thread's asynchronous work, in groups, oldest first.
template <typename Work>
class GroupQueue {
 public:
  void push(const Work& work) {
    if (end_ - first_ == capacity) fault("too much asynchronous work in flight");
    entries_[end_++ % capacity] = {work, committed_};
  }
  void commit() { ++committed_; }
  void run_all_but(unsigned groups) {
    while (first_ != end_ && committed_ - entries_[first_ % capacity].group > groups) {
      entries_[first_++ % capacity].work.run();
    }
  }

 private:
  struct Entry {
    Work work;
    unsigned group;
  };
  static constexpr unsigned capacity = 1024;
  Entry entries_[capacity];
  unsigned first_;
  unsigned end_;
  unsigned committed_;
};

template <typename Work>
GroupQueue<Work>& queue_of_thread() {
  static GroupQueue<Work> queues[8 * 640];
  return queues[thread_in_cluster()];
}

struct Copy {
  void* to;
  size_t size;
  char bytes[16];
  void run() const { std::memcpy(to, bytes, size); }
};

/// Of two rows of 32 bytes.
template <typename Type>
constexpr auto dot_product = is_same<Type, tf32>            ? dot_of_tf32
                             : is_same<Type, bf16>          ? dot_of_bf16
                             : is_same<Type, e4m3>          ? dot_of_e4m3
                             : is_same<Type, signed char>   ? dot_of_s8_s8
                             : is_same<Type, unsigned char> ? dot_of_u8_s8
                                                            : dot_of_f16;

}  // namespace shim

template <int bytes = 16, bool reused = false>
void cp_async(unsigned to, const void* from, bool inside = true) {
  if (inside && reinterpret_cast<size_t>(from) % bytes != 0) shim::fault("a misaligned copy");
  shim::Copy copy = {shared_pointer<Vector<char, bytes>>(to), bytes, {}};
  if (inside) std::memcpy(copy.bytes, from, bytes);
  std::memset(copy.to, 0xFF, bytes);
  shim::queue_of_thread<shim::Copy>().push(copy);
}

inline void cp_async_commit() { shim::queue_of_thread<shim::Copy>().commit(); }

template <int pending>
void cp_async_wait() {
  shim::queue_of_thread<shim::Copy>().run_all_but(pending);
}

template <bool transposed = false>
void ldmatrix(unsigned (&words)[4], unsigned row, shim::Site site = shim::Site::current()) {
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
void mma_sync(AccumulatorOf<Type> (&accumulators)[4], const unsigned (&a)[4], unsigned b0,
              unsigned b1, shim::Site site = shim::Site::current()) {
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
    accumulators[i] += static_cast<AccumulatorOf<Type>>(shim::dot_product<Type>(left, right));
  }
}
