#include "cuda/run/cache_hints.h"

#include <algorithm>
#include <map>
#include <utility>

namespace quench::cuda {
namespace {

/// Of the memory's peak rate.
constexpr double usable_share = 0.7;
constexpr int64_t most_for_one_block = 64 << 10;
/// Padding between weights that lie in a row.
constexpr size_t largest_gap = 4 << 10;

struct Pending {
  size_t step = 0;
  DeviceRange range;
};

}  // namespace

void choose_directions(const std::vector<StepTraffic>& steps, std::vector<Hints>& hints) {
  std::map<int, int> last_user;
  for (int step = 0; step < std::ssize(steps); ++step) {
    int latest = -1;
    for (const int buffer : steps[step].large_buffers) {
      latest =
          std::max(latest, std::exchange(last_user.try_emplace(buffer, -1).first->second, step));
    }
    const bool turns = latest >= 0 && hints[latest].backwards == 0 && steps[step].is_reversible;
    hints[step].backwards = turns ? 1 : 0;
  }
}

void plan_prefetches(const std::vector<StepTraffic>& steps, const Gpu& gpu,
                     std::vector<Hints>& hints) {
  const auto cache_bytes = static_cast<size_t>(gpu.l2_bytes);
  const auto movable_in = [&](double microseconds) {
    return static_cast<size_t>(microseconds * usable_share * gpu.memory_bytes_per_microsecond);
  };
  std::vector<Pending> pending;
  std::vector<size_t> traffic_before = {0};
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const DeviceRange& range : steps[step].weights) pending.push_back({step, range});
    // A step may use a small part of a large buffer.
    const size_t moved = std::min(steps[step].bytes, movable_in(steps[step].microseconds));
    traffic_before.push_back(traffic_before.back() + moved);
  }

  auto next = pending.begin();
  for (size_t step = 0; step < steps.size(); ++step) {
    size_t room = movable_in(steps[step].microseconds);
    for (; next != pending.end() && next->step <= step; ++next) {
      room -= std::min(room, next->range.bytes);
    }
    room = std::min<size_t>(room, steps[step].blocks * most_for_one_block) / 16 * 16;
    const uint64_t start = next != pending.end() ? next->range.start : 0;
    uint64_t end = start;
    while (next != pending.end() && next->range.start - end <= largest_gap &&
           next->range.start - start < room &&
           traffic_before[next->step] - traffic_before[step] <= cache_bytes / 3) {
      DeviceRange& range = next->range;
      const uint64_t whole_end = range.start + range.bytes;
      end = std::min(whole_end, start + room);
      range = {end, whole_end - end};
      if (range.bytes > 0) break;
      ++next;
    }
    hints[step].later_weights = start;
    hints[step].bytes = static_cast<int>((end - start) / 16 * 16);
  }
}

}  // namespace quench::cuda
