#include "cuda/codegen/scalar_graph.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

namespace quench::cuda {
namespace {

using Id = ScalarGraph::Id;

template <typename TextOf>
std::string fill_pattern(const ScalarGraph::Node& node, TextOf text_of) {
  std::string text;
  auto operand = node.operands.begin();
  for (const char letter : node.pattern) {
    if (letter == '$') {
      text += text_of(*operand++);
    } else {
      text += letter;
    }
  }
  return text;
}

}  // namespace

Id ScalarGraph::leaf(std::string text, Needs needs) {
  return add({.pattern = std::move(text), .needs = needs});
}

Id ScalarGraph::phrase(std::string pattern, std::vector<Id> operands) {
  return add({.pattern = std::move(pattern), .operands = std::move(operands)});
}

Id ScalarGraph::value(std::string_view type, std::string pattern, std::vector<Id> operands) {
  return add({Kind::value, std::string(type), std::move(pattern), std::move(operands)});
}

Id ScalarGraph::load(std::string type, std::string pattern, std::vector<Id> operands, int bytes,
                     Needs needs) {
  return add({Kind::load, std::move(type), std::move(pattern), std::move(operands), needs, bytes});
}

Id ScalarGraph::effect(std::string pattern, std::vector<Id> operands) {
  return add({Kind::effect, "", std::move(pattern), std::move(operands)});
}

std::string ScalarGraph::spelled_out(Id id) const {
  const Node& node = nodes_[id];
  const std::string text = fill_pattern(node, [&](Id operand) { return spelled_out(operand); });
  return node.kind == Kind::phrase ? text : "(" + text + ")";
}

Id ScalarGraph::add(Node node) {
  if (node.kind != Kind::effect) {
    std::string key =
        node.type + ' ' + fill_pattern(node, [](Id id) { return '$' + std::to_string(id) + ' '; });
    const auto [twin, is_new] = twins_.try_emplace(std::move(key), size());
    if (!is_new) return twin->second;
  }
  for (const Id operand : node.operands) {
    node.needs |= nodes_[operand].needs;
    node.depth = std::max(node.depth, nodes_[operand].depth);
  }
  if (node.kind == Kind::load) ++node.depth;
  nodes_.push_back(std::move(node));
  return size() - 1;
}

void Printer::line(std::string_view text) {
  text_.append(2 + 2 * scopes_.size(), ' ').append(text).push_back('\n');
}

void Printer::open(std::string_view header) {
  line(fmt::format("{} {{", header));
  scopes_.emplace_back();
}

void Printer::close() {
  for (const Id id : scopes_.back()) names_.erase(id);
  scopes_.pop_back();
  line("}");
}

std::string Printer::use(Id id) {
  if (const auto known = names_.find(id); known != names_.end()) return known->second;
  const ScalarGraph::Node& node = graph_[id];
  std::string text = fill_pattern(node, [&](Id operand) { return use(operand); });
  if (node.kind == ScalarGraph::Kind::phrase) return text;
  if (node.kind == ScalarGraph::Kind::effect) {
    line(text + ";");
    return "";
  }
  std::string name = fmt::format("v{}", values_++);
  line(fmt::format("const {} {} = {};", node.type, name, text));
  define(id, name);
  return name;
}

void Printer::define(Id id, std::string name) {
  names_[id] = std::move(name);
  scopes_.back().push_back(id);
}

std::vector<Id> Printer::issue_loads(std::span<const Id> roots, ScalarGraph::Needs missing,
                                     int budget) {
  std::vector<bool> wanted(graph_.size());
  for (const Id root : roots) wanted[root] = true;
  std::vector<Id> loads;
  for (Id id = graph_.size() - 1; id >= 0; --id) {
    if (!wanted[id] || names_.contains(id)) continue;
    const ScalarGraph::Node& node = graph_[id];
    for (const Id operand : node.operands) wanted[operand] = true;
    if (node.kind == ScalarGraph::Kind::load && (node.needs & missing) == 0) loads.push_back(id);
  }
  std::ranges::sort(loads, {}, [&](Id id) { return std::tuple(graph_[id].depth, id); });
  std::erase_if(loads, [&](Id id) { return (budget -= std::max(graph_[id].bytes, 4)) < 0; });
  for (const Id id : loads) use(id);
  return loads;
}

void Printer::write(std::span<const Id> roots) {
  issue_loads(roots);
  for (const Id root : roots) use(root);
}

}  // namespace quench::cuda
