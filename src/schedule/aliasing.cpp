#include "schedule/aliasing.h"

#include <algorithm>
#include <set>

namespace quench {
namespace {

/// Readers of a narrower part would fetch more of its neighbours than a second copy costs.
constexpr int64_t narrowest_part_bytes = 64;
constexpr int64_t alignment_bytes = 16;

/// Where the rows of one buffer lie within those of another.
struct Columns {
  int64_t width = 0;
  int64_t pitch = 0;
  int64_t start = 0;

  Expr spread(const Expr& offset) const {
    return join_digits(offset + floor_div(offset, width) * (pitch - width) + start);
  }
};

bool is_indirect(const Store& store) {
  return store.combine || store.access.offset.variable_mask() >> (column_variable + 1) != 0;
}

std::optional<Strided> spread(const Strided& operand, const Columns& columns) {
  Strided result = operand;
  const Expr address = columns.spread(access_of(operand).offset);
  result.offset = address;
  for (int axis = 0; axis < std::ssize(operand.shape); ++axis) {
    const std::optional<Expr> stride = stride_of(address, axis);
    if (!stride || stride->has_variables()) return std::nullopt;
    result.strides[axis] = *stride;
    result.offset = substitute(result.offset, axis, 0);
  }
  return result;
}

std::vector<Function*> functions_of(Task& task) {
  if (auto* attention = std::get_if<AttentionTask>(&task)) {
    return {&attention->q, &attention->k, &attention->v, &attention->scale, &attention->bias};
  }
  if (auto* scan = std::get_if<ScanTask>(&task)) return {&scan->operand};
  if (auto* sort = std::get_if<SortTask>(&task)) return {&sort->operand};
  if (auto* nms = std::get_if<NmsTask>(&task)) return {&nms->scores, &nms->boxes};
  return {};
}

/// The region with its reads of the buffer spread out, if they stay as simple as they were.
std::optional<Region> reading_spread(Region region, int buffer, const Columns& columns) {
  Strided* first = nullptr;
  const Strided* second = nullptr;
  if (auto* matmul = std::get_if<MatMulTask>(&region.task)) {
    first = &matmul->a;
    second = &matmul->b;
  } else if (auto* conv = std::get_if<ConvTask>(&region.task)) {
    first = &conv->x;
    second = &conv->w;
  }
  if (second != nullptr && second->buffer == buffer) return std::nullopt;
  if (first != nullptr && first->buffer == buffer) {
    const std::optional<Strided> moved = spread(*first, columns);
    if (!moved || moved->strides.back() != first->strides.back()) return std::nullopt;
    *first = *moved;
  }
  const auto spread_loads = [&](std::vector<Instruction>& code) {
    for (Instruction& step : code) {
      if (step.kind != Instruction::Kind::load || step.access.buffer != buffer) continue;
      step.access.offset = columns.spread(step.access.offset);
    }
  };
  spread_loads(region.body.code);
  for (Function* function : functions_of(region.task)) spread_loads(function->code);
  return region;
}

class Aliaser {
 public:
  explicit Aliaser(Schedule& schedule)
      : schedule_(schedule), writers_(schedule.buffers.size()), readers_(schedule.buffers.size()) {
    for (Region& region : schedule.regions) {
      for (const int buffer : region.writes) writers_[buffer].push_back(&region);
      for (const int buffer : region.reads) readers_[buffer].push_back(&region);
    }
  }

  /// Into the widest buffer that holds it. That one is then no part of any other.
  void try_to_alias(int part) {
    if (!is_plain(part) ||
        schedule_.buffers[part].row_size * byte_size(schedule_.buffers[part].dtype) <
            narrowest_part_bytes) {
      return;
    }
    std::vector<int> wholes = writers_[part].front()->writes;
    std::ranges::stable_sort(wholes, std::greater(),
                             [&](int whole) { return schedule_.buffers[whole].row_size; });
    for (const int whole : wholes) {
      const std::optional<int64_t> start = start_within(part, whole);
      if (start && alias(part, whole, *start)) return;
    }
  }

 private:
  /// A temporary with rows, whose elements are each written once.
  bool is_plain(int id) const {
    const Buffer& buffer = schedule_.buffers[id];
    const auto writes_plainly = [&](const Region* region) {
      return !region->wide_indices && std::ranges::none_of(region->body.stores, is_indirect);
    };
    return buffer.kind == Buffer::Kind::temporary && !buffer.alias && buffer.row_size > 0 &&
           byte_size(buffer.dtype, buffer.row_size) % alignment_bytes == 0 &&
           !writers_[id].empty() && std::ranges::all_of(writers_[id], writes_plainly);
  }

  Columns columns_of(int part, int whole) const {
    return {schedule_.buffers[part].row_size, schedule_.buffers[whole].row_size};
  }

  /// The first column, if every store to the part has a twin that writes the same to the whole.
  std::optional<int64_t> start_within(int part, int whole) const {
    const Columns columns = columns_of(part, whole);
    const DType dtype = schedule_.buffers[part].dtype;
    if (columns.pitch <= columns.width || schedule_.buffers[whole].dtype != dtype ||
        !is_plain(whole) || has_aliases_.contains(part)) {
      return std::nullopt;
    }
    std::optional<int64_t> start;
    for (const Region* region : writers_[part]) {
      for (const Store& store : region->body.stores) {
        if (store.access.buffer != part) continue;
        const auto is_twin = [&](const Store& other) {
          if (other.access.buffer != whole || other.value != store.value ||
              other.per_row != store.per_row || other.access.guard != store.access.guard) {
            return false;
          }
          const Expr shift = join_digits(other.access.offset - columns.spread(store.access.offset));
          if (!shift.is_constant() || start.value_or(shift.constant()) != shift.constant())
            return false;
          start = shift.constant();
          return true;
        };
        if (std::ranges::none_of(region->body.stores, is_twin)) return std::nullopt;
      }
    }
    const bool fits = start && *start >= 0 && *start + columns.width <= columns.pitch &&
                      byte_size(dtype, *start) % alignment_bytes == 0;
    return fits ? start : std::nullopt;
  }

  bool alias(int part, int whole, int64_t start) {
    Columns columns = columns_of(part, whole);
    columns.start = start;
    std::vector<Region> changed;
    for (const Region* reader : readers_[part]) {
      std::optional<Region> region = reading_spread(*reader, part, columns);
      if (!region) return false;
      changed.push_back(*std::move(region));
    }
    for (size_t i = 0; i < changed.size(); ++i) *readers_[part][i] = std::move(changed[i]);
    for (Region* writer : writers_[part]) {
      std::erase_if(writer->body.stores,
                    [&](const Store& store) { return store.access.buffer == part; });
      std::erase(writer->writes, part);
    }
    Buffer& buffer = schedule_.buffers[part];
    buffer.alias = whole;
    buffer.size = schedule_.buffers[whole].size;
    has_aliases_.insert(whole);
    return true;
  }

  Schedule& schedule_;
  std::vector<std::vector<Region*>> writers_;
  std::vector<std::vector<Region*>> readers_;
  std::set<int> has_aliases_;
};

}  // namespace

void alias_concat_parts(Schedule& schedule) {
  Aliaser aliaser(schedule);
  for (int buffer = 0; buffer < std::ssize(schedule.buffers); ++buffer)
    aliaser.try_to_alias(buffer);
}

}  // namespace quench
