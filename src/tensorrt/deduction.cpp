#include "tensorrt/deduction.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "engine/front_ends.h"
#include "tensorrt/layers/kinds.h"
#include "tensorrt/to_onnx.h"

namespace quench::tensorrt {
namespace {

/// The tensors that the types of a layer's outputs follow from.
std::vector<TensorId> deciding_tensors(const Layer& layer) {
  return layer.type == LayerType::recurrence ? std::vector{*layer.input(0)} : layer.sources();
}

std::vector<TensorId> outputs_of(const Network& network, TensorId id) {
  const std::optional<LayerId> producer = network.tensors()[id].producer;
  if (!producer) return {id};
  std::vector<TensorId> ids;
  for (const std::optional<TensorId>& output : network.layers()[*producer].outputs) {
    if (output) ids.push_back(*output);
  }
  return ids;
}

}  // namespace

Deduction::Deduction(const std::optional<Model>& parsed)
    : import_(parsed ? source_of(*parsed).functions : std::vector<onnx::Function>()) {}

Deduction::Handle Deduction::handle_of(const Network& network, TensorId id) {
  const Entry& entry = deduce(network, id);
  if (!entry.handle) throw LayerError(*entry.problem);
  return *entry.handle;
}

TensorType Deduction::type_of(const Network& network, TensorId id) {
  if (const std::optional<TensorType> type = import_.type_of(handle_of(network, id))) return *type;
  throw LayerError(fmt::format("\"{}\" is not a tensor of one rank", network.tensors()[id].name));
}

std::optional<DType> Deduction::likely_dtype(const Network& network, TensorId id) {
  return deduce(network, id).dtype;
}

std::optional<int64_t> Deduction::element_of(const Network& network, TensorId id,
                                             int64_t position) {
  return import_.element_of(handle_of(network, id), position);
}

void Deduction::forget(const Network& network, TensorId id) {
  // What depends on an unknown tensor is unknown already, so each is forgotten once.
  std::vector<TensorId> pending = {id};
  while (!pending.empty()) {
    const TensorId next = pending.back();
    pending.pop_back();
    if (next >= entries_.size() || entries_[next].state == Entry::State::unknown) continue;
    import_.rewind(std::exchange(entries_[next], {}).mark);
    for (const LayerId reader : network.tensors()[next].readers) {
      for (const std::optional<TensorId>& output : network.layers()[reader].outputs) {
        if (output) pending.push_back(*output);
      }
    }
  }
}

/// Without recursion, as chains are long.
const Deduction::Entry& Deduction::deduce(const Network& network, TensorId id) {
  using State = Entry::State;
  entries_.resize(network.tensors().size());
  if (entries_.at(id).state == State::pending) {
    throw LayerError(fmt::format("\"{}\" depends on itself. Look at the calls of set_input",
                                 network.tensors()[id].name));
  }
  std::vector<std::pair<TensorId, bool>> stack = {{id, false}};  // With whether it is ready.
  while (!stack.empty()) {
    const auto [next, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) settle(network, next);
    if (entries_[next].state != State::unknown) continue;
    for (const TensorId output : outputs_of(network, next)) entries_[output].state = State::pending;
    stack.emplace_back(next, true);
    if (const std::optional<LayerId> producer = network.tensors()[next].producer) {
      for (const TensorId source : deciding_tensors(network.layers()[*producer])) {
        stack.emplace_back(source, false);
      }
    }
  }
  return entries_[id];
}

/// Fills in the tensor and its layer's other outputs, once what they follow from is known.
void Deduction::settle(const Network& network, TensorId id) {
  const std::optional<LayerId> producer = network.tensors()[id].producer;
  Entry common = {.state = Entry::State::done, .mark = import_.mark()};
  std::vector<Handle> handles;
  try {
    handles = producer ? import_layer(network, *producer) : std::vector{import_leaf(network, id)};
  } catch (const Error& error) {
    import_.rewind(common.mark);
    common.problem = std::make_shared<const std::string>(error.what());
    if (producer && !network.layers()[*producer].is_parsed()) {
      const Layer& layer = network.layers()[*producer];
      common.dtype = layer.settings->to_type;
      if (!common.dtype && layer.input(0)) common.dtype = entries_[*layer.input(0)].dtype;
    }
  }
  const std::vector<TensorId> outputs = outputs_of(network, id);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Entry& entry = entries_[outputs[i]] = common;
    const std::optional<TensorType> declared = network.declared_type(outputs[i]);
    if (!common.problem) {
      entry.handle = handles[i];
    } else if (declared && declared->shape) {
      entry.handle = import_.declare(declared->dtype, *declared->shape);
    }
    if (declared) entry.dtype = declared->dtype;
    const std::optional<TensorType> type =
        entry.handle ? import_.type_of(*entry.handle) : std::nullopt;
    if (type) entry.dtype = type->dtype;
  }
}

Deduction::Handle Deduction::import_leaf(const Network& network, TensorId id) {
  const NetworkTensor& leaf = network.tensors()[id];
  if (leaf.initializer) {
    const onnx::Initializer& weights =
        source_of(*network.parsed()).graph.initializers[*leaf.initializer];
    return import_.run({.outputs = {{weights.name}}, .initializers = {weights}}, {}, {})[0];
  }
  const std::optional<TensorType> type = network.declared_type(id);
  if (!type || !type->shape) fail("the shape of \"{}\" is not known. Set it", leaf.name);
  return import_.declare(type->dtype, *type->shape);
}

std::vector<Deduction::Handle> Deduction::import_layer(const Network& network, LayerId id) {
  const Layer& layer = network.layers()[id];
  if (layer.construct) return {declare_boundary(network, layer)};
  onnx::Graph piece;
  if (layer.is_parsed()) {
    piece.nodes = {edited_node(network, id)};
  } else {
    piece = lower_layer(network, *this, id, Purpose::types);
  }
  std::vector<Handle> inputs;
  for (const TensorId source : layer.sources()) {
    piece.inputs.push_back({network.tensors()[source].key});
    inputs.push_back(handle_of(network, source));
  }
  for (const std::optional<TensorId>& output : layer.outputs) {
    if (output) piece.outputs.push_back({network.tensors()[*output].key});
  }
  const onnx::Opsets own = {{"", layers_opset}};
  return import_.run(std::move(piece),
                     layer.is_parsed() ? source_of(*network.parsed()).opsets : own, inputs);
}

/// What crosses the boundary of a loop or a branch is known only by its type.
Deduction::Handle Deduction::declare_boundary(const Network& network, const Layer& layer) {
  const TensorId first = *layer.input(0);
  if (layer.type == LayerType::conditional_input) return handle_of(network, first);
  const TensorType type = type_of(network, first);
  Dims shape = *type.shape;
  const auto position = [&](int64_t rank) {
    const int64_t axis = layer.settings->axis.value_or(0);
    if (axis < 0 || axis >= rank) fail("layer \"{}\": there is no axis {}", layer.name, axis);
    return shape.begin() + axis;
  };
  if (layer.type == LayerType::iterator) shape.erase(position(std::ssize(shape)));
  if (layer.type == LayerType::loop_output && !gives_last_value(layer)) {
    const std::optional<TensorId> length = layer.input(1);
    shape.insert(position(std::ssize(shape) + 1),
                 length ? element_of(network, *length, 0).value_or(-1) : -1);
  }
  if (layer.type == LayerType::conditional_output) {
    const TensorType other = type_of(network, *layer.input(1));
    if (other.dtype != type.dtype || other.shape->size() != shape.size()) {
      fail("layer \"{}\": the two branches must give one type and rank", layer.name);
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != (*other.shape)[axis]) shape[axis] = -1;
    }
  }
  return import_.declare(type.dtype, shape);
}

}  // namespace quench::tensorrt
