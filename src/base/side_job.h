#pragma once

#include <atomic>
#include <functional>
#include <future>

namespace quench {

/// Work that runs beside its owner's, if there is a core for it, and else when it is waited for.
/// Destroying it unfinished interrupts it. See base/work.h.
class SideJob {
 public:
  explicit SideJob(std::function<void()> work) : work_(std::move(work)) {}
  SideJob(const SideJob&) = delete;
  SideJob& operator=(const SideJob&) = delete;
  ~SideJob() { is_abandoned_ = true; }

  /// Does nothing the second time.
  void start();
  /// Waits, interruptibly, and throws what the work threw.
  void finish();

 private:
  std::function<void()> work_;
  bool has_started_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::future<void> running_;  ///< Last, because its destructor waits for work that uses the rest.
};

}  // namespace quench
