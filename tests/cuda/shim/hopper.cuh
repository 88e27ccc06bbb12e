#pragma once

// Stands in for src/cuda/kernels/hopper.cuh. A copy lands as soon as it starts, and wgmma reads
// only when it is waited for, so that a stage which is refilled too early shows.

#include "tensor_core.cuh"

inline bool elect_one() { return threadIdx.x % 32 == 0; }
inline void fence_async_proxy() { shim::note_proxy_fence(); }
template <int count>
void setmaxnreg_dec() {}
template <int count>
void setmaxnreg_inc() {}

namespace shim {

struct Barrier {
  int arrivals : 15;
  int missing : 15;
  int parity : 2;
  int bytes;
};

inline void count_on_barrier(unsigned address, int arrivals, int bytes, int rank = cluster_rank()) {
  Barrier& barrier = *map_shared_rank(shared_at<Barrier>(address), rank);
  if (barrier.missing < arrivals) fault("too many arrivals at a barrier");
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  if (barrier.missing != 0 || barrier.bytes != 0) return;
  barrier.missing = barrier.arrivals;
  barrier.parity ^= 1;
}

inline unsigned swizzled(unsigned address, unsigned row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

}  // namespace shim

inline void mbarrier_init(unsigned barrier, int arrivals) {
  *shim::shared_at<shim::Barrier>(barrier) = {arrivals, arrivals, 0, 0};
}
inline void mbarrier_arrive(unsigned barrier, int count = 1) {
  shim::count_on_barrier(barrier, count, 0);
}
inline void mbarrier_arrive_expect_tx(unsigned barrier, int bytes) {
  shim::count_on_barrier(barrier, 1, bytes);
}
inline void mbarrier_wait(unsigned barrier, int parity) {
  while (shim::shared_at<shim::Barrier>(barrier)->parity == parity) shim::yield();
}

inline void mbarrier_arrive_in_block(unsigned barrier, int rank) {
  shim::count_on_barrier(barrier, 1, 0, rank);
}
inline void fence_mbarrier_init() {}
inline void cluster_arrive() {}
inline void cluster_wait(shim::Site site = shim::Site::current()) { shim::sync_cluster(site); }
inline void copy_to_peer_block(int rank, unsigned to, unsigned from, int bytes, unsigned barrier) {
  if ((to | from | bytes) % 16 != 0) shim::fault("a misaligned copy");
  std::memcpy(map_shared_rank(shim::shared_at<char>(to), rank), shim::shared_at<char>(from), bytes);
  shim::count_on_barrier(barrier, 0, -bytes, rank);
}
inline void store_in_peer_block(int rank, unsigned to, const float (&values)[4], unsigned barrier) {
  *map_shared_rank(shim::shared_at<Vector<float, 4>>(to), rank) =
      bit_cast<Vector<float, 4>>(values);
  shim::count_on_barrier(barrier, 0, -16, rank);
}

using TensorMap = shim::TensorMap;
using MatrixDescriptor = unsigned long long;

template <int rank>
struct TmaBox {
  const TensorMap* map;
  int corner[rank];
};

inline void prefetch_tensor_map(const TensorMap*) {}
template <int rank>
void tma_prefetch(const TmaBox<rank>&) {}

template <int rank>
void tma_load(unsigned to, const TmaBox<rank>& box, unsigned barrier,
              int block = shim::cluster_rank()) {
  const TensorMap& map = *box.map;
  if (to % 128 != 0 || map.rank != rank) shim::fault("a bad copy of a box");
  int counts[rank];
  int elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    counts[axis] = (map.axes[axis].box + map.axes[axis].step - 1) / map.axes[axis].step;
    elements *= counts[axis];
  }
  for (int i = 0; i < elements; ++i) {
    unsigned long long offset = 0;  // It may wrap around.
    bool inside = true;
    for (int axis = 0, rest = i; axis < rank; rest /= counts[axis++]) {
      const int at = box.corner[axis] + rest % counts[axis] * map.axes[axis].step;
      inside = inside && at >= 0 && at < map.axes[axis].size;
      offset += static_cast<unsigned long long>(at) * map.axes[axis].stride;
    }
    unsigned bits = 0;
    const auto* element = reinterpret_cast<const char*>(map.first + offset * map.element_bytes);
    if (inside) std::memcpy(&bits, element, map.element_bytes);
    if (map.rounds_to_tf32) bits = round_to_tf32(bit_cast<float>(bits));
    const unsigned address =
        shim::swizzled(to + i * map.element_bytes, counts[0] * map.element_bytes);
    if (address % 16 == 0) shim::check_async_write(block, address);
    std::memcpy(map_shared_rank(shim::shared_at<char>(address), block), &bits, map.element_bytes);
  }
  shim::count_on_barrier(barrier, 0, -elements * map.element_bytes, block);
}

template <int rank>
void tma_multicast(unsigned to, const TmaBox<rank>& box, unsigned barrier) {
  for (int block = 0; block < 2; ++block) tma_load(to, box, barrier, block);
}

namespace shim {

inline Vector<unsigned, 8> described_row(unsigned long long descriptor, unsigned row) {
  const unsigned row_bytes = 256U >> (descriptor >> 62);
  const unsigned group_bytes = (descriptor >> 32 & 0x3FFF) * 16;
  const unsigned address = (descriptor & 0x3FFF) * 16 + row / 8 * group_bytes + row % 8 * row_bytes;
  using Half = Vector<unsigned, 4>;
  return bit_cast<Vector<unsigned, 8>>(
      Vector<Half, 2>{{*shared_at<Half>(swizzled(address, row_bytes)),
                       *shared_at<Half>(swizzled(address + 16, row_bytes))}});
}

/// Column `n` of an operand of 16 rows whose columns are adjacent in memory.
inline Vector<unsigned, 8> described_column(unsigned long long descriptor, unsigned n) {
  const unsigned row_bytes = 256U >> (descriptor >> 62);
  const unsigned panel = (descriptor & 0x3FFF) + 2 * n / row_bytes * (descriptor >> 16 & 0x3FFF);
  Vector<unsigned short, 16> column;
  for (unsigned k = 0; k < 16; ++k) {
    const unsigned group = panel + k / 8 * (descriptor >> 32 & 0x3FFF);
    column.at[k] = *shared_at<unsigned short>(
        swizzled(16 * group + k % 8 * row_bytes + 2 * n % row_bytes, row_bytes));
  }
  return bit_cast<Vector<unsigned, 8>>(column);
}

using TwoRows = Vector<Vector<unsigned, 8>, 2>;

/// This thread's rows of a left operand that the warpgroup holds in registers.
inline TwoRows rows_from_registers(const unsigned (&left)[4]) {
  const auto* lanes =
      exchange(bit_cast<Vector<unsigned, 4>>(left), 128) + threadIdx.x % 128 / 4 * 4;
  TwoRows rows;
  for (unsigned i = 0; i < 16; ++i)
    rows.at[i / 8].at[i % 8] = lanes[i % 4].at[i % 8 / 4 * 2 + i / 8];
  return rows;
}

/// One thread's part of a wgmma.
struct Wgmma {
  void* accumulators;
  bool are_integers;
  unsigned count;
  unsigned long long left;  ///< 0 if it came in registers, as `held`.
  unsigned long long right;
  bool accumulates;
  float (*dot)(const void*, const void*);
  bool transposed = false;
  TwoRows held = {};

  void run() const {
    const unsigned row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const TwoRows rows =
        left == 0 ? held : TwoRows{{described_row(left, row), described_row(left, row + 8)}};
    if (!accumulates) std::memset(accumulators, 0, 4 * count);
    for (unsigned i = 0; i < count / 2; ++i) {
      const unsigned n = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const auto column = transposed ? described_column(right, n) : described_row(right, n);
      for (unsigned half = 0; half < 2; ++half) {
        const float term = dot(&rows.at[half], &column);
        const unsigned place = i / 2 * 4 + 2 * half + i % 2;
        if (are_integers) {
          static_cast<int*>(accumulators)[place] += static_cast<int>(term);
        } else {
          static_cast<float*>(accumulators)[place] += term;
        }
      }
    }
  }
};

/// Bytes have the signs that the instruction's text gives them.
template <typename Type>
auto dot_for(const char* text) {
  if (!is_byte<Type>) return dot_product<Type>;
  if (std::strstr(text, ".s8.u8 "))
    return +[](const void* a, const void* b) { return dot_of_u8_s8(b, a); };
  return std::strstr(text, ".u8.s8 ") ? dot_of_u8_s8 : dot_of_s8_s8;
}

}  // namespace shim

#define QUENCH_WGMMA(Type, accumulators, left, right, accumulates, text, ...)                    \
  shim::queue_of_thread<shim::Wgmma>().push({accumulators, is_byte<Type>,                        \
                                             sizeof(accumulators) / 4, left, right, accumulates, \
                                             shim::dot_for<Type>(text)})

// For halves, the text ends in whether `right` is transposed.
#define QUENCH_WGMMA_FROM_REGISTERS(Type, accumulators, left, right, accumulates, text, ...) \
  const shim::TwoRows rows = shim::rows_from_registers(left);                                \
  shim::queue_of_thread<shim::Wgmma>().push(                                                 \
      {accumulators, false, sizeof(accumulators) / 4, 0, right, accumulates,                 \
       shim::dot_for<Type>(text), is_half<Type> && text[sizeof(text) - 2] == '1', rows})

template <typename Type, bool transposed, bool accumulates>
void wgmma_from_registers(float (*accumulators)[4], const unsigned (&left)[4],
                          MatrixDescriptor right) {
  const shim::TwoRows rows = shim::rows_from_registers(left);
  shim::queue_of_thread<shim::Wgmma>().push(
      {accumulators, false, 32, 0, right, accumulates, shim::dot_product<Type>, transposed, rows});
}

inline void wgmma_fence() {}
inline void wgmma_commit() { shim::queue_of_thread<shim::Wgmma>().commit(); }
template <int pending>
void wgmma_wait() {
  shim::queue_of_thread<shim::Wgmma>().run_all_but(pending);
}
inline void fence_operand(float&) {}
inline void fence_operand(int&) {}
inline void fence_operand(unsigned&) {}
template <typename Register, int count>
void fence_operands(Register (&)[count]) {}
