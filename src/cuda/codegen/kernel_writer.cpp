#include "cuda/codegen/kernel_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/codegen/vector_lowering.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

using Id = ScalarGraph::Id;

template <typename T>
size_t position_or_append(std::vector<T>& list, const T& item) {
  const auto position = static_cast<size_t>(std::ranges::find(list, item) - list.begin());
  if (position == list.size()) list.push_back(item);
  return position;
}

std::string coordinate_name(size_t axis) { return fmt::format("i{}", axis); }

std::string coordinate_parameters(size_t rank) {
  std::string text;
  for (size_t axis = 0; axis < rank; ++axis) text += "index_t " + coordinate_name(axis) + ", ";
  return text;
}

/// Names the variables below `rank` i0, i1, ..., and keeps their ids.
void declare_coordinates(IndexLowering& indices, int rank, ScalarGraph::Needs needs = 0) {
  for (int axis = 0; axis < rank; ++axis) indices.variable(coordinate_name(axis), 1, needs);
}

/// The index of the vector that starts at the coordinate called `name`.
Id vector_index_of(ScalarGraph& graph, const std::string& name, int vector_width) {
  const Id first = graph.leaf(name);
  if (vector_width == 1) return first;
  return graph.value("index_t", fmt::format("quotient<index_t>($, {})", vector_width), {first});
}

/// The elements of the vector that a method computes from the function's coordinates and `inside`.
std::vector<ElementIndex> vector_elements(const Function& function, int axis, int vector_width,
                                          VectorLowering& lowering) {
  ScalarGraph& graph = lowering.graph();
  IndexLowering& indices = lowering.indices();
  const Expr groups = ceil_div(function.shape[axis], vector_width);
  const Id group = vector_index_of(graph, coordinate_name(axis), vector_width);
  lowering.enable_if(graph.value("bool", "inside & ($ < $)", {group, indices.index(groups)}));

  ElementIndex first;
  for (int i = 0; i < std::ssize(function.shape); ++i) {
    first.push_back({i == axis ? indices.variable(group, groups)
                               : indices.variable(coordinate_name(i), function.shape[i])});
  }
  std::vector<ElementIndex> elements(vector_width, first);
  for (int element = 0; element < vector_width; ++element) {
    elements[element][axis] =
        bounded(first[axis].value * vector_width + element, function.shape[axis]);
  }
  return elements;
}

std::vector<Id> sum_and_squares(ScalarGraph& graph, const std::vector<Id>& values) {
  Id sum = values[0];
  Id squares = graph.value("float", "$ * $", {sum, sum});
  for (const Id value : std::span(values).subspan(1)) {
    sum = graph.value("float", "$ + $", {sum, value});
    squares = graph.value("float", "fmaf($, $, $)", {value, value, squares});
  }
  return {sum, squares};
}

/// Statements that put the statistics of a row in the place of its two moments, where `later` then
/// finds them. If they are more than two, it computes them itself.
std::string derivation(const ScalarGraph& graph, const std::vector<Id>& statistics,
                       Printer& later) {
  if (statistics.size() > 2) return "";
  Printer code(graph);
  for (size_t i = 0; i < statistics.size(); ++i) {
    code.line(fmt::format("const float statistic{} = {};", i, code.use(statistics[i])));
  }
  for (size_t i = 0; i < statistics.size(); ++i) {
    code.line(fmt::format("moments[{0}] = statistic{0};", i));
    later.define(statistics[i], fmt::format("moments[{}]", i));
  }
  return code.text();
}

}  // namespace

KernelWriter::KernelWriter(const Schedule& schedule, const Region& region)
    : schedule_(schedule), region_(region), includes_{"prelude.cuh"} {}

void KernelWriter::include(std::string_view header) {
  position_or_append(includes_, std::string(header));
}

void KernelWriter::add_member(std::string_view text) { members_ += fmt::format("  {}\n", text); }

void KernelWriter::add_method(std::string_view signature, std::string_view statements) {
  members_ += fmt::format("\n  QUENCH_INLINE {} const {{\n{}  }}\n", signature, statements);
}

void KernelWriter::add_constant(std::string_view name, int64_t value) {
  add_member(fmt::format("static constexpr int {} = {};", name, value));
}

void KernelWriter::add_size(std::string_view name, const Expr& size) {
  add_member(fmt::format("{}QUENCH_INLINE index_t {}() {}{{ return {}; }}",
                         size.is_constant() ? "static constexpr " : "", name,
                         size.is_constant() ? "" : "const ", text_of(size)));
}

void KernelWriter::add_address(std::string_view name, const Access& access, int rank) {
  ScalarGraph graph;
  IndexLowering indices(graph, *this);
  declare_coordinates(indices, rank);
  Printer code(graph);
  code.line(fmt::format("inside = {};", code.use(indices.holds(access.guard))));
  code.line(fmt::format("return {} + {};", pointer_to(access.buffer),
                        code.use(indices.index(access.offset))));
  add_method(fmt::format("const {}* {}({}bool& inside)",
                         storage_type(schedule_.buffers[access.buffer].dtype), name,
                         coordinate_parameters(rank)),
             code.text());
}

void KernelWriter::add_function(std::string_view name, const Function& function, int axis,
                                int vector_width) {
  VectorLowering lowering(*this);
  ScalarGraph& graph = lowering.graph();
  const std::vector<ElementIndex> elements =
      vector_elements(function, axis, vector_width, lowering);
  const DType dtype = function.code.back().dtype;
  const std::vector<Id> values = lowering.expand(function, elements).values.back();
  std::vector<Id> statements;
  for (int element = 0; element < vector_width; ++element) {
    // A load that is disabled gives 0 by itself.
    const Id value =
        as_load(function) && function.code.back().access.offset.uses(axis)
            ? values[element]
            : lowering.masked(lowering.exists(elements[element]), values[element], 0.0, dtype);
    statements.push_back(graph.effect(fmt::format("values[{}] = $", element), {value}));
  }
  Printer code(graph);
  code.write(statements);
  add_method(
      fmt::format("void {}({}{} (&values)[{}], bool inside = true)", name,
                  coordinate_parameters(function.shape.size()), value_type(dtype), vector_width),
      code.text());
}

void KernelWriter::add_store(std::string_view name, const Access& access, const Shape& shape,
                             int axis, int vector_width) {
  VectorLowering lowering(*this);
  const Body body = {.code = {{.kind = Instruction::Kind::result}}, .stores = {{access}}};
  const VectorLowering::Expansion expansion = lowering.expand(
      body, vector_elements({shape}, axis, vector_width, lowering),
      [&](int, int element) { return lowering.graph().leaf(fmt::format("values[{}]", element)); });
  Printer code(lowering.graph());
  code.write(lowering.write(body, body.stores[0], expansion));
  add_method(fmt::format("void {}({}const float (&values)[{}], bool inside)", name,
                         coordinate_parameters(shape.size()), vector_width),
             code.text());
}

void KernelWriter::add_prefetch(std::string_view name, const Function& function, int axis,
                                int vector_width) {
  VectorLowering lowering(*this);
  const std::vector<ElementIndex> elements =
      vector_elements(function, axis, vector_width, lowering);
  Printer code(lowering.graph());
  for (const Instruction& instruction : function.code) {
    // Addresses from here on may depend on what has been read.
    if (instruction.kind == Instruction::Kind::bind) break;
    if (instruction.kind != Instruction::Kind::load) continue;
    // An output that a kernel reads may be a cache, which is updated in place.
    const Buffer::Kind kind = schedule_.buffers[instruction.access.buffer].kind;
    if (kind == Buffer::Kind::input || kind == Buffer::Kind::output) {
      code.write(lowering.prefetch(instruction.access, elements));
    }
  }
  add_method(fmt::format("void {}({}bool inside)", name, coordinate_parameters(elements[0].size())),
             code.text());
}

void KernelWriter::add_epilogue(const Body& body, int vector_width, bool hoists_constants,
                                Shape row_shape, std::optional<ForwardedStore> forwarded) {
  VectorLowering lowering(*this, hoists_constants);
  ScalarGraph& graph = lowering.graph();
  if (row_shape.empty()) row_shape = {body.rows};
  declare_coordinates(lowering.indices(), static_cast<int>(row_shape.size()), ScalarGraph::loop);
  const Expr row = flatten(variables_over(row_shape), row_shape);
  const std::string coordinates = coordinate_parameters(row_shape.size()) + "index_t column";
  const Expr group = lowering.indices().variable(vector_index_of(graph, "column", vector_width),
                                                 ceil_div(body.columns, vector_width));
  std::vector<ElementIndex> elements;
  for (int element = 0; element < vector_width; ++element) {
    elements.push_back({{row}, bounded(group * vector_width + element, body.columns)});
  }
  const VectorLowering::Expansion expansion =
      lowering.expand(body, elements, [&](int i, int element) {
        const Instruction& instruction = body.code[i];
        if (instruction.kind == Instruction::Kind::moment) {
          const bool is_sum = instruction.number == Scalar(static_cast<int64_t>(Moment::elements));
          return graph.leaf(is_sum ? "moments[0]" : "moments[1]", ScalarGraph::results);
        }
        return graph.leaf(fmt::format("result[{}]", element), ScalarGraph::results);
      });
  VectorLowering::Expansion row_start = expansion.subset({0});
  row_start.elements[0][column_variable].exists = {-group};
  std::vector<Id> stores;
  int forwarded_width = 0;
  if (hoists_constants) lowering.enable_if(graph.leaf("inside"));
  for (const Store& store : body.stores) {
    if (forwarded && &store == &body.stores[forwarded->store]) {
      const int fold = forwarded->fold;
      for (; forwarded_width * fold < vector_width; ++forwarded_width) {
        stores.push_back(graph.effect(fmt::format("forwarded[{}] = $", forwarded_width),
                                      {expansion.values[store.value][forwarded_width * fold]}));
      }
      add_constant("forwarded_width", forwarded_width);
      if (!forwarded->is_stored) continue;
    }
    std::ranges::copy(lowering.write(body, store, store.per_row ? row_start : expansion),
                      std::back_inserter(stores));
  }

  std::vector<Id> returned;
  if (body.sums_buffer()) {
    returned = expansion.values[body.summed];
    if (body.row_sums) returned = sum_and_squares(graph, returned);
    const std::vector<std::string_view> each(returned.size(), "$");
    stores.push_back(
        graph.effect(fmt::format("return {{{{{}}}}}", fmt::join(each, ", ")), returned));
  }

  Printer fetch(graph);
  Printer finish(graph);
  // Adds a method that issues the loads which need none of `missing`, and a struct of them.
  const auto add_loads = [&](Printer& code, ScalarGraph::Needs missing, std::string_view type,
                             std::string_view name, std::string_view signature) {
    std::string fields;
    std::string values;
    for (const Id load : code.issue_loads(stores, missing)) {
      const std::string field = code.use(load);
      fields += fmt::format(" {} {};", graph[load].type, field);
      values += (values.empty() ? "" : ", ") + field;
      for (Printer* later : {&fetch, &finish}) {
        if (later != &code) later->define(load, fmt::format("{}.{}", name, field));
      }
    }
    code.line(fmt::format("return {{{}}};", values));
    add_member(fmt::format("struct {} {{{} }};", type, fields));
    add_method(fmt::format("{} {}", type, signature), code.text());
  };
  const std::string_view last = hoists_constants ? ", const Constants& hoisted" : "";
  if (hoists_constants) {
    Printer constants(graph);
    add_loads(constants, ScalarGraph::inputs | ScalarGraph::loop | ScalarGraph::results,
              "Constants", "hoisted", "constants(index_t column)");
  }
  add_loads(fetch, ScalarGraph::results, "Fetched", "fetched",
            fmt::format("fetch({}{})", coordinates, last));
  if (hoists_constants) {
    add_constant("fetch_uses_constants",
                 fetch.text().find("hoisted.") != std::string::npos ? 1 : 0);
  }
  if (has_moments(body)) {
    std::vector<Id> statistics;
    for (const int i : statistics_of(body)) statistics.push_back(expansion.values[i][0]);
    add_method("void derive_statistics(float* moments)", derivation(graph, statistics, finish));
    finish.line(fmt::format("[[maybe_unused]] const float* moments = result + {};", vector_width));
  }
  finish.write(stores);

  // A body may leave the result unused, and then does not tell its type.
  const auto result = std::ranges::find(body.code, Instruction::Kind::result, &Instruction::kind);
  const std::string parameter =
      result == body.code.end() ? "const auto& result"
                                : fmt::format("const {} (&result)[{}]", value_type(result->dtype),
                                              vector_width + (has_moments(body) ? 2 : 0));
  const std::string out =
      forwarded          ? fmt::format(", bool inside, float (&forwarded)[{}]", forwarded_width)
      : hoists_constants ? ", bool inside = true"
                         : "";
  add_method(
      fmt::format("{} finish({}, const Fetched& fetched, {}{}{})",
                  returned.empty() ? "void" : fmt::format("Vector<float, {}>", returned.size()),
                  coordinates, parameter, last, out),
      finish.text());
}

void KernelWriter::end_part(std::string_view name) {
  parts_ += fmt::format("struct {} : Problem {{\n{}}};\n\n", name, std::exchange(members_, {}));
}

std::string KernelWriter::add_tensor_map(TensorMap map) {
  tensor_maps_.push_back(std::move(map));
  return fmt::format("map{}", tensor_maps_.size() - 1);
}

std::string KernelWriter::text_of(const Expr& expr) {
  int rank = 0;
  for_each_atom(expr, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::variable) rank = std::max(rank, atom.id + 1);
  });
  ScalarGraph graph;
  IndexLowering indices(graph, *this);
  declare_coordinates(indices, rank);
  return graph.spelled_out(indices.index(expr));
}

std::string KernelWriter::pointer_to(int buffer) {
  return fmt::format("buffer{}", position_or_append(buffers_, buffer));
}

std::string KernelWriter::symbol_name(int symbol) {
  position_or_append(symbols_, symbol);
  return fmt::format("size{}", symbol);
}

std::string KernelWriter::parameter_name(int parameter) {
  return fmt::format("parameter{}", position_or_append(parameters_, parameter));
}

Kernel KernelWriter::finish(std::string_view statement, int threads, int min_blocks) {
  std::string fields;
  std::string values;
  std::string parameters = "const long long* sizes";
  const auto add_field = [&](std::string_view type, std::string_view name, std::string_view value) {
    fields += fmt::format("  {} {};\n", type, name);
    values += fmt::format("{}{}", values.empty() ? "" : ", ", value);
  };
  for (const int symbol : symbols_) {
    add_field("index_t", symbol_name(symbol), fmt::format("Problem::index_t(sizes[{}])", symbol));
  }
  for (const int id : buffers_) {
    const Buffer& buffer = schedule_.buffers[id];
    const bool is_written = std::ranges::find(region_.writes, id) != region_.writes.end();
    const bool has_slot = buffer.kind == Buffer::Kind::input || buffer.kind == Buffer::Kind::output;
    const std::string type =
        fmt::format("{}{}*", is_written ? "" : "const ", storage_type(buffer.dtype));
    const std::string name = pointer_to(id);
    parameters += fmt::format(", {}{} {}", type, has_slot ? " const*" : "", name);
    add_field(type, name, has_slot ? "*" + name : name);
  }
  parameters += ", char* scratch, const Hints hints";
  add_field("char*", "scratch", "scratch");
  add_field("bool", "backwards", "hints.backwards != 0");
  add_field("unsigned", "block", "hints.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x");
  if (!std::ranges::all_of(tensor_maps_,
                           [](const TensorMap& map) { return map.buffer.has_value(); })) {
    add_field("const void*", "map_origin", "sizes");
  }
  for (size_t i = 0; i < tensor_maps_.size(); ++i) {
    parameters += fmt::format(", const __grid_constant__ TensorMap map{}", i);
    add_field("const TensorMap*", fmt::format("map{}", i), fmt::format("&map{}", i));
  }
  for (const int parameter : parameters_) {
    const std::string name = parameter_name(parameter);
    parameters += ", float " + name;
    add_field("float", name, name);
  }

  std::string source;
  for (const std::string& header : includes_) source += fmt::format("#include \"{}\"\n", header);
  source += fmt::format("\nstruct Problem {{\n  using index_t = {};\n{}\n{}}};\n\n",
                        region_.wide_indices ? "long long" : "int", fields, members_);
  source += parts_;
  source +=
      fmt::format("extern \"C\" __global__ void __launch_bounds__({}, {})\n", threads, min_blocks);
  source += fmt::format(
      "QUENCH_KERNEL({}) {{\n  prefetch_later_weights(hints);\n"
      "  const Problem problem = {{{}}};\n  {}\n}}\n",
      parameters, values, statement);
  return {.source = std::move(source),
          .buffers = buffers_,
          .tensor_maps = tensor_maps_,
          .parameters = parameters_,
          .threads = threads};
}

int widest_vector(const Access& access, int variable, const Expr& extent, int limit) {
  const auto is_vector = [&](int width) {
    const auto groups = exact_div(extent, width);
    if (!groups) return false;
    const auto at = [&](const Expr& expr, int element) {
      return substitute(expr, variable, Expr::variable(variable, *groups) * width + element);
    };
    const Expr first = at(access.offset, 0);
    if (!exact_div(first, width)) return false;
    for (int element = 1; element < width; ++element) {
      const auto is_shared = [&](const Expr& condition) {
        return lowest_terms(at(condition, element)) == lowest_terms(at(condition, 0));
      };
      if (at(access.offset, element) != first + element) return false;
      if (!std::ranges::all_of(access.guard, is_shared)) return false;
    }
    return true;
  };
  int width = static_cast<int>(std::bit_floor(static_cast<unsigned>(limit)));
  while (width > 1 && !is_vector(width)) width /= 2;
  return width;
}

}  // namespace quench::cuda
