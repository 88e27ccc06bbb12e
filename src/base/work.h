#pragma once

#include <cstdint>
#include <functional>

/// Bounds and interrupts long work. The few functions that all such work goes through count it, so
/// no loop above them needs a check of its own. Each thread has its own count.
namespace quench {

/// A step takes some tens of nanoseconds. Inside the last two functions this may throw, though
/// never an Error, so that code which recovers from those lets it pass.
void count_work(int64_t steps);

/// For slow work that has no limit, such as a pass over the weights.
void allow_interruption();

/// Gives false, having abandoned `work`, if that takes more than `steps`.
bool finishes_within(int64_t steps, const std::function<void()>& work);

/// Calls `poll` several times a second during `work`. What it throws ends the work, and reaches the
/// caller.
void run_interruptibly(const std::function<void()>& poll, const std::function<void()>& work);

}  // namespace quench
