#include "base/bytes.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/host_memory.h"

namespace quench {
namespace {

/// From this size on, memory comes straight from the kernel. Freeing it then gives it back at once,
/// whereas malloc would keep the weights that a build has finished with.
constexpr size_t mapped_size = size_t{1} << 20U;

/// From this size on, asking the kernel what it has costs little beside touching the memory.
constexpr size_t checked_size = size_t{64} << 20U;

/// Memory that is mapped but not yet touched still looks available.
std::atomic<size_t> mapped_bytes = 0;

bool fits_in_memory(size_t size) {
  const auto [total, available] = host_memory();
  return size <= available && size <= total - std::min<size_t>(total, mapped_bytes);
}

std::shared_ptr<void> map_memory(size_t size) {
  if (size >= checked_size && !fits_in_memory(size)) return nullptr;
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, size, MADV_HUGEPAGE);
  mapped_bytes += size;
  return {data, [size](void* start) {
            munmap(start, size);
            mapped_bytes -= size;
          }};
}

std::shared_ptr<void> heap_memory(size_t size) {
  constexpr size_t alignment = 64;
  return {std::aligned_alloc(alignment, (size / alignment + 1) * alignment), std::free};
}

}  // namespace

Bytes Bytes::allocate(size_t size) {
  std::shared_ptr<void> memory = size >= mapped_size ? map_memory(size) : heap_memory(size);
  const void* data = memory.get();
  if (data == nullptr) fail_out_of_host_memory(size);
  return {std::move(memory), data, size};
}

Bytes Bytes::copy_of(const void* data, size_t size) {
  Bytes copy = allocate(size);
  if (size > 0) std::memcpy(copy.mutable_data(), data, size);
  return copy;
}

}  // namespace quench
