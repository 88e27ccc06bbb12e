#include "cli/trtexec/reports.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <numeric>

#include "base/files.h"
#include "cli/feeds.h"
#include "cli/printing.h"
#include "cli/trtexec/json.h"
#include "tensorrt/inspector.h"

namespace quench::trtexec {
namespace {

using Runs = std::span<const TracedRun>;
using Times = std::vector<double>;

constexpr Severity info = Severity::info;

double sum(const Times& times) { return std::accumulate(times.begin(), times.end(), 0.0); }

double mean(const Times& times) { return sum(times) / static_cast<double>(times.size()); }

Times lengths(Runs runs, TracedRun::Span TracedRun::*part) {
  Times times;
  for (const TracedRun& run : runs) times.push_back((run.*part).length);
  return times;
}

Times latencies(Runs runs) {
  Times times;
  for (const TracedRun& run : runs) {
    times.push_back(run.upload.length + run.compute.length + run.download.length);
  }
  return times;
}

std::string statistics_text(Times times, const std::vector<double>& percentiles) {
  std::ranges::sort(times);
  std::string text =
      fmt::format("min = {:g} ms, max = {:g} ms, mean = {:g} ms, median = {:g} ms", times.front(),
                  times.back(), mean(times), cli::percentile(times, 50));
  for (const double percent : percentiles) {
    text += fmt::format(", percentile({:g}%) = {:g} ms", percent, cli::percentile(times, percent));
  }
  return text;
}

void print_averages(Runs runs, size_t group, const Log& log) {
  constexpr size_t most_lines = 100;
  log(info, "=== Trace details ===");
  log(info, "Trace averages of {} runs:", group);
  const size_t lines = runs.size() / group;
  for (size_t line = 0; line < std::min(lines, most_lines); ++line) {
    const Runs some = runs.subspan(line * group, group);
    log(info, "Average on {} runs - GPU latency: {:g} ms - Host latency: {:g} ms (enqueue {:g} ms)",
        group, mean(lengths(some, &TracedRun::compute)), mean(latencies(some)),
        mean(lengths(some, &TracedRun::enqueue)));
  }
  if (lines > most_lines) log(info, "... Omitting {} lines", lines - most_lines);
}

double wall_seconds(Runs runs) {
  double end = 0;
  for (const TracedRun& run : runs) end = std::max(end, run.download.start + run.download.length);
  return (end - runs.front().upload.start) / 1000;
}

std::vector<LayerTime> time_layers(Context& context, const Feeds& feeds, int runs) {
  std::vector<Step> steps;
  std::vector<Times> samples;
  for (int run = 0; run < runs; ++run) {
    steps = context.profile(feeds).steps;
    samples.resize(steps.size());
    for (size_t i = 0; i < steps.size(); ++i) {
      samples[i].push_back(steps[i].milliseconds.value_or(0));
    }
  }
  double whole = 0;
  for (const Times& times : samples) whole += sum(times);

  std::vector<LayerTime> layers;
  for (const std::string& name : tensorrt::layer_names(steps)) {
    Times& times = samples[layers.size()];
    std::ranges::sort(times);
    const double share = whole > 0 ? 100 * sum(times) / whole : 0;
    layers.push_back({name, sum(times), cli::percentile(times, 50), share});
  }
  return layers;
}

}  // namespace

Log::Sink stamped_lines(bool verbose, std::string_view prefix) {
  return [verbose, prefix](Severity severity, std::string_view message) {
    if (severity == Severity::verbose && !verbose) return;
    const std::time_t now = std::time(nullptr);
    std::tm local = {};
    std::array<char, 32> stamp = {};
    std::strftime(stamp.data(), stamp.size(), "%m/%d/%Y-%H:%M:%S", localtime_r(&now, &local));
    std::FILE* const file = severity <= Severity::warning ? stderr : stdout;
    fmt::print(file, "[{}] [{}] {}{}\n", stamp.data(), "EWIV"[static_cast<int>(severity)], prefix,
               printable(message));
    std::fflush(file);
  };
}

std::string shape_text(const Dims& shape) {
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x"));
}

void report_layers(const tensorrt::CudaEngine& engine, const Options& options, const Log& log) {
  if (!options.dump_layers && options.export_layers.empty()) return;
  const bool is_asked = options.build.verbosity == tensorrt::ProfilingVerbosity::detailed;
  const tensorrt::Inspector inspector(
      engine, is_asked ? options.build.verbosity : engine.metadata().verbosity);
  const std::string json = inspector.engine_information(tensorrt::InformationFormat::json);
  if (options.dump_layers) log(info, "Layer Information:\n{}", json);
  if (!options.export_layers.empty()) write_file(options.export_layers, json);
}

void report_shapes(const tensorrt::CudaEngine& engine, const Options& options, const Log& log) {
  if (!options.dump_shapes) return;
  log(info, "Optimization Profile Information:");
  for (int64_t profile = 0; profile < engine.profile_count(); ++profile) {
    for (int64_t input = 0; input < static_cast<int64_t>(engine.input_count()); ++input) {
      const auto [min, opt, max] = engine.profile_shapes(input, profile);
      log(info, "Model input {} (profile {}): min={}, opt={}, max={}", engine.input(input).name,
          profile, shape_text(min), shape_text(opt), shape_text(max));
    }
  }
}

void report_loading(const Engine& engine, const Options& options, const Log& log) {
  if (!options.time_deserialize) return;
  const std::vector<std::byte> plan = engine.serialize();
  Times times(std::max(options.trace.least_runs, 1));
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    const Engine loaded = Engine::deserialize(plan, options.setting);
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  log(info, "First deserialization time = {:g} milliseconds", times.front());
  log(info,
      "Total deserialization time = {:g} milliseconds in {} iterations, average time = {:g} "
      "milliseconds",
      sum(times), times.size(), mean(times));
}

void report_times(const std::vector<TracedRun>& runs, const Options& options, const Log& log) {
  const double seconds = wall_seconds(runs);
  log(info, "Timing trace has {} queries over {:g} s", runs.size(), seconds);
  print_averages(runs, options.average_runs, log);

  log(info, "=== Performance summary ===");
  log(info, "Throughput: {:g} qps", static_cast<double>(runs.size()) / seconds);
  log(info, "Latency: {}", statistics_text(latencies(runs), options.percentiles));
  for (const auto& [title, part] : {std::pair{"Enqueue Time", &TracedRun::enqueue},
                                    std::pair{"H2D Latency", &TracedRun::upload},
                                    std::pair{"GPU Compute Time", &TracedRun::compute},
                                    std::pair{"D2H Latency", &TracedRun::download}}) {
    log(info, "{}: {}", title, statistics_text(lengths(runs, part), options.percentiles));
  }
  log(info, "Total Host Walltime: {:g} s", seconds);
  log(info, "Total GPU Compute Time: {:g} s", sum(lengths(runs, &TracedRun::compute)) / 1000);
  if (!options.export_times.empty()) write_file(options.export_times, times_json(runs));
}

void report_outputs(const Engine& engine, const std::vector<Array>& outputs, const Options& options,
                    const Log& log) {
  if (!options.export_output.empty()) {
    write_file(options.export_output, outputs_json(engine, outputs));
  }
  if (!options.dump_output) return;
  log(info, "Output Tensors:");
  for (size_t position = 0; position < outputs.size(); ++position) {
    const Tensor tensor = to_tensor(outputs[position]);
    std::vector<std::string> values;
    for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
      values.push_back(is_float(tensor.dtype) ? fmt::format("{:g}", to_double(tensor.get(i)))
                                              : std::to_string(to_integer(tensor.get(i))));
    }
    log(info, "{}: ({})", engine.outputs()[position].name, shape_text(tensor.dims));
    log(info, "{}", fmt::join(values, " "));
  }
}

void report_bindings(const Engine& engine, const Feeds& feeds, const std::vector<Array>& outputs,
                     FileUses files, const Options& options, const Log& log) {
  if (!options.dump_bindings) return;
  std::vector<std::pair<std::string, Tensor>> dumps;
  const auto add = [&](std::string_view name, std::string_view side, const Array& array) {
    constexpr size_t longest_name = 150;
    // The end of a long name tells it from its neighbours.
    const std::string_view end = name.substr(name.size() - std::min(name.size(), longest_name));
    const std::string path =
        fmt::format("{}.{}.{}.{}.raw", safe_file_name(end), side, fmt::join(array.shape, "."),
                    binding_type_name(array.dtype));
    files.writes(path, fmt::format("the dump of {} \"{}\"", side, name));
    dumps.emplace_back(path, to_tensor(array));
  };
  for (const TensorInfo& input : engine.inputs()) add(input.name, "input", feeds.at(input.name));
  for (size_t i = 0; i < outputs.size(); ++i) add(engine.outputs()[i].name, "output", outputs[i]);

  log(info, "Dumping I/O Bindings to RAW Files:");
  for (const auto& [path, tensor] : dumps) {
    log(info, "Writing {}", path);
    write_file(path, tensor.bytes.text());
  }
}

void report_profile(Context& context, const Feeds& feeds, const Options& options, const Log& log) {
  if (!options.dump_profile && options.export_profile.empty()) return;
  const int runs = std::max(options.trace.least_runs, 1);
  std::vector<LayerTime> layers = time_layers(context, feeds, runs);
  if (!options.export_profile.empty()) {
    write_file(options.export_profile, profile_json(layers, runs));
  }
  if (!options.dump_profile) return;

  LayerTime whole = {.name = "Total", .percentage = 100};
  for (const LayerTime& layer : layers) {
    whole.total += layer.total;
    whole.median += layer.median;
  }
  layers.push_back(whole);
  log(info, "=== Profile ({} iterations ) ===", runs);
  log(info, "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer");
  for (const auto& [name, total, median, percentage] : layers) {
    log(info, "{:11.2f}{:13.4f}{:13.4f}{:10.1f}   {}", total, total / runs, median, percentage,
        name);
  }
}

}  // namespace quench::trtexec
