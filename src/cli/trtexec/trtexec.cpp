#include "cli/trtexec/trtexec.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/files.h"
#include "cli/feeds.h"
#include "cli/files.h"
#include "cli/tensorrt.h"
#include "cli/trtexec/options.h"
#include "cli/trtexec/precision.h"
#include "cli/trtexec/reports.h"
#include "engine/file_uses.h"

namespace quench::trtexec {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The first of the entries' names that no input has.
template <typename Entries, typename Inputs>
std::optional<std::string> describe_stray_name(const Entries& entries, const Inputs& inputs) {
  std::vector<std::string> names;
  for (const auto& input : inputs) names.push_back(input.name);
  for (const auto& entry : entries) {
    if (std::ranges::any_of(names, std::bind_front(matches, entry.first))) continue;
    return fmt::format("the model has no input \"{}\". Its inputs are \"{}\"", entry.first,
                       fmt::join(names, "\", \""));
  }
  return std::nullopt;
}

FileUses files_named_by(const Options& options) {
  FileUses files;
  files.reads(options.onnx, "the model");
  files.reads(options.load_engine, "--loadEngine");
  files.reads(options.calibration_cache, "--calib");
  for (const auto& [name, file] : options.input_files) files.reads(file, "--loadInputs");
  cli::add_output(files, options.save_engine, "--saveEngine");
  cli::add_output(files, options.export_layers, "--exportLayerInfo");
  if (options.load_engine.empty())
    cli::add_output(files, options.timing_cache, "--timingCacheFile");
  if (!options.skip_inference) {
    cli::add_output(files, options.export_times, "--exportTimes");
    cli::add_output(files, options.export_output, "--exportOutput");
    cli::add_output(files, options.export_profile, "--exportProfile");
  }
  return files;
}

// Building

std::vector<ModelPort> with_types(std::vector<ModelPort> ports, const std::vector<DType>& types,
                                  std::string_view side) {
  if (types.size() > 1 && types.size() != ports.size()) {
    fail("--{0}IOFormats has {1} formats for {2} {0}s. Give one for each, or one for all", side,
         types.size(), ports.size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    std::optional<DType>& dtype = ports[i].dtype;
    if (dtype) dtype = tensorrt::binding_type(*dtype);
    if (!types.empty()) dtype = types[i % types.size()];
  }
  return ports;
}

/// A corner that is left out is the same as `opt`, which in turn is `max` or `min`.
std::optional<ShapeRange> range_for(const ProfileFlags& flags, const std::string& input) {
  const Dims* min = find_for(flags.min, input);
  const Dims* max = find_for(flags.max, input);
  const Dims* opt = find_for(flags.opt, input);
  if (opt == nullptr) opt = max != nullptr ? max : min;
  if (opt == nullptr) return std::nullopt;
  return ShapeRange{min != nullptr ? *min : *opt, *opt, max != nullptr ? *max : *opt};
}

Profile make_profile(const ProfileFlags& flags, const std::vector<ModelPort>& inputs,
                     const Log& log) {
  std::optional<std::string> stray;
  for (const Shapes* shapes : {&flags.min, &flags.opt, &flags.max}) {
    if (!stray) stray = describe_stray_name(*shapes, inputs);
  }
  Profile profile;
  for (const ModelPort& input : inputs) {
    if (const std::optional<ShapeRange> range = range_for(flags, input.name)) {
      profile[input.name] = *range;
    } else if (input.shape && std::ranges::count(*input.shape, -1) > 0) {
      // A stray name is harmless where the exporter dropped an input. Here it is a slip.
      if (stray) fail("{}", *stray);
      Dims shape = *input.shape;
      std::ranges::replace(shape, -1, 1);
      log(Severity::warning, "input \"{}\" is dynamic, but has no shapes. It is built as {}",
          input.name, shape_text(shape));
      profile[input.name] = {shape, shape, shape};
    }
  }
  if (stray) log(Severity::warning, "{}", *stray);
  return profile;
}

std::vector<Profile> make_profiles(const Options& options, const Model& model, const Log& log) {
  std::vector<ProfileFlags> all = options.profiles;
  if (all.empty()) all.push_back({.opt = options.shapes});
  std::vector<Profile> profiles;
  for (const ProfileFlags& flags : all)
    profiles.push_back(make_profile(flags, model.inputs(), log));
  return profiles;
}

Engine build_engine(const Options& options, FileUses files, const Log& log) {
  Model model = Model::read(options.onnx);
  add_model(files, model);
  model.set_ports(with_types(model.inputs(), options.input_types, "input"),
                  with_types(model.outputs(), options.output_types, "output"));
  if (options.detailed) model.set_metadata(tensorrt::verbosity_key, "DETAILED");

  BuildOptions build = options.build;
  build.profiles = make_profiles(options, model, log);
  if (!options.timing_cache.empty()) {
    build.timing_cache = cli::read_timing_cache(options.timing_cache, log);
  }
  choose_precisions(options, model, build, log);
  const Clock::time_point start = Clock::now();
  Engine engine = Engine::build(model, build);
  log(Severity::info, "Engine built in {:g} sec.", seconds_since(start));
  if (build.timing_cache) cli::write_timing_cache(options.timing_cache, *build.timing_cache);
  return engine;
}

Engine load_engine(const Options& options, const Log& log) {
  const Clock::time_point start = Clock::now();
  Engine engine = Engine::load(options.load_engine, options.build);
  log(Severity::info, "Engine deserialized in {:g} sec.", seconds_since(start));
  return engine;
}

// Running

void check_within(const ShapeRange& range, const std::string& name, const Dims& shape) {
  if (!std::ranges::equal(range.min, shape, std::less_equal()) ||
      !std::ranges::equal(shape, range.max, std::less_equal())) {
    fail(
        "input \"{}\" is given the shape {}, but the profile allows {} to {}. Build for a wider "
        "one",
        name, shape_text(shape), shape_text(range.min), shape_text(range.max));
  }
}

std::vector<Dims> shapes_to_run(const Engine& engine, const Options& options) {
  const size_t count = std::max<size_t>(engine.profiles().size(), 1);
  const size_t chosen = options.trace.profile.value_or(0);
  if (chosen >= count) fail("--useProfile={}: the engine has {}, numbered from 0", chosen, count);
  if (const auto stray = describe_stray_name(options.shapes, engine.inputs());
      stray && !options.load_engine.empty()) {
    fail("--shapes: {}", *stray);
  }
  std::vector<Dims> shapes = tensorrt::typical_shapes(engine, chosen);
  const Profile profile = engine.profiles().empty() ? Profile() : engine.profiles()[chosen];
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::string& name = engine.inputs()[i].name;
    if (const Dims* given = find_for(options.shapes, name)) shapes[i] = *given;
    if (profile.contains(name)) check_within(profile.at(name), name, shapes[i]);
  }
  return shapes;
}

Feeds make_feeds(const Engine& engine, const Options& options) {
  if (const auto stray = describe_stray_name(options.input_files, engine.inputs())) {
    fail("--loadInputs: {}", *stray);
  }
  const std::vector<Dims> shapes = shapes_to_run(engine, options);
  Feeds feeds;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const TensorInfo& input = engine.inputs()[i];
    const std::string* file = find_for(options.input_files, input.name);
    if (file == nullptr) continue;
    const Bytes bytes = read_file(*file);
    if (const size_t needed = size_in_bytes(input.dtype, shapes[i]); bytes.size() != needed) {
      fail("\"{}\" has {} bytes, but input \"{}\" is {} {}, which is {}. Write it with tofile()",
           *file, bytes.size(), input.name, to_string(input.dtype), shape_text(shapes[i]), needed);
    }
    feeds[input.name] = to_array({input.dtype, shapes[i], bytes});
  }
  cli::add_generated_feeds(engine, shapes, feeds);
  return feeds;
}

void run_engine(const Engine& engine, const Options& options, const Log& log) {
  const Feeds feeds = make_feeds(engine, options);
  TraceOptions trace = options.trace;
  trace.profile =
      engine.profiles().empty() ? std::nullopt : std::optional(trace.profile.value_or(0));
  Context context = engine.create_context();
  context.prefer_profile(trace.profile);
  context.on_bad_index([&log, is_first = true](std::string_view message) mutable {
    if (std::exchange(is_first, false)) log.write(Severity::error, message);
  });
  const std::vector<Array> outputs = context.run(feeds);

  for (const TensorInfo& input : engine.inputs()) {
    log(Severity::info, "Input binding for {} with dimensions {} is created.", input.name,
        shape_text(feeds.at(input.name).shape));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    log(Severity::info, "Output binding for {} with dimensions {} is created.",
        engine.outputs()[i].name, shape_text(outputs[i].shape));
  }
  log(Severity::info, "Starting inference");
  report_times(engine.trace(feeds, trace), options, log);
  report_outputs(engine, outputs, options, log);
  report_profile(context, feeds, options, log);
}

void execute(Options options) {
  const Log log(stamped_lines(options.verbose));
  options.build.log = stamped_lines(options.verbose, "[TRT] ");
  log(Severity::info, "{}", tensorrt::introduction());
  if (!options.ignored.empty()) {
    log(Severity::info, "These have no effect here: --{}", fmt::join(options.ignored, " --"));
  }
  const FileUses files = files_named_by(options);

  const Engine engine =
      options.load_engine.empty() ? build_engine(options, files, log) : load_engine(options, log);
  log(Severity::info, "Selected Device: {}", engine.device_description());
  if (!options.save_engine.empty()) engine.save(options.save_engine);
  report_layers(engine, options, log);
  if (!options.skip_inference) run_engine(engine, options, log);
}

}  // namespace

int run(const std::vector<std::string>& arguments) {
  std::string_view release = "[TensorRT v101303] [b9]";
  const auto announce = [&](std::string_view state) {
    fmt::print("&&&& {} TensorRT.trtexec {} # {}\n", state, release,
               printable(fmt::format("trtexec {}", fmt::join(arguments, " "))));
    std::fflush(stdout);
  };
  try {
    if (tensorrt::acts_as_8()) release = "[TensorRT v8601]";
    announce("RUNNING");
    const Options options = parse_options(arguments);
    if (options.help) {
      fmt::print("{}", help_text());
    } else {
      execute(options);
    }
    announce("PASSED");
    return 0;
  } catch (const std::exception& error) {
    stamped_lines(false)(Severity::error, error.what());
    announce("FAILED");
    return 1;
  }
}

}  // namespace quench::trtexec
