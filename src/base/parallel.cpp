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
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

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
  if (word.load(std::memory_order_acquire) != old) return;
  using Clock = std::chrono::steady_clock;
  const auto give_up = Clock::now() + std::chrono::milliseconds(1);
  do {
    for (int spin = 0; spin < 256; ++spin) {
      if (word.load(std::memory_order_acquire) != old) return;
      relax();
    }
    std::this_thread::yield();
  } while (Clock::now() < give_up);
  word.wait(old);
}

/// What belongs to one thread, on cache lines of its own.
struct alignas(128) Seat {
  /// How many items of its share are taken, on top of the job's `epoch`. So it needs no reset.
  std::atomic<int64_t> taken = 0;
  alignas(64) std::atomic<uint32_t> is_helping = 0;
};

/// One call of parallel_for. Each thread has a share of consecutive items, the same in every job of
/// that size, so that what it left in its core's cache serves it again. When those are done it
/// takes from the others' shares.
class Job {
 public:
  Job(int64_t count, const Work& work, std::span<Seat> seats, int64_t epoch)
      : count_(count), work_(work), seats_(seats), epoch_(epoch) {}

  void take_items(int worker) {
    const int64_t shares = std::ssize(seats_);
    if (worker >= shares) return;
    try {
      for (int64_t i = worker; i < worker + shares; ++i) {
        take_share(i < shares ? i : i - shares, worker);
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void take_share(int64_t share, int worker) {
    const int64_t first = share * least_ + std::min(share, longer_);
    const int64_t size = least_ + (share < longer_ ? 1 : 0);
    std::atomic<int64_t>& taken = seats_[share].taken;
    for (int64_t seen = taken; seen - epoch_ < size && !failed_;) {
      const int64_t next = std::max(seen, epoch_);
      if (!taken.compare_exchange_weak(seen, next + 1)) continue;
      allow_interruption();
      work_(first + next - epoch_, worker);
      seen = taken;
    }
  }

  int64_t count_;
  const Work& work_;
  std::span<Seat> seats_;
  int64_t epoch_;
  int64_t least_ = count_ / std::ssize(seats_);
  int64_t longer_ = count_ % std::ssize(seats_);  ///< How many shares have one item more.
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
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

  /// Returns false, having done nothing, while the helpers serve another caller.
  bool run(int64_t count, const Work& work) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (!started_) start_helpers();
    const auto seats = std::span(seats_).first(std::min<size_t>(count, seats_.size()));
    alignas(64) Job job(count, work, seats, std::exchange(epoch_, epoch_ + count));
    job_ = &job;
    ++generation_;
    generation_.notify_all();
    job.take_items(0);
    job_ = nullptr;
    for (const Seat& seat : seats_) {
      while (seat.is_helping != 0) await_change(seat.is_helping, 1);
    }
    busy_.store(false, std::memory_order_release);
    job.rethrow();
    return true;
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
    std::atomic<uint32_t>& is_helping = seats_[worker].is_helping;
    for (uint32_t seen = 0;;) {
      await_change(generation_, seen);
      seen = generation_;
      // Set before the job is read, so that its caller cannot miss this thread and leave.
      is_helping = 1;
      if (Job* job = job_) job->take_items(worker);
      is_helping = 0;
      is_helping.notify_one();
    }
  }

  std::atomic<bool> busy_ = false;
  bool started_ = false;
  int64_t epoch_ = 0;
  std::vector<Seat> seats_ = std::vector<Seat>(thread_count());
  alignas(128) std::atomic<uint32_t> generation_ = 0;
  std::atomic<Job*> job_ = nullptr;
};

}  // namespace

int thread_count() {
  static const int count = static_cast<int>(std::clamp<int64_t>(usable_cores(), 1, most_threads));
  return count;
}

void parallel_for(int64_t count, const Work& work) {
  if (count > 1 && thread_count() > 1 && Pool::shared().run(count, work)) return;
  for (int64_t item = 0; item < count; ++item) {
    allow_interruption();
    work(item, 0);
  }
}

}  // namespace quench
