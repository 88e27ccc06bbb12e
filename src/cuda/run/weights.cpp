#include "cuda/run/weights.h"

#include "base/parallel.h"

namespace quench::cuda {

std::vector<DeviceMemory> WeightStore::upload(const std::vector<Bytes>& weights) {
  std::vector<Digest> digests(weights.size());
  parallel_for(std::ssize(weights),
               [&](int64_t i, int /*worker*/) { digests[i] = digest_of(weights[i].text()); });

  const std::scoped_lock lock(mutex_);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<DeviceMemory> copies(weights.size());
  std::map<Digest, size_t> offsets;
  size_t bytes = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (const auto found = known_.find(digests[i]); found != known_.end()) {
      copies[i] = found->second.lock();
    }
    if (!copies[i] && offsets.emplace(digests[i], bytes).second) {
      bytes += round_up(weights[i].size());
    }
  }
  if (offsets.empty()) return copies;

  const DeviceMemory memory = allocate_memory(context_, bytes, "the weights");
  const Owned<CUstream> stream = make_stream(context_);
  std::map<Digest, DeviceMemory> added;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (copies[i]) continue;
    DeviceMemory& copy = added[digests[i]];
    if (!copy) {
      const Address start = address_of(memory.get()) + offsets.at(digests[i]);
      copy_memory(start, address_of(weights[i].data()), weights[i].size(), stream.get());
      copy = DeviceMemory(memory, pointer_at(start));
    }
    copies[i] = copy;
  }
  wait_for(stream.get());
  for (const auto& [digest, copy] : added) known_[digest] = copy;
  return copies;
}

}  // namespace quench::cuda
