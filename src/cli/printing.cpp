#include "cli/printing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"

namespace quench::cli {
namespace {

using Json = nlohmann::ordered_json;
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

std::string setting(const Engine& engine) {
  return line("device", fmt::format("{} ({})", engine.device(), engine.device_description())) +
         line("precision", to_string(engine.precision()));
}

std::string overview(const Engine& engine, const Report& report) {
  return setting(engine) + port_lines("input", engine.inputs(), report.input_shapes) +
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

using Row = std::vector<std::string>;

/// `alignment` has '<' or '>' for each column.
std::string table(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - row[i].size(), ' ');
      text += (alignment[i] == '>' ? gap + row[i] : row[i] + gap) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string nodes_text(const Step& step) {
  constexpr size_t most_nodes = 4;
  const auto shown = std::span(step.nodes).first(std::min(step.nodes.size(), most_nodes));
  std::string nodes = fmt::format("{}", fmt::join(shown, ", "));
  if (step.nodes.size() > most_nodes) {
    nodes += fmt::format(" and {} more", step.nodes.size() - most_nodes);
  }
  return printable(nodes);
}

std::string step_table(const std::vector<Step>& steps) {
  std::vector<Row> rows = {{"step", "kind", "kernels", "tactic", "nodes"}};
  for (const Step& step : steps) {
    rows.push_back({std::to_string(rows.size() - 1), step.kind, std::to_string(step.kernels),
                    step.tactic, nodes_text(step)});
  }
  return table(rows, "><><<");
}

std::string latency_text(const std::vector<double>& times) {
  std::vector<std::string> figures;
  for (const auto& [name, time] : statistics_of(times)) {
    figures.push_back(fmt::format("{} {:.3f}", name, time));
  }
  return fmt::format("{} (ms, {} runs)", fmt::join(figures, ", "), times.size());
}

std::string peer_text(const PeerResult& peer) {
  return fmt::format("{} {} on {}", peer.name, peer.version, peer.device);
}

double speedup_over(const PeerResult& peer, const Timings& timings) {
  return median_of(peer.latencies) / median_of(timings.latencies);
}

/// The dynamic inputs, or all if none is.
std::string shapes_text(const Engine& engine, const Report& report) {
  std::vector<std::string> dynamic;
  std::vector<std::string> all;
  for (const TensorInfo& input : engine.inputs()) {
    all.push_back(
        fmt::format("{}={}", input.name, fmt::join(report.input_shapes[all.size()], ",")));
    if (std::ranges::count(input.shape, -1) > 0) dynamic.push_back(all.back());
  }
  return printable(fmt::format("{}", fmt::join(dynamic.empty() ? all : dynamic, " ")));
}

void add_latencies(Json& json, const std::vector<double>& times) {
  json["runs"] = times.size();
  for (const auto& [name, time] : statistics_of(times)) json["latency_ms"][name] = time;
}

Json json_of(const Engine& engine, const Measurement& measurement) {
  Json json = Json::parse(to_json(engine, measurement.report));
  json.erase("steps");
  json["context_bytes"] = measurement.context_bytes;
  add_latencies(json, measurement.timings.latencies);
  json["runs_per_second"] = runs_per_second(measurement.timings);
  if (const std::optional<PeerResult>& peer = measurement.peer) {
    json["peer"] = {{"name", peer->name}, {"version", peer->version}, {"device", peer->device}};
    add_latencies(json["peer"], peer->latencies);
    json["peer"]["speedup"] = speedup_over(*peer, measurement.timings);
    json["peer"]["difference"] = peer->difference;
  }
  return json;
}

}  // namespace

double percentile(const std::vector<double>& sorted, double percent) {
  const double rank = std::ceil(static_cast<double>(sorted.size()) * percent / 100);
  return sorted[static_cast<size_t>(std::max(rank, 1.0)) - 1];
}

double median_of(std::vector<double> times) {
  std::ranges::sort(times);
  return percentile(times, 50);
}

std::string inspection_text(const Engine& engine, const Report& report) {
  std::string text = overview(engine, report);
  text += line("memory", fmt::format("weights {}, arena {}", size_text(report.weight_bytes),
                                     size_text(report.arena_bytes)));
  for (const Profile& profile : engine.profiles()) text += line("profile", profile_text(profile));
  if (const StateNames& state = engine.state(); !state.empty()) {
    text +=
        line("state",
             fmt::format("{} -> {}{}", state.begin()->first, state.begin()->second,
                         state.size() > 1 ? fmt::format(" and {} more", state.size() - 1) : ""));
  }
  for (const auto& [tensor, own] : engine.node_precisions()) {
    text += line(
        "node",
        fmt::format("{}: arithmetic {}, result {}", tensor,
                    to_string(own.arithmetic.value_or(engine.precision())),
                    to_string(own.result.value_or(own.arithmetic.value_or(engine.precision())))));
  }
  return text + "\n" + step_table(report.steps);
}

std::string measurement_text(const Engine& engine, const Measurement& measurement) {
  const auto& [report, timings, context_bytes, peer] = measurement;
  std::string text =
      overview(engine, report) +
      line("memory", fmt::format("weights {}, context {}", size_text(report.weight_bytes),
                                 size_text(context_bytes))) +
      line("latency", latency_text(timings.latencies)) +
      line("throughput", fmt::format("{:.1f} runs/s", runs_per_second(timings)));
  if (!peer) return text;
  return text + "\n" + line("against", peer_text(*peer)) +
         line("latency", latency_text(peer->latencies)) +
         line("speedup", fmt::format("{:.2f}", speedup_over(*peer, timings))) +
         line("difference", fmt::format("{:.1e}", peer->difference));
}

std::string measurement_json(const Engine& engine, const Measurement& measurement) {
  return json_of(engine, measurement).dump(2, ' ', true) + "\n";
}

std::string sweep_text(const Engine& engine, const std::vector<Measurement>& measurements) {
  std::string text = setting(engine);
  std::vector<Row> rows = {{"shapes", "median ms", "p99 ms", "runs/s", "context"}};
  if (const std::optional<PeerResult>& peer = measurements.front().peer) {
    text += line("against", peer_text(*peer));
    rows.back().insert(rows.back().end(), {peer->name + " ms", "speedup", "difference"});
  }
  for (const auto& [report, timings, context_bytes, peer] : measurements) {
    std::vector<double> sorted = timings.latencies;
    std::ranges::sort(sorted);
    rows.push_back({shapes_text(engine, report), fmt::format("{:.3f}", percentile(sorted, 50)),
                    fmt::format("{:.3f}", percentile(sorted, 99)),
                    fmt::format("{:.1f}", runs_per_second(timings)), size_text(context_bytes)});
    if (!peer) continue;
    rows.back().insert(rows.back().end(), {fmt::format("{:.3f}", median_of(peer->latencies)),
                                           fmt::format("{:.2f}", speedup_over(*peer, timings)),
                                           fmt::format("{:.1e}", peer->difference)});
  }
  return text + "\n" + table(rows, "<>>>>>>>");
}

std::string sweep_json(const Engine& engine, const std::vector<Measurement>& measurements) {
  Json list = Json::array();
  for (const Measurement& measurement : measurements) list.push_back(json_of(engine, measurement));
  return list.dump(2, ' ', true) + "\n";
}

std::string slowest_steps_text(const Engine& engine, const ProfiledRun& run) {
  constexpr size_t most_steps = 10;
  const std::vector<Step>& steps = run.report.steps;
  const auto time_of = [&](size_t step) { return steps[step].milliseconds.value_or(0); };
  std::vector<size_t> order(steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), time_of);
  order.resize(std::min(order.size(), most_steps));

  std::vector<Row> rows = {{"step", "ms", "of roofline", "kind", "tactic", "nodes"}};
  for (const size_t i : order) {
    const double least = std::max(run.roofline.compute_milliseconds(steps[i]),
                                  run.roofline.memory_milliseconds(steps[i]));
    rows.push_back(
        {std::to_string(i), fmt::format("{:.3f}", time_of(i)),
         least > 0 ? fmt::format("{:.0f}%", 100 * least / std::max(time_of(i), least)) : "-",
         steps[i].kind, steps[i].tactic, nodes_text(steps[i])});
  }
  return overview(engine, run.report) + line("latency", fmt::format("{:.3f} ms", run.latency_ms)) +
         "\n" + table(rows, ">>><<<");
}

}  // namespace quench::cli
