#include "engine/run/device_buffer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace quench {

std::byte* DeviceBuffer::reserve(const Queue& queue, size_t bytes, size_t kept) {
  if (bytes > capacity_) {
    if (queue.capturing) {
      fail(
          "this run needs memory, for buffers that overlap or are not 16-byte aligned or for the "
          "values of a loop, and none can be allocated during a capture. Run once with these "
          "buffers and shapes before capturing");
    }
    // With room to spare, since freeing waits for the device and shapes often keep growing.
    const size_t capacity = std::max(bytes, capacity_ + capacity_ / 2);
    std::shared_ptr<void> old = std::exchange(memory_, nullptr);
    capacity_ = 0;
    if (kept == 0) old.reset();
    memory_ = queue.device.allocate(capacity);
    capacity_ = capacity;
    queue.copy(memory_.get(), old.get(), kept);
  }
  if (queue.capturing && (captured_.empty() || captured_.back() != memory_)) {
    captured_.push_back(memory_);
  }
  return data();
}

}  // namespace quench
