#include "schedule/arena.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace quench {
namespace {

constexpr size_t alignment = 256;
/// A block is handed out whole if less than this share of it would be left. That keeps blocks few.
constexpr size_t split_divisor = 16;

size_t aligned(size_t bytes) { return (bytes + alignment - 1) / alignment * alignment; }

/// A range of the arena, with the allocations that take turns in it, in the order of their turns.
struct Block {
  size_t bytes = 0;
  std::vector<const Allocation*> tenants;
};

class Arena {
 public:
  explicit Arena(const FinishesBefore& order) : order_(order) {}

  /// Takes the lowest run of blocks that is free for the allocation's whole life.
  size_t place(const Allocation& allocation) {
    const size_t wanted = aligned(allocation.bytes);
    size_t offset = 0;
    size_t found = 0;
    size_t first = 0;
    size_t end = 0;
    for (; end < blocks_.size() && found < wanted; ++end) {
      found += blocks_[end].bytes;
      if (has_room(blocks_[end], allocation)) continue;
      offset += std::exchange(found, 0);
      first = end + 1;
    }
    if (found < wanted) {
      blocks_.push_back({wanted - found, {}});
      ++end;
    } else if (found - wanted > wanted / split_divisor) {
      split_off(end - 1, found - wanted);
    }
    for (size_t i = first; i < end; ++i) {
      blocks_[i].tenants.insert(next_tenant(blocks_[i], allocation), &allocation);
    }
    return offset;
  }

 private:
  using Position = std::vector<const Allocation*>::const_iterator;

  static Position next_tenant(const Block& block, const Allocation& allocation) {
    return std::ranges::lower_bound(block.tenants, allocation.steps.front(), {},
                                    [](const Allocation* tenant) { return tenant->steps.front(); });
  }

  bool precedes(const Allocation& a, const Allocation& b) const {
    if (a.steps.back() >= b.steps.front()) return false;
    return !order_ || std::ranges::all_of(a.steps, [&](int earlier) {
      return std::ranges::all_of(b.steps, [&](int later) { return order_(earlier, later); });
    });
  }

  /// The order is transitive, so only the two neighbours in time need to be asked.
  bool has_room(const Block& block, const Allocation& allocation) const {
    const auto next = next_tenant(block, allocation);
    return (next == block.tenants.end() || precedes(allocation, **next)) &&
           (next == block.tenants.begin() || precedes(**std::prev(next), allocation));
  }

  void split_off(size_t block, size_t bytes) {
    blocks_[block].bytes -= bytes;
    Block rest{bytes, blocks_[block].tenants};
    blocks_.insert(blocks_.begin() + static_cast<ptrdiff_t>(block) + 1, std::move(rest));
  }

  const FinishesBefore& order_;
  std::vector<Block> blocks_;
};

}  // namespace

ArenaPlan plan_arena(const std::vector<Allocation>& allocations, const FinishesBefore& order) {
  // Largest first: the small ones then fill the gaps.
  std::vector<size_t> by_size(allocations.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater{}, [&](size_t i) { return allocations[i].bytes; });

  ArenaPlan plan{std::vector<size_t>(allocations.size()), 0};
  Arena arena(order);
  for (const size_t i : by_size) {
    if (allocations[i].bytes == 0 || allocations[i].steps.empty()) continue;
    plan.offsets[i] = arena.place(allocations[i]);
    plan.bytes = std::max(plan.bytes, plan.offsets[i] + aligned(allocations[i].bytes));
  }
  return plan;
}

}  // namespace quench
