#include <quench/quench.h>

#include "engine/plan/plan.h"

namespace quench {

TimingCache::TimingCache() : cache_(std::make_shared<Cache>()) {}

TimingCache TimingCache::deserialize(Span<const std::byte> bytes) {
  TimingCache result;
  const Bytes file = Bytes::copy_of(bytes.data(), bytes.size());
  result.cache_->preload(unpack_timing_cache(file));
  return result;
}

std::vector<std::byte> TimingCache::serialize() const {
  return pack_timing_cache(cache_->entries()).join();
}

void TimingCache::merge(const TimingCache& other) { cache_->preload(other.cache_->entries()); }

size_t TimingCache::size() const { return cache_->entries().size(); }

}  // namespace quench
