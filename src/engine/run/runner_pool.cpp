#include "engine/run/runner_pool.h"

#include <chrono>
#include <exception>
#include <mutex>
#include <utility>

namespace quench {
namespace {

/// Streams get a runner each, so that their work overlaps, until this many are idle. After that
/// runners move between streams, as each holds an arena.
constexpr size_t most_idle_runners = 4;

// A runner is freed when it has sat out this many loans, or this many ticks.
constexpr size_t least_patience = 256;
constexpr size_t most_idle_ticks = 4;
constexpr std::chrono::seconds tick_length(1);

}  // namespace

RunnerPool::RunnerPool(CompiledModel& model) : model_(model), patience_(least_patience) {
  link_->pool = this;
}

RunnerPool::~RunnerPool() {
  const std::lock_guard lock(link_->lock);
  link_->pool = nullptr;
}

RunnerPool::Loan RunnerPool::take(std::optional<Stream> stream) {
  const bool capturing = stream && model_.device().is_capturing(*stream);
  const std::thread::id thread = std::this_thread::get_id();
  const std::lock_guard lock(mutex_);
  std::optional<std::string> fault = std::exchange(unreported_, std::nullopt);
  for (Member& runner : idle_) {
    if (!fault && (runner.thread == thread || runner.was_captured())) fault = runner.take_fault();
  }
  if (fault) throw Error(earlier_fault_message(*fault));

  ++loans_;
  auto found = best_idle(stream, capturing);
  if (found == idle_.end()) {
    // Peaks that recur would otherwise pay for a new runner each time.
    if (std::exchange(lost_patience_, false)) patience_ *= 2;
    found = idle_.emplace(idle_.end(), model_, made_++);
  }
  lent_.splice(lent_.end(), idle_, found);
  found->thread = thread;
  return found;
}

void RunnerPool::give_back(Loan loan) noexcept {
  loan->prefer_profile(std::nullopt);
  loan->lend_arena({});
  loan->forget_input_values();
  loan->on_bad_index({});
  loan->fix_draws(false);
  std::list<Member> stale;
  {
    const std::lock_guard lock(mutex_);
    loan->returned_at_loan = loans_;
    loan->returned_at_tick = ticks_;
    idle_.splice(idle_.begin(), lent_, loan);
    // Freeing waits for the device, which has no place in a capture.
    if (!loan->was_captured() && move_stale(stale)) start_timer();
    lost_patience_ |= !stale.empty();
  }
  release(std::move(stale));
}

RunnerPool::Loan RunnerPool::best_idle(std::optional<Stream> stream, bool capturing) {
  // A capture needs the runner that has just warmed up, on whatever stream.
  if (capturing) return idle_.begin();

  auto oldest_free = idle_.end();
  auto longest_idle = idle_.end();
  size_t usable = 0;
  for (auto runner = idle_.begin(); runner != idle_.end(); ++runner) {
    // The caller may replay its graph at any time, so that runner's memory is spoken for.
    if (runner->was_captured()) continue;
    const bool shares_stream =
        runner->busy_stream() == stream &&
        (stream != per_thread_stream() || runner->thread == std::this_thread::get_id());
    // A runner gathers graphs and memory with use, so those made for a rare peak are used last.
    const bool is_free = !runner->busy_stream() || shares_stream;
    if (is_free && (oldest_free == idle_.end() || runner->number < oldest_free->number)) {
      oldest_free = runner;
    }
    longest_idle = runner;
    ++usable;
  }
  if (oldest_free != idle_.end()) return oldest_free;
  return usable < most_idle_runners ? idle_.end() : longest_idle;
}

bool RunnerPool::move_stale(std::list<Member>& stale) {
  bool is_latest = true;
  bool others_wait = false;
  for (auto next = idle_.begin(); next != idle_.end();) {
    const auto runner = next++;
    // The latest stays, so that the call after a pause is as quick as any.
    if (runner->was_captured() || std::exchange(is_latest, false)) continue;
    if (loans_ - runner->returned_at_loan > patience_ ||
        ticks_ - runner->returned_at_tick >= most_idle_ticks) {
      stale.splice(stale.end(), idle_, runner);
    } else {
      others_wait = true;
    }
  }
  return others_wait;
}

void RunnerPool::start_timer() noexcept {
  if (timer_generation_ == process_generation()) return;
  timer_generation_ = process_generation();
  try {
    std::thread([link = link_] {
      for (bool goes_on = true; goes_on;) {
        std::this_thread::sleep_for(tick_length);
        const std::lock_guard lock(link->lock);
        goes_on = link->pool != nullptr && link->pool->tick();
      }
    }).detach();
  } catch (const std::exception&) {
    return;  // The system allows no more threads. Later calls still free the runners.
  }
}

bool RunnerPool::tick() {
  std::list<Member> stale;
  bool goes_on = false;
  {
    const std::lock_guard lock(mutex_);
    ++ticks_;
    goes_on = move_stale(stale);
    if (!goes_on) timer_generation_ = 0;
    if (!stale.empty()) patience_ = least_patience;
  }
  release(std::move(stale));
  return goes_on;
}

void RunnerPool::release(std::list<Member> stale) noexcept {
  for (Member& runner : stale) {
    try {
      if (std::optional<std::string> fault = runner.take_last_fault()) {
        const std::lock_guard lock(mutex_);
        unreported_ = std::move(fault);
      }
    } catch (const std::exception&) {
      continue;  // The device has failed, which the next run will find too.
    }
  }
}

}  // namespace quench
