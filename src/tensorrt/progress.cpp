#include "tensorrt/progress.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

constexpr const char* root_phase = "Building engine";

/// Turns a build's reports into phases, one after another, inside a root phase of one step.
class Phases {
 public:
  explicit Phases(ProgressMonitor& monitor) : monitor_(monitor) {
    monitor_.phase_start(root_phase, std::nullopt, 1);
  }

  void report(std::string_view phase, int done, int total) {
    if (total <= 0) {  // A phase of unknown length is one step.
      done = 0;
      total = 1;
    }
    if (phase_ != phase || total != total_ || done < done_) {
      advance(total_);
      finish_phase();
      phase_ = phase;
      done_ = 0;
      total_ = total;
      monitor_.phase_start(*phase_, root_phase, total);
    }
    advance(std::min(done, total));
  }

  void complete() {
    advance(total_);
    step(root_phase, 0);
  }

  void finish() {
    finish_phase();
    monitor_.phase_finish(root_phase);
  }

 private:
  void advance(int done) {
    while (phase_ && done_ < done) step(*phase_, done_++);
  }

  void step(const std::string& phase, int number) {
    if (!monitor_.step_complete(phase, number)) fail("the progress monitor cancelled the build");
  }

  void finish_phase() {
    if (const auto phase = std::exchange(phase_, std::nullopt)) monitor_.phase_finish(*phase);
  }

  ProgressMonitor& monitor_;
  std::optional<std::string> phase_;
  int done_ = 0;
  int total_ = 0;
};

}  // namespace

Engine build_monitored(const Model& model, BuildOptions options, ProgressMonitor& monitor) {
  Phases phases(monitor);
  options.progress = [&phases, earlier = options.progress](std::string_view phase, int done,
                                                           int total) {
    if (earlier) earlier(phase, done, total);
    phases.report(phase, done, total);
  };
  // No destructor can finish the phases, since the monitor may throw.
  std::optional<Engine> engine;
  try {
    engine = Engine::build(model, options);
    phases.complete();
  } catch (...) {
    phases.finish();
    throw;
  }
  phases.finish();
  return *std::move(engine);
}

}  // namespace quench::tensorrt
