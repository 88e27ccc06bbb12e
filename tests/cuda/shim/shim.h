#pragma once

#include <cstddef>
#include <cstring>
#include <source_location>

/// Runs CUDA kernels on a CPU. Each thread of a cluster is a fiber, which runs until it has to
/// wait for others, so a missing barrier reads stale data and a divergent one is reported.
namespace shim {

struct Dim3 {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};

using Site = std::source_location;

/// Prints the message with the kernel, block and thread, and ends the program.
[[noreturn]] void fault(const char* message);

/// Waits for the `count` consecutive threads that this one is among: 32 for its warp, 128 for its
/// warpgroup. They must all come from the same site.
void sync_group(unsigned count, Site site = Site::current());
void sync_block(Site site = Site::current());
void sync_cluster(Site site = Site::current());

/// Each thread of a group gives `bytes` bytes, and gets a pointer to those of the whole group, in
/// order. They stay until its next exchange.
const void* exchange_bytes(const void* mine, size_t bytes, unsigned count, Site site);

template <typename T>
const T* exchange(const T& mine, unsigned count = 32, Site site = Site::current()) {
  return static_cast<const T*>(exchange_bytes(&mine, sizeof(T), count, site));
}

/// Lets other threads run, for a loop that polls. If all do nothing else for long, it is a fault.
void yield();

/// Until this, the first and last blocks fault on touching a buffer that is not constant.
void wait_for_inputs();

/// Of a block of this cluster. It is aligned to 1024 bytes, and starts with every bit set.
char* shared_memory(unsigned rank);
unsigned cluster_rank();
/// Counts through the cluster, for emulations that keep state for each thread.
unsigned thread_in_cluster();

// TMA writes through the async proxy, and so may overtake a thread's access to the same bytes of
// shared memory unless that thread has passed a proxy fence since.
void note_generic_access(unsigned address);
void note_proxy_fence();
void check_async_write(unsigned rank, unsigned address);

// Of two rows of 32 bytes, as tensor cores read them. They are compiled apart, for speed.
float dot_of_s8_s8(const void* a, const void* b);
float dot_of_u8_s8(const void* a, const void* b);
float dot_of_e4m3(const void* a, const void* b);
float dot_of_f16(const void* a, const void* b);
float dot_of_bf16(const void* a, const void* b);
float dot_of_tf32(const void* a, const void* b);

float e4m3_to_float(unsigned char bits);
unsigned char float_to_e4m3(float value);

/// What a kernel gets for a cuda::TensorMap.
struct TensorMap {
  struct Axis {
    long long size;
    long long stride;
    long long box;
    long long step;
  };
  long long first;  ///< An address.
  long long element_bytes;
  long long rounds_to_tf32;
  long long rank;
  Axis axes[5];
};

/// Calls a kernel as CUDA does, with a pointer to each argument.
using Entry = void (*)(void** arguments);

template <typename... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  const auto next = [&] { return *arguments++; };
  // Braces evaluate in order.
  struct Call {
    explicit Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(next())...};
}

/// Each program defines this.
extern const Entry kernels[];

}  // namespace shim

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern shim::Dim3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)
