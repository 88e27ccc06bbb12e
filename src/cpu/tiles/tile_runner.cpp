#include "cpu/tiles/tile_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

namespace quench::cpu {
namespace {

using Kind = TileOp::Kind;

/// Set among the moved axes when no value can be trusted.
constexpr Axes everything = axis_bit(max_axes);

int outermost(Axes axes) { return std::countr_zero(axes); }
int innermost(Axes axes) { return static_cast<int>(std::bit_width(axes)) - 1; }

/// Offsets are wild where a guard fails, and may overflow.
int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

bool is_evenly_spaced(const int64_t* values, int64_t count) {
  const auto step = [values](int64_t i) {
    return static_cast<uint64_t>(values[i]) - values[i - 1];
  };
  for (int64_t i = 2; i < count; ++i) {
    if (step(i) != step(1)) return false;
  }
  return true;
}

}  // namespace

int64_t even_extent(int64_t size, int64_t limit, int64_t multiple) {
  if (size <= limit) return std::max<int64_t>(size, 1);
  if (limit < multiple) multiple = 1;
  const int64_t pieces = divide_up(size, limit / multiple * multiple);
  return round_up(divide_up(size, pieces), multiple);
}

BoundProgram::BoundProgram(const TileProgram& program, std::span<const int64_t> symbols,
                           std::span<std::byte* const> buffers)
    : program(program), buffers(buffers), parameters(evaluate(program.parameters, symbols)) {}

TileRunner::TileRunner(const BoundProgram& bound, Scratch& scratch)
    : program_(bound.program),
      bound_(bound),
      memory_(scratch.take<std::byte>(static_cast<int64_t>(program_.bytes))),
      values_(scratch.take<const std::byte*>(std::ssize(program_.ops))),
      run_starts_(scratch.take<int64_t>(tile_lanes)),
      moved_(everything) {
  for (size_t i = 0; i < program_.ops.size(); ++i) {
    const TileOp& op = program_.ops[i];
    values_[i] = op.kind == Kind::parameter
                     ? reinterpret_cast<const std::byte*>(&bound.parameters[op.index])
                     : memory_ + op.offset;
  }
  for (Spare& spare : spares_) spare.data = scratch.take<std::byte>(lane_bytes(tile_lanes, 8));
  std::fill_n(start_.begin(), program_.shape.size(), 0);
  std::fill_n(extent_.begin(), program_.shape.size(), 1);
}

void TileRunner::move(int axis, int64_t start, int64_t extent) {
  if (start == start_[axis] && extent == extent_[axis]) return;
  if (extent != extent_[axis]) {
    for (Spare& spare : spares_) spare.op = -1;
  }
  start_[axis] = start;
  extent_[axis] = extent;
  moved_ |= axis_bit(axis);
  wide_ = extent == 1 ? wide_ & ~axis_bit(axis) : wide_ | axis_bit(axis);
}

void TileRunner::begin(const Pass& pass) {
  moved_ = everything;
  for (const int i : pass.accumulators) {
    const TileOp& op = program_.ops[i];
    const std::array axes = {BroadcastAxis{count(op.axes), true}};
    broadcast(op.width, axes, data(op.operands[1]), memory_ + op.offset);
  }
}

void TileRunner::run(const Pass& pass) {
  for (Spare& spare : spares_) {
    if (spare.op >= 0 && ((program_.ops[spare.op].triggers | everything) & moved_) != 0)
      spare.op = -1;
  }
  for (const int i : pass.ops) {
    const TileOp& op = program_.ops[i];
    if (((op.triggers | everything) & moved_) == 0) continue;
    switch (op.kind) {
      case Kind::coordinate: {
        auto* coordinates = reinterpret_cast<int64_t*>(memory_ + op.offset);
        std::iota(coordinates, coordinates + extent_[op.index], start_[op.index]);
        break;
      }
      case Kind::map:
        values_[i] = map(op);
        break;
      case Kind::load:
        values_[i] = load(op);
        break;
      case Kind::store:
        store(op);
        break;
      case Kind::fold:
        fold(op);
        break;
      case Kind::accumulate:
        accumulate(op, pass.accumulators.empty());
        break;
      case Kind::parameter:
        break;
    }
  }
  moved_ = 0;
}

void TileRunner::sweep(std::span<const WindowAxis> box, void* window) {
  box_ = box;
  window_ = static_cast<std::byte*>(window);
  PerAxis extents;
  int64_t room = tile_lanes;
  for (int axis = static_cast<int>(box.size()) - 1; axis >= 0; --axis) {
    extents[axis] = even_extent(box[axis].extent, room, room == tile_lanes ? widest_vector : 4);
    room /= extents[axis];
  }
  sweep_from(box, extents, 0);
}

void TileRunner::sweep_from(std::span<const WindowAxis> box, const PerAxis& extents, int axis) {
  if (axis == std::ssize(box)) {
    // Even the same box comes with other memory.
    if (moved_ == 0) moved_ = everything;
    return run(program_.whole);
  }
  const int64_t end = box[axis].start + box[axis].extent;
  for (int64_t start = box[axis].start; start < end; start += extents[axis]) {
    move(axis, start, std::min(extents[axis], end - start));
    sweep_from(box, extents, axis + 1);
  }
}

int64_t TileRunner::count(Axes axes) const {
  int64_t lanes = 1;
  for (Axes rest = axes & wide_; rest != 0; rest &= rest - 1) lanes *= extent_[outermost(rest)];
  return lanes;
}

int64_t TileRunner::scalar(int op) const {
  return op < 0 ? 0 : *reinterpret_cast<const int64_t*>(data(op));
}

Axes TileRunner::wide_axes(int op) const { return op < 0 ? 0 : program_.ops[op].axes & wide_; }

/// The op's value as a dense array over `axes`, in a spare array if it lacks some of them.
const std::byte* TileRunner::spread(int op, Axes axes, int spare) {
  const Axes own = wide_axes(op);
  const bool can_be_overrun = program_.ops[op].kind != Kind::parameter;
  if (own == (axes & wide_) && can_be_overrun) return data(op);
  Spare& copy = spares_[spare];
  if (copy.op == op && copy.axes == axes) return copy.data;
  copy = {copy.data, op, axes};

  std::array<BroadcastAxis, max_axes + 1> merged;
  merged[0] = {1, true};
  size_t last = 0;
  for (Axes rest = axes & wide_; rest != 0; rest &= rest - 1) {
    const int axis = outermost(rest);
    const bool repeats = (own & axis_bit(axis)) == 0;
    if (merged[last].repeats != repeats && merged[last].extent > 1) merged[++last].extent = 1;
    merged[last] = {merged[last].extent * extent_[axis], repeats};
  }
  broadcast(program_.ops[op].width, {merged.data(), last + 1}, data(op), copy.data);
  return copy.data;
}

Lanes TileRunner::lanes(int op, Axes axes, int spare) {
  return wide_axes(op) == 0 ? Lanes{data(op), true} : Lanes{spread(op, axes, spare), false};
}

std::byte* TileRunner::map(const TileOp& op) {
  MapCall call{{}, memory_ + op.offset, count(op.axes), op.scalar, op.from, op.to};
  // Only whole vectors may go straight to a buffer, as the next element is another tile's.
  if (Runs runs; op.outlet >= 0 && call.count % widest_vector == 0) {
    const Addressing& place = program_.places[op.outlet];
    locate(place, op.axes, false, runs);
    if (std::byte* array = as_array(place, runs)) call.out = array;
  }
  for (int i = 0; i < 3 && op.operands[i] >= 0; ++i) call.in[i] = lanes(op.operands[i], op.axes, i);
  op.map(call);
  return static_cast<std::byte*>(call.out);
}

void TileRunner::fold(const TileOp& op) {
  const std::byte* in = spread(op.operands[0], program_.all_axes(), 0);
  Axes remaining = wide_;
  Axes columns = wide_ & program_.columns;
  if (columns == 0) std::memcpy(memory_ + op.offset, in, count(remaining) * op.width);
  // Outer axes go first, since across them whole vectors are combined.
  for (int spare = 1; columns != 0; spare ^= 1) {
    const Axes outer = remaining & (axis_bit(outermost(columns)) - 1);
    const Axes later_rows = remaining & ~outer & ~columns;
    const Axes folded = later_rows == 0 ? columns : columns & (axis_bit(outermost(later_rows)) - 1);
    columns &= ~folded;
    remaining &= ~folded;
    std::byte* out = columns == 0 ? memory_ + op.offset : spares_[spare].overwrite();
    op.fold({in, out, count(outer), count(folded), count(remaining & ~outer)});
    in = out;
  }
}

void TileRunner::accumulate(const TileOp& op, bool is_whole_row) {
  std::byte* total = memory_ + op.offset;
  if (is_whole_row) {
    std::memcpy(total, data(op.operands[0]), count(op.axes) * op.width);
  } else {
    op.map({{Lanes{total}, Lanes{data(op.operands[0])}}, total, count(op.axes)});
  }
}

/// Of each lane in the tile: base + the sum of strides times positions + the tables' entries.
struct TileRunner::Address {
  int64_t base = 0;
  PerAxis strides;
  std::array<int, 2> tables = {-1, -1};
};

TileRunner::Address TileRunner::address_of(const Addressing& place, Axes axes) const {
  Address address;
  address.base = scalar(place.base);
  for (Axes rest = axes; rest != 0; rest &= rest - 1) {
    const int axis = outermost(rest);
    const bool in_window = place.buffer == window_buffer;
    address.strides[axis] = in_window ? box_[axis].stride : scalar(place.strides[axis]);
    address.base += address.strides[axis] * (start_[axis] - (in_window ? box_[axis].start : 0));
  }
  // A quotient or a remainder is often linear within one tile.
  int tables = 0;
  for (const int table : {place.outer_offsets, place.inner_offsets}) {
    if (table < 0) continue;
    const Axes along = wide_axes(table);
    const auto* entries = reinterpret_cast<const int64_t*>(data(table));
    if (along == 0 || (std::has_single_bit(along) && is_evenly_spaced(entries, count(along)))) {
      address.base = wrapping_add(address.base, entries[0]);
      if (along != 0) address.strides[outermost(along)] += wrapping_add(entries[1], -entries[0]);
    } else {
      address.tables[tables++] = table;
    }
  }
  return address;
}

/// Finds the longest runs that the place has in this tile, with no element twice in a run if
/// `distinct`. Returns false if the guard fails throughout.
bool TileRunner::locate(const Addressing& place, Axes axes, bool distinct, Runs& runs) {
  int mask = place.mask;
  if (mask >= 0) {
    const int64_t flags = count(wide_axes(mask));
    if (std::memchr(data(mask), 1, flags) == nullptr) return false;
    if (std::memchr(data(mask), 0, flags) == nullptr) mask = -1;
  }
  const Address address = address_of(place, axes);

  Axes outer = axes & wide_;
  Axes breaks = wide_axes(address.tables[0]) | wide_axes(address.tables[1]);
  runs.mask_per_lane = mask >= 0 && innermost(wide_axes(mask)) == innermost(outer);
  if (!runs.mask_per_lane) breaks |= wide_axes(mask);
  while (outer != 0) {
    const int axis = innermost(outer);
    const int64_t stride = address.strides[axis];
    if ((breaks & axis_bit(axis)) != 0 || (distinct && stride == 0)) break;
    if (runs.length == 1) runs.stride = stride;
    if (stride != runs.stride * runs.length) break;
    runs.length *= extent_[axis];
    outer &= ~axis_bit(axis);
  }

  int64_t* const starts = run_starts_;
  int64_t total = 1;
  starts[0] = address.base;
  for (Axes rest = outer; rest != 0; rest &= ~axis_bit(innermost(rest))) {
    const int64_t stride = address.strides[innermost(rest)];
    const int64_t end = total * extent_[innermost(rest)];
    for (int64_t i = total; i < end; ++i) starts[i] = wrapping_add(starts[i - total], stride);
    total = end;
  }
  for (const int table : address.tables) {
    if (table < 0) continue;
    const auto* entries = reinterpret_cast<const int64_t*>(spread(table, outer, 0));
    for (int64_t i = 0; i < total; ++i) starts[i] = wrapping_add(starts[i], entries[i]);
  }
  runs.starts = starts;
  runs.count = total;
  if (mask >= 0) {
    runs.mask =
        reinterpret_cast<const uint8_t*>(spread(mask, runs.mask_per_lane ? axes : outer, 0));
  }
  return true;
}

std::byte* TileRunner::memory_of(const Addressing& place) const {
  return place.buffer == window_buffer ? window_ : bound_.buffers[place.buffer];
}

/// The runs' memory, if kernels can use it as it is: dense, aligned, and safe to read past.
std::byte* TileRunner::as_array(const Addressing& place, const Runs& runs) const {
  if (runs.count != 1 || runs.stride != 1 || runs.mask != nullptr) return nullptr;
  std::byte* const first = memory_of(place) + runs.starts[0] * place.width;
  const bool has_margin = place.buffer == window_buffer ||
                          runs.starts[0] + runs.length + widest_vector <= scalar(place.size);
  return has_margin && (reinterpret_cast<uintptr_t>(first) & (place.width - 1)) == 0 ? first
                                                                                     : nullptr;
}

const std::byte* TileRunner::load(const TileOp& op) {
  const Addressing& place = program_.places[op.index];
  std::byte* const own = memory_ + op.offset;
  Runs runs;
  if (!locate(place, op.axes, false, runs)) {
    std::memset(own, 0, count(op.axes) * op.width);
    return own;
  }
  if (const std::byte* array = as_array(place, runs)) return array;
  read_runs(place.width, runs, memory_of(place), own);
  return own;
}

void TileRunner::store(const TileOp& op) {
  const Addressing& place = program_.places[op.index];
  Runs runs;
  if (!locate(place, op.axes, op.map != nullptr, runs)) return;
  const std::byte* values = spread(op.operands[0], op.axes, 1);
  if (op.map != nullptr) return merge(op, runs, values);
  if (values != as_array(place, runs)) write_runs(place.width, runs, memory_of(place), values);
}

/// Run by run, because two runs may meet in one element.
void TileRunner::merge(const TileOp& op, const Runs& runs, const std::byte* values) {
  const Addressing& place = program_.places[op.index];
  const int64_t run_bytes = runs.length * program_.ops[op.operands[0]].width;
  std::byte* const stored = spares_[2].overwrite();
  std::byte* const merged = place.unpack != nullptr ? spares_[3].overwrite() : stored;
  Runs run = runs;
  for (run.count = 1; run.starts != runs.starts + runs.count; ++run.starts, values += run_bytes) {
    read_runs(place.width, run, memory_of(place), stored);
    if (place.unpack != nullptr) place.unpack({{Lanes{stored}}, merged, run.length});
    op.map({{Lanes{merged}, Lanes{values}}, merged, run.length, op.scalar, op.from, op.to});
    if (place.pack != nullptr) place.pack({{Lanes{merged}}, stored, run.length});
    write_runs(place.width, run, memory_of(place), stored);
    if (run.mask != nullptr) run.mask += run.mask_per_lane ? run.length : 1;
  }
}

}  // namespace quench::cpu
