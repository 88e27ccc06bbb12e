#include "cpu/tiles/tile_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <numeric>

namespace quench::cpu {
namespace {

using Kind = TileOp::Kind;

/// Set among the moved axes when no value can be trusted.
constexpr Axes everything = axis_bit(max_axes);

/// Of a tile as a matrix: a row is at least a vector long, unless it is the only one.
constexpr int64_t most_rows = tile_lanes / widest_vector;

alignas(64) constexpr std::array<std::byte, tile_lanes * sizeof(float)> zeros = {};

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
      scratch_(scratch),
      row_operands_(scratch.take<RowOperand>(std::ssize(program_.ops))),
      row_memory_(scratch.take<RowMemory>(std::ssize(program_.ops))),
      moved_(everything) {
  std::uninitialized_default_construct_n(row_memory_, program_.ops.size());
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
    matrix_.rows = 0;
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
    row_memory_[i].is_current = false;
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
    row_memory_[i].is_current = false;
    switch (op.kind) {
      case Kind::coordinate: {
        auto* coordinates = reinterpret_cast<int64_t*>(memory_ + op.offset);
        std::iota(coordinates, coordinates + extent_[op.index], start_[op.index]);
        break;
      }
      case Kind::map:
        values_[i] = map(op);
        break;
      case Kind::chain:
        run_chain_into(op, memory_ + op.offset);
        break;
      case Kind::load:
        load(i);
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
  broadcast_to(op, axes, copy.data);
  return copy.data;
}

void TileRunner::broadcast_to(int op, Axes axes, std::byte* to) const {
  const Axes own = wide_axes(op);
  std::array<BroadcastAxis, max_axes + 1> merged;
  merged[0] = {1, true};
  size_t last = 0;
  for (Axes rest = axes & wide_; rest != 0; rest &= rest - 1) {
    const int axis = outermost(rest);
    const bool repeats = (own & axis_bit(axis)) == 0;
    if (merged[last].repeats != repeats && merged[last].extent > 1) merged[++last].extent = 1;
    merged[last] = {merged[last].extent * extent_[axis], repeats};
  }
  broadcast(program_.ops[op].width, {merged.data(), last + 1}, data(op), to);
}

Lanes TileRunner::lanes(int op, Axes axes, int spare) {
  return wide_axes(op) == 0 ? Lanes{data(op), true} : Lanes{spread(op, axes, spare), false};
}

std::byte* TileRunner::map(const TileOp& op) {
  MapCall call{{}, memory_ + op.offset, count(op.axes), op.scalar, op.from, op.to};
  // Only whole vectors may go straight to a buffer, as the next element is another tile's.
  if (Runs runs; op.outlet >= 0 && call.count % widest_vector == 0) {
    const Addressing& place = program_.places[op.outlet];
    locate(place, op.axes, Use::write, runs);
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

/// Writes the address of each index of these axes, and returns how many there are.
int64_t TileRunner::list_offsets(const Address& address, Axes axes, int64_t* offsets) {
  int64_t total = 1;
  offsets[0] = address.base;
  for (Axes rest = axes; rest != 0; rest &= ~axis_bit(innermost(rest))) {
    const int64_t stride = address.strides[innermost(rest)];
    const int64_t end = total * extent_[innermost(rest)];
    for (int64_t i = 0; i < total; ++i) {
      int64_t offset = offsets[i];
      for (int64_t at = total + i; at < end; at += total) {
        offsets[at] = offset = wrapping_add(offset, stride);
      }
    }
    total = end;
  }
  for (const int table : address.tables) {
    if ((wide_axes(table) & axes) == 0) continue;
    const auto* entries = reinterpret_cast<const int64_t*>(spread(table, axes, 0));
    for (int64_t i = 0; i < total; ++i) offsets[i] = wrapping_add(offsets[i], entries[i]);
  }
  return total;
}

/// Finds the longest runs that the place has in this tile. For a merge, none has an element twice.
/// Returns false if the guard fails throughout.
bool TileRunner::locate(const Addressing& place, Axes axes, Use use, Runs& runs) {
  int mask = place.mask;
  if (mask >= 0) {
    const int64_t flags = count(wide_axes(mask));
    if (std::memchr(data(mask), 1, flags) == nullptr) return false;
    if (std::memchr(data(mask), 0, flags) == nullptr) mask = -1;
  }
  Address address = address_of(place, axes);

  Axes outer = axes & wide_;
  Axes breaks = wide_axes(address.tables[0]) | wide_axes(address.tables[1]);
  runs.mask_per_lane = mask >= 0 && innermost(wide_axes(mask)) == innermost(outer);
  if (!runs.mask_per_lane) breaks |= wide_axes(mask);
  while (outer != 0) {
    const int axis = innermost(outer);
    const int64_t stride = address.strides[axis];
    if ((breaks & axis_bit(axis)) != 0 || (use == Use::merge && stride == 0)) break;
    if (runs.length == 1) runs.stride = stride;
    if (stride != runs.stride * runs.length) break;
    runs.length *= extent_[axis];
    outer &= ~axis_bit(axis);
  }

  // Failing that, runs may share one list of offsets, as the lines of a resized image do.
  const int table = address.tables[address.tables[1] >= 0 ? 1 : 0];
  const Axes listed = wide_axes(table);
  const Axes others = wide_axes(mask) | (address.tables[1] >= 0 ? wide_axes(address.tables[0]) : 0);
  const Axes inner = listed == 0 ? 0 : outer & ~(axis_bit(outermost(listed)) - 1);
  if (use == Use::read && runs.length == 1 && inner != 0 && inner != outer &&
      (others & inner) == 0) {
    outer &= ~inner;
    runs.length = count(inner);
    runs.stride = 0;
    bool is_whole_list = listed == inner;
    for (Axes rest = inner; rest != 0; rest &= rest - 1) {
      is_whole_list &= address.strides[outermost(rest)] == 0;
    }
    if (is_whole_list) {
      runs.offsets = reinterpret_cast<const int64_t*>(data(table));
    } else {
      // The two lists are no longer together than their product.
      int64_t* const offsets = run_starts_ + count(outer);
      list_offsets(address, inner, offsets);
      runs.offsets = offsets;
      address.base = 0;
    }
  }
  runs.starts = run_starts_;
  runs.count = list_offsets(address, outer, run_starts_);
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

/// Asks for all the lines at once. The processor foresees neither short runs nor stores.
template <void (*fetch)(const void*)>
void TileRunner::prefetch(const Addressing& place, const Runs& runs) const {
  constexpr int64_t line = 64;
  const int64_t bytes = runs.length * place.width;
  if (place.buffer == window_buffer || runs.stride != 1 || runs.mask_per_lane || bytes < line)
    return;
  for (int64_t run = 0; run < runs.count; ++run) {
    if (runs.mask != nullptr && runs.mask[run] == 0) continue;
    const std::byte* const start = memory_of(place) + runs.starts[run] * place.width;
    for (int64_t i = 0; i < bytes; i += line) fetch(start + i);
  }
}

void TileRunner::load(int index) {
  const TileOp& op = program_.ops[index];
  const Addressing& place = program_.places[op.index];
  std::byte* const own = memory_ + op.offset;
  values_[index] = own;
  Runs runs;
  const bool exists = locate(place, op.axes, Use::read, runs);
  if (exists && runs.count > 1) prefetch<prefetch_to_read>(place, runs);
  if (op.is_read_in_place) {
    const std::byte** const starts = row_starts(index);
    starts[0] = zeros.data();
    if (!exists || rows_in_place(place, runs, zeros.data(), starts)) {
      row_operands_[index] = {starts, exists ? -1 : 0};
      row_memory_[index].is_current = true;
      return;
    }
  }
  if (!exists) {
    std::memset(own, 0, count(op.axes) * op.width);
  } else if (const std::byte* array = as_array(place, runs)) {
    values_[index] = array;
  } else {
    read_runs(place.width, runs, memory_of(place), own);
  }
}

void TileRunner::store(const TileOp& op) {
  const Addressing& place = program_.places[op.index];
  Runs runs;
  if (!locate(place, op.axes, op.map != nullptr ? Use::merge : Use::write, runs)) return;
  prefetch<prefetch_to_write>(place, runs);
  if (!op.links.empty()) {
    std::byte* const spare = spares_[1].overwrite();
    std::array<std::byte*, most_rows> out;
    if (rows_in_place(place, runs, spare, out.data())) return run_chain(op, out.data());
    run_chain_into(op, spare);
    return write_runs(place.width, runs, memory_of(place), spare);
  }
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

// Chains

const TileRunner::Matrix& TileRunner::matrix() {
  if (matrix_.rows != 0) return matrix_;
  matrix_ = {.row_axes = wide_, .columns = 1};
  for (int64_t enough = widest_vector; matrix_.row_axes != 0 && matrix_.columns < enough;) {
    if (matrix_.column_axes != 0) enough = 4 * widest_vector;
    const int axis = innermost(matrix_.row_axes);
    matrix_.row_axes &= ~axis_bit(axis);
    matrix_.column_axes |= axis_bit(axis);
    matrix_.columns *= extent_[axis];
  }
  matrix_.rows = count(matrix_.row_axes);
  for (size_t op = 0; op < program_.ops.size(); ++op) row_memory_[op].is_current = false;
  return matrix_;
}

const std::byte** TileRunner::row_starts(int op) {
  matrix();  // A new one would forget this op again.
  const std::byte**& starts = row_memory_[op].starts;
  if (starts == nullptr) starts = scratch_.take<const std::byte*>(most_rows);
  return starts;
}

/// Makes a RowOperand of the op's array.
void TileRunner::find_rows(int op) {
  RowMemory& memory = row_memory_[op];
  const std::byte** const starts = row_starts(op);
  const int64_t width = program_.ops[op].width;
  const Axes own = wide_axes(op);
  const Axes own_columns = own & matrix_.column_axes;
  const bool is_uniform = own_columns == 0 && matrix_.column_axes != 0;
  starts[0] = data(op);
  if (!is_uniform && own_columns != matrix_.column_axes) {
    if (memory.spread == nullptr) memory.spread = scratch_.take<std::byte>(tile_lanes * width);
    broadcast_to(op, own | matrix_.column_axes, memory.spread);
    starts[0] = memory.spread;
  }

  const bool rows_differ = (own & matrix_.row_axes) != 0;
  int64_t pitch = (is_uniform ? 1 : matrix_.columns) * width;
  int64_t total = 1;
  for (Axes rest = rows_differ ? matrix_.row_axes : 0; rest != 0;) {
    const int axis = innermost(rest);
    const bool varies = (own & axis_bit(axis)) != 0;
    const int64_t end = total * extent_[axis];
    const int64_t step = varies ? pitch : 0;
    for (int64_t i = 0; i < total; ++i) {
      const std::byte* start = starts[i];
      for (int64_t row = total + i; row < end; row += total) starts[row] = start += step;
    }
    if (varies) pitch *= extent_[axis];
    total = end;
    rest &= ~axis_bit(axis);
  }
  row_operands_[op] = {starts, rows_differ ? -1 : 0, is_uniform};
  memory.is_current = true;
}

/// Finds the start of each row, if the runs are whole rows. Where the guard fails it is `absent`.
template <typename Byte>
bool TileRunner::rows_in_place(const Addressing& place, const Runs& runs, Byte* absent,
                               Byte** starts) {
  const int64_t columns = matrix().columns;
  std::byte* const memory = memory_of(place);
  if (runs.stride != 1 || runs.length < columns || runs.mask_per_lane ||
      (reinterpret_cast<uintptr_t>(memory) & (place.width - 1)) != 0) {
    return false;
  }
  for (int64_t run = 0; run < runs.count; ++run) {
    const bool exists = runs.mask == nullptr || runs.mask[run] != 0;
    for (int64_t lane = 0; lane < runs.length; lane += columns) {
      *starts++ = exists ? memory + (runs.starts[run] + lane) * place.width : absent;
    }
  }
  return true;
}

void TileRunner::run_chain(const TileOp& op, std::byte* const* out) {
  for (const Link& link : op.links) {
    for (const int operand : {link.operand, link.condition}) {
      if (operand >= 0 && !row_memory_[operand].is_current) find_rows(operand);
    }
  }
  simd().run_chain({op.links, row_operands_, matrix_.rows, matrix_.columns, out, op.width == 1});
}

void TileRunner::run_chain_into(const TileOp& op, std::byte* array) {
  const int64_t pitch = matrix().columns * op.width;
  std::array<std::byte*, most_rows> out;
  for (int64_t row = 0; row < matrix_.rows; ++row) out[row] = array + row * pitch;
  run_chain(op, out.data());
}

}  // namespace quench::cpu
