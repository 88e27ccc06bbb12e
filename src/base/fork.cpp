#include "base/fork.h"

#include <pthread.h>

#include <chrono>
#include <thread>

namespace quench {
namespace {

struct Registry {
  std::mutex mutex;
  std::list<std::mutex*> members;
  std::atomic<int> generation = 1;
};

/// Never destroyed, as other threads may still use it at exit.
Registry& registry() {
  static auto* const shared = new Registry;
  return *shared;
}

void before_fork() {
  registry().mutex.lock();
  for (std::mutex* member : registry().members) member->lock();
}

void after_fork() {
  for (std::mutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

void in_child() {
  ++registry().generation;
  after_fork();
}

[[maybe_unused]] const int hooks = pthread_atfork(before_fork, after_fork, in_child);

}  // namespace

int process_generation() { return registry().generation; }

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  entry_ = registry().members.insert(registry().members.end(), &mutex_);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().members.erase(entry_);
}

void LongLock::lock() {
  while (!try_lock()) {
  }
}

bool LongLock::try_lock() {
  const int generation = process_generation();
  if (holder_.exchange(generation) != generation) return true;
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return false;
}

}  // namespace quench
