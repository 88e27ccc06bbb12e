#pragma once

#include <bit>
#include <memory>
#include <string_view>
#include <vector>

#include "cuda/driver/context.h"

namespace quench::cuda {

using Address = CUdeviceptr;
/// Freeing it waits for the work that is on the GPU.
using DeviceMemory = std::shared_ptr<void>;

inline Address address_of(const void* pointer) { return std::bit_cast<Address>(pointer); }
inline void* pointer_at(Address address) { return std::bit_cast<void*>(address); }

/// The alignment of every buffer, which is what cuBLASLt likes best.
inline constexpr size_t buffer_alignment = 256;

inline size_t round_up(size_t bytes, size_t multiple = buffer_alignment) {
  return (bytes + multiple - 1) / multiple * multiple;
}

/// `purpose` completes "cannot allocate 2 GiB for ...".
DeviceMemory allocate_memory(const Context& context, size_t bytes, std::string_view purpose);

/// Between any two of host and device memory.
void copy_memory(Address to, Address from, size_t bytes, CUstream stream);
void set_memory(Address start, uint8_t value, size_t bytes, CUstream stream);

/// Memory that grows without waiting for the GPU, and keeps valid every address that it gave.
/// Destroying it waits for the work that is on the GPU.
class Arena {
 public:
  /// One that `may_grow` grows in place, by mapping memory behind reserved addresses, where the
  /// GPU can. Otherwise growing allocates afresh, and keeps the old memory too.
  Arena(const Context& context, bool may_grow);

  /// The start of at least that many bytes.
  Address reserve(size_t bytes);
  size_t bytes() const { return held_; }

 private:
  void map_more(size_t bytes);

  const Context& context_;
  DeviceMemory addresses_;  ///< Null unless it grows in place.
  std::vector<DeviceMemory> pieces_;
  Address start_ = 0;
  size_t usable_ = 0;
  size_t held_ = 0;
  DeviceMemory fence_;  ///< Freed first, because that waits for the GPU and unmapping does not.
};

}  // namespace quench::cuda
