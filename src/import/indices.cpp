#include "import/indices.h"

#include <algorithm>

#include "base/error.h"
#include "import/bounds.h"
#include "import/formulas.h"
#include "ir/folding.h"
#include "ir/query.h"

namespace quench::importer {
namespace {

bool has_at_most(Value value, int64_t elements) {
  return value->size().is_constant() && value->size().constant() <= elements;
}

bool are_between(const Bounds& bounds, const Expr& least, const Expr& most) {
  return provably_nonnegative(bounds.low - least) && provably_nonnegative(most - bounds.high);
}

/// Tight, if the integers are a formula of their position or a constant that is quick to compute.
Bounds best_bounds(Value integers, const Expr& least, const Expr& most) {
  constexpr int64_t most_evaluated = 1 << 16;
  Bounds bounds = bounds_of(integers);
  if (integers->reads_inputs || are_between(bounds, least, most)) return bounds;
  if (const auto formula = symbolic_element(integers, variables_over(integers->shape), false)) {
    return bounds_of(iota(*integers->graph, integers->shape, *formula));
  }
  const auto is_quick = [](Value x) { return has_at_most(x, most_evaluated) && !is_product(x); };
  if (!integers->is_fixed() || !std::ranges::all_of(nodes_behind({integers}), is_quick)) {
    return bounds;
  }
  const std::optional<Tensor> known = known_tensor(integers);
  return known ? bounds_of(constant(*integers->graph, *known)) : bounds;
}

/// Whether they step evenly along each axis, as a range does. Their bounds are then reached.
bool are_evenly_spaced(Value integers) {
  const auto formula = symbolic_element(integers, variables_over(integers->shape), false);
  return formula && std::ranges::all_of(axes_between(0, integers->rank()), [&](int axis) {
           const std::optional<Expr> step = stride_of(*formula, axis);
           return step && step->is_constant();
         });
}

/// Has the host check a short list that the sizes give. False if it is not one.
bool require_between(ControlFlow& flow, Value integers, const Expr& least, const Expr& most,
                     std::string_view noun) {
  constexpr int64_t longest_list = 64;
  const auto known = has_at_most(integers, longest_list) ? known_sizes(integers) : std::nullopt;
  if (!known) return false;
  const auto is_outside = [&](const Expr& x) {
    return provably_less(x, least) || provably_less(most, x);
  };
  if (const auto bad = std::ranges::find_if(*known, is_outside); bad != known->end()) {
    if (flow.is_in_block()) return false;  // No run may ever come here.
    fail("the {} {} is out of range: it must be from {} to {}", noun, *bad, least, most);
  }
  for (const Expr& x : *known) {
    flow.graph.require_at_least(min(x - least, most - x), 0,
                                fmt::format("the {} is out of range", noun));
  }
  return true;
}

Value in_wide_type(Value integers, const Expr& most) {
  if (!is_integer(integers->dtype)) {
    fail("indices must be integers, but they are {}", dtype_name(integers->dtype));
  }
  const bool is_wide = integers->dtype == DType::i32 && most.range().max < largest_size;
  return is_wide ? integers : cast(integers, DType::i64);
}

/// Null if nothing is left for a run to check.
Value validity(ControlFlow& flow, Value integers, const Bounds& bounds, const Expr& least,
               const Expr& most, std::string_view noun) {
  Graph& graph = flow.graph;
  if (integers->size() == 0 || are_between(bounds, least, most) ||
      require_between(flow, integers, least, most, noun)) {
    return nullptr;
  }
  // Shapes at which a range outgrows its table go to the generic variant, which checks it.
  if (!flow.is_in_block() && are_evenly_spaced(integers) &&
      graph.assume_at_least(bounds.low, least) && graph.assume_at_least(most, bounds.high)) {
    return nullptr;
  }
  const Value is_valid = both(less_equal(size_value(graph, least, integers->dtype), integers),
                              less_equal(integers, size_value(graph, most, integers->dtype)));
  IndexCheck check = {graph.origin, std::string(noun)};
  if (least.is_constant() && most.is_constant()) {
    check.allowed = Range{least.constant(), most.constant()};
  }
  // What is broadcast is checked once, unless it may be broadcast to nothing.
  std::vector<bool> kept = varying_axes(is_valid);
  for (int axis = 0; axis < integers->rank(); ++axis) {
    kept[axis] = kept[axis] || !provably_less(0, integers->shape[axis]);
  }
  flow.check_indices(std::move(check), narrow(integers, kept), narrow(is_valid, kept));
  return is_valid;
}

}  // namespace

Positions checked_between(ControlFlow& flow, Value integers, const Expr& least, const Expr& most,
                          std::string_view noun) {
  integers = in_wide_type(integers, most);
  return {integers,
          validity(flow, integers, best_bounds(integers, least, most), least, most, noun)};
}

Positions checked_positions(ControlFlow& flow, Value indices, const Expr& size) {
  indices = in_wide_type(indices, size - 1);
  const Bounds bounds = best_bounds(indices, -size, size - 1);
  return {provably_nonnegative(bounds.low) ? indices : wrap_negative(indices, size),
          validity(flow, indices, bounds, -size, size - 1, "index")};
}

Value zero_unless(Value is_valid, Value x, int axis) {
  if (is_valid == nullptr) return x;
  const Shape after(x->rank() - axis - is_valid->rank(), 1);
  return select(reshape(is_valid, joined({is_valid->shape, after})), x, 0);
}

}  // namespace quench::importer
