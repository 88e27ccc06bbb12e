#include "import/loops.h"

#include <algorithm>

#include "base/error.h"
#include "import/formulas.h"
#include "import/packed_sequence.h"

namespace quench::importer {
namespace {

/// Gives nothing unless the loop is over in a few trips, and no run is needed to tell.
std::optional<Items> unrolled(Flow& flow, int64_t limit, Items state, const ItemBody& body) {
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
    std::vector<Value> layers;
    for (const Items& trip : trips) layers.push_back(trip[i].as_tensor());
    state.emplace_back(stack(layers, 0), trips[0][i].dtype);
  }
  return state;
}

Items at_run_time(Flow& flow, const Expr& limit, Items state, const ItemBody& body) {
  ItemTrip last;
  const auto on_tensors = [&](const Expr& trip, const std::vector<Value>& tensors) {
    last = body(trip, with_tensors(state, tensors));
    last.state = packed(flow.graph, last.state);
    if (!std::ranges::equal(state, last.state, are_alike)) {
      fail("what a loop carries must keep its type and rank, unless the loop is unrolled");
    }
    for (const Item& layer : last.layers) layer.as_tensor();
    return Flow::Trip{tensors_of(last.state), tensors_of(last.layers), last.goes_on};
  };
  Block block;
  do {
    block = flow.record([&] {
      const Flow::Trip whole = flow.repeat(limit, tensors_of(state), on_tensors);
      std::vector<Value> results = whole.state;
      results.insert(results.end(), whole.layers.begin(), whole.layers.end());
      return results;
    });
  } while (widen_forms(state, last.state));
  state.insert(state.end(), last.layers.begin(), last.layers.end());
  return with_tensors(state, flow.adopt(std::move(block)));
}

}  // namespace

Items repeat(Flow& flow, const Expr& limit, const Items& state, const ItemBody& body) {
  const int64_t most = limit.is_constant() ? limit.constant() : 0;
  // Without a limit, a condition on constants may still end it early.
  if ((most > 0 && most <= most_unrolled_trips) || most >= largest_size) {
    if (std::optional<Items> results = unrolled(flow, most, state, body))
      return *std::move(results);
  }
  return at_run_time(flow, limit, packed(flow.graph, state), body);
}

Flow::Trip iterate(Flow& flow, const Expr& trips, const std::vector<Value>& state,
                   const Flow::Body& body) {
  const auto items_of = [](const std::vector<Value>& x) { return Items(x.begin(), x.end()); };
  const std::vector<Value> results =
      tensors_of(repeat(flow, trips, items_of(state), [&](const Expr& trip, const Items& before) {
        const Flow::Trip after = body(trip, tensors_of(before));
        return ItemTrip{items_of(after.state), items_of(after.layers)};
      }));
  const auto first_stack = results.begin() + std::ssize(state);
  return {{results.begin(), first_stack}, {first_stack, results.end()}};
}

Flow::Trip iterate_in_bursts(Flow& flow, const Expr& trips, const std::vector<Value>& state,
                             const Flow::Body& body) {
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
  Flow::Trip whole = flow.repeat(bursts, state, one_burst);
  for (Value& stack : whole.layers) stack = merge_axes(stack, 0, 2);
  if (trips == bursts * burst) return whole;

  Flow::Trip rest = iterate(flow, mod(trips, burst), whole.state, starting_at(bursts * burst));
  for (size_t i = 0; i < rest.layers.size(); ++i) {
    rest.layers[i] = slice(concat({whole.layers[i], rest.layers[i]}, 0), 0, 0, trips);
  }
  return rest;
}

}  // namespace quench::importer
