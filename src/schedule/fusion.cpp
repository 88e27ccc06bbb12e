// Each piece of work joins the latest group that it reads from, if it reads that group's values
// exactly where they are computed, all of them or a slice; or else a later group that reads what it
// reads. All else that it needs is then earlier than the group, so no cycle can form and nothing is
// searched.

#include "schedule/fusion.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

namespace quench {
namespace {

constexpr int most_instructions = 1500;
constexpr size_t most_members = 96;
constexpr int64_t few_columns = 16;

/// Shallow work first: what a side branch feeds into a main path is then ready in time to fuse.
std::vector<const Work*> by_depth(const std::vector<Work>& list) {
  std::map<Place, int> place_depth;
  std::vector<std::pair<int, const Work*>> ranked;
  for (const Work& work : list) {
    int depth = work.kind == Work::Kind::scatter ? place_depth[work.place] + 1 : 1;
    for (const Work::Read& read : work.reads) depth = std::max(depth, place_depth[read.place] + 1);
    // Tasks count for most, or the length of an epilogue would decide which task is last.
    constexpr int task_depth = 64;
    if (work.kind == Work::Kind::task) depth += task_depth;
    place_depth[work.place] = std::max(place_depth[work.place], depth);
    ranked.emplace_back(depth, &work);
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<int, const Work*>::first);
  std::vector<const Work*> order;
  order.reserve(ranked.size());
  for (const auto& [depth, work] : ranked) order.push_back(work);
  return order;
}

/// Depth first from the results, the longest way first, so that side branches run just in time.
std::vector<Group> in_running_order(std::vector<Group> groups) {
  std::vector<bool> has_successor(groups.size());
  for (const Group& group : groups) {
    for (const int earlier : group.after) has_successor[earlier] = true;
  }
  std::vector<int> pending;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (!has_successor[i] && !groups[i].members.empty()) pending.push_back(static_cast<int>(i));
  }
  std::ranges::reverse(pending);

  std::vector<int> position(groups.size(), -1);
  std::vector<Group> ordered;
  while (!pending.empty()) {
    const int current = pending.back();
    const size_t waiting = pending.size();
    for (const int earlier : groups[current].after) {
      if (position[earlier] < 0) pending.push_back(earlier);
    }
    if (pending.size() > waiting) continue;
    pending.pop_back();
    if (position[current] >= 0) continue;
    position[current] = static_cast<int>(ordered.size());
    Group& placed = ordered.emplace_back(std::exchange(groups[current], {}));
    for (int& earlier : placed.after) earlier = position[earlier];
    std::ranges::sort(placed.after);
  }
  return ordered;
}

/// Whether the task's epilogue can do work in which its rows are adjacent, as an NCHW output has
/// them. With few columns, neighbouring threads have neighbouring rows. So do those of a GEMM on
/// tensor cores, eight at a time, and eight floats fill a sector.
bool may_transpose(const Group& group, const Work& work, const Target& target) {
  const Value task = group.members[0].work->value;
  const auto* conv = task->as<op::Conv>();
  const bool is_dense = task->is<op::MatMul>() || (conv != nullptr && conv->groups == 1);
  return group.columns.range().max <= few_columns ||
         (target.has_tensor_cores && is_dense && work.place.output >= 0 &&
          byte_size(work.place.dtype) == sizeof(float));
}

std::optional<Embedding> slice_in(const Group& group, const Group::Member& member, const Work& work,
                                  const Expr& offset, const Target& target) {
  const Expr element =
      member.part ? member.part->position : row_major_position(group.rows, group.columns);
  const Expr size = group.rows * group.columns;
  std::optional<Embedding> found = embed_slice(offset, work.size(), element, size);
  if (found || !may_transpose(group, work, target)) return found;
  return embed_slice(offset, work.size(), element, size, group.columns);
}

/// Where work that is smaller than a task, or in another order, fits into its epilogue: all that it
/// reads there must be one slice.
std::optional<Embedding> embedding_in(const Group& group, const Work& work, const Target& target) {
  // The arithmetic is done for every element, so the slice should be much of the whole.
  const bool only_moves = work.kind == Work::Kind::copy && work.instructions == 1;
  const int64_t smallest_share =
      only_moves || group.columns.range().max <= few_columns ? few_columns : 4;
  if (work.size().hint() * smallest_share < (group.rows * group.columns).hint()) return {};
  const Expr own = Expr::variable(0, work.size());
  std::optional<Embedding> found;
  for (const Work::Read& read : work.reads) {
    for (const Group::Member& member : group.members) {
      if (member.work->place != read.place) continue;
      const Expr offset = substitute(read.offset, column_variable, own);
      const bool is_whole = !member.part || member.part->pair_distance > 0;
      const bool is_in_step = offset == own && member.work->size() == work.size();
      const std::optional<Embedding> wanted = is_whole
                                                  ? slice_in(group, member, work, offset, target)
                                              : is_in_step ? member.part
                                                           : std::nullopt;
      if (!member.work->defines() || !wanted || (found && found != wanted)) return std::nullopt;
      found = wanted;
    }
  }
  return found;
}

/// Where work that combines each two adjacent columns of a MatMul fits into its epilogue.
std::optional<Embedding> pairing_in(const Group& group, const Work& work) {
  const Work& task = *group.members[0].work;
  if (!ir::is_gemm(task.value) || task.value->is<op::Conv>() || !group.columns.is_constant() ||
      group.columns.constant() % 2 != 0 || work.size() * 2 != task.size()) {
    return std::nullopt;
  }
  const Expr own = Expr::variable(0, work.size());
  bool reads_group = false;
  for (const Work::Read& read : work.reads) {
    for (const Group::Member& member : group.members) {
      if (member.work->place != read.place) continue;
      const Expr offset = join_digits(substitute(read.offset, column_variable, own));
      const bool fits = member.work == &task ? offset == own * 2 || offset == own * 2 + 1
                                             : member.work->defines() && member.part &&
                                                   member.part->is_paired && offset == own;
      if (!fits) return std::nullopt;
      reads_group = true;
    }
  }
  if (!reads_group) return std::nullopt;
  const Expr column = Expr::variable(column_variable, group.columns);
  return Embedding{
      Expr::variable(row_variable, group.rows) * floor_div(group.columns, 2) + floor_div(column, 2),
      {-mod(column, 2)},
      true};
}

/// The position of the element that `side` of a pair of columns has, where the two lie `distance`
/// apart. The pairs fill blocks of twice that size.
Expr position_in_pair(const Expr& pair, const Expr& side, int64_t distance) {
  return (floor_div(pair, distance) * 2 + side) * distance + mod(pair, distance);
}

/// For an offset that takes every other column: after how many elements it does something else.
int64_t strided_elements(const Expr& offset, int64_t most) {
  const auto at = [&](int64_t element) { return offset.hint(std::array<int64_t, 2>{0, element}); };
  int64_t count = 1;
  while (count < most && at(count) == at(0) + 2 * count) ++count;
  return count;
}

/// Where work of a MatMul's size fits into its epilogue, if each of its elements reads only one
/// pair of columns. A rotary embedding does, and it puts the two back in their own places.
std::optional<Embedding> reordering_in(const Group& group, const Work& work) {
  const Value task = group.members[0].work->value;
  if (!ir::is_gemm(task) || task->is<op::Conv>() || task->rank() != 2 ||
      !group.columns.is_constant() || group.columns.constant() % 8 != 0) {
    return std::nullopt;
  }
  const int64_t pairs = group.columns.constant() / 2;
  std::vector<std::pair<Expr, int64_t>> reads;  // Each offset, and the member's distance.
  int64_t distance = 1;
  bool is_plain = true;
  for (const Work::Read& read : work.reads) {
    for (const Group::Member& member : group.members) {
      if (member.work->place != read.place) continue;
      const int64_t theirs = member.part ? member.part->pair_distance : 1;
      if (!member.work->defines() || theirs == 0) return std::nullopt;
      reads.emplace_back(read.offset, theirs);
      if (theirs == 1 && join_digits(read.offset) == Expr::variable(column_variable, work.size())) {
        is_plain &= !member.part;
        continue;
      }
      is_plain = false;
      distance = std::max(distance, theirs > 1 ? theirs : strided_elements(read.offset, pairs));
    }
  }
  if (is_plain || pairs % distance != 0 || (distance > 1 && distance % 4 != 0)) return std::nullopt;

  const Index digits = variables_over({group.rows, pairs / distance, distance});
  const auto position = [&](int side, int64_t apart) {
    return digits[0] * group.columns +
           position_in_pair(digits[1] * distance + digits[2], side, apart);
  };
  for (const auto& [offset, theirs] : reads) {
    const auto reads_side = [&](int own, int other) {
      return provably_equal(substitute(offset, column_variable, position(own, distance)),
                            position(other, theirs));
    };
    if (!(reads_side(0, 0) && reads_side(1, 1)) && !(reads_side(0, 1) && reads_side(1, 0))) {
      return std::nullopt;
    }
  }
  const Expr column = Expr::variable(column_variable, group.columns);
  const Expr in_row = position_in_pair(floor_div(column, 2), mod(column, 2), distance);
  return Embedding{
      .position = Expr::variable(row_variable, group.rows) * group.columns + join_digits(in_row),
      .pair_distance = distance};
}

/// The work's loads from smaller tensors that are still no mere tables, such as a resize's taps.
int gathers_of(const Work& work) {
  const auto size = static_cast<double>(work.size().hint());
  return static_cast<int>(std::ranges::count_if(work.reads, [&](const Work::Read& read) {
    const double source = ir::typical_size(read.place.value);
    return read.place.value->reads_inputs && source < size && source * 256 >= size;
  }));
}

/// An epilogue makes each of those loads for each element, where a kernel of its own shares them
/// among neighbouring pixels. Beyond one bilinear resize, it takes a long sum to hide them.
int most_gathers_after(Value task) {
  constexpr int64_t terms_for_each = 128;
  const std::span<const Expr> weights = task->operands[1]->shape;
  const Expr terms = product(task->is<op::Conv>() ? weights.subspan(1) : weights.last(1));
  return static_cast<int>(std::min<int64_t>(4 + terms.hint() / terms_for_each, most_instructions));
}

class Fuser {
 public:
  explicit Fuser(const Target& target) : target_(target) {}

  void add(const Work& work) {
    std::vector<int> needs;
    for (const Work::Read& read : work.reads) append_writers(read.place, needs);
    if (work.kind == Work::Kind::scatter) append_writers(work.place, needs);
    const int latest = needs.empty() ? -1 : std::ranges::max(needs);

    int chosen = -1;
    for (const int candidate : candidates(work, latest)) {
      if (chosen < 0 && try_join(candidate, work)) chosen = candidate;
    }
    if (chosen < 0) chosen = join_delayed_task(work, needs);
    if (chosen < 0) {
      chosen = static_cast<int>(groups_.size());
      const Work::Kind kind = work.is_elementwise() ? Work::Kind::define : work.kind;
      groups_.push_back({kind, work.rows, work.columns, {{&work, kind == Work::Kind::reduce}}});
    }

    Group& group = groups_[chosen];
    group.instructions += work.instructions;
    if (work.is_elementwise()) group.gathers += gathers_of(work);
    std::ranges::copy_if(needs, std::back_inserter(group.after),
                         [&](int g) { return g != chosen; });
    std::ranges::sort(group.after);
    group.after.erase(std::unique(group.after.begin(), group.after.end()), group.after.end());
    is_awaited_.resize(groups_.size());
    for (const int earlier : group.after) is_awaited_[earlier] = true;
    std::vector<int>& writers = writers_[work.place];
    if (writers.empty() || writers.back() != chosen) writers.push_back(chosen);
    for (const Work::Read& read : work.reads) {
      if (group.kind != Work::Kind::task && is_main_read(work, read)) readers_[read.place] = chosen;
    }
  }

  std::vector<Group> take() { return in_running_order(std::move(groups_)); }

 private:
  /// Whether sharing this read with a sibling is a gain, rather than a small table in common.
  static bool is_main_read(const Work& work, const Work::Read& read) {
    constexpr double share = 16;
    return ir::typical_size(read.place.value) * share >= static_cast<double>(work.size().hint());
  }

  /// A task that nothing has waited for yet can move behind all that the work needs, and so take
  /// it on. For a large result that is worth starting later. Gives the task's new number, or -1.
  int join_delayed_task(const Work& work, std::vector<int>& needs) {
    constexpr int64_t large = 1 << 17;
    if (!work.is_elementwise() || work.size().hint() < large) return -1;
    for (const int task : std::vector(needs)) {
      if (groups_[task].kind != Work::Kind::task || is_awaited_[task] || !try_join(task, work)) {
        continue;
      }
      const int last = static_cast<int>(groups_.size());
      Group moved = std::exchange(groups_[task], {});
      for (const Group::Member& member : moved.members) {
        std::ranges::replace(writers_[member.work->place], task, last);
      }
      groups_.push_back(std::move(moved));
      std::ranges::replace(needs, task, last);
      return last;
    }
    return -1;
  }

  void append_writers(const Place& place, std::vector<int>& groups) const {
    const auto found = writers_.find(place);
    if (found != writers_.end())
      groups.insert(groups.end(), found->second.begin(), found->second.end());
  }

  std::vector<int> candidates(const Work& work, int latest) const {
    std::vector<int> siblings;
    for (const Work::Read& read : work.reads) {
      const auto found = readers_.find(read.place);
      if (found != readers_.end() && is_main_read(work, read)) siblings.push_back(found->second);
    }
    append_writers(work.place, siblings);
    std::erase_if(siblings, [&](int group) { return group <= latest; });
    if (latest >= 0) siblings.insert(siblings.begin(), latest);
    return siblings;
  }

  /// The loop that the group would have with the work in it, if there is one.
  std::optional<Group> widened(const Group& group, const Work& work) const {
    Group loop{group.kind, group.rows, group.columns, {{&work, false}}};
    const bool same_size = work.size() == group.rows * group.columns;
    if (work.kind == Work::Kind::reduce) {
      const bool fits =
          group.kind == Work::Kind::define
              ? same_size && is_short_row(work.columns)
              : group.kind == work.kind && group.rows == work.rows && group.columns == work.columns;
      if (!fits) return std::nullopt;
      return Group{work.kind, work.rows, work.columns, {{&work, true}}};
    }
    if (!work.is_elementwise() || group.kind == Work::Kind::scatter) return std::nullopt;
    if (group.kind != Work::Kind::reduce) return same_size ? std::optional(loop) : std::nullopt;
    loop.members[0].per_row = work.size() == group.rows;
    if (loop.members[0].per_row || (same_size && is_short_row(group.columns))) return loop;
    return std::nullopt;
  }

  bool is_short_row(const Expr& columns) const {
    return columns.hint() <= target_.longest_fused_row;
  }

  bool has_room(const Group& group, const Work& work) const {
    if (group.instructions + work.instructions > most_instructions ||
        group.members.size() >= most_members) {
      return false;
    }
    const Value task = group.kind == Work::Kind::task ? group.members[0].work->value : nullptr;
    return !target_.has_tensor_cores || task == nullptr ||
           !(task->is<op::MatMul>() || task->is<op::Conv>()) ||
           group.gathers + gathers_of(work) <= most_gathers_after(task);
  }

  bool try_join(int index, const Work& work) {
    Group& group = groups_[index];
    if (!has_room(group, work)) return false;
    if (group.kind != Work::Kind::task || !work.is_elementwise()) return join_in_step(group, work);
    std::optional<Embedding> part;
    if (work.size() != group.rows * group.columns) {
      part = embedding_in(group, work, target_);
      if (!part && target_.pairs_columns) part = pairing_in(group, work);
    } else {
      if (target_.pairs_columns) part = reordering_in(group, work);
      if (!part && join_in_step(group, work)) return true;
      if (!part && target_.has_tensor_cores && work.place.output >= 0) {
        part = embedding_in(group, work, target_);
      }
    }
    if (part) group.members.push_back({&work, false, part});
    return part.has_value();
  }

  /// For work that takes its elements in the order of the group's loop.
  bool join_in_step(Group& group, const Work& work) const {
    const auto loop = widened(group, work);
    if (!loop) return false;
    const bool per_row = loop->members[0].per_row;
    const Expr row = Expr::variable(row_variable, loop->rows);
    const Expr element = row_major_position(loop->rows, loop->columns);

    bool reads_group = false;
    for (const Work::Read& read : work.reads) {
      for (const Group::Member& member : group.members) {
        if (member.work->place != read.place) continue;
        const Expr offset =
            work.is_elementwise()
                ? join_digits(substitute(read.offset, column_variable, per_row ? row : element))
                : read.offset;
        if (!member.work->defines() || member.part || offset != (member.per_row ? row : element))
          return false;
        if (work.is_elementwise() && per_row && !member.per_row) return false;
        reads_group = true;
      }
    }
    const bool mixes_kinds =
        (work.kind == Work::Kind::reduce) != (group.kind == Work::Kind::reduce);
    if (!reads_group && (mixes_kinds || group.kind == Work::Kind::task)) return false;

    group.kind = loop->kind;
    group.rows = loop->rows;
    group.columns = loop->columns;
    group.members.push_back(loop->members[0]);
    return true;
  }

  const Target& target_;
  std::vector<Group> groups_;  ///< One that has moved leaves an empty one.
  std::vector<bool> is_awaited_;
  std::map<Place, std::vector<int>> writers_;
  std::map<Place, int> readers_;  ///< The last group, without a task, to read much of it.
};

}  // namespace

std::vector<Group> fuse(const std::vector<Work>& list, const Target& target) {
  Fuser fuser(target);
  for (const Work* work : by_depth(list)) fuser.add(*work);
  return fuser.take();
}

}  // namespace quench
