#pragma once

#include <span>
#include <vector>

#include "engine/run/device_buffer.h"

namespace quench {

/// One of the caller's inputs or outputs.
struct CallerBuffer {
  const void* pointer = nullptr;
  size_t bytes = 0;
  bool on_host = false;  ///< Even if the device is a GPU.
  /// Whether it is an output that the program updates in place, and lies exactly on its input.
  bool is_its_input = false;
};

/// Stands in for those of the caller's buffers that a program cannot use: host memory on a GPU,
/// misaligned memory, and outputs that overlap another buffer.
class Staging {
 public:
  // Both give the pointers to run on. The outputs come second, as their sizes may be known late.
  std::span<void* const> stage_inputs(const Queue& queue, std::span<const CallerBuffer> inputs);
  std::span<void* const> stage_outputs(const Queue& queue, std::span<const CallerBuffer> outputs);
  /// Copies the staged outputs out.
  void finish(const Queue& queue) const;

  size_t memory_bytes() const { return inputs_.memory.capacity() + outputs_.memory.capacity(); }

 private:
  struct Staged {
    size_t port = 0;
    CallerBuffer original;
    size_t offset = 0;
  };
  struct Side {
    std::vector<void*> pointers;
    std::vector<Staged> staged;
    DeviceBuffer memory;
  };

  void stage(const Queue& queue, std::span<const CallerBuffer> buffers, Side& side);
  bool overlaps_another(const CallerBuffer& buffer) const;

  Side inputs_;
  Side outputs_;
  std::vector<CallerBuffer> in_place_;  ///< Those of this run that have no stand-in.
};

}  // namespace quench
