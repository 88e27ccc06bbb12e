#include "cli/trtexec/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <functional>

#include "base/error.h"
#include "cli/flags.h"

namespace quench::trtexec {
namespace {

using cli::split;
using cli::trim;
using tensorrt::BuilderFlag;
using tensorrt::ProfilingVerbosity;
using Text = std::string_view;

constexpr size_t nowhere = Text::npos;
constexpr int most_profiles = 1024;

// Values

template <typename Number>
Number parse_number(Text text, Number least, Number most) {
  text = trim(text);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || !(number >= least && number <= most)) {
    fail("\"{}\" is not a number from {} to {}", text, least, most);
  }
  return number;
}

/// MiB, unless a unit follows: "512", "1.5G", "64MiB".
size_t parse_memory(Text text) {
  const size_t unit = text.find_first_of("BKMGbkmg");
  const size_t power = unit == nowhere ? 2 : Text("BKMGbkmg").find(text[unit]) % 4;
  const double bytes = parse_number(text.substr(0, unit), 0.0, 1e15) * (1U << (10 * power));
  return static_cast<size_t>(std::min(bytes, 1e18));
}

/// "a:1,'b:0':2" gives a and b:0, each with the text after its last colon.
std::vector<std::pair<std::string, Text>> parse_pairs(Text text, Text example) {
  std::vector<std::pair<std::string, Text>> pairs;
  for (text = trim(text); !text.empty();) {
    const bool quoted = text.front() == '\'' || text.front() == '"';
    const size_t closing = quoted ? text.find(text.front(), 1) : nowhere;
    const Text item = text.substr(0, text.find(',', closing == nowhere ? 0 : closing));
    const size_t colon = closing == nowhere ? item.rfind(':') : item.find(':', closing);
    if (colon == nowhere) fail("\"{}\" has no name. Write it as {}", item, example);
    pairs.emplace_back(cli::unquote(item.substr(0, colon)), trim(item.substr(colon + 1), " '\""));
    text = trim(text.substr(std::min(item.size() + 1, text.size())));
  }
  return pairs;
}

/// Spells "x:1,3,y:2,4" as "x:1x3,y:2x4": a size that no colon follows is not a name.
std::string with_sizes_joined(Text text) {
  std::string joined;
  bool in_quotes = false;
  for (const Text item : split(trim(text, " \t\r\n,"), ",")) {
    const bool is_size = !in_quotes && item.find_first_not_of("0123456789xX-)] \t") == nowhere;
    if (!joined.empty()) joined += is_size ? 'x' : ',';
    joined += item;
    for (const char letter : item) in_quotes ^= letter == '\'' || letter == '"';
  }
  return joined;
}

void parse_shapes(Text text, Shapes& shapes) {
  const std::string joined = with_sizes_joined(text);
  for (const auto& [name, sizes] : parse_pairs(joined, "x:1x3x224x224,y:1x8")) {
    Dims& shape = shapes[name] = {};
    if (sizes == "scalar") continue;
    std::string spelled(trim(sizes, "[]()"));
    std::ranges::replace(spelled, 'X', 'x');
    for (const Text size : split(spelled, "x")) {
      shape.push_back(parse_number<int64_t>(size, INT32_MIN, INT32_MAX));
    }
  }
}

const std::map<Text, DType>& binding_types() {
  static const std::map<Text, DType> types = {
      {"fp32", DType::f32},  {"fp16", DType::f16}, {"bf16", DType::bf16},   {"int32", DType::i32},
      {"int64", DType::i64}, {"uint8", DType::u8}, {"bool", DType::boolean}};
  return types;
}

std::vector<DType> parse_formats(Text text) {
  const std::map<Text, DType>& types = binding_types();
  std::vector<DType> parsed;
  for (const auto& [type, layouts] : parse_pairs(text, "fp16:chw")) {
    if (!types.contains(type)) {
      fail("the type \"{}\" is not supported. Use fp32, fp16, bf16, int32, int64, uint8 or bool",
           type);
    }
    if (std::ranges::count(split(layouts, "+"), "chw") == 0) {
      fail("the layout \"{}\" is not supported. Use chw, which is row-major at any rank", layouts);
    }
    parsed.push_back(types.at(type));
  }
  return parsed;
}

DType parse_layer_type(Text text) {
  if (binding_types().contains(text)) return binding_types().at(text);
  switch (parse_precision(text)) {
    case Precision::fp16:
      return DType::f16;
    case Precision::bf16:
      return DType::bf16;
    case Precision::int8:
      return DType::i8;
    case Precision::fp8:
      return DType::f8e4m3fn;
    default:
      return DType::f32;
  }
}

/// Of several outputs' types, joined by `+`, the first stands for all.
void parse_layer_types(Text text, LayerTypes& layers) {
  for (const auto& [name, types] : parse_pairs(text, "conv_1:fp32,*:fp16")) {
    layers[name] = parse_layer_type(types.substr(0, types.find('+')));
  }
}

/// Whether they must be obeyed.
bool parse_constraints(Text text) {
  if (text != "obey" && text != "prefer" && text != "none") fail("use obey, prefer or none");
  return text == "obey";
}

void parse_pools(Text text, tensorrt::BuilderConfig& build) {
  for (const auto& [pool, size] : parse_pairs(text, "workspace:2048")) {
    const size_t bytes = parse_memory(size);
    if (pool == "workspace") {
      build.workspace_limit = bytes;
    } else if (!pool.starts_with("dla") && !pool.starts_with("tactic")) {
      fail("there is no pool \"{}\". Use workspace", pool);
    }
  }
}

ProfilingVerbosity parse_verbosity(Text text) {
  if (text == "detailed" || text == "verbose") return ProfilingVerbosity::detailed;
  if (text == "layer_names_only" || text == "default") return ProfilingVerbosity::layer_names_only;
  if (text == "none") return ProfilingVerbosity::none;
  fail("use layer_names_only, detailed or none");
}

// Flags

struct Flag {
  Text name;
  Text form;  ///< Of its value. Empty if it takes none.
  Text help;  ///< Empty for an old spelling, which is not listed.
  std::function<void(Text value)> apply;
};

auto turn_on(bool& target) {
  return [&target](Text /*value*/) { target = true; };
}

auto store(std::string& target) {
  return [&target](Text value) { target = value; };
}

auto store(int& target, int least, int most = INT32_MAX) {
  return [&target, least, most](Text value) { target = parse_number(value, least, most); };
}

auto store_seconds(double& target, double unit) {
  return [&target, unit](Text value) { target = parse_number(value, 0.0, 1e9) * unit; };
}

/// `profile` is the one that the shape flags fill.
std::vector<Flag> build_flags(Options& o, int& profile) {
  const auto shapes = [&](Shapes ProfileFlags::*corner) {
    return [&, corner](Text value) {
      if (std::ssize(o.profiles) <= profile) o.profiles.resize(profile + 1);
      parse_shapes(value, o.profiles[profile].*corner);
    };
  };
  const auto calibration_shapes = [&](Shapes ProfileFlags::*corner) {
    return [&, corner](Text value) { parse_shapes(value, o.calibration_shapes.*corner); };
  };
  const auto allow = [&](uint64_t flags) {
    return [&, flags](Text /*value*/) { o.build.flags |= flags; };
  };
  using tensorrt::bit;
  return {
      {"onnx", "FILE", "The model to build", store(o.onnx)},
      {"saveEngine", "FILE", "Write the plan", store(o.save_engine)},
      {"loadEngine", "FILE", "Open a plan instead of building", store(o.load_engine)},
      {"trustCode", "", "Run the machine code in that plan, rather than compile it",
       [&](Text /*value*/) { o.setting.ignore_code = false; }},
      {"fp16", "", "Allow FP16", allow(bit(BuilderFlag::fp16))},
      {"bf16", "", "Allow BF16", allow(bit(BuilderFlag::bf16))},
      {"int8", "", "Allow INT8", allow(bit(BuilderFlag::int8))},
      {"fp8", "", "Allow FP8, with the model's own scales or those of --calib",
       allow(bit(BuilderFlag::fp8))},
      {"best", "", "Allow FP16 and INT8", allow(bit(BuilderFlag::fp16) | bit(BuilderFlag::int8))},
      {"calib", "FILE", "A calibration cache, with the scales for INT8 or FP8",
       store(o.calibration_cache)},
      {"layerPrecisions", "LAYERS", "As conv_1:fp32,*:fp16",
       [&](Text value) { parse_layer_types(value, o.layer_precisions); }},
      {"layerOutputTypes", "LAYERS", "The same for what layers store",
       [&](Text value) { parse_layer_types(value, o.layer_output_types); }},
      {"precisionConstraints", "MODE", "With obey, a layer type whose flag is not set fails",
       [&](Text value) {
         o.build.set(BuilderFlag::obey_precision_constraints, parse_constraints(value));
       }},
      {"noTF32", "", "Multiply in full float32",
       [&](Text /*value*/) { o.build.set(BuilderFlag::tf32, false); }},
      {"stronglyTyped", "", "Keep the model's own types", turn_on(o.strongly_typed)},
      {"minShapes", "SHAPES", "As x:1x3x224x224,'y:0':1x8,z:scalar", shapes(&ProfileFlags::min)},
      {"optShapes", "SHAPES", "Alone, it sets all three", shapes(&ProfileFlags::opt)},
      {"maxShapes", "SHAPES", "A name may hold one *", shapes(&ProfileFlags::max)},
      {"profile", "N", "The shapes that follow are this profile's",
       store(profile, 0, most_profiles)},
      {"minShapesCalib", "SHAPES", "Stands in for a missing --optShapesCalib",
       calibration_shapes(&ProfileFlags::min)},
      {"optShapesCalib", "SHAPES", "To calibrate at, without --calib",
       calibration_shapes(&ProfileFlags::opt)},
      {"maxShapesCalib", "SHAPES", "As --minShapesCalib, and before it",
       calibration_shapes(&ProfileFlags::max)},
      {"calibProfile", "N", "Calibrate at this profile's opt; 0 by default",
       store(o.calibration_profile, 0, most_profiles)},
      {"inputIOFormats", "FORMATS", "As fp16:chw: one for all inputs, or one each",
       [&](Text value) { o.input_types = parse_formats(value); }},
      {"outputIOFormats", "FORMATS", "The same for outputs",
       [&](Text value) { o.output_types = parse_formats(value); }},
      {"memPoolSize", "POOLS", "As workspace:2048, in MiB or with B, K, M or G",
       [&](Text value) { parse_pools(value, o.build); }},
      {"workspace", "MIB", "", [&](Text value) { o.build.workspace_limit = parse_memory(value); }},
      {"builderOptimizationLevel", "N", "From 0 to 5; 3 by default",
       store(o.build.optimization_level, 0, 5)},
      {"timingCacheFile", "FILE", "Tuning results to use and update", store(o.timing_cache)},
      {"noBuilderCache", "", "Do not use the cache folder",
       [&](Text /*value*/) { o.setting.cache_folder = ""; }},
      {"device", "N", "The GPU's number",
       [&](Text value) {
         const int number = parse_number(value, 0, INT32_MAX);
         o.setting.device = number == 0 ? "auto" : fmt::format("cuda:{}", number);
       }},
  };
}

std::vector<Flag> inference_flags(Options& o) {
  return {
      {"skipInference", "", "Stop when the engine is ready", turn_on(o.skip_inference)},
      {"buildOnly", "", "", turn_on(o.skip_inference)},
      {"timeDeserialize", "", "Time opening the plan, and stop", turn_on(o.time_deserialize)},
      {"shapes", "SHAPES", "To run at; by default, the profile's opt",
       [&](Text value) { parse_shapes(value, o.shapes); }},
      {"useProfile", "N", "The profile to run",
       [&](Text value) { o.trace.profile = parse_number(value, 0, most_profiles); }},
      {"loadInputs", "FILES", "As x:x.bin, raw bytes; by default, generated values",
       [&](Text value) {
         for (const auto& [name, file] : parse_pairs(value, "x:x.bin")) o.input_files[name] = file;
       }},
      {"warmUp", "MS", "200 by default", store_seconds(o.trace.warm_up_seconds, 1e-3)},
      {"duration", "SECONDS", "The least time to measure; 3 by default",
       store_seconds(o.trace.seconds, 1)},
      {"iterations", "N", "The fewest runs; 10 by default", store(o.trace.least_runs, 0)},
      {"infStreams", "N", "Contexts that run side by side", store(o.trace.contexts, 1, 1024)},
      {"streams", "N", "", store(o.trace.contexts, 1, 1024)},
      {"noDataTransfers", "", "Leave inputs and outputs on the device",
       [&](Text /*value*/) { o.trace.transfers = false; }},
      {"includeDataTransfers", "", "", turn_on(o.trace.transfers)},
  };
}

std::vector<Flag> report_flags(Options& o) {
  const auto verbosity = [&](Text value) { o.build.verbosity = parse_verbosity(value); };
  return {
      {"avgRuns", "N", "Runs in each printed average; 10 by default", store(o.average_runs, 1)},
      {"percentile", "P,...", "90,95,99 by default",
       [&](Text value) {
         o.percentiles.clear();
         for (const Text part : split(value, ",")) {
           o.percentiles.push_back(parse_number(part, 0.0, 100.0));
         }
       }},
      {"dumpOutput", "", "Print the outputs", turn_on(o.dump_output)},
      {"dumpRawBindingsToFile", "", "Write each input's and output's bytes to this folder",
       turn_on(o.dump_bindings)},
      {"dumpOptimizationProfile", "", "Print the profiles' shapes", turn_on(o.dump_shapes)},
      {"dumpProfile", "", "Print each layer's time", turn_on(o.dump_profile)},
      {"dumpLayerInfo", "", "Print the layers", turn_on(o.dump_layers)},
      {"profilingVerbosity", "MODE", "layer_names_only (the default) or detailed", verbosity},
      {"nvtxMode", "MODE", "", verbosity},
      {"exportTimes", "FILE", "Each run's times, as JSON", store(o.export_times)},
      {"exportOutput", "FILE", "The outputs, as JSON", store(o.export_output)},
      {"exportProfile", "FILE", "Each layer's time, as JSON", store(o.export_profile)},
      {"exportLayerInfo", "FILE", "The layers, as JSON", store(o.export_layers)},
      {"verbose", "", "Say more", turn_on(o.verbose)},
      {"help", "", "Print this", turn_on(o.help)},
  };
}

std::vector<Flag> plugin_flags(Options& o) {
  const auto add = [&o](Text value) { o.plugins.emplace_back(value); };
  return {
      {"staticPlugins", "FILE", "A library of plugins to load; may be repeated", add},
      {"dynamicPlugins", "FILE", "The same", add},
      {"plugins", "FILE", "", add},
  };
}

/// They ask for what is always so, or steer what Quench does not have.
constexpr Text ignored_flags[] = {"allocationStrategy",
                                  "allowGPUFallback",
                                  "allowWeightStreaming",
                                  "asyncFileReader",
                                  "avgTiming",
                                  "directIO",
                                  "errorOnTimingCacheMiss",
                                  "excludeLeanRuntime",
                                  "explicitBatch",
                                  "exposeDMA",
                                  "hardwareCompatibilityLevel",
                                  "heuristic",
                                  "idleTime",
                                  "int4",
                                  "l2LimitForTiling",
                                  "leanDLLPath",
                                  "maxAuxStreams",
                                  "maxTactics",
                                  "minTiming",
                                  "monitorMemory",
                                  "noCompilationCache",
                                  "noCudaGraph",
                                  "noSpinWait",
                                  "persistentCacheRatio",
                                  "pi",
                                  "pluginInstanceNorm",
                                  "preview",
                                  "refit",
                                  "separateProfileRun",
                                  "sleepTime",
                                  "sparsity",
                                  "tacticSources",
                                  "tempdir",
                                  "tempfileControls",
                                  "threads",
                                  "tilingOptimizationLevel",
                                  "useCudaGraph",
                                  "useDLACore",
                                  "useManagedMemory",
                                  "useRuntime",
                                  "useSpinWait",
                                  "vc",
                                  "versionCompatible",
                                  "weightStreamingBudget"};

std::vector<Flag> all_flags(Options& options, int& profile) {
  std::vector<Flag> flags = build_flags(options, profile);
  for (const auto& more :
       {inference_flags(options), report_flags(options), plugin_flags(options)}) {
    flags.insert(flags.end(), more.begin(), more.end());
  }
  return flags;
}

void apply(const std::vector<Flag>& flags, Text argument, Options& options) {
  if (argument == "-h") argument = "--help";
  if (!argument.starts_with("--")) fail("write flags as --name or --name=value, with no space");
  const size_t equals = argument.find('=');
  const Text name = argument.substr(0, equals).substr(2);
  const Text value = equals == nowhere ? "" : argument.substr(equals + 1);
  if (std::ranges::count(ignored_flags, name) > 0) {
    options.ignored.emplace_back(name);
    return;
  }

  const auto flag = std::ranges::find(flags, name, &Flag::name);
  if (flag == flags.end()) fail("Unknown option. trtexec --help lists them");
  if (flag->form.empty() && !value.empty()) fail("it takes no value");
  if (!flag->form.empty() && value.empty()) fail("write it as --{}={}", name, flag->form);
  flag->apply(value);
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments) {
  Options options = {.help = arguments.empty()};
  int profile = 0;
  const std::vector<Flag> flags = all_flags(options, profile);
  for (const std::string& argument : arguments) {
    try {
      apply(flags, argument, options);
    } catch (const Error& error) {
      fail("{}: {}", argument, error.what());
    }
  }
  if (!options.help && options.onnx.empty() && options.load_engine.empty()) {
    fail("give a model with --onnx=FILE, or a plan with --loadEngine=FILE");
  }
  options.skip_inference |= options.time_deserialize;
  return options;
}

std::string help_text() {
  Options options;
  int profile = 0;
  std::string text =
      "Builds and times an engine with Quench, taking the flags of TensorRT's tool.\n\n";
  for (const auto& [name, form, help, unused] : all_flags(options, profile)) {
    const std::string usage = fmt::format("--{}{}{}", name, form.empty() ? "" : "=", form);
    if (!help.empty()) text += fmt::format("  {:<30}{}\n", usage, help);
  }
  return text + fmt::format("\nAccepted, with no effect: --{}\n", fmt::join(ignored_flags, " --"));
}

std::string binding_type_name(DType dtype) {
  for (const auto& [name, type] : binding_types()) {
    if (type == dtype) return std::string(name);
  }
  return std::string(to_string(dtype));
}

bool matches(Text pattern, Text name) {
  const size_t star = pattern.find('*');
  if (star == nowhere) return pattern == name;
  return name.size() + 1 >= pattern.size() && name.starts_with(pattern.substr(0, star)) &&
         name.ends_with(pattern.substr(star + 1));
}

std::optional<std::string> describe_stray_name(const std::vector<std::string>& patterns,
                                               const std::vector<std::string>& inputs) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(inputs, std::bind_front(matches, pattern))) continue;
    return fmt::format("the model has no input \"{}\". Its inputs are \"{}\"", pattern,
                       fmt::join(inputs, "\", \""));
  }
  return std::nullopt;
}

}  // namespace quench::trtexec
