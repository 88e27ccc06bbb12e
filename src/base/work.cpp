#include "base/work.h"

#include <chrono>
#include <exception>
#include <utility>

namespace quench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t steps_between_clock_reads = 4096;
constexpr auto time_between_polls = std::chrono::milliseconds(100);

struct OutOfSteps {};

struct Interrupted {
  std::exception_ptr reason;
};

struct Poller {
  const std::function<void()>& poll;
  Clock::time_point last_poll = Clock::now();
  int64_t steps = 0;
};

thread_local int64_t* steps_left = nullptr;
thread_local Poller* poller = nullptr;

/// Sets a variable for the life of a scope.
template <typename T>
class Setting {
 public:
  Setting(T*& variable, T* value) : variable_(variable), old_(std::exchange(variable, value)) {}
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { variable_ = old_; }

 private:
  T*& variable_;
  T* old_;
};

void poll_if_due(Poller& current) {
  current.steps = 0;
  if (Clock::now() - current.last_poll < time_between_polls) return;
  // The callback may use Quench itself.
  const Setting<Poller> unpolled(poller, nullptr);
  const Setting<int64_t> uncounted(steps_left, nullptr);
  try {
    current.poll();
  } catch (const std::exception&) {
    throw Interrupted{std::current_exception()};
  }
  current.last_poll = Clock::now();
}

}  // namespace

void count_work(int64_t steps) {
  if (steps_left != nullptr) {
    *steps_left -= steps;
    if (*steps_left < 0) throw OutOfSteps();
  }
  if (poller != nullptr) {
    poller->steps += steps;
    if (poller->steps >= steps_between_clock_reads) poll_if_due(*poller);
  }
}

void allow_interruption() {
  if (poller != nullptr) poll_if_due(*poller);
}

bool finishes_within(int64_t steps, const std::function<void()>& work) {
  const Setting<int64_t> limit(steps_left, &steps);
  try {
    work();
    return true;
  } catch (const OutOfSteps&) {
    return false;
  }
}

void run_interruptibly(const std::function<void()>& poll, const std::function<void()>& work) {
  Poller own = {poll};
  const Setting<Poller> polling(poller, &own);
  try {
    work();
  } catch (const Interrupted& interruption) {
    std::rethrow_exception(interruption.reason);
  }
}

}  // namespace quench
