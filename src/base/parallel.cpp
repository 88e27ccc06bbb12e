#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <memory>
#include <system_error>
#include <thread>

#include "base/work.h"

namespace quench {
namespace {

using Work = std::function<void(int64_t item, int worker)>;

constexpr int most_threads = 1024;

/// The cores that the cgroup's quota pays for, rounded up.
int64_t cgroup_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : most_threads;
}

int64_t usable_cores() {
  const char* setting = std::getenv("QUENCH_THREADS");
  const int64_t chosen = setting == nullptr ? 0 : std::strtoll(setting, nullptr, 10);
  if (chosen > 0) return chosen;
  cpu_set_t cores;
  const bool known = sched_getaffinity(0, sizeof(cores), &cores) == 0;
  return std::min<int64_t>(known ? CPU_COUNT(&cores) : std::thread::hardware_concurrency(),
                           cgroup_cores());
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Returns once `word` differs from `old`. Spins first: the next step of a model is usually
/// microseconds away, and waking from sleep takes longer than that.
void await_change(const std::atomic<uint32_t>& word, uint32_t old) {
  using Clock = std::chrono::steady_clock;
  const auto give_up = Clock::now() + std::chrono::microseconds(200);
  do {
    for (int spin = 0; spin < 256; ++spin) {
      if (word.load(std::memory_order_acquire) != old) return;
      relax();
    }
    std::this_thread::yield();
  } while (Clock::now() < give_up);
  word.wait(old);
}

/// One call of parallel_for. Threads take its items in turn.
class Job {
 public:
  Job(int64_t count, const Work& work) : count_(count), work_(work) {}

  void take_items(int worker) {
    try {
      for (int64_t item = next_++; item < count_; item = next_++) {
        allow_interruption();
        work_(item, worker);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
      next_ = count_;
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int64_t count_;
  const Work& work_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  alignas(64) std::atomic<int64_t> next_ = 0;
};

/// Threads that help one caller at a time. A caller waits only for helpers that have joined its
/// job, so one that is asleep or has lost its core delays nobody.
class Pool {
 public:
  /// Never destroyed, as other threads may still use it at exit. A forked child has none of the
  /// parent's threads, and so starts a pool of its own.
  static Pool& shared() {
    static std::atomic<Pool*> current = nullptr;
    [[maybe_unused]] static const int hook =
        pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
    Pool* pool = current;
    if (pool != nullptr) return *pool;
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  /// While the helpers serve another caller, this one works alone.
  void run(Job& job) {
    if (busy_.exchange(true, std::memory_order_acquire)) return job.take_items(0);
    if (!started_) start_helpers();
    job_ = &job;
    ++generation_;
    generation_.notify_all();
    job.take_items(0);
    job_ = nullptr;
    for (uint32_t helping = helping_; helping != 0; helping = helping_) {
      await_change(helping_, helping);
    }
    busy_.store(false, std::memory_order_release);
  }

 private:
  void start_helpers() {
    started_ = true;
    try {
      for (int worker = 1; worker < thread_count(); ++worker) {
        std::thread([this, worker] { help(worker); }).detach();
      }
    } catch (const std::system_error&) {
      return;  // The system allows no more threads. Those that exist do the work.
    }
  }

  [[noreturn]] void help(int worker) {
    pthread_setname_np(pthread_self(), "quench");
    for (uint32_t seen = 0;;) {
      await_change(generation_, seen);
      seen = generation_;
      // Counted before the job is read, so that its caller cannot miss this thread and leave.
      ++helping_;
      if (Job* job = job_) job->take_items(worker);
      if (--helping_ == 0) helping_.notify_one();
    }
  }

  std::atomic<bool> busy_ = false;
  bool started_ = false;
  alignas(64) std::atomic<uint32_t> generation_ = 0;
  std::atomic<Job*> job_ = nullptr;
  alignas(64) std::atomic<uint32_t> helping_ = 0;
};

}  // namespace

int thread_count() {
  static const int count = static_cast<int>(std::clamp<int64_t>(usable_cores(), 1, most_threads));
  return count;
}

void parallel_for(int64_t count, const Work& work) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t item = 0; item < count; ++item) {
      allow_interruption();
      work(item, 0);
    }
    return;
  }
  Job job(count, work);
  Pool::shared().run(job);
  job.rethrow();
}

}  // namespace quench
