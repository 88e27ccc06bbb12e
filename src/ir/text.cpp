#include "ir/text.h"

#include <fmt/format.h>

#include <algorithm>

#include "ir/nms.h"

namespace quench {
namespace {

std::string scalar_text(Scalar value) {
  return std::visit([](auto number) { return fmt::to_string(number); }, value);
}

/// In quotes and on one line, whatever the user's name holds.
std::string quoted(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, '?');
  return '"' + name + '"';
}

struct Describe {
  std::string operator()(const op::Input& op) const { return fmt::format("input {}", op.position); }
  std::string operator()(const op::Constant& op) const {
    constexpr int64_t shown = 6;
    std::vector<std::string> elements;
    for (int64_t i = 0; i < std::min(op.peek().size(), shown); ++i) {
      elements.push_back(scalar_text(op.peek().get(i)));
    }
    if (op.peek().size() > shown) elements.emplace_back("...");
    return fmt::format("constant [{}]", fmt::join(elements, ","));
  }
  std::string operator()(const op::Sizes& op) const { return "sizes " + to_string(op.elements); }
  std::string operator()(const op::Iota& op) const { return "iota " + to_string(op.element); }
  std::string operator()(const op::Pointwise& op) const { return std::string(op_name(op.scalar)); }
  std::string operator()(const op::Reindex& op) const {
    std::string text = "reindex " + to_string(op.index);
    if (op.guard.empty()) return text;
    return fmt::format("{} if {} >= 0 else {}", text, to_string(op.guard), scalar_text(op.fill));
  }
  std::string operator()(const op::Gather& op) const {
    return fmt::format("gather {} extents={}", to_string(op.index), to_string(op.extents));
  }
  std::string operator()(const op::Scatter& op) const {
    return fmt::format("scatter {} extents={} combine={}{}", to_string(op.index),
                       to_string(op.extents), op.combine ? op_name(*op.combine) : "none",
                       op.in_place ? " in place" : "");
  }
  std::string operator()(const op::Concat& op) const {
    return fmt::format("concat axis={}", op.axis);
  }
  std::string operator()(const op::Reduce& op) const {
    return fmt::format("reduce {} axes={}", op_name(op.combine), op.axes);
  }
  std::string operator()(const op::Scan& op) const {
    return fmt::format("scan {}", op_name(op.combine));
  }
  std::string operator()(const op::Sort& op) const {
    return op.descending ? "sort descending" : "sort ascending";
  }
  std::string operator()(const op::Nms& op) const { return to_string(op); }
  std::string operator()(const op::MatMul& /*op*/) const { return "matmul"; }
  std::string operator()(const op::PackedMatMul& op) const {
    return "matmul by " + to_string(op.format);
  }
  std::string operator()(const op::Conv& op) const {
    return fmt::format("conv strides=[{}] dilations=[{}] pads={} groups={}",
                       fmt::join(op.strides, ","), fmt::join(op.dilations, ","), to_string(op.pads),
                       op.groups);
  }
  std::string operator()(const op::Attention& attention) const {
    return attention.zeroes_nan_rows ? "attention zeroing NaN rows" : "attention";
  }
};

}  // namespace

std::string type_text(Value value) {
  return std::string(dtype_name(value->dtype)) + to_string(value->shape);
}

std::string to_string(Value value) {
  std::string line =
      fmt::format("%{}: {} = {}", value->id, type_text(value), std::visit(Describe{}, value->op));
  for (const Value operand : value->operands) line += fmt::format(" %{}", operand->id);
  if (const OriginPtr& origin = value->origin) {
    line += fmt::format("  # {} {}", quoted(origin->op_type),
                        quoted(origin->node.empty() ? origin->tensor : origin->node));
  }
  return line;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (const Expr& symbol : graph.symbols) {
    if (symbol.is_constant()) continue;
    text += fmt::format("symbol {} in {}..{}, typically {}\n", symbol, symbol.range().min,
                        symbol.range().max, symbol.hint());
  }
  for (const Requirement& requirement : graph.requirements) {
    text +=
        fmt::format("{} {} {} 0\n", requirement.assumed ? "assume" : "require", requirement.expr,
                    requirement.kind == Requirement::Kind::zero ? "==" : ">=");
  }
  for (const auto& [name, value] : graph.inputs) {
    text += fmt::format("input {} = %{}\n", quoted(name), value->id);
  }
  for (const Value node : graph.live_nodes()) text += to_string(node) + '\n';
  for (const auto& [name, value] : graph.outputs) {
    text += fmt::format("output {} = %{}\n", quoted(name), value->id);
  }
  return text;
}

}  // namespace quench
