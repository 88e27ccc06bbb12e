#include <fmt/format.h>
#include <quench/accuracy.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <set>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/doctor/trials.h"
#include "cpu/cpu_device.h"
#include "cuda/cuda_device.h"
#include "cuda/diagnosis.h"
#include "engine/settings/devices.h"

namespace quench::cli {
namespace {

/// At once, so that a report shows how far it came if the process dies.
void print_row(std::string_view subject, std::string_view text) {
  fmt::print("{:<10}{}\n", subject, printable(text));
  std::fflush(stdout);
}

void print_host() {
  utsname system = {};
  uname(&system);
  print_row("Quench", fmt::format("{}, on {} {} {}", version(), system.sysname, system.release,
                                  system.machine));
  print_row("CPU", cpu::open_device()->description());
  std::set<std::string_view> settings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (setting.starts_with("QUENCH_PYTHON=")) continue;  // The command sets it itself.
    if (setting.starts_with("QUENCH_") || setting.starts_with("CUDA_VISIBLE_DEVICES=")) {
      settings.insert(setting);
    }
  }
  if (!settings.empty()) print_row("Settings", fmt::format("{}", fmt::join(settings, " ")));
}

/// The relative L2 error that rounding explains, with a wide margin.
double error_limit(Precision precision) {
  if (precision == Precision::fp32) return 1e-4;
  if (precision == Precision::fp8) return 8e-2;
  return precision == Precision::tf32 || precision == Precision::fp16 ? 5e-3 : 3e-2;
}

/// Prints its row, and gives whether it passed.
bool run_trial(const KernelTrial& trial, const std::string& device) {
  BuildOptions options;
  options.device = device;
  options.cache_folder = "";
  options.log = [](Severity severity, std::string_view message) {
    if (severity <= Severity::warning) Log().write(severity, message);
  };
  options.precision = trial.precision;
  options.effort = 0;
  if (trial.precision == Precision::int8 || trial.precision == Precision::fp8) {
    options.samples = {{trial.feeds}};
  }
  if (!trial.library.empty()) setenv("QUENCH_TACTIC", (trial.library + "#0").c_str(), 1);

  const std::string name = fmt::format("{:<12} {}", trial.family, to_string(trial.precision));
  try {
    const Engine engine = Engine::build(trial.model, options);
    // With no bound, the check does not go on to look for a node to blame.
    const CheckOptions judging = {options, std::numeric_limits<double>::max(), {{trial.feeds}}};
    const double error =
        std::ranges::max(check(engine, judging).outputs, {}, &CheckReport::Output::error).error;
    const bool passed = error <= error_limit(trial.precision);
    std::vector<std::string> tactics;
    for (const Step& step : engine.inspect().steps) {
      if (step.kind != "arguments") tactics.push_back(step.tactic);
    }
    // Where a library fails or declines, Quench's own kernels take its place.
    const bool is_meant = std::ranges::any_of(
        tactics, [&](const std::string& tactic) { return tactic.starts_with(trial.library); });
    print_row(!passed    ? "WRONG"
              : is_meant ? "ok"
                         : "unused",
              fmt::format("{}  {:.1e}  {}", name, error, fmt::join(tactics, "; ")));
    return passed;
  } catch (const Error& error) {
    print_row("FAILED", fmt::format("{}  {}", name, error.what()));
    return false;
  }
}

bool run_trials(const std::string& device, const std::vector<cuda::Finding>& findings) {
  fmt::print("\nEach kernel family on {}, and its error against the CPU's float32 reference:\n",
             device);
  int failures = 0;
  for (const KernelTrial& trial : kernel_trials()) {
    const auto library = std::ranges::find(findings, trial.family, &cuda::Finding::subject);
    const bool can_run = trial.library.empty() || (library != findings.end() && library->works);
    if (can_run && !run_trial(trial, device)) ++failures;
  }
  if (failures == 0) {
    fmt::print("\nAll passed.\n");
  } else {
    fmt::print("\n{} did not pass. Please report this, with all of the text above.\n", failures);
  }
  return failures == 0;
}

}  // namespace

bool doctor_command(const Arguments& arguments) {
  const DeviceChoice choice = parse_device(arguments.device);
  print_host();
  if (choice.kind == DeviceChoice::Kind::cpu) return run_trials("cpu", {});

  const std::vector<cuda::Finding> findings = cuda::diagnose(choice.ordinal);
  for (const cuda::Finding& finding : findings) print_row(finding.subject, finding.text);
  const std::string gpu = choice.ordinal ? fmt::format("cuda:{}", *choice.ordinal) : "cuda";
  if (findings.back().works || !findings.back().is_required) return run_trials(gpu, findings);

  const bool has_no_gpu = cuda::unavailable_reason() && !cuda::is_out_of_order();
  if (has_no_gpu && choice.kind == DeviceChoice::Kind::automatic) return run_trials("cpu", {});
  fmt::print("\nThe GPU cannot be used until that is mended. `--device cpu` tests the CPU.\n");
  return false;
}

}  // namespace quench::cli
