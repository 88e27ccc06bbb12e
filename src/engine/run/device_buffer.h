#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/device.h"

namespace quench {

/// Where a run's work goes.
struct Queue {
  Device& device;
  Stream stream = nullptr;
  bool capturing = false;

  void copy(void* to, const void* from, size_t bytes) const {
    if (bytes > 0) device.copy(to, from, bytes, stream);
  }
  void clear(void* memory, size_t bytes) const {
    if (bytes > 0) device.clear(memory, bytes, stream);
  }
  /// Copies a tensor between buffers whose own shapes may be greater than its, on one axis.
  void copy(DType dtype, const Dims& shape, void* to, const Dims& to_room, const void* from,
            const Dims& from_room) const;
};

/// Device memory that grows on cost.
class DeviceBuffer {
 public:
  /// Makes room, and keeps the first `kept` bytes. During a capture it cannot grow.
  std::byte* reserve(const Queue& queue, size_t bytes, size_t kept = 0);

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  size_t capacity() const { return capacity_; }

 private:
  std::shared_ptr<void> memory_;
  size_t capacity_ = 0;
  /// What graphs that the caller captured may refer to.
  std::vector<std::shared_ptr<void>> captured_;
};

}  // namespace quench
