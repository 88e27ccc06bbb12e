// Cuts a flow into a host program and its segments.

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>
#include <unordered_map>

#include "ir/appending.h"
#include "ir/host_program.h"
#include "ir/query.h"
#include "ir/symbols.h"

namespace quench::host {
namespace {

/// A part in the making.
struct Draft {
  Part part;
  std::vector<Value> outputs;
  std::vector<Value> faults;
  std::unordered_map<Value, int> imports;  ///< The slots of values from other segments.
  std::unordered_map<Value, int> exports;
  std::vector<const Requirement*> broken;  ///< Checked before it, and false at the hints.
  bool always_runs = false;
};

/// A block that is being cut.
struct Scope {
  int block = 0;
  Scope* outer = nullptr;
  int symbols_set = 0;
  std::multimap<int, const Requirement*> unchecked;  ///< By their newest symbols.
  std::vector<const Requirement*> broken;
  Statements steps;
  int segment = -1;            ///< The latest.
  int symbols_at_segment = 0;  ///< How many were set when it ran; -1 if it takes no more work.
  std::unordered_map<Value, int> segments_of_values;
};

int slot_of(Value input) { return input->as<op::Input>()->position; }

std::vector<int> slots_of(const std::vector<Value>& inputs) {
  std::vector<int> slots;
  std::ranges::transform(inputs, std::back_inserter(slots), slot_of);
  return slots;
}

/// Copies to `graph` all that the roots depend on. `boundary` may replace a node, and so hide what
/// is behind it.
std::vector<Value> copy_nodes(Graph& graph, const std::vector<Value>& roots,
                              const std::function<bool(Value)>& is_boundary,
                              const std::function<Value(Value)>& boundary) {
  std::unordered_map<Value, Value> copies;
  std::vector<Value> nodes;
  const auto add = [&](Value node) {
    if (copies.try_emplace(node).second) nodes.push_back(node);
  };
  std::ranges::for_each(roots, add);
  for (size_t next = 0; next < nodes.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
    if (!is_boundary(nodes[next])) std::ranges::for_each(nodes[next]->operands, add);
  }
  std::ranges::sort(nodes, {}, &Node::id);
  const auto copies_of = [&](const std::vector<Value>& values) {
    std::vector<Value> found;
    for (const Value value : values) found.push_back(copies.at(value));
    return found;
  };
  for (const Value node : nodes) {
    graph.origin = node->origin;
    copies[node] = is_boundary(node) ? boundary(node)
                                     : graph.intern(node->op, node->dtype, node->shape,
                                                    copies_of(node->operands));
  }
  graph.origin = nullptr;
  return copies_of(roots);
}

/// With constants of its own, as the model's may lie in its file.
std::shared_ptr<const Graph> formula_for(Value value) {
  auto graph = std::make_shared<Graph>();
  const auto own_constant = [&](Value node) {
    Tensor tensor = node->as<op::Constant>()->tensor();
    tensor.bytes = Bytes::copy_of(tensor.bytes.text());
    return graph->intern(op::Constant{tensor}, node->dtype, node->shape, {});
  };
  graph->outputs = {{"", copy_nodes(*graph, {value}, &Node::is<op::Constant>, own_constant)[0]}};
  return graph;
}

std::set<int> symbols_in(const Graph& graph) {
  std::set<int> symbols;
  for (const Value node : graph.live_nodes()) {
    ir::for_each_expr(*node, [&](const Expr& expr) {
      ir::for_each_symbol(expr, [&](int id) { symbols.insert(id); });
    });
  }
  return symbols;
}

class Cutter {
 public:
  explicit Cutter(const std::shared_ptr<ControlFlow>& flow)
      : whole_(flow, &flow->graph),
        flow_(*flow),
        graph_(flow->graph),
        host_program_(pieces_.host_program),
        newest_symbols_(graph_) {
    for (const Port& input : graph_.inputs) {
      add_slot(input.value);
      for (const Expr& size : input.value->shape) {
        host_program_.input_symbols =
            std::max(host_program_.input_symbols, ir::newest_symbol(size) + 1);
      }
    }
    for (const auto& [value, open_axes] : flow_.placeholders()) {
      host_program_.slots.push_back({value->dtype, value->shape, open_axes});
    }
    host_program_.symbols = graph_.symbols;
    host_program_.limits = flow_.limits();
    host_program_.index_checks = flow_.index_checks();
    host_program_.foreseeable.assign(host_program_.input_symbols, true);
    host_program_.foreseeable.resize(graph_.symbols.size());
    host_program_.shape_inputs.resize(graph_.inputs.size());
  }

  Pieces cut() && {
    if (flow_.actions().empty() && flow_.faults().empty() && !flow_.randomness()) {
      return std::move(*this).keep_whole();
    }
    Scope model = {.symbols_set = host_program_.input_symbols};
    for (const Requirement& requirement : graph_.requirements) {
      if (ir::newest_symbol(requirement.expr) < host_program_.input_symbols) {
        pieces_.requirements.push_back(requirement);
        if (!holds_at_hints(requirement)) model.broken.push_back(&requirement);
      } else {
        model.unchecked.emplace(ir::newest_symbol(requirement.expr), &requirement);
      }
    }
    add_actions(model, flow_.actions());
    start_segment(model);
    for (const Port& output : graph_.outputs) give(model, output.value);
    if (const auto& random = flow_.randomness()) {
      host_program_.randomness = {slot_of(random->state), give(model, random->next_state)};
    }
    add_faults(model, flow_.faults());
    finish(model.steps);
    model.steps.pop_back();
    host_program_.steps = std::move(model.steps);
    return std::move(pieces_);
  }

 private:
  Pieces keep_whole() && {
    std::vector<int> inputs(graph_.inputs.size());
    std::iota(inputs.begin(), inputs.end(), 0);
    host_program_.parts.push_back({std::move(inputs)});
    pieces_.segments.push_back({whole_});
    pieces_.requirements = graph_.requirements;
    return std::move(pieces_);
  }

  static bool holds_at_hints(const Requirement& requirement) {
    const int64_t value = requirement.expr.hint();
    return requirement.kind == Requirement::Kind::zero ? value == 0 : value >= 0;
  }

  int add_slot(Value value) {
    host_program_.slots.push_back({value->dtype, value->shape, {}});
    return static_cast<int>(host_program_.slots.size()) - 1;
  }

  /// Among all that the value depends on.
  int newest_symbol(Value root) {
    std::vector<Value> pending = {root};
    while (!pending.empty()) {
      const Value node = pending.back();
      const size_t waiting = pending.size();
      int newest = -1;
      for (const Value operand : node->operands) {
        const std::optional<int>& known = newest_symbols_[operand];
        if (!known) pending.push_back(operand);
        newest = std::max(newest, known.value_or(-1));
      }
      if (pending.size() > waiting) continue;
      pending.pop_back();
      ir::for_each_expr(*node,
                        [&](const Expr& e) { newest = std::max(newest, ir::newest_symbol(e)); });
      newest_symbols_[node] = newest;
    }
    return newest_symbols_[root].value_or(-1);
  }

  /// Checks each requirement as soon as its symbols are set.
  void add_checks(Scope& scope) {
    while (!scope.unchecked.empty() && scope.unchecked.begin()->first < scope.symbols_set) {
      const Requirement* requirement = scope.unchecked.extract(scope.unchecked.begin()).mapped();
      // Even within a block, an assumption is about the inputs' shapes, and chooses the variant.
      if (requirement->assumed) {
        pieces_.requirements.push_back(*requirement);
      } else {
        scope.steps.push_back({Check{*requirement}});
      }
      if (!holds_at_hints(*requirement)) scope.broken.push_back(requirement);
    }
  }

  int add_part(Scope& scope, Part part) {
    scope.steps.push_back({Run{static_cast<int>(drafts_.size())}});
    drafts_.push_back(
        {.part = std::move(part), .broken = scope.broken, .always_runs = scope.outer == nullptr});
    return static_cast<int>(drafts_.size()) - 1;
  }

  void start_segment(Scope& scope) {
    scope.segment = add_part(scope, {});
    scope.symbols_at_segment = scope.symbols_set;
  }

  /// Starts a segment, if the latest ran too early to compute the values.
  void reach(Scope& scope, const std::vector<Value>& values) {
    const auto is_ready = [&](Value x) { return newest_symbol(x) < scope.symbols_at_segment; };
    if (scope.segment < 0 || !std::ranges::all_of(values, is_ready)) start_segment(scope);
  }

  void add_faults(Scope& scope, const std::vector<Value>& faults) {
    if (!faults.empty()) reach(scope, faults);
    for (const Value codes : faults) {
      compute(scope, codes);
      drafts_[scope.segment].faults.push_back(codes);
      drafts_[scope.segment].part.checks_indices = true;
    }
  }

  /// The slot in which the latest segment, or a new one if that ran too early, leaves each value.
  std::vector<int> give_soon(Scope& scope, const std::vector<Value>& values) {
    reach(scope, values);
    std::vector<int> slots;
    for (const Value value : values) slots.push_back(give(scope, value));
    return slots;
  }

  int add_output(int segment, Value value) {
    drafts_[segment].outputs.push_back(value);
    return drafts_[segment].part.outputs.emplace_back(add_slot(value));
  }

  /// Makes the value an output of the latest segment, in a slot that nothing else reads.
  int give(Scope& scope, Value root) {
    compute(scope, root);
    return add_output(scope.segment, root);
  }

  /// Sees that the latest segment has the value.
  void compute(Scope& scope, Value root) {
    std::vector<std::pair<Scope*, Value>> pending = {{&scope, root}};
    while (!pending.empty()) {
      const auto [user, node] = pending.back();
      pending.pop_back();
      if (!node->reads_inputs || node->is<op::Input>()) continue;
      // What a loop appends to would be copied whole, were it passed from one segment to another.
      if (node->is<op::Reindex>() || ir::starts_with_placeholder(node)) {
        for (const Value operand : node->operands) pending.emplace_back(user, operand);
        continue;
      }
      Scope& home = home_of(*user, node);
      const auto [entry, is_new] = home.segments_of_values.try_emplace(node, home.segment);
      for (const Value operand : node->operands) {
        if (is_new) pending.emplace_back(&home, operand);
      }
      const int source = entry->second;
      if (source == user->segment) continue;
      const auto [exported, is_first] = drafts_[source].exports.try_emplace(node);
      if (is_first) exported->second = add_output(source, node);
      drafts_[user->segment].imports[node] = exported->second;
    }
  }

  Scope& home_of(Scope& user, Value node) const {
    for (Scope* scope = &user; scope != nullptr; scope = scope->outer) {
      if (scope->segments_of_values.contains(node) || scope->block == flow_.block_of(node)) {
        return *scope;
      }
    }
    return user;
  }

  void add_actions(Scope& scope, const std::vector<Action>& actions) {
    add_checks(scope);
    for (const Action& action : actions) {
      add_faults(scope, action.faults);
      std::visit([&](const auto& what) { add(scope, what, action.origin); }, action.what);
      // Later values may read the placeholders that it has filled.
      if (!std::holds_alternative<action::Measure>(action.what)) scope.segment = -1;
      scope.symbols_set = action.symbols_after;
      add_checks(scope);
    }
  }

  /// Gives the block's steps, and the slots of its results.
  std::pair<Statements, std::vector<int>> cut_block(Scope& outer, const Block& block) {
    Scope scope = {block.id, &outer, block.symbols_before, {}, outer.broken};
    for (const Requirement& requirement : block.requirements) {
      scope.unchecked.emplace(ir::newest_symbol(requirement.expr), &requirement);
    }
    add_actions(scope, block.actions);
    std::vector<int> results = give_soon(scope, block.results);
    add_faults(scope, block.faults);
    return {std::move(scope.steps), std::move(results)};
  }

  void add(Scope& scope, const action::Measure& measure, const OriginPtr& origin) {
    Measure step = {.symbol = measure.symbol,
                    .saturates = measure.saturates,
                    .reading = measure.reading,
                    .origin = origin};
    if (measure.on_host) {
      step.formula = formula_for(measure.value);
      for (const Value node : step.formula->live_nodes()) {
        if (node->is<op::Input>()) host_program_.shape_inputs[slot_of(node)] = true;
      }
      host_program_.foreseeable[measure.symbol] =
          scope.outer == nullptr && std::ranges::all_of(symbols_in(*step.formula), [&](int id) {
            return static_cast<bool>(host_program_.foreseeable[id]);
          });
    } else {
      step.slot = give_soon(scope, {measure.value})[0];
    }
    scope.steps.push_back({std::move(step)});
  }

  void add(Scope& scope, const action::Call& call, const OriginPtr& origin) {
    Part part = {.outputs = slots_of(call.results),
                 .function = call.function,
                 .origin = origin,
                 .device_function = call.device_function};
    reach(scope, call.operands);
    for (const Value operand : call.operands) {
      const bool is_in_place = call.device_function && operand->is<op::Input>();
      part.inputs.push_back(is_in_place ? slot_of(operand) : give(scope, operand));
    }
    add_part(scope, std::move(part));
  }

  // Branches and loops follow a segment, which computes what they take from outside.

  void add(Scope& scope, const action::Branch& branch, const OriginPtr& /*origin*/) {
    start_segment(scope);
    const auto side = [&](const Block& block) {
      auto [steps, results] = cut_block(scope, block);
      steps.push_back({Move{std::move(results), slots_of(branch.results)}});
      return std::move(steps);
    };
    scope.steps.push_back({Branch{branch.condition, side(branch.yes), side(branch.no)}});
  }

  void add(Scope& scope, const action::Loop& loop, const OriginPtr& origin) {
    start_segment(scope);
    std::optional<int> enters;
    if (loop.enters != nullptr) enters = give(scope, loop.enters);
    scope.steps.push_back({Move{give_soon(scope, loop.first_state), slots_of(loop.state)}});
    auto [body, results] = cut_block(scope, loop.body);
    Move carry;
    Move append;
    for (size_t i = 0; i < loop.state.size(); ++i) {
      Move& move = loop.grows[i] ? append : carry;
      move.from.push_back(results[i]);
      move.to.push_back(slot_of(loop.state[i]));
    }
    const auto first_layer = results.begin() + std::ssize(loop.state);
    scope.steps.push_back(
        {Loop{loop.limit, loop.goes_on, loop.counter, loop.count, std::move(body), std::move(carry),
              std::move(append), std::vector(first_layer, results.end()), slots_of(loop.stacks),
              origin, enters}});
  }

  /// Drops the segments that were given nothing to do, and builds and numbers the other parts.
  void finish(Statements& steps) {
    std::erase_if(steps, [&](const Statement& step) {
      const auto* run = std::get_if<Run>(&step.what);
      return run != nullptr && drafts_[run->part].part.outputs.empty() &&
             !drafts_[run->part].part.checks_indices;
    });
    for (Statement& step : steps) {
      if (auto* run = std::get_if<Run>(&step.what)) {
        Draft& draft = drafts_[run->part];
        run->part = static_cast<int>(host_program_.parts.size());
        pieces_.segments.push_back(draft.part.is_call() ? Segment() : build(draft));
        host_program_.parts.push_back(draft.part);
      } else if (auto* branch = std::get_if<Branch>(&step.what)) {
        finish(branch->yes);
        finish(branch->no);
      } else if (auto* loop = std::get_if<Loop>(&step.what)) {
        finish(loop->body);
        loop->steady = as_steady(*loop);
        if (loop->steady) pieces_.segments[loop->steady->part].is_steady_body = true;
      }
    }
  }

  std::optional<Loop::Steady> as_steady(const Loop& loop) const {
    std::vector<int> parts;
    std::optional<int> goes_on;
    for (const Statement& step : loop.body) {
      const auto* measure = std::get_if<Measure>(&step.what);
      if (const auto* run = std::get_if<Run>(&step.what)) {
        parts.push_back(run->part);
      } else if (measure != nullptr && !measure->formula && !measure->reading &&
                 loop.goes_on == graph_.symbols[measure->symbol]) {
        goes_on = measure->slot;
      } else if (!std::holds_alternative<Check>(step.what) || goes_on) {
        return std::nullopt;
      }
    }
    if (parts.size() != 1 || host_program_.parts[parts[0]].is_call()) return std::nullopt;
    // The loop's own symbols are the counter and those after it.
    const auto is_fixed = [&](const Shape& shape) {
      return std::ranges::all_of(
          shape, [&](const Expr& size) { return ir::newest_symbol(size) < loop.counter; });
    };
    const auto stays = [&](int slot) { return is_fixed(host_program_.slots[slot].shape); };
    const auto only_lengthens = [&](int slot) {
      const Shape& shape = host_program_.slots[slot].shape;
      return is_fixed({shape.begin() + 1, shape.end()});
    };
    const std::vector<Value> nodes = pieces_.segments[parts[0]].graph->live_nodes();
    if (!std::ranges::all_of(nodes, is_fixed, &Node::shape) ||
        !std::ranges::all_of(loop.carry.to, stays) ||
        !std::ranges::all_of(loop.append.to, only_lengthens)) {
      return std::nullopt;
    }
    return Loop::Steady{parts[0], goes_on};
  }

  std::string name_of(int slot) const {
    const bool keeps_name = flow_.actions().empty() && slot < std::ssize(graph_.inputs);
    return keeps_name ? graph_.inputs[slot].name : fmt::format("slot{}", slot);
  }

  Segment build(Draft& draft) const {
    auto graph = std::make_shared<Graph>();
    graph->symbols = graph_.symbols;
    graph->may_assume = graph_.may_assume;
    if (flow_.actions().empty()) graph->requirements = graph_.requirements;
    const auto is_input = [&](Value x) { return x->is<op::Input>() || draft.imports.contains(x); };
    const auto add_input = [&](Value x) {
      const int slot = x->is<op::Input>() ? slot_of(x) : draft.imports.at(x);
      draft.part.inputs.push_back(slot);
      return graph->add_input(name_of(slot), x->dtype, x->shape);
    };
    std::vector<Value> roots = draft.outputs;
    roots.insert(roots.end(), draft.faults.begin(), draft.faults.end());
    const std::vector<Value> copies = copy_nodes(*graph, roots, is_input, add_input);
    for (const int slot : draft.part.outputs) {
      graph->outputs.push_back({name_of(slot), copies[graph->outputs.size()]});
    }
    if (draft.part.checks_indices) {
      record_faults(*graph, {copies.begin() + std::ssize(draft.outputs), copies.end()});
    }

    const std::set<int> symbols = symbols_in(*graph);
    Segment segment = {std::move(graph)};
    segment.follows_inputs =
        draft.always_runs && (symbols.empty() || *symbols.rbegin() < host_program_.input_symbols);
    for (const Requirement* broken : draft.broken) {
      ir::for_each_symbol(broken->expr,
                          [&](int id) { segment.runs_at_hints &= !symbols.contains(id); });
    }
    return segment;
  }

  std::shared_ptr<Graph> whole_;
  const ControlFlow& flow_;
  const Graph& graph_;
  Pieces pieces_;
  HostProgram& host_program_;
  std::deque<Draft> drafts_;
  ir::NodeMap<std::optional<int>> newest_symbols_;
};

}  // namespace

Pieces cut(const std::shared_ptr<ControlFlow>& flow) { return Cutter(flow).cut(); }

}  // namespace quench::host
