#include "cli/printing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"

namespace quench::cli {
namespace {

using Statistics = std::vector<std::pair<std::string, double>>;

Statistics statistics_of(std::vector<double> times) {
  std::ranges::sort(times);
  const auto count = static_cast<double>(times.size());
  return {{"min", times.front()},
          {"median", percentile(times, 50)},
          {"mean", std::accumulate(times.begin(), times.end(), 0.0) / count},
          {"p90", percentile(times, 90)},
          {"p99", percentile(times, 99)},
          {"max", times.back()}};
}

double runs_per_second(const Timings& timings) { return 1000 / timings.back_to_back; }

std::string size_text(size_t bytes) {
  const double kib = static_cast<double>(bytes) / 1024;
  return kib < 1024 ? fmt::format("{:.1f} KiB", kib) : fmt::format("{:.1f} MiB", kib / 1024);
}

std::string line(std::string_view label, std::string_view text) {
  return fmt::format("{:<11}{}\n", label, printable(text));
}

std::string port_lines(std::string_view label, const std::vector<TensorInfo>& ports,
                       const std::vector<Dims>& actual) {
  std::string text;
  for (size_t i = 0; i < ports.size(); ++i) {
    std::vector<std::string> axes;
    for (const std::string& name : ports[i].axis_names) {
      axes.push_back(fmt::format("{}{}{}", name, name.empty() ? "" : "=", actual[i][axes.size()]));
    }
    text += line(label, fmt::format("{}: {} [{}]", ports[i].name, to_string(ports[i].dtype),
                                    fmt::join(axes, ", ")));
  }
  return text;
}

std::string overview(const Engine& engine, const Report& report) {
  return line("device", fmt::format("{} ({})", engine.device(), engine.device_description())) +
         line("precision", to_string(engine.precision())) +
         port_lines("input", engine.inputs(), report.input_shapes) +
         port_lines("output", engine.outputs(), report.output_shapes) +
         line("kernels", std::to_string(report.kernels));
}

/// In the form of --shape.
std::string profile_text(const Profile& profile) {
  std::vector<std::string> inputs;
  for (const auto& [name, range] : profile) {
    std::vector<std::string> axes;
    for (size_t i = 0; i < range.opt.size(); ++i) {
      axes.push_back(range.min[i] == range.max[i]
                         ? std::to_string(range.opt[i])
                         : fmt::format("{}..{}..{}", range.min[i], range.opt[i], range.max[i]));
    }
    inputs.push_back(fmt::format("{}={}", name, fmt::join(axes, ",")));
  }
  return fmt::format("{}", fmt::join(inputs, " "));
}

std::string step_table(const std::vector<Step>& steps) {
  constexpr size_t most_nodes = 4;
  size_t width = 6;
  for (const Step& step : steps) width = std::max(width, step.tactic.size());
  const auto row = [&](const auto& number, const auto& kind, const auto& kernels,
                       const auto& tactic, const auto& nodes) {
    return fmt::format("{:>4}  {:<10} {:>7}  {:<{}}  {}\n", number, kind, kernels, tactic, width,
                       nodes);
  };
  std::string table = row("step", "kind", "kernels", "tactic", "nodes");
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    const auto shown = std::span(step.nodes).first(std::min(step.nodes.size(), most_nodes));
    std::string nodes = fmt::format("{}", fmt::join(shown, ", "));
    if (step.nodes.size() > most_nodes) {
      nodes += fmt::format(" and {} more", step.nodes.size() - most_nodes);
    }
    table += row(i, step.kind, step.kernels, step.tactic, printable(nodes));
  }
  return table;
}

}  // namespace

double percentile(const std::vector<double>& sorted, double percent) {
  const double rank = std::ceil(static_cast<double>(sorted.size()) * percent / 100);
  return sorted[static_cast<size_t>(std::max(rank, 1.0)) - 1];
}

std::string inspection_text(const Engine& engine, const Report& report) {
  std::string text = overview(engine, report);
  text += line("memory", fmt::format("weights {}, arena {}", size_text(report.weight_bytes),
                                     size_text(report.arena_bytes)));
  for (const Profile& profile : engine.profiles()) text += line("profile", profile_text(profile));
  return text + "\n" + step_table(report.steps);
}

std::string measurement_text(const Engine& engine, const Measurement& measurement) {
  const auto& [report, timings, context_bytes] = measurement;
  std::vector<std::string> latencies;
  for (const auto& [name, time] : statistics_of(timings.latencies)) {
    latencies.push_back(fmt::format("{} {:.3f}", name, time));
  }
  return overview(engine, report) +
         line("memory", fmt::format("weights {}, context {}", size_text(report.weight_bytes),
                                    size_text(context_bytes))) +
         line("latency", fmt::format("{} (ms, {} runs)", fmt::join(latencies, ", "),
                                     timings.latencies.size())) +
         line("throughput", fmt::format("{:.1f} runs/s", runs_per_second(timings)));
}

std::string measurement_json(const Engine& engine, const Measurement& measurement) {
  auto json = nlohmann::ordered_json::parse(to_json(engine, measurement.report));
  json.erase("steps");
  json["context_bytes"] = measurement.context_bytes;
  json["runs"] = measurement.timings.latencies.size();
  for (const auto& [name, time] : statistics_of(measurement.timings.latencies)) {
    json["latency_ms"][name] = time;
  }
  json["runs_per_second"] = runs_per_second(measurement.timings);
  return json.dump(2, ' ', true) + "\n";
}

}  // namespace quench::cli
