#include "import/loops.h"

#include <algorithm>

#include "base/error.h"
#include "import/cases.h"
#include "import/formulas.h"
#include "import/packed_sequence.h"

namespace quench::importer {
namespace {

Items stack_items(const Items& items) {
  std::vector<Value> layers;
  for (const Item& item : items) layers.push_back(item.as_tensor());
  return {Item(stack(layers, 0), items[0].dtype)};
}

/// Gives nothing unless the loop is over in a few trips, and no run is needed to tell.
std::optional<Items> unrolled(ControlFlow& flow, int64_t limit, Items state, const ItemBody& body) {
  std::vector<Items> trips;
  bool is_over = false;
  Block block = flow.record([&] {
    while (!is_over && std::ssize(trips) < most_unrolled_trips) {
      ItemTrip trip = body(std::ssize(trips), state);
      const bool is_last = std::ssize(trips) + 1 == limit;
      // Each copy of a body with actions would be compiled by itself.
      if (!is_last && (!trip.goes_on.is_constant() || !flow.actions().empty())) break;
      is_over = is_last || trip.goes_on == 0;
      state = std::move(trip.state);
      trips.push_back(std::move(trip.layers));
    }
    return std::vector<Value>();
  });
  if (!is_over) return std::nullopt;
  flow.adopt(std::move(block));
  for (size_t i = 0; i < trips[0].size(); ++i) {
    Items layers;
    for (const Items& trip : trips) layers.push_back(trip[i]);
    state.push_back(for_each_case(flow, std::move(layers), stack_items)[0]);
  }
  return state;
}

Items at_fixed_ranks(ControlFlow& flow, const Expr& limit, Items state, const ItemBody& body,
                     Value enters) {
  ItemTrip last;
  const auto on_tensors = [&](const Expr& trip, const std::vector<Value>& tensors) {
    last = body(trip, with_tensors(state, tensors));
    last.state = packed(flow.graph, last.state);
    if (!std::ranges::equal(state, last.state, are_alike)) {
      fail("what a loop carries must keep its type, unless the loop is unrolled");
    }
    for (const Item& layer : last.layers) layer.as_tensor();
    return ControlFlow::Trip{tensors_of(last.state), tensors_of(last.layers), last.goes_on};
  };
  Block block;
  do {
    block = flow.record([&] {
      const ControlFlow::Trip whole = flow.repeat(limit, tensors_of(state), on_tensors, enters);
      std::vector<Value> results = whole.state;
      results.insert(results.end(), whole.layers.begin(), whole.layers.end());
      return results;
    });
  } while (widen_forms(state, last.state));
  state.insert(state.end(), last.layers.begin(), last.layers.end());
  return with_tensors(state, flow.adopt(std::move(block)));
}

/// Imports the body again until no trip gives what it carries a new rank.
Items at_run_time(ControlFlow& flow, const Expr& limit, const Items& first, const ItemBody& body,
                  Value enters) {
  Ranks wider;
  wider.widen(first);
  while (true) {
    const Ranks ranks = wider;
    Ranks layers;
    bool is_settled = true;
    const auto spread_body = [&](const Expr& trip, const Items& state) {
      const ItemTrip next = body(trip, ranks.gather(flow, state));
      if (wider.widen(next.state)) is_settled = false;
      if (!is_settled) return ItemTrip{state};
      layers = Ranks();
      layers.widen(next.layers);
      return ItemTrip{ranks.spread(flow, next.state), layers.spread(flow, next.layers),
                      next.goes_on};
    };
    Items results;
    Block block = flow.record([&] {
      results = at_fixed_ranks(flow, limit, packed(flow.graph, ranks.spread(flow, first)),
                               spread_body, enters);
      return std::vector<Value>();
    });
    if (!is_settled) continue;
    flow.adopt(std::move(block));
    const Items stacks(results.begin() + static_cast<ptrdiff_t>(ranks.spread_size()),
                       results.end());
    results = ranks.gather(flow, results);
    std::ranges::move(layers.gather(flow, stacks, true), std::back_inserter(results));
    return results;
  }
}

}  // namespace

Items repeat(ControlFlow& flow, const Expr& limit, const Items& state, const ItemBody& body,
             Value enters) {
  const int64_t most = limit.is_constant() && enters == nullptr ? limit.constant() : 0;
  // Without a limit, a condition on constants may still end it early.
  if ((most > 0 && most <= most_unrolled_trips) || most >= largest_size) {
    if (std::optional<Items> results = unrolled(flow, most, state, body))
      return *std::move(results);
  }
  return at_run_time(flow, limit, state, body, enters);
}

ControlFlow::Trip iterate(ControlFlow& flow, const Expr& trips, const std::vector<Value>& state,
                          const ControlFlow::Body& body) {
  const auto items_of = [](const std::vector<Value>& x) { return Items(x.begin(), x.end()); };
  const std::vector<Value> results =
      tensors_of(repeat(flow, trips, items_of(state), [&](const Expr& trip, const Items& before) {
        const ControlFlow::Trip after = body(trip, tensors_of(before));
        return ItemTrip{items_of(after.state), items_of(after.layers)};
      }));
  const auto first_stack = results.begin() + std::ssize(state);
  return {{results.begin(), first_stack}, {first_stack, results.end()}};
}

ControlFlow::Trip iterate_in_bursts(ControlFlow& flow, const Expr& trips,
                                    const std::vector<Value>& state,
                                    const ControlFlow::Body& body) {
  constexpr int64_t burst = 8;
  if (trips.range().max <= most_unrolled_trips) return iterate(flow, trips, state, body);
  const auto starting_at = [&](const Expr& first) {
    return [&body, first](const Expr& trip, const std::vector<Value>& before) {
      return body(first + trip, before);
    };
  };
  const auto one_burst = [&](const Expr& number, const std::vector<Value>& before) {
    return iterate(flow, burst, before, starting_at(number * burst));
  };
  const Expr bursts = floor_div(trips, burst);
  ControlFlow::Trip whole = flow.repeat(bursts, state, one_burst);
  for (Value& stack : whole.layers) stack = merge_axes(stack, 0, 2);
  if (trips == bursts * burst) return whole;

  ControlFlow::Trip rest =
      iterate(flow, mod(trips, burst), whole.state, starting_at(bursts * burst));
  for (size_t i = 0; i < rest.layers.size(); ++i) {
    rest.layers[i] = slice(concat({whole.layers[i], rest.layers[i]}, 0), 0, 0, trips);
  }
  return rest;
}

}  // namespace quench::importer
