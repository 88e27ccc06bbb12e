#include "import/input_sizes.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "base/error.h"
#include "base/limits.h"
#include "import/narrow_types.h"
#include "ir/builder.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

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
  std::map<std::string_view, const onnx::ValueInfo*> inputs;
  for (const onnx::ValueInfo& input : graph.inputs) inputs.emplace(input.name, &input);
  Hints hints;
  for (const auto& [name, ranges] : options.ranges) {
    // That range is for the engine which is built when the input is fed.
    if (std::ranges::count(graph.optional_inputs, name, &onnx::ValueInfo::name) > 0) continue;
    if (!inputs.contains(name))
      fail("a shape is given for \"{}\", which is not an input of the model", name);
    const onnx::ValueInfo* input = inputs.at(name);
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

}  // namespace

InputSizes::InputSizes(const onnx::Graph& model_graph, const ImportOptions& options)
    : may_assume_(options.may_assume) {
  if (model_graph.inputs.size() > limits::inputs) {
    fail("the model has {} inputs, but the limit is {}. Export its weights as initializers",
         model_graph.inputs.size(), limits::inputs);
  }
  Hints hints = given_hints(model_graph, options);
  std::set<std::string_view> names;
  for (const onnx::ValueInfo& input : model_graph.inputs) {
    check_type(input);
    if (!names.insert(input.name).second) {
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
  solutions_.emplace_back();
  return Expr::symbol(id, {range.min, range.max}, range.hint);
}

Expr InputSizes::substituted(const Expr& size) const {
  return replace(size, [&](const Atom& symbol) {
    const auto [min, hint, max] = ranges_[symbol.id];
    return solutions_[symbol.id].value_or(Expr::symbol(symbol.id, {min, max}, hint));
  });
}

Expr InputSizes::solved(const Expr& size) {
  // Keeping what is found shortens the next search, as in a union-find.
  ir::for_each_symbol(size, [&](int id) {
    std::optional<Expr>& solution = solutions_[id];
    for (Expr earlier; solution && *solution != earlier;) {
      earlier = *solution;
      solution = substituted(earlier);
    }
  });
  return substituted(size);
}

Items InputSizes::declare(Graph& graph) const {
  graph.may_assume = may_assume_;
  for (const auto& [min, hint, max] : ranges_) graph.add_symbol({min, max}, hint);
  // A variant that assumes nothing is the last resort, and must tell the caller why shapes do not
  // fit. So its inputs keep their own symbols, and the equations stay as requirements.
  if (!may_assume_) {
    for (const Requirement& equation : equations_) graph.add_requirement(equation);
  }
  Items items;
  for (const auto& [name, dtype, own_shape] : inputs_) {
    Shape shape;
    Shape unsolved;
    for (const Expr& size : own_shape) {
      shape.push_back(substituted(size));
      unsolved.push_back(size.is_constant() ? size : graph.symbols[size.as_atom()->id]);
    }
    Value input = graph.add_input(name, stored_type(dtype), may_assume_ ? shape : unsolved);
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
  if (equations_.size() == known) return raise_hints(graph);
  std::for_each(solved_symbols_.rbegin(), solved_symbols_.rend(),
                [&](int id) { solutions_[id] = substituted(solutions_[id].value()); });
  return true;
}

/// A guessed length may be less than the model needs, and nothing can be assumed or tuned there.
bool InputSizes::raise_hints(const Graph& graph) {
  constexpr int64_t greatest_hint = 1 << 20;
  std::vector<int64_t> hints;
  for (const AxisRange& range : ranges_) hints.push_back(range.hint);
  bool changed = false;
  for (const Requirement& requirement : graph.requirements) {
    if (requirement.kind != Requirement::Kind::nonnegative ||
        ir::newest_symbol(requirement.expr) >= std::ssize(ranges_)) {
      continue;
    }
    ir::for_each_symbol(requirement.expr, [&](int id) {
      if (!ir::is_open_ended(graph.symbols[id])) return;
      int64_t& hint = hints[id];
      while (hint < greatest_hint && !requirement.holds(hints))
        hint = std::max<int64_t>(hint * 2, 1);
      if (hint == ranges_[id].hint || !requirement.holds(hints)) {
        hint = ranges_[id].hint;
      } else {
        ranges_[id].hint = hint;
        changed = true;
      }
    });
  }
  return changed;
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
  solutions_[symbol->id] = value;
  solved_symbols_.push_back(symbol->id);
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
}

}  // namespace quench::importer
