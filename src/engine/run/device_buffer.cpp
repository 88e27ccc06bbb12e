#include "engine/run/device_buffer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace quench {

void Queue::copy(DType dtype, const Dims& shape, void* to, const Dims& to_room, const void* from,
                 const Dims& from_room) const {
  const size_t bytes = byte_size(dtype, element_count(shape));
  size_t axis = 0;
  size_t rows = 1;
  while (axis < shape.size() && to_room[axis] == shape[axis] && from_room[axis] == shape[axis]) {
    rows *= shape[axis++];
  }
  if (bytes == 0 || rows == 1 || axis == shape.size()) return copy(to, from, bytes);
  const auto pitch = [&](const Dims& room) { return byte_size(dtype, element_count(room)) / rows; };
  device.copy_rows(to, pitch(to_room), from, pitch(from_room), bytes / rows, rows, stream);
}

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
