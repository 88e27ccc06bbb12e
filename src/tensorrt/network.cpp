#include "tensorrt/network.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/dtype.h"
#include "base/error.h"
#include "engine/front_ends.h"
#include "tensorrt/deduction.h"
#include "tensorrt/layers/kinds.h"
#include "tensorrt/plugins/plugin.h"
#include "tensorrt/to_onnx.h"

namespace quench::tensorrt {
namespace {

void add_names_in_subgraphs(const onnx::Node& node, std::set<std::string>& names) {
  for (const onnx::Attribute& attribute : node.attributes) {
    for (const onnx::Graph& graph : attribute.graphs) {
      for (const onnx::ValueInfo& output : graph.outputs) names.insert(output.name);
      for (const onnx::Node& inner : graph.nodes) {
        names.insert(inner.inputs.begin(), inner.inputs.end());
        add_names_in_subgraphs(inner, names);
      }
    }
  }
}

void check_input_shape(const std::string& label, const Dims& shape, bool has_implicit_batch) {
  const int64_t least = has_implicit_batch ? 0 : -1;
  if (std::ranges::all_of(shape, [&](int64_t size) { return size >= least; })) return;
  fail("input \"{}\" cannot have the shape {}. {}", label, tuple_text(shape),
       has_implicit_batch ? "A dynamic size needs a network with the flag EXPLICIT_BATCH"
                          : "A dynamic size is -1");
}

}  // namespace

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

std::optional<TensorId> Layer::input(size_t index) const {
  return index < inputs.size() ? inputs[index] : std::nullopt;
}

std::vector<TensorId> Layer::sources() const {
  std::vector<TensorId> ids = captured;
  for (const std::optional<TensorId>& each : inputs) {
    if (each) ids.push_back(*each);
  }
  return ids;
}

std::optional<TensorId> Layer::first_output() const {
  for (const std::optional<TensorId>& output : outputs) {
    if (output) return output;
  }
  return std::nullopt;
}

bool Layer::converts_output() const {
  using enum LayerType;
  constexpr LayerType converting[] = {identity, cast, fill, quantize, dequantize};
  const auto chosen = output_types.find(0);
  // INT8 has no scale there, so it is a precision.
  const bool quantizes = chosen != output_types.end() && chosen->second == DType::i8;
  return !is_parsed() && std::ranges::count(converting, type) > 0 &&
         (type != identity || !quantizes);
}

Network::Network(uint64_t flags, Release release) : flags_(flags), release_(release) {
  if (release == Release::v11) flags_ |= bit(NetworkFlag::strongly_typed);
}

bool Network::has_implicit_batch() const {
  return release_ == Release::v8 && (flags_ & bit(NetworkFlag::explicit_batch)) == 0 && !parsed_;
}

TensorId Network::tensor_for(const std::string& key) {
  const auto [entry, is_new] = ids_.emplace(key, tensors_.size());
  if (is_new) tensors_.push_back({.key = key, .name = key});
  return entry->second;
}

/// Its key is unlike any other, and so are the names that start with that and `inner_mark`.
TensorId Network::new_tensor(const std::string& label) {
  const auto is_taken = [&](const std::string& key) {
    const auto next = ids_.lower_bound(key + inner_mark);
    return ids_.contains(key) || (next != ids_.end() && next->first.starts_with(key + inner_mark));
  };
  std::string key = label;
  std::ranges::replace(key, inner_mark, '_');
  while (is_taken(key)) key += '_';
  const TensorId id = tensor_for(key);
  tensors_[id].name = label;
  return id;
}

LayerId Network::connect(Layer layer) {
  const LayerId id = layers_.size();
  for (const TensorId source : layer.sources()) tensors_[source].readers.push_back(id);
  for (const std::optional<TensorId>& output : layer.outputs) {
    if (output) tensors_[*output].producer = id;
  }
  layers_.push_back(std::move(layer));
  return id;
}

// From ONNX

void Network::add_parsed_layers() {
  const onnx::Graph& graph = source_of(*parsed_).graph;
  const auto tensors_for = [&](const std::vector<std::string>& keys) {
    std::vector<std::optional<TensorId>> ids;
    for (const std::string& key : keys) {
      ids.push_back(key.empty() ? std::nullopt : std::optional(tensor_for(key)));
    }
    return ids;
  };
  for (const onnx::Node& node : graph.nodes) {
    Layer made = {.name = node.name,
                  .type = layer_type(node.op_type),
                  .inputs = tensors_for(node.inputs),
                  .outputs = tensors_for(node.outputs)};
    if (made.name.empty()) {
      const std::optional<TensorId> first = made.first_output();
      made.name = unnamed_node_name(first ? tensors_[*first].key : node.op_type);
    }
    connect(std::move(made));
  }
  for (size_t i = 0; i < graph.initializers.size(); ++i) {
    tensors_[tensor_for(graph.initializers[i].name)].initializer = i;
  }
  for (const onnx::ValueInfo& input : graph.inputs) {
    NetworkTensor& tensor = tensors_[tensor_for(input.name)];
    for (size_t axis = 0; input.shape && axis < input.shape->size(); ++axis) {
      const std::string& label = (*input.shape)[axis].name;
      if (!label.empty()) tensor.axis_names[static_cast<int64_t>(axis)] = label;
    }
  }
  for (LayerId id = 0; id < layers_.size(); ++id) {
    std::set<std::string> names;
    add_names_in_subgraphs(graph.nodes[id], names);
    for (const std::string& key : names) {
      if (!ids_.contains(key)) continue;
      layers_[id].captured.push_back(ids_.at(key));
      tensors_[ids_.at(key)].readers.push_back(id);
    }
  }
}

void Network::set_model(Model model, const std::map<std::string, TensorType>& types) {
  ensure(is_empty(), "only an empty network is given a model");
  parsed_ = std::move(model);
  cache_ = {};
  add_parsed_layers();

  const auto declare = [&](const ModelPort& port) {
    const TensorId id = tensor_for(port.tensor);
    declared_.emplace(id, Declared{port.dtype, port.shape});
    return id;
  };
  for (const ModelPort& port : parsed_->inputs()) inputs_.push_back(declare(port));
  std::vector<TensorId> outputs;
  for (const ModelPort& port : parsed_->outputs()) {
    const TensorId id = declare(port);
    if (std::ranges::count(outputs, id) == 0) outputs.push_back(id);
  }
  for (const TensorId id : outputs) add_model_output(id);

  if (!types.empty()) shape_inputs_.emplace();
  for (const auto& [key, type] : types) {
    if (!ids_.contains(key)) continue;
    surveyed_[ids_.at(key)] = type;
    if (type.is_shape_input) shape_inputs_->push_back(ids_.at(key));
  }
}

/// Bindings go by name, so an input that is also an output gives its name to a copy.
void Network::add_model_output(TensorId id) {
  if (!is_input(id)) return outputs_.push_back(id);
  const TensorId copy = *layers_[add_layer(LayerType::identity, {id})].first_output();
  tensors_[copy].name = tensors_[id].name;
  tensors_[id].name.insert(0, "__");
  outputs_.push_back(copy);
}

// Reading

size_t Network::checked(int64_t index, size_t count, std::string_view kind) const {
  if (index >= 0 && static_cast<size_t>(index) < count) return index;
  fail("there is no {} {}: the network has {}{}", kind, index, count,
       is_empty() ? ". No model has been parsed: see parser.get_error" : "");
}

TensorId Network::input_at(int64_t index) const {
  return inputs_[checked(index, inputs_.size(), "input")];
}

TensorId Network::output_at(int64_t index) const {
  return outputs_[checked(index, outputs_.size(), "output")];
}

LayerId Network::layer_at(int64_t index) const { return checked(index, layers_.size(), "layer"); }

bool Network::is_input(TensorId id) const {
  return !tensors_.at(id).producer && std::ranges::count(inputs_, id) > 0;
}

bool Network::is_output(TensorId id) const { return std::ranges::count(outputs_, id) > 0; }

// Types

Network::Cache& Network::Cache::operator=(Cache other) noexcept {
  deduction = std::move(other.deduction);
  return *this;
}

Deduction& Network::deduction() const {
  if (!cache_.deduction) cache_.deduction = std::make_shared<Deduction>(parsed_);
  return *cache_.deduction;
}

void Network::forget_types_from(TensorId id) {
  shape_inputs_.reset();
  if (surveyed_.contains(id)) surveyed_.clear();
  if (cache_.deduction) cache_.deduction->forget(*this, id);
}

void Network::forget_results_of(LayerId id) {
  for (const std::optional<TensorId>& output : layers_[id].outputs) {
    if (output) forget_types_from(*output);
  }
}

std::optional<TensorType> Network::declared_type(TensorId id) const {
  const auto declared = declared_.find(id);
  if (declared == declared_.end() || !declared->second.dtype) return std::nullopt;
  TensorType type = {*declared->second.dtype, declared->second.shape};
  if (tensors_[id].shape) type.shape = tensors_[id].shape;
  if (has_implicit_batch()) type.shape->insert(type.shape->begin(), -1);
  return type;
}

std::optional<DType> Network::model_dtype(TensorId id, Deduction& types) const {
  if (const std::optional<TensorType> declared = declared_type(id)) return declared->dtype;
  if (surveyed_.contains(id)) return surveyed_.at(id).dtype;
  return types.likely_dtype(*this, id);
}

DType Network::dtype_of(TensorId id) const {
  if (const std::optional<DType>& chosen = tensors_.at(id).dtype) return *chosen;
  const DType own = model_dtype(id, deduction()).value_or(DType::f32);
  const bool is_packed = own == DType::i4 || own == DType::f4e2m1;
  return is_packed && !is_input(id) && !is_output(id) ? own : binding_type(own, release_);
}

std::optional<Dims> Network::shape_of(TensorId id) const {
  const NetworkTensor& asked = tensors_.at(id);
  if (asked.shape) return asked.shape;
  if (is_input(id)) return declared_.at(id).shape;
  if (surveyed_.contains(id)) return surveyed_.at(id).shape;
  try {
    Dims shape = *deduction().type_of(*this, id).shape;
    if (has_implicit_batch()) shape.erase(shape.begin());
    return shape;
  } catch (const Error&) {
    // A parsed node that cannot be imported for all sizes may still be within a profile.
    if (asked.producer && !layers_[*asked.producer].is_parsed()) throw;
  }
  return declared_.contains(id) ? declared_.at(id).shape : std::nullopt;
}

bool Network::is_shape_tensor(TensorId id) const {
  if (shape_outputs_.contains(id)) return true;
  if (!is_input(id) || !is_integer(dtype_of(id))) return false;
  if (!shape_inputs_) {
    shape_inputs_.emplace();
    try {
      const Survey survey = model_of(to_onnx(*this, deduction(), WeightsUse::borrow)).survey();
      for (const TensorId input : inputs_) {
        const auto type = survey.tensors.find(tensors_[input].key);
        if (type != survey.tensors.end() && type->second.is_shape_input) {
          shape_inputs_->push_back(input);
        }
      }
    } catch (const Error&) {
      return false;  // The network is unfinished. If it stays so, the build says why.
    }
  }
  return std::ranges::count(*shape_inputs_, id) > 0;
}

// Editing tensors

TensorId Network::add_input(const std::string& label, DType dtype, Dims shape) {
  if (label.empty()) fail("an input needs a name");
  const auto has_label = [&](TensorId id) { return tensors_[id].name == label; };
  if (std::ranges::any_of(inputs_, has_label)) fail("there is an input \"{}\" already", label);
  if (!can_be_bound(dtype)) fail("input \"{}\" cannot be {}", label, data_type_name(dtype));
  check_input_shape(label, shape, has_implicit_batch());
  const TensorId id = new_tensor(label);
  declared_[id] = {dtype, std::move(shape)};
  inputs_.push_back(id);
  return id;
}

void Network::remove_tensor(TensorId id) {
  if (!tensor(id).readers.empty() || is_output(id)) {
    fail("\"{}\" is still in use. Unmark it, or give its readers another with set_input",
         tensor(id).name);
  }
  std::erase(inputs_, id);
}

void Network::set_shape(TensorId input, Dims shape) {
  if (!is_input(input)) fail("\"{}\" is not an input, so its shape is deduced", tensor(input).name);
  check_input_shape(tensor(input).name, shape, has_implicit_batch());
  tensors_[input].shape = std::move(shape);
  forget_types_from(input);
}

void Network::set_dtype(TensorId id, DType dtype) {
  NetworkTensor& chosen = tensor(id);
  const auto is_parsed = [&](LayerId reader) { return layers_[reader].is_parsed(); };
  chosen.dtype = dtype;
  // Parsed nodes expect the model's type, to which such an input is converted.
  if (is_input(id) && std::ranges::none_of(chosen.readers, is_parsed) && dtype != DType::i8) {
    declared_.at(id).dtype = dtype;
    forget_types_from(id);
  } else if (chosen.producer && layers_[*chosen.producer].converts_output()) {
    forget_types_from(id);
  }
}

void Network::mark_output(TensorId id) {
  const std::string& label = tensor(id).name;
  if (is_input(id)) fail("\"{}\" is an input. Mark the output of add_identity instead", label);
  if (!is_output(id)) outputs_.push_back(id);
  shape_inputs_.reset();
}

void Network::unmark_output(TensorId id) {
  std::erase(outputs_, id);
  shape_outputs_.erase(id);
  shape_inputs_.reset();
}

void Network::mark_shape_output(TensorId id) {
  const std::optional<Dims> shape = shape_of(id);
  if (!is_integer(dtype_of(id)) || !shape || shape->size() > 1 || is_dynamic(*shape)) {
    fail("\"{}\" cannot be a shape output, which is an integer or a list of a fixed length",
         tensor(id).name);
  }
  if (is_output(id)) fail("\"{}\" is an output already. Unmark it first", tensor(id).name);
  mark_output(id);
  shape_outputs_.insert(id);
}

// Editing layers

/// The layer and its outputs have TensorRT's default names.
LayerId Network::add_layer(LayerType type, std::vector<std::optional<TensorId>> inputs,
                           LayerSettings settings, std::optional<ConstructId> construct) {
  const LayerKind& kind = layer_kind(type);
  const auto given = std::ranges::count_if(inputs, &std::optional<TensorId>::has_value);
  if (given < kind.least_inputs || std::ssize(inputs) > kind.most_inputs) {
    fail("a {} layer cannot have {} inputs", kind.name, given);
  }
  if (has_implicit_batch() && kind.batch != Batch::any) {
    fail("a {} layer needs a network with the flag EXPLICIT_BATCH", kind.name);
  }
  if (type == LayerType::cast && settings.to_type && !can_be_bound(*settings.to_type)) {
    fail("cannot cast to {}", data_type_name(*settings.to_type));
  }
  ensure(construct.has_value() == is_boundary(type), "only a boundary layer has a construct");
  complete_window(type, settings);
  const int outputs = settings.plugin ? settings.plugin->output_count() : kind.outputs;

  Layer made = {.name = fmt::format("(Unnamed Layer* {}) [{}]", layers_.size(), kind.name),
                .type = type,
                .inputs = std::move(inputs),
                .settings = std::make_shared<const LayerSettings>(std::move(settings)),
                .construct = construct};
  for (int i = 0; i < outputs; ++i) {
    const std::string number = outputs > 1 ? fmt::format("_{}", i + 1) : "";
    made.outputs.emplace_back(new_tensor(made.name + "_output" + number));
  }
  if (construct) constructs_.at(*construct).boundary.push_back(layers_.size());
  return connect(std::move(made));
}

ConstructId Network::add_construct(bool is_loop) {
  const std::string_view kind = is_loop ? "Loop" : "IfConditional";
  if (has_implicit_batch()) fail("a {} needs a network with the flag EXPLICIT_BATCH", kind);
  constructs_.push_back({fmt::format("(Unnamed {}* {})", kind, constructs_.size()), is_loop});
  return constructs_.size() - 1;
}

void Network::rewire(LayerId id, size_t index, std::optional<TensorId> input) {
  std::vector<std::optional<TensorId>>& inputs = layers_[id].inputs;
  inputs.resize(std::max(inputs.size(), index + 1));
  if (const std::optional<TensorId> former = std::exchange(inputs[index], input)) {
    std::vector<LayerId>& readers = tensors_[*former].readers;
    readers.erase(std::ranges::find(readers, id));
  }
  if (input) tensors_[*input].readers.push_back(id);
  while (!input && !inputs.empty() && !inputs.back()) inputs.pop_back();
}

void Network::set_input(LayerId id, int64_t index, TensorId input) {
  const Layer& reader = layer(id);
  const int64_t limit = reader.is_parsed() || layer_kind(reader.type).most_inputs == any_number
                            ? std::ssize(reader.inputs)
                            : layer_kind(reader.type).most_inputs;
  if (index < 0 || index >= limit) {
    fail("layer \"{}\" cannot have an input {}: it takes {}", reader.name, index, limit);
  }
  rewire(id, index, input);
  shape_inputs_.reset();
  // A recurrence has the type of its first value, and its next one closes a cycle.
  if (reader.type != LayerType::recurrence || index == 0) forget_results_of(id);
}

const LayerSettings& Network::own_settings(LayerId id) const {
  const Layer& asked = layers_.at(id);
  if (!asked.is_parsed()) return *asked.settings;
  fail("layer \"{}\" is an ONNX node, whose attributes are not settings. Edit the model",
       asked.name);
}

LayerSettings Network::settings_of(LayerId id) const {
  const LayerSettings& own = own_settings(id);
  const Layer& asked = layers_[id];
  int64_t rank = 0;
  if (defaults_need_rank(asked.type, own)) {
    try {
      rank = std::ssize(shape_of(*asked.input(0)).value_or(Dims()));
    } catch (const LayerError&) {
      rank = 0;  // A getter does not fail for another layer's fault.
    }
  }
  return with_defaults(asked.type, own, rank);
}

void Network::replace_settings(LayerId id, LayerSettings& edited, const void* field) {
  Layer& changed = layers_[id];
  if (const std::optional<size_t> rival = rival_input(changed.type, edited, field)) {
    rewire(id, *rival, std::nullopt);
  }
  if (changed.type == LayerType::resize && field == &edited.shape) edited.scales.clear();
  if (changed.type == LayerType::resize && field == &edited.scales) edited.shape.reset();
  changed.settings = std::make_shared<const LayerSettings>(std::move(edited));
  forget_results_of(id);
}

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
  const bool converted = layer(id).converts_output();
  constrainable(id).output_types[output] = dtype;
  if (converted || layer(id).converts_output()) forget_results_of(id);
}

void Network::reset_output_type(LayerId id, int64_t output) {
  layer(id).output_types.erase(output);
  if (layer(id).converts_output()) forget_results_of(id);
}

// To ONNX

ModelPort Network::port_of(TensorId id, Deduction& types) const {
  const NetworkTensor& bound = tensors_[id];
  std::optional<DType> own = model_dtype(id, types);
  if (own) own = binding_type(*own, release_);
  const bool needs_scale = bound.dtype == DType::i8 && own && (*own == DType::f32 || is_half(*own));
  if (needs_scale || (bound.dtype && !can_be_bound(*bound.dtype))) {
    fail("\"{}\" cannot be bound as {}. Use FLOAT or HALF", bound.name,
         data_type_name(*bound.dtype));
  }
  if ((bound.allowed_formats & bit(TensorFormat::linear)) == 0) {
    fail("the allowed_formats of \"{}\" lack LINEAR, the only one. Add it", bound.name);
  }
  return {bound.key, bound.name, bound.dtype ? bound.dtype : own};
}

Model Network::to_model() const {
  if (is_empty()) {
    fail("the network is empty. Add layers, or parse a model; parser.get_error has any faults");
  }
  if (outputs_.empty()) fail("the network has no outputs. Mark one with mark_output");
  Deduction types(parsed_);  // Afresh, as borrowed weights may have changed.
  Model model = model_of(to_onnx(*this, types, WeightsUse::copy));
  std::vector<ModelPort> inputs;
  std::vector<ModelPort> outputs;
  for (const TensorId id : inputs_) inputs.push_back(port_of(id, types));
  for (const TensorId id : outputs_) outputs.push_back(port_of(id, types));
  model.set_ports(inputs, outputs);
  return model;
}

const std::string& Network::name_in_model(TensorId id) const {
  return is_input(id) || is_output(id) ? tensors_[id].name : tensors_.at(id).key;
}

}  // namespace quench::tensorrt
