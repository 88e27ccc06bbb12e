#pragma once

#include <atomic>
#include <list>
#include <mutex>

/// Locks that a forked child finds free. It has none of the threads that could have released them.
namespace quench {

/// Positive, and greater in a forked child than in its parent.
int process_generation();

/// For a short critical section, which a fork waits for. Inside one, take no other lock and call
/// no function of the user's.
class ForkSafeMutex {
 public:
  ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  ~ForkSafeMutex();

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
  std::list<std::mutex*>::iterator entry_;
};

/// For long work, which a fork does not wait for. So the work must publish its result in one store,
/// and a child does it again.
class LongLock {
 public:
  void lock();
  /// Gives up after a millisecond.
  bool try_lock();
  void unlock() { holder_ = 0; }

 private:
  std::atomic<int> holder_ = 0;  ///< The generation of the process that took it.
};

}  // namespace quench
