#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "base/hash.h"
#include "base/tensor.h"
#include "cuda/driver/memory.h"

namespace quench::cuda {

struct HostWeight {
  Digest key;  ///< Weights with equal keys share their memory.
  Tensor elements;
  DType rounding = DType::f32;  ///< The type that they pass through,
  DType dtype = DType::f32;     ///< and the one that the GPU holds.

  size_t bytes() const { return byte_size(dtype, elements.size()); }
  /// Some of the elements, as the GPU holds them.
  Bytes converted(int64_t first, int64_t count) const;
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
