#include "cli/cli.h"

#include <quench/quench.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "tensorrt/plugins/registry.h"

namespace quench::cli {
namespace {

constexpr int mismatch = 1;
constexpr int refused = 2;

void add_list(CLI::App& command, const std::string& flag, std::vector<std::string>& values,
              const std::string& form, const std::string& help) {
  command.add_option(flag, values, help)->type_name(form)->allow_extra_args(false);
}

/// --precision, and a flag for each of its values. Beside --int8 or --fp8, another is for what
/// stays float.
void add_precision(CLI::App& command, Arguments& arguments) {
  CLI::Option* named = command.add_option("--precision", arguments.precision,
                                          "fp32, tf32 (the default), fp16, bf16, int8 or fp8");
  const auto add_flag = [&](const std::string& name, const std::function<void()>& action) {
    return command.add_flag_callback("--" + name, action, "As --precision " + name)
        ->excludes(named);
  };
  std::vector<CLI::Option*> floats;
  for (const char* name : {"fp32", "tf32", "fp16", "bf16"}) {
    CLI::Option* flag = add_flag(name, [&arguments, name] {
      arguments.float_precision = name;
      if (!arguments.precision) arguments.precision = name;
    });
    for (CLI::Option* other : floats) flag->excludes(other);
    floats.push_back(flag);
  }
  CLI::Option* int8 = add_flag("int8", [&arguments] { arguments.precision = "int8"; });
  add_flag("fp8", [&arguments] { arguments.precision = "fp8"; })->excludes(int8);
}

/// --samples, and the flags that say how its pictures become the model's input.
void add_samples(CLI::App& command, Arguments& arguments) {
  CLI::Option* samples =
      command.add_option("--samples", arguments.samples, "Typical inputs: .npy, .npz or pictures")
          ->type_name("DIR");
  const auto add = [&](const std::string& name, auto& value, const std::string& help) {
    return command.add_option("--picture-" + name, value, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->needs(samples);
  };
  PictureOptions& pictures = arguments.pictures;
  add("range", pictures.range, "What white becomes at first; 1 by default");
  add("mean", pictures.means, "Is then subtracted")->type_name("R,G,B");
  add("std", pictures.deviations, "Then divides")->type_name("R,G,B");
  add("channels", pictures.channels, "Their order; rgb by default")
      ->check(CLI::IsMember({"rgb", "bgr"}));
  add("size", pictures.size, "Where the model leaves it open")->type_name("H,W");
}

/// Adds a command with the options that all share.
CLI::App& add_command(CLI::App& app, Arguments& arguments, const std::string& name,
                      const std::string& summary,
                      const std::function<void(const Arguments&)>& action) {
  CLI::App& command = *app.add_subcommand(name, summary);
  command.callback([&arguments, action] {
    for (const std::string& library : arguments.plugins) tensorrt::load_plugin_library(library);
    action(arguments);
  });
  command
      .add_option("file", arguments.file, name == "build" ? "An ONNX model" : "A model or a plan")
      ->required();
  add_precision(command, arguments);
  command.add_option("--tolerance", arguments.tolerance,
                     name == "check" ? "The largest relative L2 error that passes"
                                     : "Raise nodes until the relative L2 error is within this");
  add_samples(command, arguments);
  command.add_option("--calibration", arguments.calibration,
                     "For int8: least-error (the default), entropy or min-max");
  command
      .add_option("--calibration-cache", arguments.calibration_cache,
                  "INT8 or FP8 scales to read, or else to write")
      ->type_name("FILE");
  add_list(command, "--node-precision", arguments.node_precisions, "NODE=PRECISION",
           "For one ONNX node");
  add_list(command, "--shape", arguments.shapes, "NAME=SIZES",
           "As x=1..8..32,3,224,224: each axis is a size or min..opt..max. NAME may have a *, "
           "or be that of an axis");
  add_list(command, "--state", arguments.state, "OUTPUT=INPUT",
           "What a sequence keeps between steps, as 'present.*=past_key_values.*'");
  add_list(command, "--plugin", arguments.plugins, "FILE", "A library of TensorRT plugins to load");
  command.add_option("--device", arguments.device, "auto (the default), cpu, cuda or cuda:N");
  command.add_option("--effort", arguments.effort, "Of tuning, from 0 to 5; 3 by default");
  command
      .add_option("--workspace", arguments.workspace_mib, "Most scratch memory; 1024 by default")
      ->type_name("MIB");
  command.add_option("--timing-cache", arguments.timing_cache, "Tuning results to use and update")
      ->type_name("FILE");
  command.add_option("--dump", arguments.dump, "Write the graphs, schedule and kernels here")
      ->type_name("DIR");
  CLI::Option* trust = command.add_flag("--trust-code", arguments.trust_code,
                                        "Run the machine code in the plan, rather than compile it");
  command
      .add_flag("--ignore-code", arguments.ignore_code,
                "Leave that code unread, even if QUENCH_TRUST_CODE is 1")
      ->excludes(trust);
  // A plan keeps no seed.
  if (name != "build" && name != "inspect") {
    command.add_option("--seed", arguments.seed, "Makes random operators repeatable")
        ->check(CLI::NonNegativeNumber);
  }
  return command;
}

void add_commands(CLI::App& app, Arguments& arguments, int& status) {
  CLI::App& build =
      add_command(app, arguments, "build", "Compile a model to a plan", build_command);
  build.add_option("-o,--output", arguments.plan, "The plan")->type_name("FILE")->required();
  build.add_flag("--compact", arguments.compact, "Store the weights in half precision");
  build.add_option("--weights", arguments.weights, "Refit with those of a model of the same graph")
      ->type_name("MODEL");

  CLI::App& run = add_command(app, arguments, "run", "Run once, on .npy files", run_command);
  add_list(run, "--input", arguments.inputs, "NAME=FILE", "One for each input");
  run.add_option("-o,--output", arguments.output_folder, "Receives <output>.npy for each output")
      ->type_name("DIR")
      ->required();

  CLI::App& bench = add_command(app, arguments, "bench", "Measure speed and memory", bench_command);
  add_list(bench, "--input", arguments.inputs, "NAME=FILE", "Instead of generated values");
  bench.add_option("--seconds", arguments.seconds, "How long to measure; 1 by default");
  bench.add_flag("--sweep", arguments.sweep, "Measure at every profile, not only the first");
  bench.add_option("--batch", arguments.batches, "Measure at each of these batch sizes")
      ->type_name("1,8,32")
      ->delimiter(',')
      ->allow_extra_args(false);
  bench.add_option("--against", arguments.against, "Time this runtime too, on the same inputs")
      ->check(CLI::IsMember({"onnxruntime"}));
  bench.add_flag("--json", arguments.json, "Print JSON");

  CLI::App& check = add_command(
      app, arguments, "check", "Compare with the reference, and find any fault",
      [&status](const Arguments& given) { status = check_command(given) ? 0 : mismatch; });
  add_list(check, "--input", arguments.inputs, "NAME=FILE", "Instead of generated values");
  check.add_flag("--json", arguments.json, "Print JSON");

  CLI::App& inspect =
      add_command(app, arguments, "inspect", "Show inputs, outputs and kernels", inspect_command);
  inspect.add_flag("--json", arguments.json, "Print JSON");

  CLI::App& profile = add_command(app, arguments, "profile", "Time each step", profile_command);
  profile.add_option("-o,--output", arguments.page, "A page to look at")->type_name("FILE");
  profile.add_option("--trace", arguments.trace, "A trace for Perfetto")->type_name("FILE");
  add_list(profile, "--input", arguments.inputs, "NAME=FILE", "Instead of generated values");
  profile.add_option("--seconds", arguments.seconds, "How long to measure; 1 by default");
  profile.add_flag("--json", arguments.json, "Print JSON");

  CLI::App& doctor = *app.add_subcommand("doctor", "Examine this machine, and test the kernels");
  doctor.add_option("--device", arguments.device, "auto (the default), cpu, cuda or cuda:N");
  doctor.callback([&arguments, &status] { status = doctor_command(arguments) ? 0 : mismatch; });

  CLI::App& prefix =
      *app.add_subcommand("prefix", "Print the folder with the C++ headers and libraries");
  prefix.add_option("--tensorrt", arguments.tensorrt_release, "Those of this release of TensorRT")
      ->check(CLI::IsMember({"8", "10", "11"}));
  prefix.callback([&arguments] { prefix_command(arguments.tensorrt_release); });

  // The Python package's command answers this itself.
  CLI::App& serve = *app.add_subcommand("serve", "Serve plans over HTTP");
  serve.prefix_command()->set_help_flag();
  serve.callback([] {
    fail("serving needs the `quench` of the Python package. Run: pip install 'quenchrt[ray]'");
  });
}

}  // namespace

int run(std::vector<std::string> arguments) {
  CLI::App app("Compiles ONNX models into engines tuned for this machine, and runs them.",
               "quench");
  app.set_version_flag("--version", fmt::format("quench {}", version()));
  app.require_subcommand(0, 1);
  tensorrt::plugin_registry();  // So that a plan says which plugin it lacks.
  Arguments parsed;
  int status = 0;
  add_commands(app, parsed, status);

  std::ranges::reverse(arguments);  // CLI11 takes them from the back.
  try {
    app.parse(arguments);
    if (app.get_subcommands().empty()) fail("name a command\n{}", app.help());
    if (std::fflush(stdout) != 0) fail("cannot write the result to stdout");
    return status;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : refused;
  } catch (const std::exception& error) {
    Log().write(Severity::error, error.what());
    return refused;
  }
}

}  // namespace quench::cli
