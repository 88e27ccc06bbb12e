#include <quench/quench.h>

#include <nlohmann/json.hpp>

namespace quench {
namespace {

using Json = nlohmann::ordered_json;

Json ports_json(const std::vector<TensorInfo>& ports, const std::vector<Dims>& actual) {
  Json list = Json::array();
  for (const TensorInfo& port : ports) {
    Json shape = port.shape;
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      if (port.shape[axis] < 0) shape[axis] = port.axis_names[axis];
    }
    list.push_back({{"name", port.name},
                    {"dtype", to_string(port.dtype)},
                    {"shape", shape},
                    {"at", actual.at(list.size())}});
  }
  return list;
}

Json profiles_json(const std::vector<Profile>& profiles) {
  Json list = Json::array();
  for (const Profile& profile : profiles) {
    Json& ranges = list.emplace_back(Json::object());
    for (const auto& [name, range] : profile) {
      ranges[name] = {{"min", range.min}, {"opt", range.opt}, {"max", range.max}};
    }
  }
  return list;
}

Json steps_json(const std::vector<Step>& steps) {
  Json list = Json::array();
  for (const Step& step : steps) {
    list.push_back({{"kind", step.kind},
                    {"tactic", step.tactic},
                    {"kernels", step.kernels},
                    {"nodes", step.nodes},
                    {"operators", step.operators}});
    if (step.milliseconds) list.back()["ms"] = *step.milliseconds;
  }
  return list;
}

}  // namespace

std::string to_json(const Engine& engine, const Report& report) {
  const Json json = {{"device", engine.device()},
                     {"device_description", engine.device_description()},
                     {"precision", to_string(engine.precision())},
                     {"inputs", ports_json(engine.inputs(), report.input_shapes)},
                     {"outputs", ports_json(engine.outputs(), report.output_shapes)},
                     {"profiles", profiles_json(engine.profiles())},
                     {"kernels", report.kernels},
                     {"weight_bytes", report.weight_bytes},
                     {"arena_bytes", report.arena_bytes},
                     {"steps", steps_json(report.steps)}};
  // Names from a model need not be UTF-8.
  return json.dump(2, ' ', true, Json::error_handler_t::replace);
}

}  // namespace quench
