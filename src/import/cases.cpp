#include "import/cases.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "import/formulas.h"
#include "import/packed_sequence.h"
#include "ir/symbols.h"

namespace quench::importer {
namespace {

/// An item with more cases is computed at once, which leaves one for each rank.
constexpr size_t most_cases = 16;
constexpr size_t most_ranks = 8;
/// Among the inputs of one node, as each doubles the work of importing it.
constexpr size_t most_conditions = 8;

constexpr std::string_view only_usual_case =
    "they change a rank, or a kind of value, that must be fixed here";

/// The items that it may be. The usual one is last.
Items cases_of(const Item& item) {
  if (!item.choice) return {item};
  const auto& [condition, yes, no, usual] = *item.choice;
  Items all = cases_of((usual ? no : yes).item);
  std::ranges::move(cases_of((usual ? yes : no).item), std::back_inserter(all));
  return all;
}

bool have_one_type(const Item& a, const Item& b) {
  return a.tensor != nullptr && b.tensor != nullptr && a.dtype == b.dtype &&
         a.tensor->rank() == b.tensor->rank();
}

/// Sizes and constants stay apart, so that each case still knows its own.
bool have_converged(const Item& a, const Item& b) {
  return have_one_type(a, b) && (a.tensor->reads_inputs || b.tensor->reads_inputs);
}

Items insist_on(ControlFlow& flow, const Expr& condition, bool holds, Side side,
                std::string_view why) {
  flow.graph.require_equal(condition, holds ? 1 : 0, why);
  flow.adopt(std::move(side.block));
  return std::move(side.outputs);
}

/// Sides that give the same values need no branch.
bool merge_if_same(ControlFlow& flow, const Expr& condition, const Side& yes, const Side& no) {
  const auto only_requires = [](const Block& x) { return x.actions.empty() && x.faults.empty(); };
  const auto same = [](const Item& a, const Item& b) {
    return have_one_type(a, b) && a.tensor == b.tensor;
  };
  if (!only_requires(yes.block) || !only_requires(no.block) ||
      !std::ranges::equal(yes.outputs, no.outputs, same)) {
    return false;
  }
  for (const auto& [side, is_taken] : {std::pair(&yes, condition), std::pair(&no, 1 - condition)}) {
    for (Requirement requirement : side->block.requirements) {
      if (!requirement.assumed) requirement.expr = requirement.expr * is_taken;
      flow.graph.add_requirement(std::move(requirement));
    }
  }
  return true;
}

/// Where the condition says that a size is 1, `x` may spell its sizes as `other` does. The branch
/// then needs no new symbols for them.
Value spelled_like(Value x, Value other, const Expr& condition) {
  Graph& graph = *x->graph;
  Shape shape = x->shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Expr& size = other->shape[axis];
    const Expr there = replace(size, [&](const Atom& symbol) {
      return is_one(graph.symbols[symbol.id]) == condition ? std::optional(Expr(1)) : std::nullopt;
    });
    if (shape[axis] == there || (shape[axis] == 1 && is_one(size) == condition)) shape[axis] = size;
  }
  return with_shape(x, shape, "a result");
}

/// Makes the sequences' forms common, if a branch can give the outputs of either side.
bool make_alike(Side& yes, const Side& no) {
  try {
    if (!std::ranges::equal(yes.outputs, no.outputs, are_alike)) return false;
    Items wider = yes.outputs;
    widen_forms(wider, no.outputs);
    yes.outputs = std::move(wider);
    return true;
  } catch (const Error&) {
    return false;  // Their tensors differ in rank.
  }
}

void change_outputs(ControlFlow& flow, Side& side, const CaseFunction& change) {
  flow.extend(side.block, [&] {
    side.outputs = change(side.outputs);
    return tensors_of(side.outputs);
  });
}

/// Like `join`, but gives no choices.
Items merge(ControlFlow& flow, const Expr& condition, Side yes, Side no, bool usual) {
  if (yes.problem && no.problem) throw DetailedError(usual ? *yes.problem : *no.problem);
  if (yes.problem) return insist_on(flow, condition, false, std::move(no), yes.problem->what());
  if (no.problem) return insist_on(flow, condition, true, std::move(yes), no.problem->what());
  if (merge_if_same(flow, condition, yes, no)) return yes.outputs;

  for (Side* side : {&yes, &no}) {
    change_outputs(flow, *side, [&](Items items) { return packed(flow.graph, std::move(items)); });
  }
  if (!make_alike(yes, no)) {
    return insist_on(flow, condition, usual, std::move(usual ? yes : no), only_usual_case);
  }
  change_outputs(flow, yes, [&](Items items) {
    for (size_t i = 0; i < items.size(); ++i) {
      Value& x = items[i].tensor;
      if (x != nullptr) x = spelled_like(x, no.outputs[i].tensor, condition);
    }
    return items;
  });
  return with_tensors(yes.outputs,
                      flow.branch(condition, std::move(yes.block), std::move(no.block)));
}

bool can_wait(const Side& yes, const Side& no) {
  const auto are_few = [](const Item& a, const Item& b) {
    return cases_of(a).size() + cases_of(b).size() <= most_cases;
  };
  return yes.block.actions.empty() && no.block.actions.empty() &&
         std::ranges::equal(yes.outputs, no.outputs, are_few);
}

using Decisions = std::vector<std::pair<Expr, bool>>;

Items in_cases(ControlFlow& flow, Items inputs, const CaseFunction& function,
               decltype(&join) combine, const Decisions& decisions) {
  for (Item& input : inputs) {
    while (const std::shared_ptr<const Choice> choice = input.choice) {
      const auto decided =
          std::ranges::find(decisions, choice->condition, &Decisions::value_type::first);
      if (decided != decisions.end()) {
        const Case& taken = decided->second ? choice->yes : choice->no;
        flow.add_checks(taken.needs);
        input = taken.item;
        continue;
      }
      const auto side = [&](bool holds) {
        if (decisions.size() >= most_conditions && holds != choice->usual) {
          return Side{.problem = DetailedError(std::string(only_usual_case), {})};
        }
        Decisions more = decisions;
        more.emplace_back(choice->condition, holds);
        return record_side(flow, [&] { return in_cases(flow, inputs, function, combine, more); });
      };
      Side yes = side(true);
      return combine(flow, choice->condition, std::move(yes), side(false), choice->usual);
    }
  }
  return function(std::move(inputs));
}

/// Stands in for a tensor of the example's rank. It keeps the sizes that are valid in every case.
Item absent_like(const Item& example) {
  Graph& graph = *example.tensor->graph;
  Shape shape = {0};
  for (const Expr& size : example.tensor->shape) {
    shape.push_back(size.range().min >= 0 && is_set_by_inputs(graph, size) ? size : 0);
  }
  return {full(graph, example.tensor->dtype, shape, 0.0), example.dtype};
}

Items one_for_each_rank(const Item& item, const Items& examples) {
  const Value x = item.as_tensor();
  const auto has_its_rank = [&](const Item& other) { return other.tensor->rank() == x->rank(); };
  if (std::ranges::none_of(examples, has_its_rank)) {
    fail("a value that a branch or a loop carries may have at most {} ranks", most_ranks);
  }
  Items all;
  for (const Item& example : examples) {
    all.push_back(has_its_rank(example) ? Item(unsqueeze(x, 0), item.dtype) : absent_like(example));
  }
  return all;
}

Items present_among(ControlFlow& flow, std::span<const Item> candidates, bool stacked) {
  const Item& last = candidates.back();
  const Expr& count = last.tensor->shape[stacked ? 1 : 0];
  const auto take_last = [&]() -> Items {
    if (stacked) return {Item(merge_axes(last.tensor, 0, 2), last.dtype)};
    flow.graph.require_at_least(count, 1, "a tensor has one of its ranks");
    return {Item(pick(last.tensor, 0, 0), last.dtype)};
  };
  if (candidates.size() == 1) return take_last();
  return choose(flow, min(count, 1), take_last, [&] {
    return present_among(flow, candidates.first(candidates.size() - 1), stacked);
  });
}

}  // namespace

Expr is_one(const Expr& size) { return 1 - less_than(size, 1) - less_than(1, size); }

Side record_side(ControlFlow& flow, const std::function<Items()>& import, bool may_fail) {
  Side side;
  try {
    side.block = flow.record([&] {
      side.outputs = import();
      return tensors_of(side.outputs);
    });
  } catch (const Error& error) {
    if (!may_fail) throw;
    side.problem = DetailedError(error.what(), details_of(error));
  }
  return side;
}

Items join(ControlFlow& flow, const Expr& condition, Side yes, Side no, bool usual) {
  if (yes.problem || no.problem)
    return merge(flow, condition, std::move(yes), std::move(no), usual);
  if (yes.outputs.size() != no.outputs.size()) {
    fail("the branches give {} and {} outputs", yes.outputs.size(), no.outputs.size());
  }
  if (merge_if_same(flow, condition, yes, no)) return yes.outputs;
  if (can_wait(yes, no) && !std::ranges::equal(yes.outputs, no.outputs, have_converged)) {
    Items choices(yes.outputs.size());
    for (size_t i = 0; i < choices.size(); ++i) {
      choices[i].choice = std::make_shared<const Choice>(
          Choice{condition, {yes.outputs[i], yes.block}, {no.outputs[i], no.block}, usual});
    }
    return choices;
  }
  Ranks ranks;
  ranks.widen((usual ? no : yes).outputs);
  ranks.widen((usual ? yes : no).outputs);
  for (Side* side : {&yes, &no}) {
    change_outputs(flow, *side, [&](const Items& items) { return ranks.spread(flow, items); });
  }
  return ranks.gather(flow, merge(flow, condition, std::move(yes), std::move(no), usual));
}

Items choose(ControlFlow& flow, const Expr& condition, const std::function<Items()>& yes,
             const std::function<Items()>& no) {
  if (condition.is_constant()) return condition != 0 ? yes() : no();
  Side first = record_side(flow, yes);
  return join(flow, condition, std::move(first), record_side(flow, no), false);
}

Items for_each_case(ControlFlow& flow, Items inputs, const CaseFunction& function) {
  return in_cases(flow, std::move(inputs), function, join, {});
}

Items merge_cases(ControlFlow& flow, Items inputs, const CaseFunction& function) {
  return in_cases(flow, std::move(inputs), function, merge, {});
}

Item with_usual_rank(ControlFlow& flow, const Item& item, std::string_view what) {
  const Value usual = cases_of(item).back().tensor;
  return merge_cases(flow, {item}, [&](Items items) {
    const Value x = items[0].tensor;
    if (x != nullptr && usual != nullptr && x->rank() != usual->rank()) {
      fail(
          "they change the rank of {} from {} to {}, but it must be fixed. Give each Squeeze its "
          "axes, or end the model with a Reshape",
          what, usual->rank(), x->rank());
    }
    return items;
  })[0];
}

bool Ranks::widen(const Items& items) {
  examples_.resize(items.size());
  bool is_wider = false;
  for (size_t i = 0; i < items.size(); ++i) {
    Items& examples = examples_[i];
    for (const Item& item : cases_of(items[i])) {
      if (item.tensor == nullptr) continue;
      const auto known = std::ranges::find(examples, item.tensor->rank(),
                                           [](const Item& x) { return x.tensor->rank(); });
      if (known != examples.end()) {
        std::rotate(examples.begin(), known, known + 1);
      } else if (examples.size() < most_ranks) {
        examples.insert(examples.begin(), item);
        is_wider = true;
      }
    }
  }
  return is_wider;
}

Items Ranks::spread(ControlFlow& flow, const Items& items) const {
  Items all;
  for (size_t i = 0; i < items.size(); ++i) {
    const Items tensors = merge_cases(flow, {items[i]}, [&](const Items& item) {
      return examples_[i].size() > 1 ? one_for_each_rank(item[0], examples_[i]) : item;
    });
    all.insert(all.end(), tensors.begin(), tensors.end());
  }
  return all;
}

Items Ranks::gather(ControlFlow& flow, const Items& spread, bool stacked) const {
  Items items;
  std::span<const Item> rest = spread;
  for (const Items& examples : examples_) {
    const size_t count = std::max<size_t>(examples.size(), 1);
    items.push_back(count > 1 ? present_among(flow, rest.first(count), stacked)[0] : rest[0]);
    rest = rest.subspan(count);
  }
  return items;
}

size_t Ranks::spread_size() const {
  size_t size = 0;
  for (const Items& examples : examples_) size += std::max<size_t>(examples.size(), 1);
  return size;
}

}  // namespace quench::importer
