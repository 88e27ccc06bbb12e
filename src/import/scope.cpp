#include "import/scope.h"

#include <quench/errors.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/work.h"
#include "import/cases.h"
#include "import/narrow_types.h"
#include "import/node_order.h"
#include "import/operators.h"

namespace quench::importer {

Scope::Scope(Import& import, const onnx::Opsets& opsets, Attributes given, const Scope* outer,
             int depth)
    : import_(import), opsets_(opsets), given_(std::move(given)), outer_(outer), depth_(depth) {
  if (depth > limits::scope_depth) {
    fail("functions and subgraphs nest more than {} deep", limits::scope_depth);
  }
}

Items Scope::run(const onnx::Graph& body, const Items& arguments) {
  if (arguments.size() != body.inputs.size()) {
    fail("the graph \"{}\" takes {} inputs, but is given {}", body.name, body.inputs.size(),
         arguments.size());
  }
  for (size_t i = 0; i < arguments.size(); ++i) items_[body.inputs[i].name] = arguments[i];
  for (const auto& [name, tensor] : body.initializers) initializers_[name] = &tensor;
  if (!import_.orders.contains(&body)) import_.orders[&body] = needed_nodes(body);

  const OriginPtr caller = graph().origin;
  for (const onnx::Node* node : import_.orders[&body]) import_node(*node);
  graph().origin = caller;

  Items outputs;
  for (const onnx::ValueInfo& output : body.outputs) outputs.push_back(look_up(output.name));
  return outputs;
}

uint64_t Scope::identity_of(const onnx::Node& node) const {
  return digest_of(fmt::format("{} {}", identity_, first_output(node))).low;
}

Items Scope::run_nested(const onnx::Node& owner, const onnx::Graph& subgraph,
                        const Items& arguments, const Expr& trip) {
  Scope inner(import_, opsets_, given_, this, depth_ + 1);
  inner.trips_ = trips_;
  inner.trips_.push_back(trip);
  inner.identity_ = identity_of(owner);
  return inner.run(subgraph, arguments);
}

Item Scope::look_up(const std::string& name) const {
  if (name.empty()) return {};
  if (const auto found = items_.find(name); found != items_.end()) return found->second;
  if (const auto found = initializers_.find(name); found != initializers_.end()) {
    const auto& weight = import_.options.weight;
    if (depth_ > 0 || !weight) return constant_item(graph(), *found->second);
    return constant_item(*found->second,
                         [&](const Tensor& stored) { return weight(graph(), name, stored); });
  }
  if (outer_ == nullptr) fail("no node, input or initializer gives the tensor \"{}\"", name);
  return outer_->look_up(name);
}

Attributes Scope::attributes_of(const onnx::Node& node) const {
  Attributes attributes;
  for (const onnx::Attribute& attribute : node.attributes) {
    if (attribute.reference.empty()) {
      attributes[attribute.name] = &attribute;
    } else if (const auto found = given_.find(attribute.reference); found != given_.end()) {
      attributes[attribute.name] = found->second;
    }
  }
  return attributes;
}

int64_t Scope::default_opset() const {
  for (const onnx::Opsets* opsets : {&opsets_, &import_.model.opsets}) {
    if (const auto found = opsets->find(""); found != opsets->end()) return found->second;
  }
  fail("the model does not say which version of ONNX's operators it uses");
}

void Scope::import_node(const onnx::Node& node) {
  count_work(8 + std::ssize(node.inputs) + std::ssize(node.outputs) + std::ssize(node.attributes));
  Origin origin = {node.name, node.op_type, first_output(node)};
  // Only the main graph's tensor names are unique, and precisions are chosen by them.
  if (depth_ > 0 && graph().origin) {
    if (origin.node.empty()) origin.node = origin.tensor;
    origin.tensor = graph().origin->tensor;
  }
  graph().origin = std::make_shared<Origin>(std::move(origin));
  try {
    if (++import_.nodes_imported > limits::expanded_nodes) {
      fail("the model has over {} nodes once its functions and loops are expanded",
           limits::expanded_nodes);
    }
    Items inputs;
    for (const std::string& name : node.inputs) inputs.push_back(look_up(name));
    const Items outputs = for_each_case(flow(), std::move(inputs), [&](Items in_one_case) {
      Items results = outputs_of(node, std::move(in_one_case));
      // A size's formula may otherwise double at every node.
      for (Item& result : results) {
        if (result.tensor != nullptr) result.tensor = flow().abbreviate(result.tensor);
      }
      return results;
    });
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= outputs.size()) fail("the operator has no output {}", i);
      items_[node.outputs[i]] = outputs[i];
      if (depth_ == 0 && import_.options.observe && outputs[i].tensor != nullptr) {
        import_.options.observe(node.outputs[i], outputs[i].dtype, outputs[i].tensor->shape);
      }
    }
  } catch (const Error& error) {
    ErrorDetails details = details_of(error);
    if (depth_ == 0) details.node = &node - import_.model.graph.nodes.data();
    throw DetailedError(fmt::format("{} {}: {}", node.op_type, label_of(node), error.what()),
                        std::move(details));
  }
}

void Scope::adapt_inputs(const onnx::Node& node, Items& inputs) const {
  std::vector<Value> floats;
  for (const Item& input : inputs) {
    floats.push_back(input.dtype == DType::f32 || is_half(input.dtype) ? input.tensor : nullptr);
  }
  import_.options.adapt_inputs(node, floats);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (floats[i] != nullptr) inputs[i].tensor = floats[i];
  }
}

Items Scope::outputs_of(const onnx::Node& node, Items inputs) {
  if (depth_ == 0 && import_.options.adapt_inputs) adapt_inputs(node, inputs);
  if (const onnx::Function* function = find_function(import_.model, node)) {
    return call(node, *function, std::move(inputs), attributes_of(node));
  }
  const Operator* known = find_operator(node);
  if (known == nullptr) {
    import_.met_unsupported_operator = true;
    fail("the operator is not supported");
  }
  return known->apply(node, std::move(inputs), attributes_of(node), default_opset(), *this);
}

Items Scope::call(const onnx::Node& caller, const onnx::Function& function, Items arguments,
                  Attributes attributes) {
  if (arguments.size() < function.body.inputs.size()) arguments.resize(function.body.inputs.size());
  for (const onnx::Attribute& fallback : function.defaults)
    attributes.emplace(fallback.name, &fallback);
  Scope inner(import_, function.opsets, std::move(attributes), nullptr, depth_ + 1);
  inner.trips_ = trips_;
  inner.identity_ = identity_of(caller);
  return inner.run(function.body, arguments);
}

}  // namespace quench::importer
