#include "import/slice_assignment.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/query.h"

namespace quench::importer {
namespace {

/// For a stored list of integers that step evenly along each axis.
std::optional<Expr> fitted_formula(Value integers) {
  constexpr int64_t most_evaluated = 1 << 16;
  const Value core = ir::narrow(integers, ir::varying_axes(integers));
  const Value source = ir::source_of(core);
  if (!source->is<op::Constant>() || !core->is_fixed() || core->size() == 0 ||
      core->size().constant() > most_evaluated) {
    return std::nullopt;
  }
  const Tensor known = ir::known_tensor(core).value();
  const int64_t first = to_integer(known.get(0));
  const Index own = variables_over(integers->shape);
  Expr formula = first;
  int64_t stride = 1;
  for (int axis = core->rank() - 1; axis >= 0; --axis) {
    const int64_t size = core->shape[axis].constant();
    const int64_t step = size > 1 ? to_integer(known.get(stride)) - first : 0;
    // The inner axes have been checked, in the first `stride` elements.
    for (int64_t i = stride; i < size * stride; ++i) {
      if (to_integer(known.get(i)) != to_integer(known.get(i - stride)) + step) return std::nullopt;
    }
    formula = formula + own[axis] * step;
    stride *= size;
  }
  return formula;
}

/// Where each update goes, over the updates' variables.
std::optional<Index> targets_of(const Shape& shape, const Index& index,
                                const std::vector<Value>& positions) {
  const Index own = variables_over(shape);
  Index variables = own;
  for (const Value position : positions) {
    if (position->reads_inputs) return std::nullopt;
    const Value spread = ir::broadcast_to(position, shape);
    std::optional<Expr> formula = ir::symbolic_element(spread, own, false);
    if (!formula) formula = fitted_formula(spread);
    if (!formula) return std::nullopt;
    variables.push_back(*formula);
  }
  return substitute(index, variables);
}

}  // namespace

Value as_slice_assignment(Value data, Value updates, const Index& index,
                          const std::vector<Value>& positions) {
  // A scatter into an input may be a cache's, which is updated in place.
  if (ir::source_of(data)->is<op::Input>()) return nullptr;
  if (updates->dtype != data->dtype || !is_native(data->dtype) || updates->size() == 0)
    return nullptr;
  const std::optional<Index> targets = targets_of(updates->shape, index, positions);
  if (!targets) return nullptr;

  const Index at = variables_over(data->shape);
  Index source(updates->rank());
  Guard guard;
  Shape unseen = updates->shape;  // Each axis of the updates must run along one of the data.
  for (int axis = 0; axis < data->rank(); ++axis) {
    const Expr& target = (*targets)[axis];
    if (!target.has_variables()) {
      add_bounds(guard, at[axis] - target, 1);
      continue;
    }
    const int along = std::countr_zero(target.variable_mask());
    const Expr step = stride_of(target, along).value_or(0);
    if (!std::has_single_bit(target.variable_mask()) || unseen[along] == 1 || !step.is_constant() ||
        step.constant() < 1) {
      return nullptr;
    }
    const Expr distance = at[axis] - substitute(target, along, 0);
    source[along] = floor_div(distance, step);
    add_bounds(guard, source[along], std::exchange(unseen[along], 1));
    add_bounds(guard, mod(distance, step), 1);
  }
  if (product(unseen) != 1) return nullptr;
  const Value yes = ir::scalar(*data->graph, DType::boolean, int64_t{1});
  return ir::select(ir::reindex(yes, data->shape, {}, guard),
                    ir::reindex(updates, data->shape, source, guard), data);
}

}  // namespace quench::importer
