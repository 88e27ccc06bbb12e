#include "schedule/schedule.h"

#include <algorithm>

namespace quench {

using Kind = Instruction::Kind;

std::optional<Access> as_load(const Function& function) {
  if (function.code.size() != 1 || function.code[0].kind != Kind::load) return std::nullopt;
  return function.code[0].access;
}

Access access_of(const Strided& operand) {
  Access access{operand.buffer, operand.offset, {}};
  const Index index = variables_over(operand.shape);
  for (size_t axis = 0; axis < index.size(); ++axis) {
    access.offset = access.offset + index[axis] * operand.strides[axis];
  }
  return access;
}

void for_each_expr(Instruction& instruction, const std::function<void(Expr&)>& change) {
  change(instruction.expr);
  change(instruction.access.offset);
  std::ranges::for_each(instruction.access.guard, change);
}

bool pairs_columns(const Body& body) {
  return std::ranges::count(body.code, Instruction::Kind::partner, &Instruction::kind) > 0;
}

std::vector<bool> varies_with(const std::vector<Instruction>& code, int variable) {
  std::vector<int> moving = {variable};
  const auto moves = [&](const Expr& expr) {
    return std::ranges::any_of(moving, [&](int id) { return expr.uses(id); });
  };
  std::vector<bool> varies;
  for (const Instruction& step : code) {
    bool changes = moves(step.expr) || moves(step.access.offset) ||
                   std::ranges::any_of(step.access.guard, moves) ||
                   std::ranges::any_of(step.operands, [&](int i) -> bool { return varies[i]; });
    if (step.kind == Kind::reduce && variable == column_variable) changes = false;
    if (step.kind == Kind::result || step.kind == Kind::partner)
      changes = variable <= column_variable;
    if (step.kind == Kind::moment) changes = variable == row_variable;
    if (step.kind == Kind::bind && changes) moving.push_back(step.variable);
    varies.push_back(changes);
  }
  return varies;
}

}  // namespace quench
