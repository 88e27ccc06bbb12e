#include "tensorrt/inspector.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

using Json = nlohmann::ordered_json;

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

std::vector<Step> steps_of(const CudaEngine& engine, int64_t profile) {
  Context context = engine.create_context(profile);
  size_t input = 0;
  for (const Dims& shape : engine.typical_shapes(profile)) context.set_input_shape(input++, shape);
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

/// Names from a model need not be UTF-8.
std::string json_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

/// In either format. ONELINE has no quotes, nor braces around the whole.
std::string single_line(const Json& json, InformationFormat format, bool is_nested = false) {
  const bool as_json = format == InformationFormat::json;
  if (json.is_string() && !as_json) return json.get<std::string>();
  if (!json.is_structured()) return json_text(json);
  std::vector<std::string> parts;
  for (const auto& item : json.items()) {
    const std::string key = json.is_object() ? single_line(item.key(), format) + ": " : "";
    parts.push_back(key + single_line(item.value(), format, true));
  }
  const std::string text = fmt::format("{}", fmt::join(parts, ", "));
  if (json.is_array()) return "[" + text + "]";
  if (as_json) return "{" + text + "}";
  return is_nested ? "{ " + text + " }" : text;
}

}  // namespace

std::vector<std::string> layer_names(const std::vector<Step>& steps) {
  constexpr size_t most_nodes = 6;
  std::vector<std::string> names;
  std::set<std::string> taken;
  for (const Step& step : steps) {
    std::vector<std::string> parts = step.nodes;
    // An added layer gives its name to all its nodes.
    parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
    if (parts.empty()) parts = {step.kind};
    if (parts.size() > most_nodes) parts = {parts.front(), "...", parts.back()};
    const std::string stem = fmt::format("{}", fmt::join(parts, " + "));
    std::string name = stem;
    for (int copy = 2; !taken.insert(name).second; ++copy) name = fmt::format("{} #{}", stem, copy);
    names.push_back(std::move(name));
  }
  return names;
}

struct Inspector::Content {
  Json layers = Json::array();
  Json bindings = Json::array();
};

Inspector::Inspector(const CudaEngine& engine, ProfilingVerbosity verbosity) {
  std::optional<Borders> borders;
  if (verbosity == ProfilingVerbosity::detailed) borders.emplace(engine.compiled());
  Content content;
  for (int64_t profile = 0; profile < engine.profile_count(); ++profile) {
    const std::vector<Step> steps = steps_of(engine, profile);
    size_t position = 0;
    for (const std::string& stem : layer_names(steps)) {
      const std::string name = name_in_profile(stem, profile);
      content.layers.push_back(borders ? layer_json(name, steps[position++], *borders)
                                       : Json(name));
    }
  }
  for (const IoTensor& tensor : engine.tensors()) content.bindings.push_back(tensor.name);
  content_ = std::make_shared<const Content>(std::move(content));
}

int64_t Inspector::layer_count() const { return std::ssize(content_->layers); }

std::string Inspector::layer_information(int64_t layer, InformationFormat format) const {
  if (layer < 0 || layer >= layer_count()) {
    fail("there is no layer {} among {}", layer, layer_count());
  }
  return single_line(content_->layers[layer], format) + "\n";
}

std::string Inspector::engine_information(InformationFormat format) const {
  const auto& [layers, bindings] = *content_;
  if (format == InformationFormat::json) {
    return json_text({{"Layers", layers}, {"Bindings", bindings}}, 1) + "\n";
  }
  std::string text = "Layers:\n";
  for (const Json& layer : layers) text += single_line(layer, format) + "\n";
  text += "\nBindings:\n";
  for (const Json& binding : bindings) text += single_line(binding, format) + "\n";
  return text;
}

}  // namespace quench::tensorrt
