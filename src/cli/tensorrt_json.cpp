#include "cli/tensorrt_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/feeds.h"
#include "cli/tensorrt.h"

namespace quench::tensorrt {
namespace {

using Json = nlohmann::ordered_json;

/// Names from a model need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + "\n";
}

std::string type_label(DType dtype) {
  static const std::map<DType, std::string> labels = {
      {DType::f32, "FP32"},  {DType::f16, "FP16"},    {DType::bf16, "BFloat16"},
      {DType::i8, "Int8"},   {DType::u8, "UInt8"},    {DType::i32, "Int32"},
      {DType::i64, "Int64"}, {DType::boolean, "Bool"}};
  return labels.contains(dtype) ? labels.at(dtype) : std::string(to_string(dtype));
}

/// Finds the model's tensors that enter and leave a step.
class Borders {
 public:
  explicit Borders(const Engine& engine) {
    const Model model = engine.model();
    nodes_ = model.nodes();
    types_ = model.survey().tensors;
    for (const TensorInfo& input : engine.inputs()) {
      ports_[input.name] = input.dtype;
      data_.insert(input.name);
    }
    for (const TensorInfo& output : engine.outputs()) ports_[output.name] = output.dtype;
    for (const ModelNode& node : nodes_) add(node);
  }

  void describe(const Step& step, Json& layer) const {
    std::map<std::string, int> reads;
    std::set<std::string> made;
    for (const std::string& label : step.nodes) {
      const auto found = by_label_.find(label);
      if (found == by_label_.end()) continue;  // It is in a subgraph or a function.
      for (const std::string& input : found->second->inputs) ++reads[input];
      made.insert(found->second->outputs.begin(), found->second->outputs.end());
    }
    layer["Inputs"] = layer["Outputs"] = Json::array();
    for (const auto& [name, count] : reads) {
      if (!made.contains(name)) append(name, layer["Inputs"]);
    }
    for (const std::string& name : made) {
      const bool read_elsewhere = reads_.contains(name) && reads_.at(name) > reads[name];
      if (read_elsewhere || ports_.contains(name)) append(name, layer["Outputs"]);
    }
  }

 private:
  void add(const ModelNode& node) {
    if (node.outputs.empty()) return;
    by_label_[node.name.empty() ? node.outputs.front() : node.name] = &node;
    if (node.op_type == "Shape" || node.op_type == "Size") return;
    for (const std::string& input : node.inputs) {
      ++reads_[input];
      if (data_.contains(input)) data_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  void append(const std::string& name, Json& list) const {
    const auto type = types_.find(name);
    if (type == types_.end() || !data_.contains(name)) return;
    // Inside the engine, the compiler chooses the layout and the width.
    const std::string format =
        ports_.contains(name) ? "Row major linear " + type_label(ports_.at(name)) : "N/A";
    list.push_back({{"Name", name},
                    {"Location", "Device"},
                    {"Dimensions", type->second.shape.value_or(Dims())},
                    {"Format/Datatype", format}});
  }

  std::vector<ModelNode> nodes_;
  std::map<std::string, TensorType> types_;
  std::map<std::string, DType> ports_;
  std::map<std::string, const ModelNode*> by_label_;
  std::map<std::string, int> reads_;
  std::set<std::string> data_;  ///< Neither weights nor sizes.
};

std::vector<Step> steps_of(const Engine& engine, size_t profile) {
  Context context = engine.create_context();
  if (!engine.profiles().empty()) context.prefer_profile(profile);
  size_t input = 0;
  for (const Dims& shape : typical_shapes(engine, profile)) context.set_input_shape(input++, shape);
  return context.inspect().steps;
}

Json layer_json(const std::string& name, const Step& step, const Borders& borders) {
  Json layer = {{"Name", name}, {"LayerType", step.kind}};
  borders.describe(step, layer);
  layer["TacticValue"] = layer["TacticName"] = step.tactic;
  std::string metadata;
  for (const std::string& node : step.nodes) metadata += fmt::format("[ONNX Layer: {}]", node);
  layer["Metadata"] = metadata;
  return layer;
}

}  // namespace

std::string layers_json(const Engine& engine, bool detailed) {
  std::optional<Borders> borders;
  if (detailed) borders.emplace(engine);
  Json layers = Json::array();
  for (size_t profile = 0; profile < std::max<size_t>(engine.profiles().size(), 1); ++profile) {
    const std::vector<Step> steps = steps_of(engine, profile);
    size_t position = 0;
    for (std::string name : layer_names(steps)) {
      if (profile > 0) name += fmt::format(" [profile {}]", profile);
      layers.push_back(borders ? layer_json(name, steps[position++], *borders) : Json(name));
    }
  }
  Json bindings = Json::array();
  for (const TensorInfo& input : engine.inputs()) bindings.push_back(input.name);
  for (const TensorInfo& output : engine.outputs()) bindings.push_back(output.name);
  return text_of({{"Layers", layers}, {"Bindings", bindings}});
}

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

}  // namespace quench::tensorrt
