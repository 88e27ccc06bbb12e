#pragma once

#include <span>
#include <string>
#include <vector>

#include "schedule/schedule.h"

namespace quench {

/// A region cut out of its schedule, with its buffers numbered from 0 in order of use and no
/// weights. The regions of like layers then become equal, and are tuned and compiled once.
struct CanonicalRegion {
  Schedule schedule;  ///< Has the one region, its buffers and parameters, and all the symbols.
  std::vector<int> buffers;    ///< Each buffer's number in the whole schedule.
  std::vector<size_t> starts;  ///< The bytes to add to each one's address.
  std::vector<int> symbols;    ///< Those that the region depends on, ascending.
  std::string text;            ///< Equal for equal regions, and for no others.

  const Region& region() const { return schedule.regions.front(); }
};

CanonicalRegion canonicalise(const Schedule& schedule, const Region& region);

/// The same region for just these values of the symbols: all its sizes are fixed.
Schedule with_fixed_sizes(const CanonicalRegion& canonical, std::span<const int64_t> symbols);

/// Applies `change` to every expression of the body.
void for_each_expr(Body& body, const std::function<void(Expr&)>& change);

/// Adds the symbols of `expr` to an ascending list.
void add_symbols(std::vector<int>& symbols, const Expr& expr);

inline bool belongs_to_caller(const Buffer& buffer) {
  return buffer.kind == Buffer::Kind::input || buffer.kind == Buffer::Kind::output;
}

}  // namespace quench
