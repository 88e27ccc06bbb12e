#include "engine/weights/run_gate.h"

#include <chrono>
#include <mutex>

#include "base/error.h"
#include "base/work.h"

namespace quench {
namespace {

constexpr std::chrono::microseconds gate_poll(50);

}  // namespace

RunGate::Pass::Pass(RunGate& gate, Event* last_run) : gate_(gate), last_run_(last_run) {
  const std::lock_guard lock(gate_.mutex_);
  entry_ = gate_.passes_.insert(gate_.passes_.end(), this);
}

RunGate::Pass::~Pass() {
  const std::lock_guard lock(gate_.mutex_);
  gate_.passes_.erase(entry_);
}

void RunGate::Pass::lock() {
  const int generation = process_generation();
  user_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  in_use_ = generation;
  while (gate_.closed_ == generation) {
    in_use_ = 0;
    std::this_thread::sleep_for(gate_poll);
    in_use_ = generation;
  }
}

bool RunGate::is_in_use() {
  const std::lock_guard lock(mutex_);
  bool found = false;
  for (const Pass* pass : passes_) {
    if (pass->in_use_ != process_generation()) continue;
    if (pass->user_ == std::this_thread::get_id()) {
      fail("an engine cannot be refitted from within one of its runs. Refit it afterwards");
    }
    found = true;
  }
  return found;
}

void RunGate::between_runs(Stream stream, const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  const std::shared_ptr<void> reopen(nullptr, [&](void*) { closed_ = 0; });
  // A run that is under way may wait, in a callback, for one that is kept out. So the gate opens
  // now and then.
  std::chrono::milliseconds patience(100);
  closed_ = process_generation();
  for (auto since = Clock::now(); is_in_use(); std::this_thread::sleep_for(gate_poll)) {
    allow_interruption();
    if (Clock::now() - since < patience) continue;
    closed_ = 0;
    std::this_thread::sleep_for(20 * gate_poll);
    closed_ = process_generation();
    since = Clock::now();
    patience *= 2;
  }
  {
    const std::lock_guard lock(mutex_);
    for (const Pass* pass : passes_) {
      if (pass->last_run_ != nullptr) pass->last_run_->hold_back(stream);
    }
  }
  work();
}

}  // namespace quench
