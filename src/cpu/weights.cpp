#include "cpu/weights.h"

namespace quench::cpu {

Weight WeightStore::share(const Digest& key, const std::function<Bytes()>& make) {
  const std::lock_guard lock(mutex_);
  if (Weight known = weights_[key].lock()) return known;
  Weight made = std::make_shared<const Bytes>(make());
  weights_[key] = made;
  if (weights_.size() > next_sweep_) {
    std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * weights_.size();
  }
  return made;
}

}  // namespace quench::cpu
