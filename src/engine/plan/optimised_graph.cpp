#include "engine/plan/optimised_graph.h"

#include <algorithm>
#include <unordered_map>

#include "base/limits.h"
#include "base/parallel.h"
#include "engine/plan/archive.h"
#include "ir/builder.h"
#include "ir/verify.h"
#include "passes/constants.h"

namespace quench {
namespace {

/// Raise it when the layout, or the meaning of a primitive, changes.
constexpr int archive_format = 2;

using NodeNumbers = std::unordered_map<Value, int64_t>;

/// A node that has been read, and is in no graph yet.
struct StoredNode {
  Op op;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<size_t> operands;
  OriginPtr origin;
  int64_t recipe = -1;  ///< Of a constant. Without one, it has its elements.
  std::string elements;

  void transfer(Archive& archive) {
    archive(op, dtype, shape, operands, origin);
    if (std::holds_alternative<op::Constant>(op)) archive(recipe, elements);
  }
};

template <typename Table>
auto checked_entry(const Table& table, size_t position) {
  Archive::check(position < table.size());
  return table[position];
}

void transfer_question(Archive& archive, ir::RangeTest& test, ir::RangeAnswer& answer) {
  auto& [low, high, groups, outer, zero_is_below, non_finite_is_above] = test;
  archive(low, high, groups, outer, zero_is_below, non_finite_is_above, answer.below, answer.above);
}

/// In their order, which the schedule follows.
std::vector<Value> nodes_with_inputs(const Graph& graph) {
  std::vector<Value> roots;
  for (const Port& port : graph.inputs) roots.push_back(port.value);
  for (const Port& port : graph.outputs) roots.push_back(port.value);
  return nodes_behind(roots);
}

bool is_literal(Value node) {
  return node->is<op::Constant>() && node->as<op::Constant>()->recipe() == nullptr;
}

/// Without `recipes`, constants that are large or have a recipe leave only their types.
NodeNumbers write_nodes(Archive& archive, const std::vector<Value>& nodes,
                        const NodeNumbers* recipes) {
  constexpr size_t small_literal = 256;
  NodeNumbers numbers;
  archive.write(nodes.size());
  for (const Value node : nodes) {
    StoredNode stored = {node->op, node->dtype, node->shape, {}, node->origin};
    for (const Value operand : node->operands) stored.operands.push_back(numbers.at(operand));
    if (is_literal(node)) {
      const Bytes& bytes = node->as<op::Constant>()->peek().bytes;
      if (recipes != nullptr || bytes.size() <= small_literal) stored.elements = bytes.text();
    } else if (node->is<op::Constant>() && recipes != nullptr) {
      stored.recipe = recipes->at(node->as<op::Constant>()->recipe());
    }
    stored.transfer(archive);
    numbers.emplace(node, numbers.size());
  }
  return numbers;
}

/// What is known of a graph before its nodes.
struct GraphHead {
  std::string fingerprint;
  std::vector<Expr> symbols;
  bool may_assume = false;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;

  void transfer(Archive& archive) {
    archive.transfer_symbols(symbols);
    archive(fingerprint, may_assume, inputs, outputs);
  }
};

GraphHead head_of(const Graph& graph, const std::string& fingerprint) {
  GraphHead head = {fingerprint, graph.symbols, graph.may_assume};
  for (const Port& port : graph.inputs) head.inputs.push_back(port.name);
  for (const Port& port : graph.outputs) head.outputs.push_back(port.name);
  return head;
}

std::string digest_of_ports(const Graph& graph) {
  Archive archive;
  head_of(graph, {}).transfer(archive);
  for (const std::vector<Port>* ports : {&graph.inputs, &graph.outputs}) {
    for (const Port& port : *ports) {
      archive.write(port.value->dtype);
      archive.write(port.value->shape);
    }
  }
  return digest_of(archive.written()).hex();
}

void write_graph(Archive& archive, const Graph& graph, const NodeNumbers* recipes) {
  const NodeNumbers numbers = write_nodes(archive, nodes_with_inputs(graph), recipes);
  for (const Port& output : graph.outputs) archive.write(numbers.at(output.value));
  archive.write(graph.requirements);
}

std::vector<StoredNode> read_nodes(Archive& archive) {
  std::vector<StoredNode> nodes;
  for (auto count = archive.read<size_t>(); count > 0; --count) {
    StoredNode& node = nodes.emplace_back();
    node.transfer(archive);
    Archive::check(onnx::is_known(node.dtype) && is_native(node.dtype) &&
                   node.shape.size() <= limits::rank);
  }
  return nodes;
}

/// Those bytes, which must be as many as the type needs.
Tensor checked_tensor(DType dtype, const Shape& shape, Bytes bytes) {
  const std::optional<Dims> dims = static_dims(shape);
  Archive::check(dims && static_cast<size_t>(element_count(*dims)) <= bytes.size() &&
                 byte_size(dtype, element_count(*dims)) == bytes.size());
  return {dtype, *dims, std::move(bytes)};
}

/// `leaf` gives each input, and each constant that has a recipe.
std::vector<Value> add_nodes(Graph& graph, const std::vector<StoredNode>& stored,
                             const std::function<Value(const StoredNode&)>& leaf) {
  std::vector<Value> nodes;
  for (const StoredNode& node : stored) {
    graph.origin = node.origin;
    std::vector<Value> operands;
    for (const size_t operand : node.operands) operands.push_back(checked_entry(nodes, operand));
    if (std::holds_alternative<op::Input>(node.op) || node.recipe >= 0) {
      nodes.push_back(leaf(node));
    } else if (std::holds_alternative<op::Constant>(node.op)) {
      const Bytes bytes = Bytes::copy_of(node.elements);
      nodes.push_back(ir::constant(graph, checked_tensor(node.dtype, node.shape, bytes)));
    } else {
      nodes.push_back(graph.intern(node.op, node.dtype, node.shape, std::move(operands)));
    }
  }
  graph.origin = nullptr;
  return nodes;
}

Tensor weight_for(const StoredNode& node, const onnx::Model& model) {
  Archive::check(node.recipe < 0);
  const auto position = static_cast<size_t>(std::get<op::Input>(node.op).position);
  return checked_tensor(node.dtype, node.shape,
                        checked_entry(model.graph.initializers, position).tensor.bytes);
}

/// By the same means as when they were first folded: small ones by the builder, and the rest by the
/// evaluator.
std::vector<Tensor> fold(std::vector<Value> roots, const Evaluator& evaluate) {
  Graph graph;
  std::unordered_map<Value, Value> folded;
  for (const Value node : nodes_behind(roots)) {
    std::vector<Value> operands;
    for (const Value operand : node->operands) operands.push_back(folded.at(operand));
    folded[node] = operands.empty() ? graph.intern(node->op, node->dtype, node->shape, {})
                                    : ir::rebuild(node, operands);
  }
  std::vector<Value> unfolded;
  for (Value& root : roots) {
    root = folded.at(root);
    if (!root->is<op::Constant>()) unfolded.push_back(root);
  }
  const std::vector<Tensor> computed = passes::compute_constants(unfolded, evaluate);
  std::vector<Tensor> tensors;
  auto next = computed.begin();
  for (const Value root : roots) {
    tensors.push_back(root->is<op::Constant>() ? root->as<op::Constant>()->peek() : *next++);
  }
  return tensors;
}

/// Each core folds a group of its own, as most weights are too small to be worth sharing out. Only
/// one that would hold up the rest gets all cores.
std::vector<Tensor> fold_in_parallel(const std::vector<Value>& roots, const Evaluator& evaluate) {
  constexpr int64_t groups_per_core = 4;
  const auto work_of = [](Value root) { return root->size().constant() + 4096; };
  int64_t total = 0;
  for (const Value root : roots) total += work_of(root);
  const int64_t share = total / (groups_per_core * thread_count());

  std::vector<size_t> large;
  std::vector<std::vector<size_t>> groups;
  int64_t room = 0;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (work_of(roots[i]) > groups_per_core * share) {
      large.push_back(i);
      continue;
    }
    if (room <= 0) {
      groups.emplace_back();
      room = share;
    }
    groups.back().push_back(i);
    room -= work_of(roots[i]);
  }

  std::vector<Tensor> tensors(roots.size());
  const auto fold_group = [&](const std::vector<size_t>& group) {
    std::vector<Value> some;
    for (const size_t i : group) some.push_back(roots[i]);
    std::vector<Tensor> folded = fold(std::move(some), evaluate);
    for (size_t i = 0; i < group.size(); ++i) tensors[group[i]] = std::move(folded[i]);
  };
  fold_group(large);
  parallel_for(std::ssize(groups), [&](int64_t i, int /*worker*/) { fold_group(groups[i]); });
  return tensors;
}

/// The elements of those of the stored recipes.
std::vector<Tensor> follow_recipes(const std::vector<StoredNode>& stored,
                                   const std::vector<size_t>& wanted, const onnx::Model& model,
                                   const Evaluator& evaluate) {
  Graph plain;
  const std::vector<Value> nodes = add_nodes(plain, stored, [&](const StoredNode& node) {
    return ir::constant(plain, weight_for(node, model));
  });
  for (const Value node : nodes) {
    Archive::check(node->is_fixed());
    plain.outputs.push_back({"", node});
  }
  verify(plain);

  std::vector<Value> roots;
  for (const size_t position : wanted) roots.push_back(checked_entry(nodes, position));
  return fold_in_parallel(roots, evaluate);
}

std::map<ir::Recipes::Question, ir::RangeAnswer> read_answers(Archive& archive,
                                                              const std::vector<Value>& recipes) {
  std::map<ir::Recipes::Question, ir::RangeAnswer> answers;
  for (auto count = archive.read<size_t>(); count > 0; --count) {
    const Value recipe = checked_entry(recipes, archive.read<size_t>());
    ir::RangeTest test;
    ir::RangeAnswer answer;
    transfer_question(archive, test, answer);
    const int64_t size = recipe->size().constant();
    Archive::check(is_float(recipe->dtype) && test.low <= test.high && test.outer > 0 &&
                   test.groups > 0 && size % test.outer == 0 &&
                   size / test.outer % test.groups == 0);
    answers[{recipe, test}] = answer;
  }
  return answers;
}

}  // namespace

Digest optimised_graph_key(std::string_view device, const Target& target, const Profile& profile) {
  Archive archive;
  std::string context = fmt::format("{} {} {} {} {}", archive_format, version(), device,
                                    target.channel_multiple, target.parallelism);
  for (int op = 0; op <= static_cast<int>(ScalarOp::select); ++op) {
    context += op_name(static_cast<ScalarOp>(op));
  }
  archive.write(context);
  for (const auto& [name, range] : profile) {
    archive.write(name);
    archive.write(std::vector{range.min, range.opt, range.max});
  }
  return digest_of(archive.written());
}

Fingerprint Fingerprint::of(const Graph& imported) {
  Archive archive;
  write_graph(archive, imported, nullptr);
  return {digest_of(archive.written()).hex(), digest_of_ports(imported)};
}

std::optional<Bytes> pack_optimised_graph(const Graph& graph, const Fingerprint& imported,
                                          const ir::Recipes& recipes, const onnx::Model& model) {
  std::vector<Value> nodes = graph.live_nodes();
  std::vector<Value> roots;
  for (const Value node : nodes) {
    const auto* constant = node->as<op::Constant>();
    if (constant != nullptr && constant->recipe() != nullptr) roots.push_back(constant->recipe());
  }
  std::vector<std::pair<ir::Recipes::Question, ir::RangeAnswer>> answers(recipes.answers.begin(),
                                                                         recipes.answers.end());
  std::ranges::stable_sort(answers, {}, [](const auto& entry) { return entry.first.first->id; });
  for (const auto& [question, answer] : answers) roots.push_back(question.first);
  const std::vector<Value> recipe_nodes = nodes_behind(roots);

  size_t room = size_t{16} << 10U;
  for (const auto& [name, tensor] : model.graph.initializers) room += tensor.bytes.size() / 50;
  nodes.insert(nodes.end(), recipe_nodes.begin(), recipe_nodes.end());
  size_t literal_bytes = 0;
  for (const Value node : nodes) {
    if (is_literal(node)) literal_bytes += node->as<op::Constant>()->peek().bytes.size();
  }
  if (literal_bytes > room) return std::nullopt;

  Archive archive;
  head_of(graph, imported.nodes).transfer(archive);
  const NodeNumbers none;
  const NodeNumbers numbers = write_nodes(archive, recipe_nodes, &none);
  write_graph(archive, graph, &numbers);
  archive.write(std::vector(recipes.pinned.begin(), recipes.pinned.end()));
  archive.write(answers.size());
  for (auto& [question, answer] : answers) {
    archive.write(numbers.at(question.first));
    transfer_question(archive, question.second, answer);
  }
  return Bytes::copy_of(archive.written());
}

std::unique_ptr<UnpackedGraph> unpack_optimised_graph(const Bytes& packed, ir::Recipes& recipes,
                                                      const onnx::Model& model,
                                                      const Evaluator& evaluate) {
  Archive archive(packed.text());
  GraphHead head;
  head.transfer(archive);
  const std::vector<StoredNode> stored_recipes = read_nodes(archive);
  const std::vector<StoredNode> stored = read_nodes(archive);
  std::vector<size_t> wanted;
  for (const StoredNode& node : stored) {
    if (node.recipe >= 0) wanted.push_back(node.recipe);
  }
  const std::vector<Tensor> tensors = follow_recipes(stored_recipes, wanted, model, evaluate);
  const std::vector<Value> own_recipes = add_nodes(
      recipes, stored_recipes,
      [&](const StoredNode& node) { return recipes.intern(node.op, node.dtype, node.shape, {}); });

  auto unpacked = std::make_unique<UnpackedGraph>();
  Graph& graph = unpacked->graph;
  graph.symbols = head.symbols;
  graph.may_assume = head.may_assume;
  auto tensor = tensors.begin();
  const std::vector<Value> nodes = add_nodes(graph, stored, [&](const StoredNode& node) {
    if (node.recipe >= 0) {
      return graph.intern(op::Constant(*tensor++, own_recipes[node.recipe]), node.dtype, node.shape,
                          {});
    }
    const Value input =
        graph.add_input(checked_entry(head.inputs, graph.inputs.size()), node.dtype, node.shape);
    Archive::check(node.op == input->op);
    return input;
  });
  for (const std::string& name : head.outputs) {
    graph.outputs.push_back({name, checked_entry(nodes, archive.read<size_t>())});
  }
  graph.requirements = archive.read<std::vector<Requirement>>();
  const auto pinned = archive.read<std::vector<int>>();
  auto answers = read_answers(archive, own_recipes);
  Archive::check(archive.is_at_end());
  verify(graph);
  unpacked->imported = {head.fingerprint, digest_of_ports(graph)};
  recipes.pinned.insert(pinned.begin(), pinned.end());
  recipes.answers.merge(answers);
  return unpacked;
}

}  // namespace quench
