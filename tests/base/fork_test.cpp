#include "base/fork.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

namespace quench {
namespace {

template <typename Lock>
bool child_can_take(Lock& lock) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    lock.lock();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, AChildFindsAMutexFreeThatAThreadKeepsTaking) {
  ForkSafeMutex mutex;
  std::atomic<bool> is_over = false;
  std::thread user([&] {
    while (!is_over) {
      const std::lock_guard lock(mutex);
      std::this_thread::yield();
    }
  });
  for (int round = 0; round < 10; ++round) EXPECT_TRUE(child_can_take(mutex));
  is_over = true;
  user.join();
}

TEST(Fork, ALongLockExcludesThreadsButNotAChild) {
  LongLock lock;
  lock.lock();
  EXPECT_FALSE(lock.try_lock());
  EXPECT_TRUE(child_can_take(lock));
  lock.unlock();
  EXPECT_TRUE(lock.try_lock());
}

}  // namespace
}  // namespace quench
