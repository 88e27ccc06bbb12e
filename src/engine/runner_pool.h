#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "engine/runner.h"

namespace quench {

/// Lends runners, so that many threads can run one engine. Thread-safe.
class RunnerPool {
 public:
  struct Member : Runner {
    Member(CompiledModel& model, size_t number) : Runner(model), number(number) {}
    size_t number;  ///< In the order of their making.
  };
  using Loan = std::list<Member>::iterator;

  explicit RunnerPool(CompiledModel& model) : model_(model) {}

  /// For work on that stream or, without one, from the host.
  Loan take(std::optional<Stream> stream);
  void give_back(Loan loan) noexcept;

 private:
  Loan best_idle(std::optional<Stream> stream, bool capturing);

  CompiledModel& model_;
  std::mutex mutex_;
  std::list<Member> idle_;  ///< The last to return comes first.
  std::list<Member> lent_;
};

}  // namespace quench
