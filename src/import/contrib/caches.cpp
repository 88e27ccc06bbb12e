#include "import/contrib/caches.h"

#include "base/error.h"
#include "import/contrib/options.h"
#include "import/formulas.h"
#include "import/indices.h"
#include "import/ops/indexing.h"

namespace quench::importer {
namespace {

/// Input `past`, with zeros after it up to `length` tokens.
Value lengthened_past(const OnnxNode& node, int past, Shape shape, const Expr& length) {
  shape[2] = node.input_of_rank(past, 4)->shape[2];
  const Value old = with_shape(node.input(past), shape, "the past");
  return pad(old, Shape(4), {0, 0, length - shape[2], 0});
}

/// A cache of `length` tokens: each row's first `earlier` of input `past`, then the new ones, then
/// zeros.
Value updated_cache(const OnnxNode& node, int past, Value fresh, Value earlier,
                    const Expr& length) {
  Graph& graph = node.graph();
  const Shape shape = {fresh->shape[0], fresh->shape[1], length, fresh->shape[3]};
  const Value step = sub(along(count_up(graph, length), 2, 4), along(earlier, 0, 4));
  const Value added = select(less(step, size_value(graph, fresh->shape[2])),
                             take_along(fresh, 2, broadcast_to(step, shape)), 0);
  if (!node.has_input(past)) return added;
  return select(less(step, 0), lengthened_past(node, past, shape, length), added);
}

/// What a row does not hold may be anything, and a weight of 0 does not stop a NaN.
Value only_filled(Value values, Value is_filled) {
  return select(move_axis(is_filled, 3, 2), values, 0);
}

/// Each token lies at its position.
Cache whole_cache(const OnnxNode& node, const CacheStep& step, Value keys, Value values) {
  const bool is_shared = node.shares_caches() && node.has_input(3) && node.has_input(4);
  if (is_shared) {
    node.graph().require_at_least(step.length, keys->shape[2],
                                  "the new tokens must fit in the cache");
  }
  const Positions written = {unsqueeze(unsqueeze(step.places, 1), 3),
                             step.is_valid != nullptr ? along(step.is_valid, 0, 4) : nullptr};
  const auto present = [&](int past, Value fresh) {
    if (!step.appends) return lengthened_past(node, past, fresh->shape, step.length);
    if (!is_shared) return updated_cache(node, past, fresh, step.earlier, step.length);
    return put_along(lengthened_past(node, past, fresh->shape, step.length), 2, written, fresh);
  };
  const Value k = present(3, keys);
  const Value v = present(4, values);
  const Value places = count_up(node.graph(), step.length);
  const Value is_filled = less(places, along(step.totals, 0, 4));
  const bool ends_in_zeros = step.appends && !is_shared;
  return {k, ends_in_zeros ? v : only_filled(v, is_filled), places, is_filled, {k, v}};
}

int64_t window_of_cache(const OnnxNode& node) {
  const int64_t window = node.integer("local_window_size", -1);
  if (window < 1 || window > INT32_MAX) {
    fail("sliding_window_cache needs a positive local_window_size, not {}", window);
  }
  return window;
}

/// The latest tokens, in order from the start of the cache. When it is full, all that have left the
/// window are dropped at once. The queries attend to the past and the new tokens side by side,
/// since a long step may drop what its first queries still see.
Cache sliding_cache(const OnnxNode& node, const CacheStep& step, Value keys, Value values) {
  refuse_input(node, 10);
  Graph& graph = node.graph();
  const int64_t window = window_of_cache(node);
  const Expr capacity = max(node.input_of_rank(3, 4)->shape[2], window);
  const Value room = size_value(graph, capacity);
  const Value dropped = size_value(graph, capacity - window + 1);
  const auto oldest_of = [&](Value tokens) {
    const Value excess = maximum(sub(tokens, room), 0);
    return mul(div(add(excess, sub(dropped, 1)), dropped), dropped);
  };
  const Value total = along(step.totals, 0, 4);
  const Value stored = step.appends ? along(step.earlier, 0, 4) : total;

  const Value slot = count_up(graph, capacity + keys->shape[2]);
  const Value is_past = less(slot, room);
  const Value places = add(slot, select(is_past, oldest_of(stored), sub(stored, room)));
  const Value is_filled = less(places, select(is_past, stored, total));
  const Value k = concat({lengthened_past(node, 3, keys->shape, capacity), keys}, 2);
  const Value v = concat({lengthened_past(node, 4, values->shape, capacity), values}, 2);

  const Value kept = add(oldest_of(total), along(count_up(graph, capacity), 2, 4));
  const Value source = sub(kept, select(less(kept, stored), oldest_of(stored), sub(stored, room)));
  const auto present = [&](Value x) {
    const Shape shape = {x->shape[0], x->shape[1], capacity, x->shape[3]};
    return select(less(kept, total), take_along(x, 2, broadcast_to(source, shape)), 0);
  };
  return {k, only_filled(v, is_filled), places, is_filled, {present(k), present(v)}};
}

}  // namespace

CacheStep cache_step(const OnnxNode& node, Value queries, Value keys, Value values) {
  Graph& graph = node.graph();
  const Expr tokens = queries->shape[2];
  const bool appends = keys->shape[2] != 0 || !node.has_input(3);
  const Expr added = appends ? tokens : 0;
  for (const Value x : {keys, values}) {
    graph.require_equal(x->shape[2], added, "there must be a key and a value for each query");
  }
  const Expr held = node.has_input(3) ? node.input_of_rank(3, 4)->shape[2] : 0;
  if (node.has_input(4)) {
    graph.require_equal(node.input_of_rank(4, 4)->shape[2], held,
                        "the past keys and values must be equally long");
  }
  const Expr length = max(node.size(6), held);
  Expr most = held + added;
  // A sliding cache that has room for the window serves any length.
  if (node.flag("sliding_window_cache"))
    most = most + min(floor_div(held, window_of_cache(node)), 1) * length;
  const Value given = add(reshape(cast(node.input(5), DType::i64), {queries->shape[0]}), 1);
  const auto [totals, is_valid] =
      checked_between(node.flow(), given, 0, min(length, most), "sequence length");
  // A prompt may be padded at its end, and has no past.
  const Value earlier = maximum(sub(totals, size_value(graph, tokens)), 0);
  const Value places = add(unsqueeze(earlier, 1), count_up(graph, tokens));
  return {length, appends, totals, is_valid, earlier, places};
}

Cache cache_after(const OnnxNode& node, const CacheStep& step, Value keys, Value values) {
  return node.flag("sliding_window_cache") ? sliding_cache(node, step, keys, values)
                                           : whole_cache(node, step, keys, values);
}

}  // namespace quench::importer
