#include "engine/runner_pool.h"

namespace quench {
namespace {

/// Streams get a runner each, so that their work overlaps, until this many are idle. After that
/// runners move between streams, as each holds an arena.
constexpr size_t most_idle_runners = 4;

}  // namespace

RunnerPool::Loan RunnerPool::take(std::optional<Stream> stream) {
  const bool capturing = stream && model_.device().is_capturing(*stream);
  const std::lock_guard lock(mutex_);
  const auto found = best_idle(stream, capturing);
  if (found == idle_.end()) return lent_.emplace(lent_.end(), model_, idle_.size() + lent_.size());
  lent_.splice(lent_.end(), idle_, found);
  return found;
}

void RunnerPool::give_back(Loan loan) noexcept {
  loan->prefer_profile(std::nullopt);
  loan->lend_arena({});
  loan->forget_input_values();
  const std::lock_guard lock(mutex_);
  idle_.splice(idle_.begin(), lent_, loan);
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
    // A runner gathers graphs and memory with use, so those made for a rare peak are used last.
    const bool is_free = !runner->busy_stream() || runner->busy_stream() == stream;
    if (is_free && (oldest_free == idle_.end() || runner->number < oldest_free->number)) {
      oldest_free = runner;
    }
    longest_idle = runner;
    ++usable;
  }
  if (oldest_free != idle_.end()) return oldest_free;
  return usable < most_idle_runners ? idle_.end() : longest_idle;
}

}  // namespace quench
