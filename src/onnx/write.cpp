#include <protozero/pbf_writer.hpp>

#include "base/error.h"
#include "onnx/fields.h"
#include "onnx/model.h"

namespace quench::onnx {
namespace {

using Message = protozero::pbf_writer;

void write_entry(Message out, const std::string& key, const std::string& value) {
  out.add_string(field::entry::key, key);
  out.add_string(field::entry::value, value);
}

void write_opsets(Message& parent, uint32_t number, const Opsets& opsets) {
  for (const auto& [domain, version] : opsets) {
    Message out(parent, number);
    out.add_string(field::opset::domain, domain);
    out.add_int64(field::opset::version, version);
  }
}

/// As a string, because protozero drops a nested message that is empty, and a scalar's shape is.
std::string encode_shape(const std::vector<Dimension>& shape) {
  std::string encoded;
  Message out(encoded);
  for (const auto& [size, name] : shape) {
    Message dimension(out, field::shape::dimension);
    if (size >= 0) {
      dimension.add_int64(field::dimension::size, size);
    } else {
      dimension.add_string(field::dimension::name, name);
    }
  }
  return encoded;
}

void write_value_info(Message out, const ValueInfo& info) {
  using Kind = ValueInfo::Kind;
  out.add_string(field::value_info::name, info.name);
  Message type(out, field::value_info::type);
  if (info.kind == Kind::sequence) return type.add_string(field::type::sequence, "");
  if (info.kind == Kind::optional) return type.add_string(field::type::optional, "");
  if (info.kind == Kind::other) return type.add_string(field::type::map, "");
  if (info.kind == Kind::undeclared && info.dtype == DType{}) return;
  Message tensor(type, field::type::tensor);
  tensor.add_int32(field::tensor_type::dtype, static_cast<int>(info.dtype));
  if (info.shape) tensor.add_message(field::tensor_type::shape, encode_shape(*info.shape));
}

/// Writes the messages that can hold tensors.
class Writer {
 public:
  /// Large tensors go to `weights`, unless that is null.
  explicit Writer(std::vector<Bytes>* weights) : weights_(weights) {}

  Bytes model(const Model& model) {
    const auto encoded = std::make_shared<std::string>();
    Message out(*encoded);
    out.add_int64(field::model::ir_version, model.ir_version);
    out.add_string(field::model::producer, model.producer);
    graph({out, field::model::graph}, model.graph);
    write_opsets(out, field::model::opset, model.opsets);
    for (const auto& [key, value] : model.metadata) {
      write_entry({out, field::model::metadata}, key, value);
    }
    for (const Function& each : model.functions) function({out, field::model::function}, each);
    return {encoded, encoded->data(), encoded->size()};
  }

 private:
  void function(Message out, const Function& function) {
    out.add_string(field::function::name, function.name);
    for (const ValueInfo& input : function.body.inputs) {
      out.add_string(field::function::input, input.name);
    }
    for (const ValueInfo& output : function.body.outputs) {
      out.add_string(field::function::output, output.name);
    }
    for (const Node& each : function.body.nodes) node({out, field::function::node}, each);
    write_opsets(out, field::function::opset, function.opsets);
    out.add_string(field::function::domain, function.domain);
    for (const Attribute& each : function.defaults)
      attribute({out, field::function::defaults}, each);
    out.add_string(field::function::overload, function.overload);
  }

  void graph(Message out, const Graph& graph) {
    for (const Node& each : graph.nodes) node({out, field::graph::node}, each);
    out.add_string(field::graph::name, graph.name);
    for (const Initializer& each : graph.initializers) {
      tensor({out, field::graph::initializer}, each.tensor, each.name);
    }
    for (const ValueInfo& input : graph.inputs) write_value_info({out, field::graph::input}, input);
    for (const ValueInfo& input : graph.optional_inputs) {
      write_value_info({out, field::graph::input}, input);
    }
    for (const ValueInfo& output : graph.outputs) {
      write_value_info({out, field::graph::output}, output);
    }
  }

  void node(Message out, const Node& node) {
    for (const std::string& input : node.inputs) out.add_string(field::node::input, input);
    for (const std::string& output : node.outputs) out.add_string(field::node::output, output);
    out.add_string(field::node::name, node.name);
    out.add_string(field::node::op_type, node.op_type);
    for (const Attribute& each : node.attributes) attribute({out, field::node::attribute}, each);
    if (!node.domain.empty()) out.add_string(field::node::domain, node.domain);
    if (!node.overload.empty()) out.add_string(field::node::overload, node.overload);
  }

  void attribute(Message out, const Attribute& attribute) {
    namespace number = field::attribute;
    const bool is_list = attribute.type >= Attribute::Type::reals;
    out.add_string(number::name, attribute.name);
    for (const float value : attribute.reals)
      out.add_float(is_list ? number::reals : number::real, value);
    for (const int64_t value : attribute.integers) {
      out.add_int64(is_list ? number::integers : number::integer, value);
    }
    for (const std::string& value : attribute.strings) {
      out.add_string(is_list ? number::strings : number::string, value);
    }
    for (const Tensor& value : attribute.tensors) {
      tensor({out, is_list ? number::tensors : number::tensor}, value, "");
    }
    for (const Graph& value : attribute.graphs) {
      graph({out, is_list ? number::graphs : number::graph}, value);
    }
    out.add_int32(number::type, static_cast<int>(attribute.type));
    if (!attribute.reference.empty()) out.add_string(number::reference, attribute.reference);
  }

  void tensor(Message out, const Tensor& tensor, const std::string& name) {
    constexpr size_t largest_inside = 256;
    constexpr size_t protobuf_limit = size_t{1} << 31U;
    for (const int64_t size : tensor.dims) out.add_int64(field::tensor::dims, size);
    out.add_int32(field::tensor::dtype, static_cast<int>(tensor.dtype));
    out.add_string(field::tensor::name, name);
    if (weights_ != nullptr && tensor.bytes.size() > largest_inside) {
      write_entry({out, field::tensor::external}, "location", std::to_string(weights_->size()));
      out.add_int32(field::tensor::location, 1);
      weights_->push_back(tensor.bytes);
      return;
    }
    bytes_inside_ += tensor.bytes.size();
    if (bytes_inside_ >= protobuf_limit) fail("the weights exceed the 2 GiB of a single ONNX file");
    out.add_bytes(field::tensor::raw, tensor.bytes.text().data(), tensor.bytes.size());
  }

  std::vector<Bytes>* weights_;
  size_t bytes_inside_ = 0;
};

}  // namespace

SplitModel split_model(const Model& model) {
  SplitModel split;
  split.graph = Writer(&split.weights).model(model);
  return split;
}

Bytes write_model(const Model& model) { return Writer(nullptr).model(model); }

}  // namespace quench::onnx
