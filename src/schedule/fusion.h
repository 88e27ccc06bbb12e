#pragma once

#include <vector>

#include "base/target.h"
#include "schedule/embedding.h"
#include "schedule/work.h"

namespace quench {

/// Work that shares one loop over rows x columns, and so becomes one region.
struct Group {
  struct Member {
    const Work* work = nullptr;
    bool per_row = false;
    std::optional<Embedding> part;  ///< For work on a slice of a task's result.
  };
  /// That of the task, reduction or scatter that gives the loop its form; else `define`.
  Work::Kind kind = Work::Kind::define;
  Expr rows = 1;
  Expr columns = 1;
  std::vector<Member> members;  ///< Producers first.
  std::vector<int> after;       ///< Earlier groups.
  int instructions = 0;
  int gathers = 0;  ///< For each element: loads from smaller tensors, such as a resize's taps.
};

/// The groups come in an order that can be run, and that keeps few values waiting.
std::vector<Group> fuse(const std::vector<Work>& list, const Target& target);

}  // namespace quench
