#include <fmt/core.h>

#include <chrono>

#include "base/files.h"
#include "cli/commands.h"
#include "cli/printing.h"
#include "cli/profile/documents.h"

namespace quench::cli {
namespace {

namespace fs = std::filesystem;

/// Each step has its median time.
Report typical_profile(Context& context, const Feeds& feeds, double seconds) {
  constexpr size_t least_runs = 3;
  constexpr size_t most_runs = 1000;
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  Report report;
  std::vector<std::vector<double>> times;
  for (size_t run = 0; run < least_runs || (run < most_runs && Clock::now() < end); ++run) {
    report = context.profile(feeds);
    times.resize(report.steps.size());
    for (size_t i = 0; i < times.size(); ++i) {
      times[i].push_back(report.steps[i].milliseconds.value_or(0));
    }
  }
  for (size_t i = 0; i < times.size(); ++i) report.steps[i].milliseconds = median_of(times[i]);
  return report;
}

}  // namespace

void profile_command(const Arguments& arguments) {
  check_seconds(arguments);
  const NamedTensors inputs = read_inputs(arguments.inputs);
  const Engine engine = open_engine(arguments, inputs);
  Feeds feeds = to_feeds(engine, inputs);
  add_generated_feeds(engine, engine.complete_shapes(shapes_to_use(engine, arguments, inputs)),
                      feeds);

  Context context = engine.create_context();
  const double half = arguments.seconds / 2;
  ProfiledRun run = {.title = fs::path(arguments.file).filename()};
  run.latency_ms = median_of(
      context.benchmark(feeds, {.warm_up_seconds = half / 5, .seconds = half, .least_runs = 3})
          .latencies);
  run.report = typical_profile(context, feeds, half);
  run.roofline = measure_roofline(engine, run.report);

  if (!arguments.page.empty()) write_file(arguments.page, profile_page(engine, run));
  if (!arguments.trace.empty()) write_file(arguments.trace, profile_trace(engine, run));
  fmt::print("{}", arguments.json ? profile_json(engine, run) : slowest_steps_text(engine, run));
}

}  // namespace quench::cli
