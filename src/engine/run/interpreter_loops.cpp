// The interpreter's loops. The device takes a steady loop a leg at a time. The host takes the
// others, and whatever trips the device cannot. A *pile* is a stack, or state that is appended to.

#include <algorithm>

#include "base/error.h"
#include "base/work.h"
#include "engine/run/interpreter.h"
#include "engine/settings/names.h"
#include "ir/symbols.h"

namespace quench {
namespace {

/// Between legs the host may interrupt a loop that would never end.
constexpr int64_t longest_leg = 1024;
/// Starting and ending a leg costs a GPU about as much as it saves on this many trips.
constexpr int64_t fewest_trips_for_device = 6;
/// The room that piles get at first, when the number of their layers is not known.
constexpr size_t first_pile_bytes = size_t{16} << 20U;

bool is_counted(const host::Loop& loop) { return loop.goes_on == 1 && !loop.enters; }

bool depends_on_data(const host::Loop& loop) { return loop.enters || loop.steady->goes_on; }

bool has_piles(const host::Loop& loop) { return !loop.stacks.empty() || !loop.append.to.empty(); }

bool is_aligned(size_t kept_bytes, size_t layer_bytes) {
  return kept_bytes % 16 == 0 && layer_bytes % 16 == 0;
}

size_t position_among(const std::vector<int>& slots, int slot) {
  return std::ranges::find(slots, slot) - slots.begin();
}

}  // namespace

void Interpreter::take(const host::Loop& step) {
  const int64_t limit = step.limit.evaluate(symbols_);
  Trips::Progress progress = {0, 1};
  if (step.steady && run_.times == nullptr &&
      (limit >= fewest_trips_for_device || !is_counted(step))) {
    while (progress.goes_on != 0 && progress.next < limit && take_leg(step, limit, progress)) {
      allow_interruption();
    }
  }
  int64_t trips = progress.next;
  bool goes_on = progress.goes_on != 0 && trips < limit;
  if (goes_on && trips == 0 && step.enters) goes_on = read_integer(fetch(*step.enters), {}) != 0;
  for (; goes_on && trips < limit; ++trips) {
    allow_interruption();
    symbols_[step.counter] = trips;
    take(step.body);
    for (size_t i = 0; i < step.stacks.size(); ++i) {
      add_layer(step, step.stacks[i], step.layers[i], trips);
    }
    // Before the state moves on, and its sizes with it.
    goes_on = step.goes_on.evaluate(symbols_) != 0;
    take(step.carry);
    append(step.append);
  }
  symbols_[step.count] = trips;
  for (const int stack : step.stacks) {
    if (trips == 0) slots_[stack].dims.assign(host_program_.slots[stack].shape.size(), 0);
    set_open_sizes(stack);
  }
}

// On the host

void Interpreter::append(const host::Move& step) {
  for (size_t i = 0; i < step.from.size(); ++i) {
    const Slot& added = slots_[step.from[i]];
    queue().copy(room_for_layers(step.to[i], step.from[i], bytes_in(step.to[i]), 1),
                 added.buffer.data(), bytes_in(step.from[i]));
    slots_[step.to[i]].dims[0] += added.dims[0];
    set_open_sizes(step.to[i]);
  }
}

void Interpreter::add_layer(const host::Loop& loop, int stack, int layer, int64_t trip) {
  Dims& dims = slots_[stack].dims;
  const Dims& each = slots_[layer].dims;
  if (trip > 0 && !std::ranges::equal(std::span(dims).subspan(1), each)) {
    fail("{}the results of all trips are stacked, but they have the shapes {} and {}",
         place_of(loop.origin), shape_text(Dims(dims.begin() + 1, dims.end())), shape_text(each));
  }
  set_layers(stack, layer, trip + 1);
  const size_t bytes = bytes_in(layer);
  const int64_t left = is_counted(loop) ? loop.limit.evaluate(symbols_) - trip : 1;
  queue().copy(room_for_layers(stack, layer, trip * bytes, left), slots_[layer].buffer.data(),
               bytes);
}

void Interpreter::set_layers(int stack, int layer, int64_t count) {
  Dims& dims = slots_[stack].dims;
  dims.assign(1, count);
  dims.insert(dims.end(), slots_[layer].dims.begin(), slots_[layer].dims.end());
}

std::byte* Interpreter::room_for_layers(int whole, int layer, size_t kept_bytes, int64_t count) {
  const size_t more = size_in_bytes(DType::u8, {count, static_cast<int64_t>(bytes_in(layer))});
  return slots_[whole].buffer.reserve(queue(), kept_bytes + more, kept_bytes) + kept_bytes;
}

// On the device

template <typename Visit>
void Interpreter::for_each_pile(const host::Loop& loop, int64_t trips, const Visit& visit) {
  for (size_t i = 0; i < loop.stacks.size(); ++i) {
    visit(loop.stacks[i], loop.layers[i], trips * bytes_in(loop.layers[i]));
  }
  for (size_t i = 0; i < loop.append.to.size(); ++i) {
    visit(loop.append.to[i], loop.append.from[i], bytes_in(loop.append.to[i]));
  }
}

bool Interpreter::take_leg(const host::Loop& loop, int64_t limit, Trips::Progress& progress) {
  const int part = loop.steady->part;
  std::unique_ptr<LoopExecutor>& executor = loop_executors_[part];
  if (!executor) executor = variant_.parts[part].program->create_loop_executor();
  const int64_t first = progress.next;
  symbols_[loop.counter] = first;
  if (!executor || !passes_checks(loop)) return false;

  part_outputs_.clear();
  find_operands(part);
  const Trips::Progress planned = plan_leg(loop, first, limit);
  const bool is_last = planned.goes_on == 0 || planned.next == limit;
  const bool is_awaited = depends_on_data(loop) && (!is_last || has_piles(loop));
  if (is_awaited) refuse_to_wait_in_capture();
  look_ahead(loop, first, first);
  describe_trips(loop, first, planned.next, is_counted(loop) ? limit : planned.next);
  if (!executor->run({symbols_, part_inputs_, part_outputs_, run_.stream, run_.lent_arena},
                     trips_)) {
    return false;
  }

  // Unless it is awaited, the plan holds, or nothing depends on how many trips were made.
  progress = planned;
  if (is_awaited) {
    read_back(&progress, trips_.progress, sizeof progress);
    progress.goes_on &= planned.goes_on;
  } else if (!is_last && !run_.capturing) {
    device_.synchronize(run_.stream);
  }
  pile_up(loop, first, progress.next);
  return true;
}

void Interpreter::look_ahead(const host::Loop& loop, int64_t first, int64_t trip) {
  symbols_[loop.counter] = trip;
  for (size_t i = 0; i < loop.append.to.size(); ++i) {
    const int whole = loop.append.to[i];
    for (const OpenAxis& length : host_program_.slots[whole].open_axes) {
      symbols_[length.symbol] =
          slots_[whole].dims[0] + (trip - first) * slots_[loop.append.from[i]].dims[0];
    }
  }
}

bool Interpreter::passes_checks(const host::Loop& loop) const {
  const auto holds = [&](const Requirement& checked) { return checked.holds(symbols_); };
  return std::ranges::all_of(variant_.parts[loop.steady->part].requirements, holds) &&
         std::ranges::all_of(loop.body, [&](const host::Statement& step) {
           const auto* check = std::get_if<host::Check>(&step.what);
           return check == nullptr || holds(check->requirement);
         });
}

bool Interpreter::host_watches_trips(const host::Loop& loop) const {
  const auto counts = [&](const Expr& expr) { return ir::newest_symbol(expr) >= loop.counter; };
  return (!loop.steady->goes_on && counts(loop.goes_on)) ||
         std::ranges::any_of(variant_.parts[loop.steady->part].requirements, counts,
                             &Requirement::expr) ||
         std::ranges::any_of(loop.body, [&](const host::Statement& step) {
           const auto* check = std::get_if<host::Check>(&step.what);
           return check != nullptr && counts(check->requirement.expr);
         });
}

Trips::Progress Interpreter::plan_leg(const host::Loop& loop, int64_t first, int64_t limit) {
  const bool is_watched = host_watches_trips(loop);
  int64_t length = longest_leg;
  if (run_.capturing && depends_on_data(loop) && !is_watched) {
    length = limit;  // A replay has no host to start another leg.
  } else if (!is_counted(loop)) {
    size_t bytes = 1;
    for_each_pile(loop, first, [&](int, int layer, size_t) { bytes += bytes_in(layer); });
    const auto affordable = static_cast<int64_t>(first_pile_bytes / bytes);
    length = std::clamp<int64_t>(std::max(first, affordable), 1, length);
  }
  const int64_t end = std::min(limit, first + length);
  for (int64_t trip = first; trip < (is_watched ? end : first + 1); ++trip) {
    look_ahead(loop, first, trip);
    if (!passes_checks(loop)) return {trip, 1};
    if (!loop.steady->goes_on && loop.goes_on.evaluate(symbols_) == 0) return {trip + 1, 0};
  }
  return {end, 1};
}

void Interpreter::describe_trips(const host::Loop& loop, int64_t first, int64_t end, int64_t room) {
  const host::Part& body = host_program_.parts[loop.steady->part];
  const auto condition_in = [&](std::optional<int> slot) {
    return slot ? reinterpret_cast<const int64_t*>(slots_[*slot].buffer.data()) : nullptr;
  };
  trips_.counter = loop.counter;
  trips_.counter_range = host_program_.symbols[loop.counter].range();
  trips_.end = end;
  trips_.enters = first == 0 ? condition_in(loop.enters) : nullptr;
  trips_.goes_on = condition_in(loop.steady->goes_on);
  trips_.progress =
      reinterpret_cast<Trips::Progress*>(progress_.reserve(queue(), sizeof(Trips::Progress)));

  trips_.carries.clear();
  for (size_t i = 0; i < loop.carry.to.size(); ++i) {
    const int state = loop.carry.to[i];
    const size_t input = position_among(body.inputs, state);
    const size_t output = position_among(body.outputs, loop.carry.from[i]);
    if (input < body.inputs.size()) {
      trips_.carries.push_back({input, output, bytes_in(state)});
    } else {
      part_outputs_[output] = slots_[state].buffer.data();  // No trip reads what it overwrites.
    }
  }

  // Layers that would be misaligned in their pile are written further apart, and moved there.
  trips_.layers.clear();
  for_each_pile(loop, first, [&](int whole, int layer, size_t kept) {
    const size_t output = position_among(body.outputs, layer);
    const size_t pitch = (bytes_in(layer) + 15) / 16 * 16;
    std::byte* const place = room_for_layers(whole, layer, kept, room - first);
    part_outputs_[output] = is_aligned(kept, bytes_in(layer))
                                ? place
                                : slots_[layer].buffer.reserve(queue(), pitch * (end - first));
    trips_.layers.push_back({output, pitch});
  });
  trips_.counts.clear();
  for (size_t i = 0; i < loop.append.to.size(); ++i) {
    for (const auto& [axis, symbol] : host_program_.slots[loop.append.to[i]].open_axes) {
      trips_.counts.push_back(
          {symbol, slots_[loop.append.from[i]].dims[0], host_program_.symbols[symbol].range()});
    }
  }
}

void Interpreter::pile_up(const host::Loop& loop, int64_t first, int64_t end) {
  auto written = trips_.layers.begin();
  for_each_pile(loop, first, [&](int whole, int layer, size_t kept) {
    const size_t pitch = (written++)->pitch;
    const size_t bytes = bytes_in(layer);
    if (is_aligned(kept, bytes) || bytes == 0 || end == first) return;
    device_.copy_rows(slots_[whole].buffer.data() + kept, bytes, slots_[layer].buffer.data(), pitch,
                      bytes, end - first, run_.stream);
  });
  for (size_t i = 0; i < loop.stacks.size(); ++i) set_layers(loop.stacks[i], loop.layers[i], end);
  for (size_t i = 0; i < loop.append.to.size(); ++i) {
    slots_[loop.append.to[i]].dims[0] += (end - first) * slots_[loop.append.from[i]].dims[0];
    set_open_sizes(loop.append.to[i]);
  }
}

}  // namespace quench
