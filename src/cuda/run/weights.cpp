#include "cuda/run/weights.h"

namespace quench::cuda {

std::vector<DeviceMemory> WeightStore::upload(const std::vector<HostWeight>& weights) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<DeviceMemory> copies(weights.size());
  std::map<Digest, size_t> offsets;
  size_t bytes = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (const auto found = known_.find(weights[i].key); found != known_.end()) {
      copies[i] = found->second.lock();
    }
    if (!copies[i] && offsets.emplace(weights[i].key, bytes).second) {
      bytes += round_up(weights[i].bytes);
    }
  }
  if (offsets.empty()) return copies;

  const DeviceMemory memory = allocate_memory(context_, bytes, "the weights");
  const Owned<CUstream> stream = make_stream(context_);
  std::map<Digest, DeviceMemory> added;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (copies[i]) continue;
    DeviceMemory& copy = added[weights[i].key];
    if (!copy) {
      const Address start = address_of(memory.get()) + offsets.at(weights[i].key);
      const Bytes content = weights[i].content();
      copy_memory(start, address_of(content.data()), content.size(), stream.get());
      wait_for(stream.get());
      copy = DeviceMemory(memory, pointer_at(start));
    }
    copies[i] = copy;
  }
  for (const auto& [digest, copy] : added) known_[digest] = copy;
  return copies;
}

}  // namespace quench::cuda
