#include "ir/control_flow.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/work.h"
#include "ir/appending.h"
#include "ir/builder.h"
#include "ir/folding.h"
#include "ir/reference.h"
#include "ir/symbols.h"
#include "ir/text.h"

namespace quench {
namespace {

using Size = std::variant<Expr, Expectation>;

bool has_at_most(Value value, int64_t elements) {
  return value->size().is_constant() && value->size().constant() <= elements;
}

bool may_be_shape_input(Value input) {
  constexpr int64_t most_sizes = 64;
  return input->as<op::Input>()->position < std::ssize(input->graph->inputs) &&
         (input->dtype == DType::i64 || input->dtype == DType::i32) && input->rank() <= 1 &&
         has_at_most(input, most_sizes);
}

bool suits_host(Value value) {
  constexpr size_t most_nodes = 256;
  constexpr int64_t most_elements = 1024;
  std::unordered_set<Value> seen = {value};
  std::vector<Value> pending = {value};
  while (!pending.empty()) {
    const Value node = pending.back();
    pending.pop_back();
    if (seen.size() > most_nodes || !has_at_most(node, most_elements)) return false;
    if (node->is<op::Input>() && !may_be_shape_input(node)) return false;
    for (const Value operand : node->operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return true;
}

std::optional<int64_t> hint_of(Value value, const Reading& reading) {
  std::vector<int64_t> hints;
  for (const Expr& symbol : value->graph->symbols) hints.push_back(symbol.hint());
  try {
    return read_integer(evaluate_on_host(value, hints, {}), reading);
  } catch (const Error&) {
    return std::nullopt;  // The hints are only guesses.
  }
}

Value as_one_integer(Value value) { return ir::reshape(ir::cast(value, DType::i64), {}); }

ControlFlow::ResultType type_of(Value value) {
  return {value->dtype, {value->shape.begin(), value->shape.end()}};
}

Expectation either_of(const Expr& a, const Expr& b) {
  const int64_t most = std::clamp<int64_t>(std::max(a.range().max, b.range().max), 1, largest_size);
  return {{0, most}, std::max(a.hint(), b.hint())};
}

void check_alike(Value a, Value b, std::string_view what) {
  if (a->dtype != b->dtype || a->rank() != b->rank()) {
    fail("{} must agree in type and rank, but they are {} and {}", what, type_text(a),
         type_text(b));
  }
}

/// Opens the axes whose sizes a trip changes. False if there are none.
bool open_changing_axes(std::vector<ControlFlow::ResultType>& types,
                        const std::vector<Value>& before, const std::vector<Value>& after) {
  bool opened = false;
  for (size_t i = 0; i < types.size(); ++i) {
    check_alike(before[i], after[i], "a value that a loop carries and its next value");
    for (int axis = 0; axis < before[i]->rank(); ++axis) {
      const Expr& size = before[i]->shape[axis];
      const Expr& next = after[i]->shape[axis];
      if (!std::holds_alternative<Expr>(types[i].shape[axis]) || provably_equal(size, next))
        continue;
      types[i].shape[axis] = Expectation{.hint = std::max(size.hint(), next.hint())};
      opened = true;
    }
  }
  return opened;
}

/// What only grows, and starts as something that an outer loop may carry, is left where it is. This
/// loop then carries what it adds, and the outer one sees that appended. False if there is none.
bool set_fronts_aside(action::Loop& loop, std::vector<Value>& fronts) {
  bool any = false;
  for (size_t i = 0; i < fronts.size(); ++i) {
    Value& first = loop.first_state[i];
    if (!loop.grows[i] || !ir::starts_with_placeholder(first)) continue;
    fronts[i] = std::exchange(first, ir::rest_after(first, first));
    any = true;
  }
  return any;
}

}  // namespace

Expectation Expectation::up_to(const Expr& limit) {
  return {{0, std::clamp<int64_t>(limit.range().max, 0, largest_size)}, limit.hint(), limit};
}

Expr ControlFlow::add_symbol(const Expectation& expected) {
  if (expected.limit) limits_[symbol_count()] = *expected.limit;
  return graph.add_symbol(expected.range, expected.hint);
}

Value ControlFlow::add_placeholder(const ResultType& type) {
  Shape shape;
  std::vector<OpenAxis> open_axes;
  for (const Size& size : type.shape) {
    const auto* expected = std::get_if<Expectation>(&size);
    if (expected != nullptr) open_axes.push_back({static_cast<int>(shape.size()), symbol_count()});
    shape.push_back(expected != nullptr ? add_symbol(*expected) : std::get<Expr>(size));
  }
  const auto position = static_cast<int>(graph.inputs.size() + placeholders_.size());
  const Value value = graph.intern(op::Input{position}, type.dtype, std::move(shape), {});
  placeholders_.push_back({value, std::move(open_axes)});
  return value;
}

void ControlFlow::add(decltype(Action::what) what) {
  const auto* measure = std::get_if<action::Measure>(&what);
  const bool follows_a_segment = measure == nullptr || !measure->on_host;
  current_.actions.push_back({std::move(what), graph.origin, symbol_count()});
  if (follows_a_segment) current_.actions.back().faults = std::exchange(current_.faults, {});
}

void ControlFlow::check_indices(IndexCheck check, Value indices, Value is_valid) {
  if (!checked_.emplace(current_.id, is_valid).second) return;
  current_.faults.push_back(fault_codes(index_checks_.size(), indices, is_valid));
  index_checks_.push_back(std::move(check));
}

Value ControlFlow::random_state() {
  if (!randomness_) {
    const Value state = add_placeholder({DType::u64, {Expr(2)}});
    const Value step = ir::cast(ir::sizes(graph, {1, 0}, {2}), DType::u64);
    randomness_ = {state, ir::add(state, step)};
  }
  return randomness_->state;
}

int ControlFlow::block_of(Value node) const {
  return node->id < std::ssize(blocks_of_nodes_) ? blocks_of_nodes_[node->id] : current_.id;
}

std::optional<Expr> ControlFlow::known(Value value) const {
  value = as_one_integer(value);
  if (const std::optional<Shape> sizes = ir::known_sizes(value)) return sizes->front();
  // An element that is known may lie among others that are not.
  if (std::optional<Expr> element = ir::symbolic_element(value, {}, true)) return element;
  const auto found = measured_.find({value, false});
  return found != measured_.end() ? std::optional(found->second) : std::nullopt;
}

Expr ControlFlow::measure(Value value, const Expectation& expected) {
  if (std::optional<Expr> size = known(value)) return *std::move(size);
  value = as_one_integer(value);
  const auto [found, is_new] = measured_.try_emplace({value, expected.saturates});
  if (!is_new && found->second.range().min == expected.range.min &&
      found->second.range().max == expected.range.max) {
    return found->second;
  }
  return found->second = add_measure(value, {}, expected);
}

Expr ControlFlow::measure(Value value, const Reading& reading, const Expectation& expected) {
  const std::optional<Tensor> tensor = ir::known_tensor(value);
  return tensor ? reading(*tensor) : add_measure(value, reading, expected);
}

Expr ControlFlow::add_measure(Value value, const Reading& reading, Expectation expected) {
  // TensorRT's users keep a condition on the device, so an input that gives one is no shape input.
  const bool gives_size = expected.range.max > 1 && !expected.counts_data;
  const bool on_host = suits_host(value) && (!value->reads_inputs || gives_size);
  if (on_host && !value->reads_inputs) {
    expected.hint = hint_of(value, reading).value_or(expected.hint);
  }
  Expr symbol = add_symbol(expected);
  add(action::Measure{value, symbol_count() - 1, expected.saturates, on_host, reading});
  return symbol;
}

Value ControlFlow::abbreviate(Value x, int64_t most_atoms) {
  Shape shape = x->shape;
  for (Expr& size : shape) {
    if (size.complexity() > most_atoms) size = abbreviate(size, most_atoms);
  }
  return shape == x->shape ? x : ir::reindex(x, shape, variables_over(shape));
}

Expr ControlFlow::abbreviate(const Expr& size, int64_t most_atoms) {
  if (size.complexity() <= (ir::is_set_by_inputs(graph, size) ? most_atoms : 1)) return size;
  const Value value = ir::sizes(graph, {size}, {});
  const auto [found, is_new] = measured_.try_emplace({value, false});
  if (!is_new) return found->second;
  const Range range = {std::clamp(size.range().min, -largest_size, largest_size),
                       std::clamp(size.range().max, -largest_size, largest_size)};
  found->second = add_symbol({range, size.hint(), size});
  add(action::Measure{value, symbol_count() - 1, false, true});
  return found->second;
}

std::vector<Value> ControlFlow::call(HostFunction function, const std::vector<Value>& operands,
                                     const std::vector<ResultType>& types) {
  std::vector<Value> results;
  if (std::ranges::all_of(operands, &Node::is_fixed)) {
    std::vector<Tensor> tensors;
    for (const Value operand : operands) {
      if (std::optional<Tensor> tensor = ir::known_tensor(operand)) tensors.push_back(*tensor);
    }
    for (const Tensor& result : function(tensors)) results.push_back(ir::constant(graph, result));
    return results;
  }
  for (const ResultType& type : types) results.push_back(add_placeholder(type));
  add(action::Call{std::move(function), operands, results});
  return results;
}

std::vector<Value> ControlFlow::call_on_device(DeviceFunctionFactory function,
                                               const std::vector<Value>& operands,
                                               const std::vector<ResultType>& types) {
  std::vector<Value> results;
  for (const ResultType& type : types) results.push_back(add_placeholder(type));
  add(action::Call{{}, operands, results, std::move(function)});
  return results;
}

Block ControlFlow::record(const std::function<std::vector<Value>()>& build) {
  Block block = {block_count_++, symbol_count()};
  extend(block, build);
  return block;
}

void ControlFlow::extend(Block& block, const std::function<std::vector<Value>()>& build) {
  note_new_nodes();
  std::swap(current_, block);
  const auto outer_requirements = std::ssize(graph.requirements);
  for (Requirement& own : current_.requirements) graph.add_requirement(std::move(own));
  const int outer_symbols = symbol_count();
  const OriginPtr origin = graph.origin;
  const auto leave = [&] {
    note_new_nodes();
    std::vector<Requirement>& all = graph.requirements;
    current_.requirements.assign(all.begin() + outer_requirements, all.end());
    all.resize(outer_requirements);
    if (symbol_count() > outer_symbols) {
      std::erase_if(measured_, [&](const auto& entry) {
        return ir::newest_symbol(entry.second) >= outer_symbols;
      });
    }
    graph.origin = origin;
    std::swap(current_, block);
  };
  try {
    std::vector<Value> results = build();
    current_.results = std::move(results);
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

void ControlFlow::add_checks(const Block& block) {
  for (const Requirement& requirement : block.requirements) graph.add_requirement(requirement);
  for (const Value codes : block.faults) {
    if (std::ranges::count(current_.faults, codes) == 0) current_.faults.push_back(codes);
  }
}

std::vector<Value> ControlFlow::adopt(Block block) {
  count_work(std::ssize(blocks_of_nodes_) / 64);
  std::ranges::replace(blocks_of_nodes_, block.id, current_.id);
  std::ranges::move(block.actions, std::back_inserter(current_.actions));
  add_checks(block);
  return std::move(block.results);
}

/// A branch in a loop may append to what the loop carries. It then gives only what is new, so that
/// the loop can see the appending. This gives what each result has lost, or null.
std::vector<Value> ControlFlow::take_common_fronts(Block& yes, Block& no) {
  std::vector<Value> fronts;
  for (size_t i = 0; i < yes.results.size(); ++i) {
    const std::vector<Value> mine = ir::fronts_of(yes.results[i]);
    const std::vector<Value> others = ir::fronts_of(no.results[i]);
    const auto common = std::ranges::find_first_of(mine, others);
    const bool appends = mine.front() != others.front() && common != mine.end();
    fronts.push_back(appends && ir::starts_with_placeholder(*common) ? *common : nullptr);
  }
  for (Block* side : {&yes, &no}) {
    extend(*side, [&] {
      std::vector<Value> results = current_.results;
      for (size_t i = 0; i < results.size(); ++i) {
        if (fronts[i] != nullptr) results[i] = ir::rest_after(fronts[i], results[i]);
      }
      return results;
    });
  }
  return fronts;
}

std::vector<Value> ControlFlow::branch(const Expr& condition, Block yes, Block no) {
  ensure(yes.results.size() == no.results.size(), "both sides of a branch give as many results");
  const std::vector<Value> fronts = take_common_fronts(yes, no);
  std::vector<Value> results;
  for (size_t i = 0; i < yes.results.size(); ++i) {
    const Value a = yes.results[i];
    const Value b = no.results[i];
    check_alike(a, b, "the results of the two branches");
    ResultType type = type_of(a);
    for (int axis = 0; axis < a->rank(); ++axis) {
      if (a->shape[axis] != b->shape[axis]) {
        type.shape[axis] = either_of(a->shape[axis], b->shape[axis]);
      }
    }
    results.push_back(add_placeholder(type));
  }
  add(action::Branch{condition, std::move(yes), std::move(no), results});
  return ir::with_fronts(fronts, std::move(results));
}

/// Sizes that only the loop's own symbols give are 0 if it makes no trip.
std::vector<Value> ControlFlow::add_stacks(const std::vector<Value>& layers, const Expr& count,
                                           int first_own) {
  std::vector<Value> stacks;
  for (const Value layer : layers) {
    ResultType type = {layer->dtype, {count}};
    Shape without_trips = {0};
    for (const Expr& size : layer->shape) {
      const bool is_own = ir::newest_symbol(size) >= first_own;
      type.shape.push_back(is_own ? Size(either_of(size, 0)) : Size(size));
      without_trips.push_back(is_own ? 0 : size);
    }
    stacks.push_back(count == 0 ? ir::full(graph, layer->dtype, without_trips, 0.0)
                                : add_placeholder(type));
  }
  return stacks;
}

ControlFlow::Trip ControlFlow::repeat(const Expr& limit, const std::vector<Value>& state,
                                      const Body& body, Value enters) {
  action::Loop loop = {.limit = max(limit, 0), .counter = symbol_count(), .first_state = state};
  if (enters != nullptr) loop.enters = as_one_integer(enters);
  const Expectation trips = Expectation::up_to(loop.limit);
  const Expr counter = add_symbol({{0, std::max<int64_t>(trips.range.max - 1, 1)}, 0});
  std::vector<ResultType> types;
  std::ranges::transform(state, std::back_inserter(types), type_of);
  std::vector<Value> fronts(state.size());
  Trip trip;
  std::vector<Value> before;
  // Knowing that this is not negative, the body can tell that x[i:i+1] has one row.
  const Expr trips_left = limit.is_constant() ? 0 : limit - 1 - counter;
  do {
    loop.state.clear();
    for (const ResultType& type : types) loop.state.push_back(add_placeholder(type));
    loop.body = record([&] {
      graph.require_at_least(trips_left, 0, "a trip is within the loop's limit");
      before = ir::with_fronts(fronts, loop.state);
      trip = body(counter, before);
      ensure(trip.state.size() == state.size(), "a trip gives the whole state");
      std::vector<Value> results = trip.state;
      loop.grows.clear();
      for (size_t i = 0; i < state.size(); ++i) {
        const bool is_longer =
            results[i] != before[i] && std::ranges::count(ir::fronts_of(results[i]), before[i]) > 0;
        loop.grows.push_back(is_longer || fronts[i] != nullptr);
        if (loop.grows.back()) results[i] = ir::rest_after(before[i], results[i]);
      }
      results.insert(results.end(), trip.layers.begin(), trip.layers.end());
      return results;
    });
  } while (open_changing_axes(types, before, trip.state) || set_fronts_aside(loop, fronts));
  // That needs no check. It stays only to keep the tuner from running the body at hints that break
  // it.
  std::erase_if(loop.body.requirements, [&](const Requirement& each) {
    return each.kind == Requirement::Kind::nonnegative && each.expr == trips_left &&
           trips_left.hint() >= 0;
  });
  if (loop.limit == 0) return {state, add_stacks(trip.layers, 0, loop.counter)};

  loop.goes_on = trip.goes_on;
  loop.count = symbol_count();
  const Expr count =
      add_symbol({trips.range, std::min(trips.hint, Expectation().hint), loop.limit});
  const bool is_counted = trip.goes_on == 1 && enters == nullptr;
  loop.stacks = add_stacks(trip.layers, is_counted ? loop.limit : count, loop.counter);
  Trip whole = {loop.state, loop.stacks};
  add(std::move(loop));
  whole.state = ir::with_fronts(fronts, std::move(whole.state));
  return whole;
}

Tensor evaluate_on_host(Value value, std::span<const int64_t> symbols,
                        const std::function<Tensor(int position)>& input) {
  std::unordered_map<Value, Tensor> tensors;
  for (const Value node : nodes_behind({value})) {
    std::vector<Tensor> operands;
    for (const Value operand : node->operands) operands.push_back(tensors.at(operand));
    const auto* given = node->as<op::Input>();
    tensors[node] =
        given != nullptr ? input(given->position) : evaluate_node(*node, operands, symbols);
  }
  return tensors.at(value);
}

int64_t read_integer(const Tensor& tensor, const Reading& reading) {
  return reading ? reading(tensor) : to_integer(tensor.get(0));
}

}  // namespace quench
