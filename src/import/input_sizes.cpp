#include "import/input_sizes.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "import/narrow_types.h"
#include "ir/builder.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

constexpr int64_t typical_batch = 1;
constexpr int64_t typical_length = 128;

using Hints = std::map<std::string, int64_t>;

void check_type(const onnx::ValueInfo& input) {
  using Kind = onnx::ValueInfo::Kind;
  if (input.kind != Kind::tensor && input.kind != Kind::undeclared) {
    fail("input \"{}\" is not a tensor. Sequences and optionals are supported only inside a model",
         input.name);
  }
  if (!onnx::is_known(input.dtype)) {
    fail("input \"{}\" has the element type {}, which is not supported", input.name,
         onnx::type_name(input.dtype));
  }
}

void check_ranges(const onnx::ValueInfo& input, const std::vector<AxisRange>& ranges) {
  if (input.shape && input.shape->size() != ranges.size()) {
    fail("input \"{}\" has {} axes, but the shape given for it has {}", input.name,
         input.shape->size(), ranges.size());
  }
  for (size_t axis = 0; axis < ranges.size(); ++axis) {
    const auto [min, hint, max] = ranges[axis];
    if (min < 0 || min > hint || hint > max) {
      fail(
          "axis {} of input \"{}\" is given the sizes {}, {} and {}, but needs 0 <= min <= opt <= "
          "max",
          axis, input.name, min, hint, max);
    }
    const int64_t fixed = input.shape ? (*input.shape)[axis].size : -1;
    if (fixed >= 0 && (min != fixed || max != fixed)) {
      fail("axis {} of input \"{}\" is fixed at {} in the model, but is given the size {}", axis,
           input.name, fixed, min != fixed ? min : max);
    }
  }
}

/// The hints that the caller's ranges give to named axes.
Hints given_hints(const onnx::Graph& graph, const ImportOptions& options) {
  Hints hints;
  for (const auto& [name, ranges] : options.ranges) {
    const auto input = std::ranges::find(graph.inputs, name, &onnx::ValueInfo::name);
    if (input == graph.inputs.end())
      fail("a shape is given for \"{}\", which is not an input of the model", name);
    check_ranges(*input, ranges);
    for (size_t axis = 0; input->shape && axis < ranges.size(); ++axis) {
      hints.emplace((*input->shape)[axis].name, ranges[axis].hint);
    }
  }
  return hints;
}

std::vector<AxisRange> ranges_of(const onnx::ValueInfo& input, const ImportOptions& options,
                                 Hints& hints) {
  if (options.ranges.contains(input.name)) return options.ranges.at(input.name);
  if (!input.shape)
    fail("the model does not say how many axes input \"{}\" has. Give its shape", input.name);
  const int64_t least = options.may_assume ? 1 : 0;
  std::vector<AxisRange> ranges;
  for (const auto& [size, name] : *input.shape) {
    int64_t hint = ranges.empty() ? typical_batch : typical_length;
    if (size < 0 && !name.empty()) hint = hints.emplace(name, hint).first->second;
    ranges.push_back(size >= 0 ? AxisRange{size, size, size}
                               : AxisRange{least, std::max(hint, least), largest_size});
  }
  return ranges;
}

/// The symbol that the term is a multiple of, if it has no other factor.
const Atom* lone_symbol(const Term& term) {
  const bool is_lone = term.factors.size() == 1 && term.factors[0]->kind == Atom::Kind::symbol;
  return is_lone ? term.factors[0].get() : nullptr;
}

bool mentions(const Expr& expr, int symbol) {
  bool found = false;
  for_each_atom(expr, [&](const Atom& atom) {
    found |= atom.kind == Atom::Kind::symbol && atom.id == symbol;
  });
  return found;
}

Expr with_symbol(const Expr& expr, int symbol, const Expr& value) {
  return replace(expr, [&](const Atom& atom) {
    return atom.kind == Atom::Kind::symbol && atom.id == symbol ? std::optional(value)
                                                                : std::nullopt;
  });
}

}  // namespace

InputSizes::InputSizes(const onnx::Graph& model_graph, const ImportOptions& options)
    : may_assume_(options.may_assume) {
  if (model_graph.inputs.size() > limits::inputs) {
    fail("the model has {} inputs, but the limit is {}. Export its weights as initializers",
         model_graph.inputs.size(), limits::inputs);
  }
  Hints hints = given_hints(model_graph, options);
  for (const onnx::ValueInfo& input : model_graph.inputs) {
    check_type(input);
    if (std::ranges::count(inputs_, input.name, &Input::name) > 0) {
      fail("the model has two inputs named \"{}\"", input.name);
    }
    Shape shape;
    for (const AxisRange& range : ranges_of(input, options, hints))
      shape.push_back(add_axis(range));
    inputs_.push_back({input.name, input.dtype, std::move(shape)});
  }
}

Expr InputSizes::add_axis(const AxisRange& range) {
  if (range.min == range.max) return range.min;
  const int id = static_cast<int>(ranges_.size());
  ranges_.push_back(range);
  return solutions_.emplace_back(Expr::symbol(id, {range.min, range.max}, range.hint));
}

Expr InputSizes::solved(const Expr& size) const {
  return replace(size, [&](const Atom& atom) {
    return atom.kind == Atom::Kind::symbol ? std::optional(solutions_[atom.id]) : std::nullopt;
  });
}

Items InputSizes::declare(Graph& graph) const {
  graph.may_assume = may_assume_;
  for (const auto& [min, hint, max] : ranges_) graph.add_symbol({min, max}, hint);
  // A variant that assumes nothing is the last resort, and must tell the caller why shapes do not
  // fit. So its inputs keep their own symbols, and the equations stay as requirements.
  if (!may_assume_) graph.requirements = equations_;
  Items items;
  for (const auto& [name, dtype, own_shape] : inputs_) {
    Shape shape;
    for (const Expr& size : own_shape) shape.push_back(solved(size));
    Value input = graph.add_input(name, stored_type(dtype), may_assume_ ? shape : own_shape);
    if (input->shape != shape) input = ir::reindex(input, shape, variables_over(shape));
    items.push_back(decode(input, dtype));
  }
  return items;
}

bool InputSizes::learn_from(const Graph& graph) {
  const size_t known = equations_.size();
  for (const Requirement& requirement : graph.requirements) {
    if (ir::newest_symbol(requirement.expr) >= std::ssize(ranges_)) continue;
    if (requirement.kind == Requirement::Kind::zero && solve(solved(requirement.expr))) {
      equations_.push_back(requirement);
    }
  }
  return equations_.size() > known;
}

bool InputSizes::solve(const Expr& zero) {
  struct Solution {
    const Atom* symbol;
    Expr value;
    /// A sum reads better than a difference, and earlier inputs keep their symbols.
    std::pair<bool, int> merit() const { return {provably_nonnegative(value), symbol->id}; }
  };
  std::vector<Solution> candidates;
  for (const Term& term : zero.terms()) {
    const Atom* symbol = lone_symbol(term);
    if (symbol == nullptr) continue;
    const Expr rest = zero - Expr::of(term.factors[0]) * term.coefficient;
    const std::optional<Expr> value =
        exact_div(term.coefficient > 0 ? -rest : rest, std::abs(term.coefficient));
    if (value && !mentions(*value, symbol->id)) candidates.push_back({symbol, *value});
  }
  if (candidates.empty()) return false;
  const auto [symbol, value] = std::ranges::max(candidates, {}, &Solution::merit);
  for (Expr& solution : solutions_) solution = with_symbol(solution, symbol->id, value);
  if (may_assume_) narrow(value, symbol->range);
  return true;
}

/// If `size` is a symbol plus a constant, narrows the symbol's range so that `size` is in
/// `allowed`.
void InputSizes::narrow(const Expr& size, Range allowed) {
  const Expr alone = size - size.constant();
  const Atom* symbol = alone.as_atom();
  if (symbol == nullptr || symbol->kind != Atom::Kind::symbol) return;
  AxisRange& range = ranges_[symbol->id];
  const int64_t least = std::max(range.min, allowed.min - size.constant());
  const int64_t most = std::min(range.max, allowed.max - size.constant());
  if (least > most) return;
  range = {least, std::clamp(range.hint, least, most), most};
  const Expr narrowed = Expr::symbol(symbol->id, {least, most}, range.hint);
  for (Expr& solution : solutions_) solution = with_symbol(solution, symbol->id, narrowed);
}

}  // namespace quench::importer
