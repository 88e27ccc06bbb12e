#include <set>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "onnx/external_data.h"
#include "onnx/foreign_files.h"
#include "onnx/model.h"
#include "onnx/read_tensor.h"

namespace quench::onnx {
namespace {

std::string read_domain(Message& in) {
  std::string domain = in.text();
  return domain == "ai.onnx" ? "" : domain;
}

void read_opset(Message in, Opsets& opsets) {
  std::string domain;
  int64_t version = 0;
  while (in.next()) {
    if (in.field() == field::opset::domain) domain = read_domain(in);
    if (in.field() == field::opset::version) version = in.integer();
  }
  opsets[domain] = std::max(opsets[domain], version);
}

std::vector<Dimension> read_shape(Message in) {
  std::vector<Dimension> shape;
  while (in.next()) {
    if (in.field() != field::shape::dimension) continue;
    Dimension& dimension = shape.emplace_back();
    check_rank(shape.size());
    for (Message part = in.message(); part.next();) {
      if (part.field() == field::dimension::size) dimension.size = part.integer();
      if (part.field() == field::dimension::name) dimension.name = part.text();
    }
  }
  return shape;
}

void read_tensor_type(Message in, ValueInfo& info) {
  info.kind = ValueInfo::Kind::tensor;
  while (in.next()) {
    if (in.field() == field::tensor_type::dtype) info.dtype = to_dtype(in.integer());
    if (in.field() == field::tensor_type::shape) info.shape = read_shape(in.message());
  }
}

// clang-format off
void read_type(Message in, ValueInfo& info) {
  while (in.next()) {
    switch (in.field()) {
      case field::type::tensor: read_tensor_type(in.message(), info); break;
      case field::type::sequence: info.kind = ValueInfo::Kind::sequence; break;
      case field::type::optional: info.kind = ValueInfo::Kind::optional; break;
      case field::type::map:
      case field::type::sparse_tensor: info.kind = ValueInfo::Kind::other; break;
      default: break;
    }
  }
}
// clang-format on

ValueInfo read_value_info(Message in) {
  ValueInfo info;
  while (in.next()) {
    if (in.field() == field::value_info::name) info.name = in.text();
    if (in.field() == field::value_info::type) read_type(in.message(), info);
  }
  return info;
}

/// Writers may leave out a value that is zero or empty.
void supply_default(Attribute& attribute) {
  using Type = Attribute::Type;
  if (!attribute.reference.empty()) return;
  if (attribute.type == Type::real) attribute.reals.resize(1);
  if (attribute.type == Type::integer) attribute.integers.resize(1);
  if (attribute.type == Type::string) attribute.strings.resize(1);
}

/// Reads the messages that can hold tensors.
class Reader {
 public:
  explicit Reader(TensorSource source) : source_(std::move(source)) {}

  // clang-format off
  Model model() {
    Model model;
    bool has_graph = false;
    for (Message in(source_.file.text()); in.next();) {
      switch (in.field()) {
        case field::model::ir_version: model.ir_version = in.integer(); break;
        case field::model::producer: model.producer = in.text(); break;
        case field::model::graph: model.graph = graph(in.message()); has_graph = true; break;
        case field::model::opset: opset(in.message(), model.opsets); break;
        case field::model::metadata: read_entry(in, model.metadata, source_.budget); break;
        case field::model::function: add(model.functions, function(in.message())); break;
        default: break;
      }
    }
    if (!has_graph) fail("it holds no graph, so it is truncated or not an ONNX file");
    if (model.opsets.empty()) fail("it names no operator set, so it is truncated or incomplete");
    return model;
  }

 private:
  Function function(Message in) {
    Function result;
    while (in.next()) {
      switch (in.field()) {
        case field::function::name: result.name = in.text(); break;
        case field::function::domain: result.domain = read_domain(in); break;
        case field::function::overload: result.overload = in.text(); break;
        case field::function::opset: opset(in.message(), result.opsets); break;
        case field::function::defaults: add(result.defaults, attribute(in.message())); break;
        case field::function::input: add(result.body.inputs, {.name = in.text()}); break;
        case field::function::output: add(result.body.outputs, {.name = in.text()}); break;
        case field::function::node: add(result.body.nodes, node(in.message())); break;
        default: break;
      }
    }
    return result;
  }

  Graph graph(Message in) {
    if (++depth_ > limits::subgraph_depth) {
      fail("its subgraphs nest more than {} deep, which is the limit", limits::subgraph_depth);
    }
    Graph result;
    while (in.next()) {
      switch (in.field()) {
        case field::graph::name: result.name = in.text(); break;
        case field::graph::node: add(result.nodes, node(in.message())); break;
        case field::graph::input: add(result.inputs, value_info(in.message())); break;
        case field::graph::output: add(result.outputs, value_info(in.message())); break;
        case field::graph::initializer:
          add(result.initializers, read_tensor(in.message(), source_));
          break;
        case field::graph::sparse_initializer:
          add(result.initializers, read_sparse_tensor(in.message(), source_));
          break;
        default: break;
      }
    }
    --depth_;
    return result;
  }

  Node node(Message in) {
    if (++nodes_ > limits::nodes) {
      fail("it has more than {} nodes, which is the limit. Export loops as loops, not unrolled",
           limits::nodes);
    }
    Node result;
    while (in.next()) {
      switch (in.field()) {
        case field::node::name: result.name = in.text(); break;
        case field::node::op_type: result.op_type = in.text(); break;
        case field::node::domain: result.domain = read_domain(in); break;
        case field::node::overload: result.overload = in.text(); break;
        case field::node::input: add(result.inputs, in.text()); break;
        case field::node::output: add(result.outputs, in.text()); break;
        case field::node::attribute: add(result.attributes, attribute(in.message())); break;
        default: break;
      }
    }
    return result;
  }

  Attribute attribute(Message in) {
    Attribute result;
    while (in.next()) {
      switch (in.field()) {
        case field::attribute::name: result.name = in.text(); break;
        case field::attribute::reference: result.reference = in.text(); break;
        case field::attribute::type: result.type = attribute_type(in.integer()); break;
        case field::attribute::real:
        case field::attribute::reals: in.append_to(result.reals); break;
        case field::attribute::integer:
        case field::attribute::integers: append_integers(in, result.integers); break;
        case field::attribute::string:
        case field::attribute::strings: add(result.strings, in.text()); break;
        case field::attribute::graph:
        case field::attribute::graphs: add(result.graphs, graph(in.message())); break;
        case field::attribute::tensor:
        case field::attribute::tensors:
          add(result.tensors, read_tensor(in.message(), source_).tensor);
          break;
        case field::attribute::sparse_tensor:
          add(result.tensors, read_sparse_tensor(in.message(), source_).tensor);
          break;
        default: break;
      }
    }
    supply_default(result);
    return result;
  }
  // clang-format on

  template <typename T>
  void add(std::vector<T>& list, T item) {
    source_.budget.spend(sizeof(T));
    list.push_back(std::move(item));
  }

  void append_integers(Message& in, std::vector<int64_t>& list) {
    const size_t before = list.size();
    in.append_to(list, before + source_.budget.left() / sizeof(int64_t));
    source_.budget.spend((list.size() - before) * sizeof(int64_t));
  }

  void opset(Message in, Opsets& opsets) {
    source_.budget.spend(3 * sizeof(std::string));
    read_opset(in, opsets);
  }

  ValueInfo value_info(Message in) {
    ValueInfo info = read_value_info(in);
    if (info.shape) source_.budget.spend(info.shape->size() * sizeof(Dimension));
    return info;
  }

  static Attribute::Type attribute_type(int64_t number) {
    constexpr int64_t sparse_tensor = 11;
    if (number == sparse_tensor) return Attribute::Type::tensor;
    const bool is_kept = number >= 0 && number <= static_cast<int64_t>(Attribute::Type::graphs);
    return is_kept ? static_cast<Attribute::Type>(number) : Attribute::Type::undefined;
  }

  TensorSource source_;
  int depth_ = 0;
  int64_t nodes_ = 0;
};

/// Older exporters list every weight as an input too.
void set_optional_inputs_apart(Graph& graph) {
  std::set<std::string_view> initialised;
  for (const Initializer& initializer : graph.initializers) initialised.insert(initializer.name);
  for (ValueInfo& input : std::exchange(graph.inputs, {})) {
    (initialised.contains(input.name) ? graph.optional_inputs : graph.inputs)
        .push_back(std::move(input));
  }
}

Model parse(TensorSource source, std::string_view subject) {
  const Bytes file = source.file;
  // Writers put the fields in order, so a model starts with the tag of its version.
  const bool starts_like_onnx = file.text().starts_with('\x08');
  std::string cause;
  try {
    Model model = Reader(std::move(source)).model();
    set_optional_inputs_apart(model.graph);
    return model;
  } catch (const Error& error) {
    cause = error.what();
  } catch (const std::bad_alloc&) {
    cause = fmt::format("out of host memory, for a file of {} bytes. Free some", file.size());
  } catch (const protozero::end_of_buffer_exception&) {
    cause = starts_like_onnx ? "it is truncated. Download or export it again"
                             : "it is not an ONNX file";
  } catch (const protozero::exception&) {
    cause =
        starts_like_onnx ? "it is damaged. Download or export it again" : "it is not an ONNX file";
  }
  fail("cannot read {} as an ONNX model: {}", subject,
       describe_foreign_file(file.text()).value_or(cause));
}

}  // namespace

Model read_model(const std::filesystem::path& path) {
  ExternalFiles files(path.parent_path(), path);
  const auto open = [&](const std::string& location) { return files.open(location); };
  Model model = parse({map_file(path), open}, fmt::format("\"{}\"", path.string()));
  model.files = files.opened();
  model.files.insert(model.files.begin(), std::filesystem::absolute(path));
  return model;
}

Model read_model(const Bytes& bytes, const std::optional<std::filesystem::path>& folder) {
  std::optional<ExternalFiles> files;
  if (folder) files.emplace(*folder);
  const auto open = [&](const std::string& location) {
    if (!files) fail("it is kept in the file \"{}\", so give the model's path", location);
    return files->open(location);
  };
  Model model = parse({bytes, open}, "the given buffer");
  if (files) model.files = files->opened();
  return model;
}

Model join_model(const SplitModel& split) {
  const auto open = [&](const std::string& location) {
    const size_t position = parse_count(location);
    if (position >= split.weights.size()) fail("its weights are missing");
    return split.weights[position];
  };
  return parse({split.graph, open}, "the plan's graph");
}

}  // namespace quench::onnx
