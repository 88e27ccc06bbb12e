#include "cli/commands.h"

#include <quench/accuracy.h>
#include <quench/quench.h>

#include <chrono>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "cli/bench/sweep.h"
#include "cli/feeds.h"
#include "cli/files.h"
#include "cli/flags.h"
#include "cli/printing.h"
#include "cli/samples.h"
#include "engine/front_ends.h"
#include "engine/settings/file_uses.h"
#include "engine/settings/patterns.h"
#include "passes/requested_precision.h"

namespace quench::cli {
namespace {

namespace fs = std::filesystem;

bool builds_with_samples(const Arguments& arguments) {
  return arguments.builds_with_samples && !arguments.samples.empty();
}

/// With no --shape, a model is tuned for the inputs at hand.
BuildOptions options_for(const Arguments& arguments, const NamedTensors& inputs) {
  BuildOptions options;
  options.device = arguments.device;
  options.dump_folder = arguments.dump;
  if (arguments.ignore_code || arguments.trust_code) options.ignore_code = arguments.ignore_code;
  options.seed = arguments.seed;
  if (!arguments.timing_cache.empty()) {
    options.timing_cache = read_timing_cache(arguments.timing_cache, Log());
  }
  if (arguments.precision) options.precision = parse_precision(*arguments.precision);
  if (arguments.float_precision && is_quantized(options.precision)) {
    options.float_precision = parse_precision(*arguments.float_precision);
  }
  options.tolerance = arguments.tolerance;
  if (arguments.calibration) options.calibration = parse_calibration(*arguments.calibration);
  for (const std::string_view flag : arguments.node_precisions) {
    const size_t equals = flag.rfind('=');
    if (equals == flag.npos) fail("write --node-precision {} as NODE=PRECISION", flag);
    options.node_precisions[unquote(flag.substr(0, equals))] = {
        parse_precision(trim(flag.substr(equals + 1)))};
  }
  options.compact = arguments.compact;
  if (arguments.effort) options.effort = *arguments.effort;
  if (const std::optional<double> mib = arguments.workspace_mib) {
    if (!(*mib >= 0 && *mib < 1e12)) fail("--workspace {} is not a size in MiB", *mib);
    options.workspace_limit = static_cast<size_t>(*mib * 1024 * 1024);
  }
  for (const std::string_view flag : arguments.state) {
    const size_t equals = flag.find('=');
    if (equals == flag.npos) fail("write --state {} as OUTPUT=INPUT", flag);
    options.state[unquote(flag.substr(0, equals))] = unquote(flag.substr(equals + 1));
  }
  options.profiles = parse_profiles(arguments.shapes);
  if (options.profiles.empty() && !inputs.empty()) {
    Profile& profile = options.profiles.emplace_back();
    for (const auto& [name, input] : inputs) profile[name] = {input.dims, input.dims, input.dims};
  }
  return options;
}

/// Those that the flags name. The model adds its external data, and the names of its outputs.
FileUses files_named_by(const Arguments& arguments, bool is_plan) {
  FileUses files;
  files.reads(arguments.file, is_plan ? "the original plan" : "the model");
  for (const std::string& flag : arguments.inputs)
    files.reads(parse_input(flag).second, "the input");
  for (const fs::path& file : sample_files(arguments.samples)) files.reads(file, "the sample");
  if (fs::exists(arguments.calibration_cache)) {
    files.reads(arguments.calibration_cache, "the calibration cache");
  } else {
    add_output(files, arguments.calibration_cache, "the calibration cache");
  }
  add_output(files, arguments.timing_cache, "the timing cache");
  add_output(files, arguments.plan, "the plan");
  add_output(files, arguments.page, "the page");
  add_output(files, arguments.trace, "the trace");
  add_dump(files, arguments.dump);
  // These two may be one folder, but neither may be a file.
  for (const auto& [folder, role] : {std::pair{arguments.output_folder, "the folder for outputs"},
                                     std::pair{arguments.dump, "the folder for the dump"}}) {
    if (fs::is_directory(folder)) continue;
    if (fs::exists(folder)) fail("{} \"{}\" is a file. Name a folder", role, folder);
    FileUses(files).writes(folder, role);
  }
  return files;
}

/// What `run` writes.
void add_arrays(FileUses& files, const Arguments& arguments, const Model& model) {
  if (arguments.output_folder.empty()) return;
  for (const fs::path& path : output_paths(model, arguments.output_folder)) {
    files.writes(path, "the output");
  }
}

Engine load_plan(const Arguments& arguments, const LoadOptions& options, FileUses files) {
  Engine engine = Engine::load(arguments.file, options);
  add_arrays(files, arguments, engine.model());
  return engine;
}

Engine build_model(const Arguments& arguments, BuildOptions options, FileUses files) {
  const Model model = Model::read(arguments.file);
  add_model(files, model);
  add_arrays(files, arguments, model);
  if (builds_with_samples(arguments)) options.samples = samples_for(model, arguments);
  const std::string& cache = arguments.calibration_cache;
  if ((!cache.empty() && !is_quantized(options.precision)) ||
      (arguments.calibration && options.precision != Precision::int8)) {
    fail("calibration is for INT8. Add --precision int8");
  }
  const bool writes_cache = !cache.empty() && !fs::exists(cache);
  if (!cache.empty() && !writes_cache) options.scales = read_calibration_cache(cache);
  Engine engine = Engine::build(model, options);
  if (writes_cache) write_file(cache, calibration_cache_text(engine.scales(), options.calibration));
  return engine;
}

void refuse_shapes_for_plan(const Arguments& arguments) {
  if (!arguments.shapes.empty() && Engine::is_plan(arguments.file)) {
    fail("\"{}\" is a plan, which has its own profiles. Leave out --shape, or give the ONNX model",
         arguments.file);
  }
}

}  // namespace

std::vector<Sample> samples_for(const Model& model, const Arguments& arguments) {
  const std::vector<fs::path> pictures = sample_pictures(arguments.samples);
  if (!pictures.empty()) return read_pictures(pictures, model, arguments.pictures);
  if (arguments.pictures != PictureOptions() && fs::exists(arguments.samples)) {
    fail(
        "the --picture flags are for a folder of pictures without .npy or .npz files, which "
        "\"{}\" is not",
        arguments.samples);
  }
  return read_samples(arguments.samples, model);
}

Engine open_engine(const Arguments& arguments, const NamedTensors& inputs,
                   const std::vector<Profile>& profiles) {
  const bool is_plan = Engine::is_plan(arguments.file);
  const bool says_how_to_build =
      arguments.precision || arguments.tolerance || builds_with_samples(arguments) ||
      arguments.calibration || !arguments.calibration_cache.empty() ||
      !arguments.node_precisions.empty() || arguments.effort || arguments.workspace_mib;
  if (is_plan && says_how_to_build) {
    fail(
        "\"{}\" is a plan, which has its own --precision, --tolerance, --effort and --workspace. "
        "To change them, give the ONNX model",
        arguments.file);
  }
  if (is_plan && !arguments.state.empty()) {
    fail("\"{}\" is a plan, which has its own --state. To change it, give the ONNX model",
         arguments.file);
  }
  const FileUses files = files_named_by(arguments, is_plan);
  BuildOptions options = options_for(arguments, inputs);
  if (!profiles.empty()) options.profiles = profiles;
  Engine engine =
      is_plan ? load_plan(arguments, options, files) : build_model(arguments, options, files);
  if (options.timing_cache) write_timing_cache(arguments.timing_cache, *options.timing_cache);
  return engine;
}

std::vector<Profile> profiles_for(const Model& model, const Arguments& arguments) {
  return resolve_profiles(source_of(model).graph, parse_profiles(arguments.shapes));
}

Shapes shapes_to_use(const Engine& engine, const Arguments& arguments, const NamedTensors& inputs) {
  Shapes shapes;
  for (const auto& [name, input] : inputs) shapes[name] = input.dims;
  if (const auto points = typical_shapes(engine, profiles_for(engine.model(), arguments));
      !points.empty()) {
    shapes.insert(points.front().begin(), points.front().end());
  }
  return shapes;
}

void check_seconds(const Arguments& arguments) {
  if (!(arguments.seconds >= 0 && arguments.seconds < 1e9))
    fail("--seconds {} is not a duration", arguments.seconds);
}

void build_command(const Arguments& arguments) {
  refuse_shapes_for_plan(arguments);
  if (arguments.compact && Engine::is_plan(arguments.file)) {
    fail("\"{}\" is a plan, whose weights stay as they are. Give the ONNX model", arguments.file);
  }
  std::optional<Model> weights;
  if (!arguments.weights.empty()) {
    FileUses files = files_named_by(arguments, Engine::is_plan(arguments.file));
    add_model(files, weights.emplace(Model::read(arguments.weights)));
  }

  const auto start = std::chrono::steady_clock::now();
  const Engine engine = open_engine(arguments);
  if (weights) engine.refit(*weights);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  engine.save(arguments.plan);
  fmt::print("{}: {} on {}, built in {:.1f} s\n", arguments.plan, to_string(engine.precision()),
             engine.device(), took.count());
}

void run_command(const Arguments& arguments) {
  refuse_shapes_for_plan(arguments);
  const NamedTensors inputs = read_inputs(arguments.inputs);
  const Engine engine = open_engine(arguments, inputs);
  const std::vector<Array> outputs = engine.run(to_feeds(engine, inputs));
  for (const fs::path& path : write_outputs(engine, outputs, arguments.output_folder)) {
    fmt::print("{}\n", path.string());
  }
}

void inspect_command(const Arguments& arguments) {
  const Engine engine = open_engine(arguments);
  const Report report = engine.inspect(shapes_to_use(engine, arguments));
  fmt::print("{}",
             arguments.json ? to_json(engine, report) + "\n" : inspection_text(engine, report));
}

}  // namespace quench::cli
