#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "engine/runner.h"

namespace quench {

/// Lends runners, so that many threads can run one engine. Thread-safe.
class RunnerPool {
 public:
  using Loan = std::list<Runner>::iterator;

  explicit RunnerPool(CompiledModel& model) : model_(model) {}

  /// For work on that stream or, without one, from the host.
  Loan take(std::optional<Stream> stream);
  void give_back(Loan loan) noexcept;

 private:
  Loan best_idle(std::optional<Stream> stream, bool capturing);

  CompiledModel& model_;
  std::mutex mutex_;
  std::list<Runner> idle_;  ///< The last to return comes first.
  std::list<Runner> lent_;
};

}  // namespace quench
