#include "tensorrt/network.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "base/error.h"

namespace quench::tensorrt {

void NetworkTensor::set_dynamic_range(double min, double max) {
  if (!std::isfinite(min) || !std::isfinite(max) || min > max || (min == 0 && max == 0)) {
    fail("({}, {}) is no range for \"{}\"", min, max, name);
  }
  dynamic_range = {min, max};
}

double NetworkTensor::largest_magnitude() const {
  if (!dynamic_range) return 0;
  return std::max(std::abs(dynamic_range->first), std::abs(dynamic_range->second));
}

std::optional<TensorId> Layer::first_output() const {
  for (const std::optional<TensorId>& output : outputs) {
    if (output) return output;
  }
  return std::nullopt;
}

// From ONNX

TensorId Network::tensor_for(const std::string& key) {
  const auto [entry, is_new] = ids_.emplace(key, tensors_.size());
  if (is_new) tensors_.push_back({.key = key, .name = key});
  return entry->second;
}

void Network::set_model(Model model, const std::map<std::string, TensorType>& types) {
  ensure(!model_, "a network is given one model");
  model_ = std::move(model);
  const auto tensors_for = [&](const std::vector<std::string>& keys) {
    std::vector<std::optional<TensorId>> ids;
    for (const std::string& key : keys) {
      ids.push_back(key.empty() ? std::nullopt : std::optional(tensor_for(key)));
    }
    return ids;
  };
  for (const ModelNode& node : model_->nodes()) {
    Layer made = {node.name, node.op_type, tensors_for(node.inputs), tensors_for(node.outputs)};
    if (made.name.empty()) {
      const std::optional<TensorId> first = made.first_output();
      made.name = "node_of_" + (first ? tensors_[*first].name : node.op_type);
    }
    parsed_names_.push_back(made.name);
    layers_.push_back(std::move(made));
  }

  const auto declare = [&](const ModelPort& port) {
    const TensorId id = tensor_for(port.tensor);
    Type type = {.shape = port.shape};
    if (port.dtype) type.dtype = binding_type(*port.dtype);
    declared_.emplace(id, std::move(type));
    return id;
  };
  for (const ModelPort& port : model_->inputs()) inputs_.push_back(declare(port));
  std::vector<TensorId> outputs;
  for (const ModelPort& port : model_->outputs()) {
    const TensorId id = declare(port);
    if (std::ranges::count(outputs, id) == 0) outputs.push_back(id);
  }
  note_types(types);
  for (const TensorId id : outputs) add_model_output(id);
}

/// Bindings go by name, so an input that is also an output gives its name to a copy.
void Network::add_model_output(TensorId id) {
  if (!is_input(id)) return outputs_.push_back(id);
  const TensorId copy = *layers_[add_cast(id, std::nullopt)].first_output();
  tensors_[copy].name = tensors_[id].name;
  tensors_[id].name.insert(0, "__");
  outputs_.push_back(copy);
}

// Reading

size_t Network::checked(int64_t index, size_t count, std::string_view kind) const {
  if (index >= 0 && static_cast<size_t>(index) < count) return index;
  fail("there is no {} {}: the network has {}{}", kind, index, count,
       model_ ? "" : ". No model has been parsed: see parser.get_error");
}

TensorId Network::input_at(int64_t index) const {
  return inputs_[checked(index, inputs_.size(), "input")];
}

TensorId Network::output_at(int64_t index) const {
  return outputs_[checked(index, outputs_.size(), "output")];
}

LayerId Network::layer_at(int64_t index) const { return checked(index, layers_.size(), "layer"); }

bool Network::is_input(TensorId id) const { return std::ranges::count(inputs_, id) > 0; }

bool Network::is_output(TensorId id) const { return std::ranges::count(outputs_, id) > 0; }

// Types

void Network::note_types(const std::map<std::string, TensorType>& types) const {
  for (const auto& [key, type] : types) {
    const auto id = ids_.find(key);
    if (id == ids_.end()) continue;
    deduced_[id->second] = {binding_type(type.dtype), type.shape, type.is_shape_input};
  }
}

void Network::deduce_types(const std::vector<TensorId>& wanted) const {
  std::vector<ModelPort> inputs;
  std::vector<ModelPort> outputs;
  for (const TensorId id : inputs_) {
    inputs.push_back({tensors_[id].key, tensors_[id].key, std::nullopt, tensors_[id].shape});
  }
  for (const TensorId id : wanted) {
    if (!deduced_.contains(id)) outputs.push_back({tensors_[id].key, tensors_[id].key});
  }
  if (outputs.empty()) return;
  Model model = with_added_layers();
  model.set_ports(inputs, outputs);
  note_types(model.survey().tensors);
}

const Network::Type& Network::deduced_type(TensorId id) const {
  // What the outputs need comes first, since a node that nothing needs may be faulty.
  if (!deduced_.contains(id)) deduce_types(outputs_);
  if (!deduced_.contains(id)) {
    std::vector<TensorId> all(tensors_.size());
    std::iota(all.begin(), all.end(), 0);
    deduce_types(all);
    for (const TensorId each : all) deduced_.try_emplace(each);
  }
  return deduced_.at(id);
}

std::optional<DType> Network::model_dtype(TensorId id) const {
  const auto declared = declared_.find(id);
  if (declared != declared_.end() && declared->second.dtype) return declared->second.dtype;
  return deduced_type(id).dtype;
}

DType Network::dtype_of(TensorId id) const {
  const std::optional<DType>& chosen = tensors_.at(id).dtype;
  return chosen ? *chosen : model_dtype(id).value_or(DType::f32);
}

std::optional<Dims> Network::shape_of(TensorId id) const {
  if (tensors_.at(id).shape) return tensors_[id].shape;
  if (!is_input(id) && deduced_type(id).shape) return deduced_type(id).shape;
  return declared_.contains(id) ? declared_.at(id).shape : std::nullopt;
}

bool Network::is_shape_tensor(TensorId id) const {
  return is_input(id) && deduced_type(id).is_shape_input;
}

// Editing

void Network::set_shape(TensorId input, Dims shape) {
  if (!is_input(input)) fail("\"{}\" is not an input, so its shape is deduced", tensor(input).name);
  tensors_[input].shape = std::move(shape);
  deduced_.clear();
}

void Network::mark_output(TensorId id) {
  const std::string& label = tensor(id).name;
  if (is_input(id)) fail("\"{}\" is an input. Mark the output of add_identity instead", label);
  if (!is_output(id)) outputs_.push_back(id);
}

void Network::unmark_output(TensorId id) { std::erase(outputs_, id); }

Layer& Network::constrainable(LayerId id) {
  if (!is_strongly_typed()) return layer(id);
  fail(
      "layer \"{}\" is in a strongly typed network, which takes its types from the model. Use "
      "add_cast, or a weakly typed network",
      layer(id).name);
}

void Network::set_precision(LayerId id, DType dtype) { constrainable(id).precision = dtype; }

void Network::set_output_type(LayerId id, int64_t output, DType dtype) {
  const auto& outputs = layer(id).outputs;
  if (output < 0 || output >= std::ssize(outputs) || !outputs[output]) {
    fail("layer \"{}\" has no output {}", layer(id).name, output);
  }
  constrainable(id).output_types[output] = dtype;
}

/// The layer and its output have TensorRT's default names.
LayerId Network::add_layer(std::string op_type, TensorId input) {
  std::string label = fmt::format("(Unnamed Layer* {}) [{}]", layers_.size(), op_type);
  std::string key = label + "_output";
  while (ids_.contains(key)) key += '_';
  layers_.push_back({std::move(label), std::move(op_type), {input}, {tensor_for(key)}});
  return layers_.size() - 1;
}

LayerId Network::add_cast(TensorId input, std::optional<DType> dtype) {
  if (dtype && !can_be_bound(*dtype)) fail("cannot cast to {}", data_type_name(*dtype));
  Type type = {dtype ? dtype : model_dtype(input), shape_of(input)};
  const LayerId id = add_layer(dtype ? "Cast" : "Identity", input);
  layers_[id].cast_to = dtype;
  deduced_[*layers_[id].first_output()] = std::move(type);
  return id;
}

// To ONNX

Model Network::with_added_layers() const {
  if (!model_) fail("the network is empty. Parse a model first; parser.get_error has any faults");
  Model model = *model_;
  for (LayerId id = parsed_names_.size(); id < layers_.size(); ++id) {
    const Layer& added = layers_[id];
    model.add_cast(added.name, tensors_[*added.inputs[0]].key, tensors_[*added.outputs[0]].key,
                   added.cast_to);
  }
  return model;
}

ModelPort Network::port_of(TensorId id) const {
  const NetworkTensor& bound = tensors_[id];
  const std::optional<DType> own = model_dtype(id);
  const bool needs_scale = bound.dtype == DType::i8 && own && (*own == DType::f32 || is_half(*own));
  if (needs_scale || (bound.dtype && !can_be_bound(*bound.dtype))) {
    fail("\"{}\" cannot be bound as {}. Use FLOAT or HALF", bound.name,
         data_type_name(*bound.dtype));
  }
  if ((bound.allowed_formats & bit(TensorFormat::linear)) == 0) {
    fail("the allowed_formats of \"{}\" lack LINEAR, the only one. Add it", bound.name);
  }
  return {bound.key, bound.name, bound.dtype ? bound.dtype : own, bound.shape};
}

Model Network::to_model() const {
  Model model = with_added_layers();
  if (outputs_.empty()) fail("the network has no outputs. Mark one with mark_output");
  for (LayerId id = 0; id < parsed_names_.size(); ++id) {
    if (layers_[id].name != parsed_names_[id]) model.rename_node(id, layers_[id].name);
  }
  std::vector<ModelPort> inputs;
  std::vector<ModelPort> outputs;
  for (const TensorId id : inputs_) inputs.push_back(port_of(id));
  for (const TensorId id : outputs_) outputs.push_back(port_of(id));
  model.set_ports(inputs, outputs);
  return model;
}

const std::string& Network::name_in_model(TensorId id) const {
  return is_input(id) || is_output(id) ? tensors_[id].name : tensors_.at(id).key;
}

}  // namespace quench::tensorrt
