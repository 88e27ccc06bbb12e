#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "base/bytes.h"
#include "base/hash.h"
#include "cuda/driver/memory.h"

namespace quench::cuda {

struct HostWeight {
  Digest key;  ///< Weights with equal keys share their memory.
  size_t bytes = 0;
  /// Called only if the GPU lacks it, for one weight at a time.
  std::function<Bytes()> content;
};

/// The weights that are on one GPU, for as long as some program holds them. Thread-safe.
class WeightStore {
 public:
  explicit WeightStore(const Context& context) : context_(context) {}

  /// A copy of each on the GPU. Those that are new share one allocation.
  std::vector<DeviceMemory> upload(const std::vector<HostWeight>& weights);

 private:
  const Context& context_;
  std::mutex mutex_;
  std::map<Digest, std::weak_ptr<void>> known_;
};

}  // namespace quench::cuda
