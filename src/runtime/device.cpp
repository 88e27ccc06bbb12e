#include "runtime/device.h"

#include <algorithm>
#include <array>

namespace quench {

void Device::copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                       size_t row_bytes, size_t rows, Stream stream) {
  for (size_t row = 0; row < rows; ++row) {
    copy(static_cast<std::byte*>(to) + row * to_pitch,
         static_cast<const std::byte*>(from) + row * from_pitch, row_bytes, stream);
  }
}

void Device::clear(void* memory, size_t bytes, Stream stream) {
  static const std::array<std::byte, 4096> zeros = {};
  for (size_t done = 0; done < bytes; done += zeros.size()) {
    copy(static_cast<std::byte*>(memory) + done, zeros.data(), std::min(zeros.size(), bytes - done),
         stream);
  }
}

}  // namespace quench
