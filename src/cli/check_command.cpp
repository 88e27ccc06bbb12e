#include <quench/accuracy.h>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "passes/requested_precision.h"

namespace quench::cli {
namespace {

std::string verdict_text(const CheckReport& report) {
  std::string text;
  for (const auto& [name, error, elementwise_error] : report.outputs) {
    text += fmt::format("{:<9}{}: relative L2 error {:.1e}",
                        error <= report.tolerance ? "ok" : "MISMATCH", printable(name), error);
    if (error < elementwise_error) {
      text += fmt::format(" ({:.1e} before allowing for near-ties)", elementwise_error);
    }
    text += '\n';
  }
  text += fmt::format("The tolerance is {:g}.\n", report.tolerance);
  for (const std::string& warning : report.warnings) text += fmt::format("Warning: {}.\n", warning);
  if (!report.fault) return text;
  const Fault& fault = *report.fault;
  const std::string_view verb = fault.kind == Fault::Kind::overflow ? "overflows"
                                : fault.kind == Fault::Kind::drift  ? "drifts"
                                                                    : "is wrong";
  return text + fmt::format("\n{} \"{}\" {}. Its values run from {:.3g} to {:.3g}.\n{}\n{}\n",
                            printable(fault.op_type), printable(fault.node), verb, fault.low,
                            fault.high, printable(fault.explanation), fault.remedy);
}

}  // namespace

bool check_command(Arguments arguments) {
  CheckOptions options;
  options.seed = arguments.seed;
  // Here these say how to judge the engine. They do not repair it.
  options.tolerance = std::exchange(arguments.tolerance, std::nullopt);
  const std::string& samples = arguments.samples;
  arguments.builds_with_samples =
      arguments.precision && is_quantized(parse_precision(*arguments.precision));

  const NamedTensors inputs = read_inputs(arguments.inputs);
  const Engine engine = open_engine(arguments, inputs);
  if (!samples.empty()) options.samples = samples_for(engine.model(), arguments);
  if (!inputs.empty() || samples.empty()) {
    Feeds feeds = to_feeds(engine, inputs);
    feeds.merge(generate_feeds(engine, shapes_to_use(engine, arguments, inputs)));
    options.samples.push_back({std::move(feeds), inputs.empty() ? "generated" : "--input"});
  }
  const CheckReport report = check(engine, options);
  fmt::print("{}", arguments.json ? to_json(report) + "\n" : verdict_text(report));
  return !report.fault;
}

}  // namespace quench::cli
