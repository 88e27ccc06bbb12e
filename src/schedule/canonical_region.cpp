#include "schedule/canonical_region.h"

#include <algorithm>

namespace quench {
namespace {

/// Visits, in a fixed order, every expression and every buffer number of a region.
struct Walk {
  std::function<void(Expr&)> on_expr = [](Expr& /*expr*/) {};
  std::function<void(int&)> on_buffer = [](int& /*buffer*/) {};
  /// If set, it gets the loads instead.
  std::function<void(Access&)> on_load;
  std::function<void(Instruction&)> on_parameter = [](Instruction& /*parameter*/) {};

  void operator()(Expr& expr) const { on_expr(expr); }
  void operator()(std::monostate /*no task*/) const {}
  template <typename T>
  void operator()(std::vector<T>& list) const {
    for (T& item : list) (*this)(item);
  }
  template <typename T>
  void operator()(std::optional<T>& item) const {
    if (item) (*this)(*item);
  }
  template <typename... Parts>
  void all(Parts&... parts) const {
    ((*this)(parts), ...);
  }

  void operator()(Instruction& instruction) const {
    if (instruction.kind == Instruction::Kind::parameter) on_parameter(instruction);
    if (instruction.kind == Instruction::Kind::load) {
      if (on_load) return on_load(instruction.access);
      on_buffer(instruction.access.buffer);
    }
    for_each_expr(instruction, on_expr);
  }
  void operator()(Access& access) const {
    on_buffer(access.buffer);
    all(access.offset, access.guard);
  }
  void operator()(Store& store) const { all(store.access); }
  void operator()(Strided& operand) const {
    on_buffer(operand.buffer);
    all(operand.offset, operand.shape, operand.strides);
  }
  void operator()(RowSums& sums) const { on_buffer(sums.buffer); }
  void operator()(ColumnSums& sums) const { on_buffer(sums.buffer); }
  void operator()(Body& body) const {
    all(body.rows, body.columns, body.code, body.stores, body.row_sums, body.column_sums);
  }
  void operator()(Function& function) const { all(function.shape, function.code); }
  void operator()(PackedWeights& weights) const {
    on_buffer(weights.scales);
    on_buffer(weights.factors);
    if (weights.zeros) on_buffer(*weights.zeros);
    if (weights.gains) on_buffer(*weights.gains);
  }
  void operator()(MatMulTask& task) const { all(task.a, task.b, task.sums_of_a, task.packed); }
  void operator()(ConvTask& task) const { all(task.x, task.w, task.conv.pads, task.result); }
  void operator()(AttentionTask& task) const {
    all(task.q, task.k, task.v, task.scale, task.bias);
    if (task.k_copy) all(*task.k_copy);
    if (task.v_copy) all(*task.v_copy);
  }
  void operator()(ScanTask& task) const { all(task.operand); }
  void operator()(SortTask& task) const { all(task.operand); }
  void operator()(NmsTask& task) const { all(task.scores, task.boxes, task.classes); }

  void code_of(Region& region) const {
    std::visit(*this, region.task);
    all(region.body);
    if (region.next) all(region.next->task, region.next->body);
    if (region.prologue) all(region.prologue->body, region.prologue->image_pitch);
  }
  void operator()(Region& region) const {
    code_of(region);
    for (int& buffer : region.reads) on_buffer(buffer);
    for (int& buffer : region.writes) on_buffer(buffer);
  }
};

/// Layers that load their own slices of one tensor, such as a merged projection's result, differ
/// only in where those start. That becomes part of the pointer.
void move_starts_into_pointers(CanonicalRegion& canonical) {
  Region& region = canonical.schedule.regions.front();
  const std::vector<Buffer>& buffers = canonical.schedule.buffers;
  std::vector<int64_t> starts(buffers.size(), INT64_MAX);
  Walk{.on_buffer = [&](int& buffer) { starts[buffer] = 0; },
       .on_load =
           [&](Access& load) {
             const bool may_move = buffers[load.buffer].kind == Buffer::Kind::temporary;
             const int64_t least = may_move ? std::max<int64_t>(load.offset.range().min, 0) : 0;
             starts[load.buffer] = std::min(starts[load.buffer], least);
           }}
      .code_of(region);
  for (size_t i = 0; i < buffers.size(); ++i) {
    constexpr int64_t alignment = 16;  // In elements, and so at least that many bytes.
    starts[i] = starts[i] == INT64_MAX ? 0 : starts[i] / alignment * alignment;
    canonical.starts.push_back(byte_size(buffers[i].dtype, starts[i]));
  }
  Walk{.on_load = [&](Access& load) { load.offset = load.offset - starts[load.buffer]; }}.code_of(
      region);
}

}  // namespace

CanonicalRegion canonicalise(const Schedule& schedule, const Region& region) {
  CanonicalRegion canonical;
  canonical.schedule.symbols = schedule.symbols;
  Region& copy = canonical.schedule.regions.emplace_back(region);
  copy.after.clear();
  copy.origins.clear();
  const auto renumber = [&](int& buffer) {
    const auto position = std::ranges::find(canonical.buffers, buffer) - canonical.buffers.begin();
    if (position == std::ssize(canonical.buffers)) canonical.buffers.push_back(buffer);
    buffer = static_cast<int>(position);
  };
  const auto take_parameter = [&](Instruction& parameter) {
    std::vector<float>& own = canonical.schedule.parameters;
    own.push_back(schedule.parameters[to_integer(parameter.number)]);
    parameter.number = int64_t{std::ssize(own) - 1};
  };
  Walk{.on_expr = [&](Expr& expr) { add_symbols(canonical.symbols, expr); },
       .on_buffer = renumber,
       .on_parameter = take_parameter}(copy);
  std::ranges::sort(copy.reads);
  std::ranges::sort(copy.writes);
  for (const int id : canonical.buffers) {
    Buffer& buffer = canonical.schedule.buffers.emplace_back();
    buffer.kind = schedule.buffers[id].kind;
    buffer.dtype = schedule.buffers[id].dtype;
    buffer.size = schedule.buffers[id].size;
  }
  move_starts_into_pointers(canonical);
  canonical.text = to_string(canonical.schedule);
  return canonical;
}

Schedule with_fixed_sizes(const CanonicalRegion& canonical, std::span<const int64_t> symbols) {
  const Replacement fixed = [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::symbol) return symbols[atom.id];
    return Expr::variable(atom.id, atom.a.evaluate(symbols));
  };
  Schedule schedule = canonical.schedule;
  Walk{[&](Expr& expr) { expr = replace(expr, fixed); }}(schedule.regions.front());
  for (Buffer& buffer : schedule.buffers) buffer.size = buffer.size.evaluate(symbols);
  return schedule;
}

void for_each_expr(Body& body, const std::function<void(Expr&)>& change) { Walk{change}(body); }

void add_symbols(std::vector<int>& symbols, const Expr& expr) {
  for_each_atom(expr, [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::symbol) return;
    const auto place = std::ranges::lower_bound(symbols, atom.id);
    if (place == symbols.end() || *place != atom.id) symbols.insert(place, atom.id);
  });
}

}  // namespace quench
