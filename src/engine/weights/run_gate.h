#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <thread>

#include "base/fork.h"
#include "runtime/device.h"

namespace quench {

/// Gives a refit a moment between runs. Passing it costs a run no write to shared memory.
class RunGate {
 public:
  /// One context's way through. It is locked while a run is enqueued.
  class Pass {
   public:
    /// `last_run` marks the end of the context's work on the device, and may be null.
    Pass(RunGate& gate, Event* last_run);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    void lock();
    void unlock() { in_use_ = 0; }

   private:
    friend class RunGate;

    RunGate& gate_;
    Event* last_run_;
    std::list<Pass*>::iterator entry_;
    std::atomic<int> in_use_ = 0;  ///< The generation of the process that uses it.
    std::atomic<std::thread::id> user_;
  };

  /// Calls `work` once no run is being enqueued, and keeps new ones waiting until it returns. What
  /// it puts on the stream follows all runs so far. One caller at a time.
  void between_runs(Stream stream, const std::function<void()>& work);

 private:
  bool is_in_use();

  ForkSafeMutex mutex_;
  std::list<Pass*> passes_;
  std::atomic<int> closed_ = 0;  ///< The generation of the process that closed it.
};

}  // namespace quench
