#pragma once

#include <quench/quench.h>

#include <list>
#include <set>
#include <string>
#include <utility>

#include "base/fork.h"

namespace quench {

class CompiledModel;

/// An initializer that is also an input is compiled in as a constant, since most are just weights.
/// To feed some takes another engine. These are the latest of those. Thread-safe.
class WiderEngines {
 public:
  explicit WiderEngines(const LoadOptions& options);

  /// The model's engine with those optional inputs as inputs.
  Engine get(const CompiledModel& model, const std::set<std::string>& names);
  /// For when the model's weights have changed.
  void clear();

 private:
  using Entry = std::pair<std::set<std::string>, Engine>;

  LoadOptions options_;
  ForkSafeMutex mutex_;
  std::list<Entry> entries_;  ///< The one that was used last is first.
  size_t clearings_ = 0;
};

}  // namespace quench
