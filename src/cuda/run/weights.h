#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "base/bytes.h"
#include "base/hash.h"
#include "cuda/driver/memory.h"

namespace quench::cuda {

/// The weights that are on one GPU, by content, for as long as some program holds them.
/// Thread-safe.
class WeightStore {
 public:
  explicit WeightStore(const Context& context) : context_(context) {}

  /// A copy of each on the GPU. Those that are new share one allocation.
  std::vector<DeviceMemory> upload(const std::vector<Bytes>& weights);

 private:
  const Context& context_;
  std::mutex mutex_;
  std::map<Digest, std::weak_ptr<void>> known_;
};

}  // namespace quench::cuda
