#include "cli/trtexec/json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/feeds.h"

namespace quench::trtexec {
namespace {

using Json = nlohmann::ordered_json;

/// Names from a model need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string times_json(const std::vector<TracedRun>& runs) {
  Json list = Json::array();
  for (const auto& [enqueue, upload, compute, download] : runs) {
    Json& times = list.emplace_back();
    for (const auto& [label, span] : {std::pair{"Enq", enqueue}, std::pair{"H2d", upload},
                                      std::pair{"Compute", compute}, std::pair{"D2h", download}}) {
      times[fmt::format("start{}Ms", label)] = span.start;
      times[fmt::format("end{}Ms", label)] = span.start + span.length;
    }
    times["h2dMs"] = upload.length;
    times["computeMs"] = compute.length;
    times["d2hMs"] = download.length;
    times["latencyMs"] = upload.length + compute.length + download.length;
  }
  return text_of(list);
}

std::string outputs_json(const Engine& engine, const std::vector<Array>& outputs) {
  Json list = Json::array();
  for (const Array& output : outputs) {
    const Tensor tensor = to_tensor(output);
    Json values = Json::array();
    for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
      std::visit([&](auto value) { values.push_back(value); }, tensor.get(i));
    }
    list.push_back({{"name", engine.outputs()[list.size()].name},
                    {"dimensions", fmt::format("{}", fmt::join(output.shape, "x"))},
                    {"values", values}});
  }
  return text_of(list);
}

std::string profile_json(const std::vector<LayerTime>& layers, int runs) {
  Json list = Json::array();
  list.emplace_back()["count"] = runs;
  for (const LayerTime& layer : layers) {
    list.push_back({{"name", layer.name},
                    {"timeMs", layer.total},
                    {"averageMs", layer.total / runs},
                    {"medianMs", layer.median},
                    {"percentage", layer.percentage}});
  }
  return text_of(list);
}

}  // namespace quench::trtexec
