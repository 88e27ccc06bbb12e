#include "cuda/codegen/attention/uniform_bias.h"

#include <algorithm>

#include "cuda/codegen/vector_lowering.h"

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

/// The ways in which a value may move along the two axes, as a set of bits.
using Trend = unsigned;
constexpr Trend rising = 0b0101;
constexpr Trend falling = 0b1010;
constexpr Trend along_rows = 0b0011;

Trend reversed(Trend trend) { return (trend & rising) << 1U | (trend & falling) >> 1U; }
bool is_monotone(Trend trend) { return (trend & reversed(trend)) == 0; }
Trend erratic(Trend trend) { return trend | reversed(trend); }

Trend trend_of(const Expr& expr, int first_axis);

Trend trend_of(const Atom& atom, int first_axis) {
  if (atom.kind == Atom::Kind::symbol) return 0;
  if (atom.kind == Atom::Kind::variable) {
    return atom.id == first_axis ? 0b0001 : atom.id == first_axis + 1 ? 0b0100 : 0;
  }
  const Trend a = trend_of(atom.a, first_axis);
  const Trend b = trend_of(atom.b, first_axis);
  if (atom.kind == Atom::Kind::mod) return erratic(a | b);
  return atom.kind == Atom::Kind::floor_div ? a | erratic(b) : a | b;
}

Trend trend_of(const Expr& expr, int first_axis) {
  Trend trend = 0;
  for (const Term& term : expr.terms()) {
    Trend product = 0;
    for (const AtomPtr& factor : term.factors) product |= trend_of(*factor, first_axis);
    const auto may_be_negative = [](const AtomPtr& factor) { return factor->range.min < 0; };
    if (term.factors.size() > 1 && std::ranges::any_of(term.factors, may_be_negative)) {
      product = erratic(product);
    }
    trend |= term.coefficient > 0 ? product : reversed(product);
  }
  return trend;
}

/// Comparisons keep an order. Arithmetic may wrap, so it is not followed.
Trend trend_of(const Instruction& instruction, const std::vector<Trend>& earlier) {
  Trend all = 0;
  for (const int operand : instruction.operands) all |= earlier[operand];
  const bool orders =
      instruction.kind == Kind::apply &&
      (instruction.scalar == ScalarOp::less || instruction.scalar == ScalarOp::less_equal);
  if (!orders) return erratic(all);
  return reversed(earlier[instruction.operands[0]]) | earlier[instruction.operands[1]];
}

}  // namespace

std::optional<std::vector<Function>> monotone_parts(const Function& function) {
  const int axis = static_cast<int>(function.shape.size()) - 2;
  std::vector<Function> parts;
  std::vector<Trend> trends;
  const auto add_part = [&](int last) {
    parts.push_back({function.shape, {function.code.begin(), function.code.begin() + last + 1}});
  };
  std::vector<bool> follows_loads;
  for (const Instruction& instruction : function.code) {
    const Trend of_offset = trend_of(instruction.access.offset, axis);
    const bool inherits =
        std::ranges::any_of(instruction.operands, [&](int i) { return follows_loads[i]; });
    if ((of_offset & along_rows) != 0 || (inherits && instruction.kind == Kind::bind)) return {};
    follows_loads.push_back(inherits || of_offset != 0);

    Trend trend = trend_of(instruction, trends);
    if (inherits || !is_monotone(trend)) {
      for (const int operand : instruction.operands) {
        if (trends[operand] != 0) add_part(operand);
      }
      trend = 0;
    }
    if (instruction.kind == Kind::index) trend = trend_of(instruction.expr, axis);
    if (!is_monotone(trend)) return std::nullopt;
    for (const Expr& condition : instruction.access.guard) {
      const Trend change = trend_of(condition, axis);
      if (!is_monotone(change)) return std::nullopt;
      if (change == 0) continue;
      add_part(static_cast<int>(trends.size()));
      parts.back().code.back() = {
          .kind = Kind::within, .dtype = DType::boolean, .access = {.guard = {condition}}};
    }
    trends.push_back(trend);
  }
  return parts;
}

void add_uniformity_test(KernelWriter& writer, const std::vector<Function>& parts) {
  VectorLowering lowering(writer);
  IndexLowering& indices = lowering.indices();
  ScalarGraph::Id is_uniform = indices.truth(true);
  for (const Function& part : parts) {
    std::vector<ElementIndex> corners;
    for (const char* row : {"top", "bottom"}) {
      for (const char* column : {"left", "right"}) {
        corners.push_back({{indices.variable("batch", part.shape[0])},
                           {indices.variable(row, part.shape[1])},
                           {indices.variable(column, part.shape[2])}});
      }
    }
    const std::vector<ScalarGraph::Id> values = lowering.expand(part, corners).values.back();
    is_uniform = indices.both(
        is_uniform,
        lowering.graph().value("bool", "($ == $) & ($ == $) & ($ == $)",
                               {values[0], values[1], values[0], values[2], values[0], values[3]}));
  }
  Printer code(lowering.graph());
  code.line(fmt::format("return {};", code.use(is_uniform)));
  writer.add_method(
      "bool is_uniform(index_t batch, index_t top, index_t bottom, index_t left, index_t right)",
      code.text());
}

}  // namespace quench::cuda
