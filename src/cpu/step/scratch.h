#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/bytes.h"

namespace quench::cpu {

/// One worker's temporary memory. It grows until a run allocates nothing.
class alignas(64) Scratch {
 public:
  /// Uninitialised and 64-byte aligned, with room for a vector to overrun it.
  template <typename T>
  T* take(int64_t count) {
    const size_t bytes = (count * sizeof(T) + 127) / 64 * 64;
    if (blocks_.empty() || used_ + bytes > blocks_.back().size()) {
      blocks_.push_back(Bytes::allocate(std::max({bytes, size(), smallest_block})));
      used_ = 0;
    }
    used_ += bytes;
    return reinterpret_cast<T*>(blocks_.back().mutable_data() + used_ - bytes);
  }

  /// Gives back all that was taken.
  void clear() {
    if (blocks_.size() > 1) blocks_ = {Bytes::allocate(size())};
    used_ = 0;
  }

  size_t size() const {
    size_t bytes = 0;
    for (const Bytes& block : blocks_) bytes += block.size();
    return bytes;
  }

 private:
  static constexpr size_t smallest_block = size_t{1} << 18U;

  std::vector<Bytes> blocks_;
  size_t used_ = 0;
};

}  // namespace quench::cpu
