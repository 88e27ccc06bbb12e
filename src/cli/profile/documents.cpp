#include "cli/profile/documents.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "cli/embedded.h"

namespace quench::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names from a model need not be UTF-8.
std::string text_of(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

/// The bytes of the arena that hold a value during each step. The values of a step with several
/// kernels may take turns in one place, which counts once.
std::vector<size_t> live_bytes(const Report& report) {
  std::vector<ArenaBlock> blocks = report.arena;
  std::ranges::sort(blocks, {}, &ArenaBlock::offset);
  std::vector<size_t> live(report.steps.size());
  std::vector<size_t> counted_to(report.steps.size());
  for (const ArenaBlock& block : blocks) {
    for (int step = block.first_step; step <= block.last_step; ++step) {
      const size_t start = std::max(block.offset, counted_to[step]);
      counted_to[step] = std::max(block.offset + block.bytes, start);
      live[step] += counted_to[step] - start;
    }
  }
  return live;
}

Json document_of(const Engine& engine, const ProfiledRun& run) {
  Json json = Json::parse(to_json(engine, run.report));
  json["title"] = run.title;
  json["latency_ms"] = run.latency_ms;
  json["roofline"] = {{"bytes_per_second", run.roofline.bytes_per_second},
                      {"operations_per_second", run.roofline.operations_per_second}};
  const std::vector<double> starts = start_times(run.report.steps);
  const std::vector<size_t> live = live_bytes(run.report);
  for (size_t i = 0; i < starts.size(); ++i) {
    const Step& step = run.report.steps[i];
    json["steps"][i].update({{"start_ms", starts[i]},
                             {"lane", step.lane},
                             {"after", step.after},
                             {"precision", step.precision},
                             {"operations", step.operations},
                             {"bytes", step.bytes},
                             {"live_bytes", live[i]},
                             {"memory_ms", run.roofline.memory_milliseconds(step)},
                             {"compute_ms", run.roofline.compute_milliseconds(step)}});
  }
  Json& arena = json["arena"] = Json::array();
  for (const ArenaBlock& block : run.report.arena) {
    arena.push_back({{"tensor", block.tensor},
                     {"offset", block.offset},
                     {"bytes", block.bytes},
                     {"first_step", block.first_step},
                     {"last_step", block.last_step}});
  }
  return json;
}

/// Without "<", no name can end the script element that holds the text.
std::string without_tags(std::string_view json) {
  std::string escaped;
  for (const char& letter : json) {
    escaped += letter == '<' ? "\\u003c" : std::string_view(&letter, 1);
  }
  return escaped;
}

void fill(std::string& page, std::string_view gap, std::string_view text) {
  const size_t position = page.find(gap);
  ensure(position != std::string::npos, "the page has a gap for each part");
  page.replace(position, gap.size(), text);
}

Json naming_event(std::string_view what, int thread, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", 1}, {"tid", thread}, {"args", {{"name", name}}}};
}

}  // namespace

std::vector<double> start_times(const std::vector<Step>& steps) {
  std::vector<double> starts;
  std::vector<double> ends;
  std::map<int, double> lane_free;
  for (const Step& step : steps) {
    double start = lane_free[step.lane];
    for (const int earlier : step.after) start = std::max(start, ends.at(earlier));
    starts.push_back(start);
    ends.push_back(lane_free[step.lane] = start + step.milliseconds.value_or(0));
  }
  return starts;
}

std::string profile_json(const Engine& engine, const ProfiledRun& run) {
  return text_of(document_of(engine, run), 2) + "\n";
}

std::string profile_page(const Engine& engine, const ProfiledRun& run) {
  std::string page(embedded::page_html);
  fill(page, "/* page.css */", embedded::page_css);
  fill(page, "/* page.js */", embedded::page_js);
  // Last, so that a name that looks like a gap is not filled.
  fill(page, "/* profile.json */", without_tags(text_of(document_of(engine, run))));
  return page;
}

std::string profile_trace(const Engine& engine, const ProfiledRun& run) {
  const std::vector<Step>& steps = run.report.steps;
  const Json details = document_of(engine, run)["steps"];
  // Whole nanoseconds, lest rounding make neighbours overlap.
  const auto microseconds = [](double milliseconds) {
    return std::round(milliseconds * 1e6) / 1e3;
  };

  Json events = {
      naming_event("process_name", 1, fmt::format("{} on {}", run.title, engine.device()))};
  std::set<int> lanes;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    const int thread = step.lane + 1;
    if (lanes.insert(step.lane).second) {
      events.push_back(naming_event("thread_name", thread, fmt::format("lane {}", step.lane)));
    }
    const double start = details[i]["start_ms"];
    const double end = start + step.milliseconds.value_or(0);
    events.push_back({{"ph", "X"},
                      {"name", step.nodes.empty() ? step.kind : step.nodes.front()},
                      {"cat", step.kind},
                      {"pid", 1},
                      {"tid", thread},
                      {"ts", microseconds(start)},
                      {"dur", microseconds(end) - microseconds(start)},
                      {"args", details[i]}});
    events.push_back({{"ph", "C"},
                      {"name", "arena"},
                      {"pid", 1},
                      {"ts", microseconds(start)},
                      {"args", {{"live bytes", details[i]["live_bytes"]}}}});
  }
  return text_of({{"displayTimeUnit", "ns"}, {"traceEvents", events}}) + "\n";
}

}  // namespace quench::cli
