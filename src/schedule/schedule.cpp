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
    if (step.kind == Kind::result) changes = variable <= column_variable;
    if (step.kind == Kind::moment) changes = variable == row_variable;
    if (step.kind == Kind::bind && changes) moving.push_back(step.variable);
    varies.push_back(changes);
  }
  return varies;
}

const Store* store_of_matrix(const Region& region, const Strided& matrix) {
  const auto* conv = std::get_if<ConvTask>(&region.task);
  const Body& body = region.body;
  const auto* matmul = std::get_if<MatMulTask>(&region.task);
  const bool is_product =
      conv != nullptr ? conv->conv.groups == 1 : matmul != nullptr && !matmul->packed;
  if (!is_product || matrix.shape != Shape{body.rows, body.columns}) return nullptr;
  const auto found = std::ranges::find_if(body.stores, [&](const Store& store) {
    return store.access == access_of(matrix) && !store.per_row && !store.combine &&
           is_float(body.code[store.value].dtype);
  });
  return found != body.stores.end() ? &*found : nullptr;
}

void remove_regions(Schedule& schedule, const std::vector<bool>& unwanted) {
  std::vector<Region> kept;
  std::vector<int> renumbered;
  for (size_t i = 0; i < unwanted.size(); ++i) {
    renumbered.push_back(static_cast<int>(kept.size()));
    if (unwanted[i]) continue;
    for (int& earlier : schedule.regions[i].after) earlier = renumbered[earlier];
    kept.push_back(std::move(schedule.regions[i]));
  }
  schedule.regions = std::move(kept);
}

}  // namespace quench
