#include "cuda/run/weights.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/parallel.h"

namespace quench::cuda {
namespace {

/// What one core converts at a time. It stays in that core's cache.
constexpr size_t piece_bytes = size_t{512} << 10U;
/// Below this, pinning memory takes longer than it saves.
constexpr size_t worth_pinning = size_t{16} << 20U;

struct Piece {
  const HostWeight* weight = nullptr;
  int64_t first = 0;
  int64_t count = 0;
  Address to = 0;
};

void add_pieces(std::vector<Piece>& pieces, const HostWeight& weight, Address to) {
  const auto most = static_cast<int64_t>(piece_bytes / byte_size(weight.dtype));
  for (int64_t first = 0; first < weight.elements.size(); first += most) {
    pieces.push_back({&weight, first, std::min(most, weight.elements.size() - first),
                      to + byte_size(weight.dtype, first)});
  }
}

/// On all cores, each through pinned memory of its own: the driver would stage them on one.
void copy_pieces(const Context& context, const std::vector<Piece>& pieces, size_t bytes) {
  constexpr int most_lanes = 16;
  const int lanes = std::min(thread_count(), most_lanes);
  Owned<void*> pinned;
  void* staging = nullptr;
  if (bytes >= worth_pinning &&
      driver().cuMemAllocHost(&staging, lanes * piece_bytes) == CUDA_SUCCESS) {
    pinned = own(context, staging, driver().cuMemFreeHost);
  }
  std::atomic<size_t> next = 0;
  parallel_for(std::min<int64_t>(lanes, std::ssize(pieces)), [&](int64_t lane, int /*worker*/) {
    const ContextScope scope(context);
    const Owned<CUstream> stream = make_stream(context);
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const Piece& piece = pieces[i];
      const Bytes content = piece.weight->converted(piece.first, piece.count);
      const void* from = content.data();
      if (pinned) {
        wait_for(stream.get());
        from = std::memcpy(static_cast<std::byte*>(staging) + lane * piece_bytes, from,
                           content.size());
      }
      // From pageable memory, this returns once it has read it.
      copy_memory(piece.to, address_of(from), content.size(), stream.get());
    }
    wait_for(stream.get());
  });
}

}  // namespace

Bytes HostWeight::converted(int64_t first, int64_t count) const {
  const Bytes some =
      elements.bytes.slice(byte_size(elements.dtype, first), byte_size(elements.dtype, count));
  return convert(convert({elements.dtype, {count}, some}, rounding), dtype).bytes;
}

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
      bytes += round_up(weights[i].bytes());
    }
  }
  if (offsets.empty()) return copies;

  const DeviceMemory memory = allocate_memory(context_, bytes, "the weights");
  std::vector<Piece> pieces;
  std::map<Digest, DeviceMemory> added;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (copies[i]) continue;
    DeviceMemory& copy = added[weights[i].key];
    if (!copy) {
      const Address start = address_of(memory.get()) + offsets.at(weights[i].key);
      add_pieces(pieces, weights[i], start);
      copy = DeviceMemory(memory, pointer_at(start));
    }
    copies[i] = copy;
  }
  copy_pieces(context_, pieces, bytes);
  for (const auto& [digest, copy] : added) known_[digest] = copy;
  return copies;
}

}  // namespace quench::cuda
