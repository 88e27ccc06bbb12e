#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "base/hash.h"
#include "base/work.h"
#include "shape/expr.h"

namespace quench {

/// Calls a function that depends on nothing but these expressions. Like layers ask the same again
/// and again, so each thread keeps its recent answers.
template <auto function, typename... Exprs>
auto memoised(const Exprs&... operands) {
  using Result = decltype(function(operands...));
  struct Entry {
    std::tuple<Exprs...> operands;
    std::optional<Result> result;
  };
  if ((operands.is_constant() && ...)) return function(operands...);
  constexpr size_t entries = 2048;
  thread_local std::vector<Entry> table(entries);
  uint64_t hash = 0;
  ((hash = mix_hash(hash, operands.hash())), ...);
  Entry& entry = table[hash % entries];
  count_work(1);
  if (entry.result && entry.operands == std::tie(operands...)) return *entry.result;
  Result result = function(operands...);
  entry = {{operands...}, result};
  return result;
}

}  // namespace quench
