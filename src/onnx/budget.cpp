#include "onnx/budget.h"

#include <algorithm>

#include "base/error.h"

namespace quench::onnx {

void Budget::spend(size_t bytes) {
  if (bytes > left_) {
    fail(
        "it takes over {} MiB beside the weights that its files hold, which is the limit. Export "
        "it with fewer nodes, and with its tensors stored in full",
        limits::reading_bytes >> 20U);
  }
  left_ -= bytes;
}

void Budget::claim(const Bytes& file, size_t bytes) {
  constexpr size_t free_copies = 4;
  size_t& unclaimed = unclaimed_.try_emplace(file.data(), free_copies * file.size()).first->second;
  const size_t covered = std::min(bytes, unclaimed);
  unclaimed -= covered;
  spend(bytes - covered);
}

}  // namespace quench::onnx
