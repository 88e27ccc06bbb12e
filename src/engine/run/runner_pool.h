#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "base/fork.h"
#include "engine/run/runner.h"

namespace quench {

/// Lends runners, so that many threads can run one engine, and frees those that a peak has left
/// idle. Thread-safe.
class RunnerPool {
 public:
  struct Member : Runner {
    Member(CompiledModel& model, size_t number) : Runner(model), number(number) {}
    size_t number;  ///< In the order of their making.
    // Of its last loan.
    std::thread::id thread;
    size_t returned_at_loan = 0;
    size_t returned_at_tick = 0;
  };
  using Loan = std::list<Member>::iterator;

  explicit RunnerPool(CompiledModel& model);
  RunnerPool(const RunnerPool&) = delete;
  RunnerPool& operator=(const RunnerPool&) = delete;
  ~RunnerPool();

  /// For work on that stream or, without one, from the host. Throws Error if an earlier run of this
  /// thread, or a captured one, has met a bad index that is yet to be reported.
  Loan take(std::optional<Stream> stream);
  void give_back(Loan loan) noexcept;

 private:
  /// How the thread that keeps the time reaches the pool, which it may outlive.
  struct Link {
    LongLock lock;
    RunnerPool* pool = nullptr;
  };

  // These need the mutex.
  Loan best_idle(std::optional<Stream> stream, bool capturing);
  /// Moves those that have been idle for too long. Gives whether others may follow.
  bool move_stale(std::list<Member>& stale);
  void start_timer() noexcept;

  /// False once the timer is not needed.
  bool tick();
  void release(std::list<Member> stale) noexcept;

  CompiledModel& model_;
  ForkSafeMutex mutex_;
  std::list<Member> idle_;  ///< The last to return comes first.
  std::list<Member> lent_;
  size_t made_ = 0;
  size_t loans_ = 0;
  size_t ticks_ = 0;
  size_t patience_;  ///< How many loans a runner may sit out.
  bool lost_patience_ = false;
  int timer_generation_ = 0;               ///< That of the process in which the timer runs, if any.
  std::optional<std::string> unreported_;  ///< The bad index of a runner that is gone.
  std::shared_ptr<Link> link_ = std::make_shared<Link>();
};

}  // namespace quench
