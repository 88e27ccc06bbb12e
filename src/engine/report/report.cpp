#include <quench/accuracy.h>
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
    if (!step.milliseconds) continue;
    list.back().update({{"ms", *step.milliseconds},
                        {"precision", step.precision},
                        {"operations", step.operations}});
  }
  return list;
}

Json node_precisions_json(const NodePrecisions& nodes) {
  Json list = Json::array();
  for (const auto& [tensor, node] : nodes) {
    Json& entry = list.emplace_back(Json{{"tensor", tensor}});
    if (node.arithmetic) entry["arithmetic"] = to_string(*node.arithmetic);
    if (node.result) entry["result"] = to_string(*node.result);
  }
  return list;
}

/// Names from a model need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace);
}

}  // namespace

std::string to_json(const CheckReport& report) {
  Json json = {{"outputs", Json::array()}, {"tolerance", report.tolerance}, {"fault", nullptr}};
  for (const auto& [name, error, elementwise_error] : report.outputs) {
    json["outputs"].push_back(
        {{"name", name}, {"error", error}, {"elementwise_error", elementwise_error}});
  }
  json["warnings"] = report.warnings;
  if (const std::optional<Fault>& fault = report.fault) {
    json["fault"] = {
        {"kind", to_string(fault->kind)},    {"node", fault->node},    {"op_type", fault->op_type},
        {"tensor", fault->tensor},           {"low", fault->low},      {"high", fault->high},
        {"explanation", fault->explanation}, {"remedy", fault->remedy}};
  }
  return text_of(json);
}

std::string to_json(const Engine& engine, const Report& report) {
  const Json json = {{"device", engine.device()},
                     {"device_description", engine.device_description()},
                     {"precision", to_string(engine.precision())},
                     {"node_precisions", node_precisions_json(engine.node_precisions())},
                     {"inputs", ports_json(engine.inputs(), report.input_shapes)},
                     {"outputs", ports_json(engine.outputs(), report.output_shapes)},
                     {"profiles", profiles_json(engine.profiles())},
                     {"state", engine.state()},
                     {"kernels", report.kernels},
                     {"weight_bytes", report.weight_bytes},
                     {"arena_bytes", report.arena_bytes},
                     {"steps", steps_json(report.steps)}};
  return text_of(json);
}

}  // namespace quench
