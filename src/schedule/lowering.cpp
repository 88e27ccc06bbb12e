#include "schedule/lowering.h"

#include <algorithm>

#include "base/error.h"
#include "ir/builder.h"

namespace quench {

using Kind = Instruction::Kind;

namespace {

/// Whether neighbours in memory pass or fail the guard together. It can then guard wide loads.
bool spares_last_axis(const op::Reindex& view) {
  return !view.index.empty() && std::ranges::none_of(view.guard, [&](const Expr& condition) {
    return (condition.variable_mask() & view.index.back().variable_mask()) != 0;
  });
}

}  // namespace

int Lowering::emit(Instruction instruction) {
  // Only leaves are looked for: evaluate() already shares everything else.
  if (instruction.operands.empty()) {
    const auto twin = std::ranges::find(code_, instruction);
    if (twin != code_.end()) return static_cast<int>(twin - code_.begin());
  }
  code_.push_back(std::move(instruction));
  return static_cast<int>(code_.size()) - 1;
}

int Lowering::rounded(int instruction, DType half) {
  if (code_[instruction].dtype == half) return instruction;
  return emit(
      {.kind = Kind::apply, .dtype = half, .operands = {instruction}, .scalar = ScalarOp::cast});
}

int Lowering::number(DType dtype, Scalar value) {
  return emit({.kind = Kind::constant, .dtype = working_type(dtype), .number = value});
}

int Lowering::index_value(DType dtype, const Expr& expr) {
  if (expr.is_constant()) return number(dtype, expr.constant());
  const int wide = emit({.kind = Kind::index, .dtype = DType::i64, .expr = expr});
  if (dtype == DType::i64) return wide;
  return emit({.kind = Kind::apply, .dtype = dtype, .operands = {wide}, .scalar = ScalarOp::cast});
}

int Lowering::choose(const Guard& guard, int inside, int outside) {
  if (guard.empty()) return inside;
  const Instruction& fill = code_[outside];
  const auto guards_load = [&](const Expr& condition) {
    return std::ranges::count(code_[inside].access.guard, condition) > 0;
  };
  if (code_[inside].kind == Kind::load && std::ranges::all_of(guard, guards_load) &&
      fill.kind == Kind::constant && to_double(fill.number) == 0) {
    return inside;
  }
  const int holds =
      emit({.kind = Kind::within, .dtype = DType::boolean, .access = {.guard = guard}});
  return emit({.kind = Kind::apply,
               .dtype = working_type(code_[inside].dtype),
               .operands = {holds, inside, outside},
               .scalar = ScalarOp::select});
}

int Lowering::load(Value value, const Index& index, bool inside) {
  if (const auto uniform = ir::known_uniform(value)) return number(value->dtype, *uniform);
  if (value->size() == 0) return number(value->dtype, Tensor::filled(value->dtype, {}, 0.0).get(0));
  Access access{0, flatten(index, value->shape), restriction_};
  // Guarding by the buffer's own bounds, not by the views above it, keeps wide loads possible.
  for (int axis = 0; !inside && axis < value->rank(); ++axis) {
    add_bounds(access.guard, index[axis], value->shape[axis]);
  }
  // Clamping keeps a gathered position inside its axis, unless that axis is empty.
  for (const Instruction& earlier : code_) {
    if (inside || earlier.kind != Kind::bind || !access.offset.uses(earlier.variable)) continue;
    add_condition(access.guard, earlier.expr - 1);
  }
  access.buffer = on_load_(storage_.home(value), access.offset);
  return emit({.kind = Kind::load, .dtype = working_type(value->dtype), .access = access});
}

int Lowering::evaluate(Value value, const Index& index, bool inside) {
  if (const auto found = defined_.find(value); found != defined_.end()) {
    // Fusion has shown that it is one of the two, so the first row and column tell which.
    if (!allows_partners_ || flatten(index, value->shape).hint() == 0) return found->second;
    return emit(
        {.kind = Kind::partner, .dtype = working_type(value->dtype), .operands = {found->second}});
  }
  for (const Evaluated& known : evaluated_[value]) {
    if (known.inside == inside && known.index == index && known.restriction == restriction_)
      return known.instruction;
  }
  if (!value->is<op::Reindex>()) extents_.push_back(value->size());
  const int instruction =
      storage_.is_stored(value) ? load(value, index, inside) : compute(value, index, inside);
  evaluated_[value].push_back({index, inside, restriction_, instruction});
  return instruction;
}

Index Lowering::bind(std::span<const Value> positions, const Shape& extents, const Index& index,
                     bool inside) {
  Index bound = index;
  for (size_t j = 0; j < positions.size(); ++j) {
    Instruction wanted{.kind = Kind::bind,
                       .dtype = DType::i64,
                       .operands = {evaluate(positions[j], index, inside)},
                       .expr = extents[j]};
    const auto twin = std::ranges::find_if(code_, [&](const Instruction& other) {
      return other.kind == Kind::bind && other.operands == wanted.operands &&
             other.expr == wanted.expr;
    });
    wanted.variable = twin != code_.end() ? twin->variable : next_variable_++;
    bound.push_back(Expr::variable(wanted.variable, extents[j]));
    if (twin == code_.end()) emit(std::move(wanted));
  }
  return bound;
}

int Lowering::of_pointwise(Value value, ScalarOp op, const Index& index, bool inside) {
  std::vector<int> operands;
  for (const Value operand : value->operands) operands.push_back(evaluate(operand, index, inside));
  const bool is_cast = op == ScalarOp::cast;
  if (is_cast && value->dtype == working_type(value->operands[0]->dtype)) return operands[0];
  const int result = emit({.kind = Kind::apply,
                           .dtype = is_cast ? value->dtype : working_type(value->dtype),
                           .operands = std::move(operands),
                           .scalar = op,
                           .exact = storage_.decisions().is_exact(value)});
  const bool rounds = is_half(value->dtype) && storage_.decisions().feeds_decision(value);
  return rounds ? rounded(result, value->dtype) : result;
}

int Lowering::of_view(Value value, const op::Reindex& view, const Index& index, bool inside) {
  Guard guard;
  for (const Expr& condition : substitute(view.guard, index)) {
    if (provably_less(condition, 0)) return number(value->dtype, view.fill);
    add_condition(guard, condition);
  }
  const Value operand = value->operands[0];
  if (inside && !guard.empty() && storage_.is_stored(operand) && spares_last_axis(view)) {
    const Guard outer = restriction_;
    for (const Expr& condition : guard) add_condition(restriction_, condition);
    const int element = evaluate(operand, substitute(view.index, index));
    restriction_ = outer;
    return choose(guard, element, number(value->dtype, view.fill));
  }
  const int source = evaluate(operand, substitute(view.index, index), inside && guard.empty());
  return guard.empty() ? source : choose(guard, source, number(value->dtype, view.fill));
}

int Lowering::of_concat(Value value, int axis, const Index& index, bool inside) {
  std::optional<int> result;
  Expr end = value->shape[axis];
  for (auto part = value->operands.rbegin(); part != value->operands.rend(); ++part) {
    const Expr start = end - (*part)->shape[axis];
    Index shifted = index;
    shifted[axis] = index[axis] - start;
    Guard before_end;
    add_condition(before_end, end - index[axis] - 1);
    const bool reachable =
        !provably_less(index[axis], start) && !provably_less(end, index[axis] + 1);
    end = start;
    if (!reachable) continue;
    const bool certain = before_end.empty() && provably_nonnegative(shifted[axis]);
    const int element = evaluate(*part, shifted, inside && certain);
    result = result ? choose(before_end, element, *result) : element;
  }
  return result ? *result : number(value->dtype, Tensor::filled(value->dtype, {}, 0.0).get(0));
}

int Lowering::of_sizes(Value value, const op::Sizes& sizes, const Index& index) {
  const Expr position = flatten(index, value->shape);
  int result = index_value(value->dtype, sizes.elements.back());
  for (auto i = std::ssize(sizes.elements) - 2; i >= 0; --i) {
    if (provably_less(i, position)) break;
    Guard up_to_here;
    add_condition(up_to_here, i - position);
    result = choose(up_to_here, index_value(value->dtype, sizes.elements[i]), result);
  }
  return result;
}

int Lowering::compute(Value value, const Index& index, bool inside) {
  if (const auto* pointwise = value->as<op::Pointwise>()) {
    return of_pointwise(value, pointwise->scalar, index, inside);
  }
  if (const auto* view = value->as<op::Reindex>()) return of_view(value, *view, index, inside);
  if (const auto* concat = value->as<op::Concat>()) {
    return of_concat(value, concat->axis, index, inside);
  }
  if (const auto* gather = value->as<op::Gather>()) {
    const Index bound = bind(std::span(value->operands).subspan(1), gather->extents, index, inside);
    return evaluate(value->operands[0], substitute(gather->index, bound), inside);
  }
  if (const auto* iota = value->as<op::Iota>()) {
    return index_value(DType::i64, join_digits(substitute(iota->element, index)));
  }
  const auto* sizes = value->as<op::Sizes>();
  ensure(sizes != nullptr, "what cannot be computed by index is stored");
  return of_sizes(value, *sizes, index);
}

std::vector<Instruction> Lowering::finish(const std::vector<int*>& results) const {
  std::vector<bool> needed(code_.size());
  for (const int* result : results) needed[*result] = true;
  for (auto i = std::ssize(code_) - 1; i >= 0; --i) {
    // Expressions refer to a bind through its variable, not as an operand.
    if (code_[i].kind == Kind::bind) needed[i] = true;
    if (!needed[i]) continue;
    for (const int operand : code_[i].operands) needed[operand] = true;
  }
  std::vector<Instruction> code;
  std::vector<int> renumbered(code_.size());
  for (size_t i = 0; i < code_.size(); ++i) {
    if (!needed[i]) continue;
    renumbered[i] = static_cast<int>(code.size());
    for (int& operand : code.emplace_back(code_[i]).operands) operand = renumbered[operand];
  }
  for (int* result : results) *result = renumbered[*result];
  return code;
}

}  // namespace quench
