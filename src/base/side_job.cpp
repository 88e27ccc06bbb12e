#include "base/side_job.h"

#include <chrono>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "base/parallel.h"
#include "base/work.h"

namespace quench {

void SideJob::start() {
  if (std::exchange(has_started_, true) || thread_count() == 1) return;
  const auto stop_if_abandoned = [this] {
    if (is_abandoned_) throw std::runtime_error("abandoned");
  };
  try {
    running_ = std::async(std::launch::async, [this, stop_if_abandoned] {
      run_interruptibly(stop_if_abandoned, work_);
    });
  } catch (const std::system_error&) {
    return;  // The system allows no more threads.
  }
}

void SideJob::finish() {
  if (!running_.valid()) return work_();
  while (running_.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    allow_interruption();
  }
  running_.get();
}

}  // namespace quench
