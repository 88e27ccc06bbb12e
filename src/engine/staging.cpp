#include "engine/staging.h"

#include <algorithm>

#include "base/error.h"

namespace quench {
namespace {

constexpr size_t required_alignment = 16;
constexpr size_t staged_alignment = 256;

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace

Call Staging::begin(const CallerBuffers& buffers, std::span<const size_t> sizes, Stream stream,
                    bool capturing) {
  input_count_ = buffers.inputs.size();
  pointers_.clear();
  for (const void* input : buffers.inputs) pointers_.push_back(const_cast<void*>(input));
  pointers_.insert(pointers_.end(), buffers.outputs.begin(), buffers.outputs.end());

  staged_.clear();
  size_t total = 0;
  for (size_t port = 0; port < pointers_.size(); ++port) {
    if (sizes[port] == 0) {
      pointers_[port] = nullptr;
    } else if ((buffers.on_host && on_gpu_) ||
               address_of(pointers_[port]) % required_alignment != 0 ||
               (port >= input_count_ && overlaps_earlier(port, sizes))) {
      staged_.push_back({port, pointers_[port], total, sizes[port]});
      total += (sizes[port] + staged_alignment - 1) / staged_alignment * staged_alignment;
    }
  }

  if (total > 0) reserve(total, capturing);
  for (const Staged& staged : staged_) {
    void* stand_in = static_cast<std::byte*>(memory_.get()) + staged.offset;
    pointers_[staged.port] = stand_in;
    if (staged.port < input_count_) device_.copy(stand_in, staged.original, staged.size, stream);
  }
  const std::span<void* const> all = pointers_;
  return {
      .inputs = all.first(input_count_), .outputs = all.subspan(input_count_), .stream = stream};
}

void Staging::finish(Stream stream) {
  for (const Staged& staged : staged_) {
    if (staged.port < input_count_) continue;
    device_.copy(staged.original, pointers_[staged.port], staged.size, stream);
  }
}

bool Staging::overlaps_earlier(size_t port, std::span<const size_t> sizes) const {
  const uintptr_t start = address_of(pointers_[port]);
  const uintptr_t end = start + sizes[port];
  for (size_t other = 0; other < port; ++other) {
    const uintptr_t other_start = address_of(pointers_[other]);
    if (std::max(start, other_start) < std::min(end, other_start + sizes[other])) return true;
  }
  return false;
}

void Staging::reserve(size_t bytes, bool capturing) {
  if (bytes > capacity_) {
    if (capturing) {
      fail(
          "buffers that overlap or are not {}-byte aligned need memory to be staged in, which "
          "cannot be allocated during a capture. Run once with these buffers before capturing",
          required_alignment);
    }
    // With room to spare, since freeing waits for the device and shapes often keep growing.
    const size_t capacity = std::max(bytes, capacity_ + capacity_ / 2);
    memory_.reset();
    capacity_ = 0;
    memory_ = device_.allocate(capacity);
    capacity_ = capacity;
  }
  if (capturing && (captured_memory_.empty() || captured_memory_.back() != memory_)) {
    captured_memory_.push_back(memory_);
  }
}

}  // namespace quench
