#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace quench {

/// The caller's memory for one run.
struct CallerBuffers {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  bool on_host = false;  ///< Even if the device is a GPU.
};

/// Stands in for those of the caller's buffers that a program cannot use: host memory on a GPU,
/// misaligned memory, and outputs that overlap another buffer.
class Staging {
 public:
  explicit Staging(Device& device) : device_(device), on_gpu_(device.cuda_ordinal() >= 0) {}

  /// Copies the staged inputs in, and gives the pointers to run on. `sizes` are in bytes: the
  /// inputs', then the outputs'.
  Call begin(const CallerBuffers& buffers, std::span<const size_t> sizes, Stream stream,
             bool capturing);
  /// Copies the staged outputs out.
  void finish(Stream stream);

  size_t memory_bytes() const { return capacity_; }

 private:
  struct Staged {
    size_t port = 0;
    void* original = nullptr;
    size_t offset = 0;
    size_t size = 0;
  };

  bool overlaps_earlier(size_t port, std::span<const size_t> sizes) const;
  void reserve(size_t bytes, bool capturing);

  Device& device_;
  bool on_gpu_;
  size_t input_count_ = 0;
  std::vector<void*> pointers_;
  std::vector<Staged> staged_;
  std::shared_ptr<void> memory_;
  size_t capacity_ = 0;
  /// What graphs that the caller captured may refer to.
  std::vector<std::shared_ptr<void>> captured_memory_;
};

}  // namespace quench
