#include "ir/index_faults.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>

#include "base/error.h"
#include "ir/builder.h"

namespace quench {
namespace {

// A code is a u64 with the check's number above 32 bits of its index, saturated and biased.
constexpr unsigned index_bits = 32;
constexpr int64_t least_index = std::numeric_limits<int32_t>::min();
constexpr int64_t greatest_index = std::numeric_limits<int32_t>::max();
constexpr int64_t no_fault = int64_t{1} << 61U;
/// Flips with each fault that is recorded, so that it differs from the one before.
constexpr int64_t toggle = int64_t{1} << 62U;

/// Codes of equal number share a reduction, and so a kernel.
Value least_of(const std::vector<Value>& codes) {
  std::vector<Value> groups;
  for (const Value each : codes) {
    const Value flat = ir::reshape(each, {each->size()});
    const auto group = std::ranges::find(groups, flat->shape, &Node::shape);
    if (group == groups.end()) {
      groups.push_back(flat);
    } else {
      *group = ir::minimum(*group, flat);
    }
  }
  Value least = nullptr;
  for (const Value group : groups) {
    const Value own = ir::reduce(ReduceOp::min, group, {0}, true);
    least = least == nullptr ? own : ir::minimum(least, own);
  }
  return least;
}

std::string describe(const IndexCheck& check, int64_t index) {
  const std::string_view beyond = index == greatest_index ? " or more"
                                  : index == least_index  ? " or less"
                                                          : "";
  return fmt::format(
      "{}the {} {}{} is out of range{}", place_of(check.origin), check.noun, index, beyond,
      check.allowed
          ? fmt::format(": it must be from {} to {}", check.allowed->min, check.allowed->max)
          : "");
}

}  // namespace

Value fault_codes(size_t check, Value indices, Value is_valid) {
  const Value saturated =
      ir::minimum(ir::maximum(ir::cast(indices, DType::i64), least_index), greatest_index);
  const int64_t base = static_cast<int64_t>(check << index_bits) - least_index;
  return ir::select(is_valid, no_fault, ir::add(ir::cast(saturated, DType::u64), base));
}

Value faults_if(Value condition, Value codes) { return ir::select(condition, codes, no_fault); }

void record_faults(Graph& graph, const std::vector<Value>& codes) {
  const OriginPtr outer = std::exchange(graph.origin, codes.front()->origin);
  const Value record = graph.add_input("index faults", DType::u64, {2});
  const Value written = ir::slice(record, 0, 0, 1);
  const Value least = least_of(codes);
  const Value is_news =
      ir::apply(ScalarOp::bit_and,
                {ir::less(least, no_fault), ir::equal(written, ir::slice(record, 0, 1, 1))});
  const Value flipped = ir::select(ir::less(written, toggle), ir::add(least, toggle), least);
  graph.outputs.push_back({"index faults", ir::select(is_news, flipped, written)});
  graph.origin = outer;
}

std::optional<std::string> FaultRecord::take(std::span<const IndexCheck> checks) {
  const uint64_t word = std::atomic_ref(written).load(std::memory_order_relaxed);
  if (word == reported) return std::nullopt;
  std::atomic_ref(reported).store(word, std::memory_order_relaxed);
  const uint64_t check = (word % toggle) >> index_bits;
  ensure(check < checks.size(), "a fault is that of some check");
  return describe(checks[check], static_cast<uint32_t>(word) + least_index);
}

}  // namespace quench
