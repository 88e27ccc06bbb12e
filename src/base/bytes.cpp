#include "base/bytes.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace quench {
namespace {

/// From this size on, memory comes straight from the kernel. Freeing it then gives it back at once,
/// whereas malloc would keep the weights that a build has finished with.
constexpr size_t mapped_size = size_t{1} << 20U;

std::shared_ptr<void> map_memory(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, size, MADV_HUGEPAGE);
  return {data, [size](void* start) { munmap(start, size); }};
}

std::shared_ptr<void> heap_memory(size_t size) {
  constexpr size_t alignment = 64;
  return {std::aligned_alloc(alignment, (size / alignment + 1) * alignment), std::free};
}

}  // namespace

Bytes Bytes::allocate(size_t size) {
  std::shared_ptr<void> memory = size >= mapped_size ? map_memory(size) : heap_memory(size);
  const void* data = memory.get();
  if (data == nullptr) fail("out of host memory: could not allocate {} bytes", size);
  return {std::move(memory), data, size};
}

Bytes Bytes::copy_of(const void* data, size_t size) {
  Bytes copy = allocate(size);
  if (size > 0) std::memcpy(copy.mutable_data(), data, size);
  return copy;
}

}  // namespace quench
