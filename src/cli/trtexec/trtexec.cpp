#include "cli/trtexec/trtexec.h"

#include <fmt/format.h>

#include <chrono>

#include "base/error.h"
#include "base/files.h"
#include "cli/feeds.h"
#include "cli/files.h"
#include "cli/trtexec/options.h"
#include "cli/trtexec/reports.h"
#include "cli/trtexec/setup.h"
#include "engine/settings/file_uses.h"
#include "tensorrt/builder.h"
#include "tensorrt/plugins/registry.h"

namespace quench::trtexec {
namespace {

using tensorrt::CudaEngine;
using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::vector<std::string> input_names(const Engine& engine) {
  std::vector<std::string> names;
  for (const TensorInfo& input : engine.inputs()) names.push_back(input.name);
  return names;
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

CudaEngine build_engine(const Options& options, FileUses& files, const Log& log) {
  const Model model = Model::read(options.onnx);
  add_model(files, model);
  const tensorrt::Network network = make_network(model, options, log);
  const tensorrt::BuilderConfig config = make_config(network, options, log);
  const Clock::time_point start = Clock::now();
  CudaEngine engine = tensorrt::build_engine(network, config, options.setting);
  log(Severity::info, "Engine built in {:g} sec.", seconds_since(start));
  if (config.timing_cache) cli::write_timing_cache(options.timing_cache, *config.timing_cache);
  return engine;
}

CudaEngine load_engine(const Options& options, const Log& log) {
  const Clock::time_point start = Clock::now();
  CudaEngine engine(Engine::load(options.load_engine, options.setting), Log(options.setting.log));
  log(Severity::info, "Engine deserialized in {:g} sec.", seconds_since(start));
  return engine;
}

// Running

std::vector<Dims> shapes_to_run(const CudaEngine& engine, int64_t profile, const Options& options) {
  const std::vector<std::string> names = input_names(engine.compiled());
  if (const auto stray = describe_stray_name(patterns_of(options.shapes), names);
      stray && !options.load_engine.empty()) {
    fail("--shapes: {}", *stray);
  }
  std::vector<Dims> shapes = engine.typical_shapes(profile);
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (const Dims* given = find_for(options.shapes, names[i])) shapes[i] = *given;
    engine.check_shape(i, profile, shapes[i], shape_text);
  }
  return shapes;
}

Feeds make_feeds(const Engine& engine, const std::vector<Dims>& shapes, const Options& options) {
  if (const auto stray =
          describe_stray_name(patterns_of(options.input_files), input_names(engine))) {
    fail("--loadInputs: {}", *stray);
  }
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

void run_engine(const CudaEngine& cuda_engine, const Options& options, const FileUses& files,
                const Log& log) {
  const Engine& engine = cuda_engine.compiled();
  const int64_t profile = options.trace.profile.value_or(0);
  const Feeds feeds = make_feeds(engine, shapes_to_run(cuda_engine, profile, options), options);
  TraceOptions trace = options.trace;
  trace.profile = cuda_engine.tuned_profile(profile);
  Context context = cuda_engine.create_context(profile);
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
  report_bindings(engine, feeds, outputs, files, options, log);
  report_profile(context, feeds, options, log);
}

void execute(Options options) {
  const Log log(stamped_lines(options.verbose));
  options.setting.log = stamped_lines(options.verbose, "[TRT] ");
  log(Severity::info, "{}", tensorrt::introduction());
  if (!options.ignored.empty()) {
    log(Severity::info, "These have no effect here: --{}", fmt::join(options.ignored, " --"));
  }
  if (options.setting.device == "auto") tensorrt::refuse_unusable_gpu();
  FileUses files = files_named_by(options);
  tensorrt::plugin_registry();  // So that a plan says which plugin it lacks.
  for (const std::string& library : options.plugins) tensorrt::load_plugin_library(library);

  const CudaEngine engine =
      options.load_engine.empty() ? build_engine(options, files, log) : load_engine(options, log);
  log(Severity::info, "Selected Device: {}", engine.compiled().device_description());
  if (!options.save_engine.empty()) engine.compiled().save(options.save_engine);
  report_layers(engine, options, log);
  report_shapes(engine, options, log);
  report_loading(engine.compiled(), options, log);
  if (!options.skip_inference) run_engine(engine, options, files, log);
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
    if (tensorrt::default_release() == tensorrt::Release::v8) release = "[TensorRT v8601]";
    if (tensorrt::default_release() == tensorrt::Release::v11)
      release = "[TensorRT v110100] [b106]";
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
