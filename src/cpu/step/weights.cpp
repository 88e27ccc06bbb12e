#include "cpu/step/weights.h"

#include <mutex>

namespace quench::cpu {

Weight WeightStore::share(const Digest& key, const std::function<Bytes()>& make) {
  std::unique_lock lock(mutex_);
  if (Weight known = weights_[key].lock()) return known;
  // Making it takes long and may call back to the user, which a fork could not wait for.
  lock.unlock();
  Weight made = std::make_shared<const Bytes>(make());
  lock.lock();
  if (Weight known = weights_[key].lock()) return known;
  weights_[key] = made;
  if (weights_.size() > next_sweep_) {
    std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * weights_.size();
  }
  return made;
}

}  // namespace quench::cpu
