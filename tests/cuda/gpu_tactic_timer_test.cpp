#include <gmock/gmock.h>

#include "cuda/gpu_fixture.h"
#include "cuda/layers.h"
#include "cuda/tune/tactic_timer.h"

namespace quench::cuda {
namespace {

using testing::Layers;
using GpuTacticTimer = testing::GpuTest;

CanonicalRegion scaling_by(double factor) {
  const Schedule schedule =
      testing::gpu_schedule([&](Layers& net) { return ir::mul(net.input({100'000}), factor); });
  return canonicalise(schedule, schedule.regions.at(0));
}

TEST_F(GpuTacticTimer, DropsTacticsThatAreWrongOrCannotBeLaunched) {
  const Context context = bind_context(std::nullopt);
  const ContextScope scope(context);
  const CompileOptions compile_options = options();
  KernelStore kernels(context, compile_options);
  const auto tactic_for = [&](const CanonicalRegion& canonical) {
    Tactic tactic = Tactic::of(
        kernel_tactics({canonical.schedule, canonical.region(), context.gpu, {}}).front());
    kernels.load(tactic.sources());
    tactic.link(kernels);
    return tactic;
  };
  const CanonicalRegion canonical = scaling_by(3);
  const Tactic right = tactic_for(canonical);
  const Tactic wrong = tactic_for(scaling_by(4));
  const Tactic idle = {.name = "idle"};
  Tactic oversized = right;
  std::get<KernelCall>(oversized.calls.at(0)).kernel.shared_bytes = 1 << 20;

  const Instruments instruments(context);
  const std::vector<Outcome> outcomes =
      TacticTimer(context, instruments, true)
          .race(canonical, {}, {wrong, right, idle, oversized, right});
  std::vector<bool> usable;
  for (const Outcome& outcome : outcomes) usable.push_back(std::isfinite(outcome.microseconds));
  EXPECT_THAT(usable, ::testing::ElementsAre(false, true, false, false, true));
  EXPECT_THAT(outcomes[0].fault, ::testing::HasSubstr("results differ"));
}

}  // namespace
}  // namespace quench::cuda
