// Chooses layouts for regions without a task, from how their accesses move through memory.

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>

#include "cuda/codegen/kernel_writer.h"
#include "cuda/codegen/loops/loop_kernel.h"
#include "cuda/codegen/sizing.h"

namespace quench::cuda {
namespace {

constexpr int most_vector_width = 8;
/// Instructions times elements in one thread, which the compiler's time is proportional to.
constexpr int64_t code_budget = 2400;
/// The elements of a thread whose values may wait in registers for a reduction.
constexpr int most_kept = 64;
constexpr int shared_budget = 48 * 1024;

/// Elements are independent of each other just as rows are, so they become rows of one column.
Body with_elements_as_rows(Body body) {
  const bool has_rows = body.rows != 1 || std::ranges::any_of(body.code, is_reduce) ||
                        std::ranges::any_of(body.stores, &Store::per_row);
  if (has_rows) return body;
  std::swap(body.rows, body.columns);
  const Index swapped = {0, Expr::variable(row_variable, body.rows)};
  for (Instruction& instruction : body.code) {
    for_each_expr(instruction, [&](Expr& expr) { expr = substitute(expr, swapped); });
  }
  for (Store& store : body.stores) {
    store.access.offset = substitute(store.access.offset, swapped);
    store.access.guard = substitute(store.access.guard, swapped);
  }
  return body;
}

/// A pointwise body that reads along one axis and writes along another, cut so that its columns
/// are the outer of the two.
struct Transposition {
  Body body;
  std::vector<LoopLayout> layouts;
};

class LayoutChooser {
 public:
  LayoutChooser(const TacticRequest& request, const Body& body)
      : request_(request),
        body_(body),
        rows_(typical(request, body.rows)),
        columns_(typical(request, body.columns)),
        multiprocessors_(request.gpu.multiprocessors),
        most_elements_(std::max<int64_t>(code_budget / (std::ssize(body.code) + 1), 1)) {
    for (const Instruction& instruction : body.code) {
      if (instruction.kind == Instruction::Kind::load) accesses_.push_back(instruction.access);
      if (instruction.kind == Instruction::Kind::bind) {
        variables_ = std::max(variables_, instruction.variable + 1);
      }
    }
    for (const Store& store : body.stores) accesses_.push_back(store.access);
    find_streams();
  }

  std::vector<LoopLayout> layouts() const {
    if (body_.columns == 1) return pointwise();
    return columns_are_adjacent() ? along_columns() : along_rows();
  }

  /// If a large stream is adjacent along an axis that is not the innermost, a block takes all of
  /// that axis. Every sector that it touches is then used whole, and soon.
  std::optional<Transposition> transposition() const {
    if (body_.columns != 1 || rows_ < multiprocessors_ * 4096 ||
        std::ranges::any_of(body_.code, is_reduce) ||
        std::ranges::any_of(body_.stores, &Store::per_row)) {
      return std::nullopt;
    }
    std::vector<Expr> periods = periods_of(row_variable);
    periods.push_back(body_.rows);
    for (size_t i = 0; i + 1 < periods.size(); ++i) {
      const auto is_adjacent_here = [&](const Access& access) {
        return distance(access, row_variable) > 1 &&
               distance(access, row_variable, typical(request_, periods[i])) == 1;
      };
      const std::optional<Expr> count = exact_div(periods[i + 1], periods[i]);
      if (std::ranges::any_of(streams_, is_adjacent_here) && typical(request_, periods[i]) >= 32 &&
          periods[i].range().min >= 1 && count && count->is_constant() && count->constant() >= 8 &&
          count->constant() <= 1024 && exact_div(body_.rows, periods[i + 1])) {
        return cut_across(periods[i], count->constant());
      }
    }
    return std::nullopt;
  }

 private:
  Transposition cut_across(const Expr& inner, int64_t count) const {
    Body body = body_;
    body.rows = floor_div(body_.rows, count);
    body.columns = count;
    const Expr row = Expr::variable(row_variable, body.rows);
    const Expr element =
        (floor_div(row, inner) * count + Expr::variable(column_variable, count)) * inner +
        mod(row, inner);
    const auto recut = [&](Expr& expr) { expr = substitute(expr, row_variable, element); };
    for (Instruction& instruction : body.code) for_each_expr(instruction, recut);
    for (Store& store : body.stores) {
      recut(store.access.offset);
      std::ranges::for_each(store.access.guard, recut);
    }
    const int row_width = exact_div(inner, 4) && most_elements_ >= 32 ? 4 : 1;
    const int column_width = count % 8 == 0 ? 8 : 4;
    std::vector<LoopLayout> layouts;
    for (const auto& [most_threads, rows] : {std::pair(32, 32), {8, 64}}) {
      const int column_threads = power_of_two_for(divide_up(count, column_width), 1,
                                                  most_threads / (row_width == 4 ? 1 : 2));
      layouts.push_back({.row_vector_width = row_width,
                         .row_threads = std::max(rows / row_width, 128 / column_threads),
                         .column_vector_width = column_width,
                         .column_threads = column_threads});
    }
    return {std::move(body), std::move(layouts)};
  }

  /// Finds the accesses that carry the traffic: those that move with every axis, and of them the
  /// constants only if there is nothing else.
  void find_streams() {
    for (const Access& access : accesses_) {
      if ((body_.rows == 1 || access.offset.uses(row_variable)) &&
          (body_.columns == 1 || access.offset.uses(column_variable))) {
        streams_.push_back(access);
      }
    }
    const auto is_constant = [&](const Access& access) {
      return request_.schedule.buffers[access.buffer].kind == Buffer::Kind::constant;
    };
    if (!std::ranges::all_of(streams_, is_constant)) std::erase_if(streams_, is_constant);
  }

  int element_bytes(const Access& access) const {
    return static_cast<int>(byte_size(request_.schedule.buffers[access.buffer].dtype));
  }

  int width_of(const Access& access, int variable) const {
    return widest_vector(access, variable, variable == row_variable ? body_.rows : body_.columns,
                         std::min(widest_access / element_bytes(access), most_vector_width));
  }

  int vector_width_along(int variable) const {
    // An atomic takes one element, so coalescing needs adjacent threads on adjacent elements.
    const auto is_atomic = [](const Store& store) { return store.combine.has_value(); };
    if (std::ranges::any_of(body_.stores, is_atomic)) return 1;
    int vector_width = 1;
    for (const Access& access : streams_)
      vector_width = std::max(vector_width, width_of(access, variable));
    while (vector_width > most_elements_) vector_width /= 2;
    return vector_width;
  }

  /// How many elements the access moves when a variable goes from 0 to `step`.
  int64_t distance(const Access& access, int variable, int64_t step = 1) const {
    std::vector<int64_t> at(variables_);
    const int64_t start = access.offset.evaluate(request_.symbols, at);
    at[variable] = step;
    return std::abs(access.offset.evaluate(request_.symbols, at) - start);
  }

  /// The divisors that the accesses apply to a variable: the strides of the axes folded into it.
  std::vector<Expr> periods_of(int variable) const {
    std::vector<Expr> periods;
    const auto note = [&](const Atom& atom) {
      const bool divides = atom.kind == Atom::Kind::floor_div || atom.kind == Atom::Kind::mod;
      const Atom* dividend = divides ? atom.a.as_atom() : nullptr;
      if (dividend != nullptr && dividend->kind == Atom::Kind::variable &&
          dividend->id == variable && !atom.b.has_variables()) {
        periods.push_back(atom.b);
      }
    };
    for (const Access& access : accesses_) {
      for_each_atom(access.offset, note);
      for (const Expr& condition : access.guard) for_each_atom(condition, note);
    }
    std::ranges::stable_sort(periods, {}, [&](const Expr& p) { return typical(request_, p); });
    periods.erase(std::unique(periods.begin(), periods.end()), periods.end());
    return periods;
  }

  /// Gives each thread a tile, along the axis folded into the rows that moves `access` by `stride`.
  std::optional<LoopLayout> tiled(LoopLayout layout, const Access& access, int64_t stride,
                                  int64_t most_steps) const {
    std::vector<Expr> periods = periods_of(row_variable);
    periods.push_back(body_.rows);
    for (size_t i = 0; i + 1 < periods.size(); ++i) {
      const auto groups = exact_div(periods[i], layout.row_vector_width);
      if (!groups || groups->range().min < 1 ||
          distance(access, row_variable, typical(request_, periods[i])) != stride) {
        continue;
      }
      for (const int steps : {8, 4, 3, 2}) {
        if (steps > most_steps || !exact_div(periods[i + 1], periods[i] * steps)) continue;
        layout.row_steps = steps;
        layout.row_period = *groups;
        return layout;
      }
    }
    return std::nullopt;
  }

  static LoopLayout rows_only(int threads, int steps, int vector_width) {
    return {.row_vector_width = vector_width,
            .row_steps = steps,
            .row_period = threads,
            .row_threads = threads};
  }

  /// The fewest elements after which a load comes back to where it was, as one of a channel's
  /// constants does.
  std::optional<int64_t> channel_count() const {
    for (const Expr& period : periods_of(row_variable)) {
      const auto repeats = [&](const Access& access) {
        return distance(access, row_variable) == 1 &&
               distance(access, row_variable, period.constant()) == 0;
      };
      if (period.is_constant() && std::ranges::any_of(accesses_, repeats)) return period.constant();
    }
    return std::nullopt;
  }

  /// A thread keeps its channels over neighbouring pixels. These share their constants, most of
  /// their index arithmetic, and the taps of a resize.
  std::vector<LoopLayout> pixel_tiles(int vector_width) const {
    const int64_t channels = channel_count().value_or(1);
    std::vector<LoopLayout> layouts;
    for (const int steps : {4, 8, 2}) {
      if (channels % vector_width != 0 || channels < 64 || steps * vector_width > most_elements_ ||
          rows_ < multiprocessors_ * 512 * steps * vector_width || layouts.size() == 2) {
        continue;
      }
      layouts.push_back({.row_vector_width = vector_width,
                         .row_steps = steps,
                         .row_period = channels / vector_width,
                         .row_threads = 128});
      // The name tells tiles by their period.
      if (layouts.back().row_period == 128) layouts.back().row_threads = 256;
    }
    return layouts;
  }

  std::vector<LoopLayout> pointwise() const {
    const int vector_width = vector_width_along(row_variable);
    const int64_t groups = rows_ / vector_width;
    const auto steps_for = [&](int elements, int width) {
      return static_cast<int>(
          std::max<int64_t>(std::min<int64_t>(elements, most_elements_) / width, 1));
    };
    // A small tensor takes as long as its slowest thread, so it is spread thinly.
    if (groups < multiprocessors_ * 256) {
      return {rows_only(128, 1,
                        std::min(vector_width, power_of_two_for(rows_ / (multiprocessors_ * 256), 2,
                                                                most_vector_width)))};
    }

    std::vector<LoopLayout> layouts = {rows_only(256, steps_for(4, vector_width), vector_width)};
    if (groups >= multiprocessors_ * 2048) {
      layouts.insert(
          layouts.begin(),
          rows_only(256, steps_for(std::min(4 * vector_width, 16), vector_width), vector_width));
    }
    std::ranges::copy(pixel_tiles(vector_width), std::inserter(layouts, layouts.begin()));
    for (const Access& access : streams_) {
      const int64_t stride = distance(access, row_variable);
      if (stride == 0 || width_of(access, row_variable) > 1) continue;
      // A transposition: the thread's tile is read along one side and written along the other.
      const int64_t room = std::min<int64_t>(most_kept, most_elements_) / vector_width;
      const auto tile =
          stride > 1 ? tiled(rows_only(128, 1, vector_width), access, 1, room) : std::nullopt;
      // With only a few columns to the other side, neighbouring threads read neighbours anyway.
      if (tile && typical(request_, tile->row_period) < 4) break;
      layouts.insert(tile ? layouts.begin() : layouts.end(),
                     tile.value_or(rows_only(256, steps_for(4, 1), 1)));
      break;
    }
    return layouts;
  }

  bool columns_are_adjacent() const {
    if (columns_ <= warp_size && rows_ > 1 && vector_width_along(column_variable) == 1)
      return false;
    constexpr int64_t far = 64;
    int64_t row_bytes = 0;
    int64_t column_bytes = 0;
    for (const Access& access : streams_) {
      const int bytes = element_bytes(access);
      const int64_t next = distance(access, column_variable, width_of(access, column_variable));
      column_bytes += std::min(next * bytes, far);
      row_bytes += body_.rows == 1 ? far : std::min(distance(access, row_variable) * bytes, far);
    }
    return column_bytes <= row_bytes;
  }

  /// Whether values are needed again after a reduction.
  bool revisits_columns() const {
    return std::ranges::count_if(body_.code, is_reduce) > 2 ||
           !std::ranges::all_of(body_.stores, &Store::per_row);
  }

  /// Completes a layout: all of a thread's columns at once if they fit, else a few at a time.
  LoopLayout with_column_steps(LoopLayout layout) const {
    while (shared_bytes_for(body_, layout) > shared_budget) {
      layout.column_threads /= 2;
      layout.row_threads = std::max(layout.row_threads, warp_size / layout.column_threads);
    }
    const int64_t reach = int64_t{layout.column_threads} * layout.column_vector_width;
    const int64_t elements = int64_t{layout.rows_per_thread()} * layout.column_vector_width;
    const int64_t all = std::max<int64_t>(divide_up(body_.columns.range().max, reach), 1);
    const int64_t room = std::max<int64_t>(most_elements_ / elements, 1);
    const int64_t in_flight = revisits_columns() ? std::min<int64_t>(most_kept / elements, 32) : 12;

    int64_t steps = std::min<int64_t>(
        {elements > 8 ? 4 : 32 / std::max<int64_t>(elements, 4), room, divide_up(columns_, reach)});
    if (all <= std::min(in_flight, room)) {
      steps = all;
    } else if (layout.column_threads == 1) {
      // One line of a window at a time makes the positions along it constants.
      const std::vector<Expr> periods = periods_of(column_variable);
      const Expr line =
          periods.empty() ? Expr() : floor_div(periods[0], layout.column_vector_width);
      if (line.is_constant() && line.constant() > 2 &&
          line.constant() <= std::min<int64_t>(room, 17)) {
        steps = line.constant();
      }
    }
    layout.column_steps = static_cast<int>(steps);
    return layout;
  }

  std::vector<LoopLayout> along_columns() const {
    const int vector_width = vector_width_along(column_variable);
    const int64_t groups = divide_up(columns_, vector_width);
    const auto with_threads = [&](int threads) {
      return with_column_steps({.row_threads = std::max(128 / threads, 1),
                                .column_vector_width = vector_width,
                                .column_threads = threads,
                                .rows_adjacent = false});
    };
    // With many rows, few threads for each save shuffles and barriers. With few rows, latency
    // matters most.
    const int most = power_of_two_for(groups, 1, 1024);
    const int fewest = power_of_two_for(divide_up(groups, std::max(3, 12 / vector_width)),
                                        std::min(most, 8), std::min(most, 512));
    const int threads = power_of_two_for(multiprocessors_ * 512 / rows_, fewest, most);
    std::vector<LoopLayout> layouts = {with_threads(threads)};
    if (threads > warp_size) {
      layouts.push_back(with_threads(groups <= 4 * warp_size ? warp_size : threads / 2));
    } else if (threads < most) {
      layouts.push_back(with_threads(2 * threads));
    }
    return layouts;
  }

  /// Adds threads along the columns until there are `wanted` in all.
  LoopLayout shared_among_threads(LoopLayout layout, int64_t wanted) const {
    const int64_t groups = divide_up(rows_, layout.row_vector_width);
    const int most = power_of_two_for(columns_ / layout.column_vector_width / 4, 1, 512);
    layout.column_threads = power_of_two_for(wanted / groups, 1, most);
    // Narrow blocks spread over the chip, but each should read two adjacent sectors.
    const int narrowest = 32 / (layout.row_vector_width * layout.column_vector_width);
    const int width = power_of_two_for(groups / multiprocessors_ / 2, narrowest, warp_size);
    layout.row_threads = std::min(width, power_of_two_for(groups, 1, warp_size));
    layout.column_threads = std::min(layout.column_threads, 512 / layout.row_threads);
    layout.row_threads = std::max(layout.row_threads, 128 / layout.column_threads);
    return with_column_steps(layout);
  }

  /// For long columns over channels-last pixels, as a norm's statistics have: a warp reads whole
  /// pixels that follow each other, and the chip has all the loads in flight that it can.
  std::optional<LoopLayout> with_dense_warps(LoopLayout layout) const {
    if (streams_.empty() || columns_ < 64 || layout.row_vector_width < 4) return std::nullopt;
    const int64_t pixel = distance(streams_[0], column_variable);
    if (pixel % layout.row_vector_width != 0 || pixel < 2 * layout.row_vector_width) return {};
    layout.row_threads = static_cast<int>(std::gcd(pixel / layout.row_vector_width, 16));
    const int64_t groups = divide_up(rows_, layout.row_vector_width);
    layout.column_threads = power_of_two_for(
        multiprocessors_ * 4096 / groups, 64 / layout.row_threads,
        std::min(256 / layout.row_threads, power_of_two_for(columns_ / 8, 1, 256)));
    if (layout.row_threads * layout.column_threads < warp_size) return std::nullopt;
    return with_column_steps(layout);
  }

  /// Where the streams have no vectors, gathered rows or the results may. Neighbouring rows then
  /// share their loaded positions too.
  std::optional<LoopLayout> with_other_vectors() const {
    int vector_width = 1;
    for (const Access& access : accesses_)
      vector_width = std::max(vector_width, width_of(access, row_variable));
    while (vector_width > std::min<int64_t>(most_elements_, 4)) vector_width /= 2;
    if (vector_width == 1) return std::nullopt;
    return shared_among_threads({.row_vector_width = vector_width}, 1);
  }

  std::vector<LoopLayout> along_rows() const {
    LoopLayout layout = {.row_vector_width = vector_width_along(row_variable)};
    if (layout.row_vector_width == 1 && !streams_.empty()) {
      // Short runs of contiguous columns, such as a group's channels, share a vector.
      layout.column_vector_width = vector_width_along(column_variable);
      const int runs = std::min(widest_access / element_bytes(streams_[0]), most_vector_width) /
                       layout.column_vector_width;
      if (layout.column_vector_width > 1 && runs > 1 && exact_div(body_.rows, runs) &&
          distance(streams_[0], row_variable) == layout.column_vector_width) {
        layout.row_vector_width = runs;
      }
    }
    const int64_t groups = divide_up(rows_, layout.row_vector_width);
    std::vector<LoopLayout> layouts = {shared_among_threads(layout, multiprocessors_ * 384)};
    if (columns_ > 128) {
      layouts.push_back(shared_among_threads(layout, multiprocessors_ * 1536));
      if (const auto dense = with_dense_warps(layout)) layouts.insert(layouts.begin(), *dense);
      return layouts;
    }
    if (const auto dense = with_dense_warps(layout)) layouts.insert(layouts.begin(), *dense);
    if (layout.row_vector_width * layout.column_vector_width == 1 &&
        groups >= multiprocessors_ * 512) {
      if (const auto wide = with_other_vectors()) layouts.insert(layouts.begin(), *wide);
    }

    if (layout.row_vector_width > 2 && groups < multiprocessors_ * 1024) {
      LoopLayout thinner = layout;
      thinner.row_vector_width /= 2;
      const bool fills_chip = 2 * groups >= multiprocessors_ * 128;
      layouts.insert(layouts.begin(),
                     shared_among_threads(thinner, fills_chip ? 1 : multiprocessors_ * 384));
    }
    // Neighbouring windows overlap, so a thread that has several loads less for each.
    if (!streams_.empty() && !revisits_columns() && groups >= multiprocessors_ * 256) {
      layout.row_vector_width =
          std::min(layout.row_vector_width, groups < multiprocessors_ * 1024 ? 4 : 8);
      layout.row_threads = 128;
      const int64_t tap = distance(streams_[0], column_variable);
      const int64_t room = std::min<int64_t>(most_elements_ / layout.row_vector_width / 3, 4);
      if (const auto tile = tiled(layout, streams_[0], tap, room)) {
        layouts.insert(layouts.begin(), with_column_steps(*tile));
      }
    }
    return layouts;
  }

  const TacticRequest& request_;
  const Body& body_;
  int64_t rows_;
  int64_t columns_;
  int64_t multiprocessors_;
  int64_t most_elements_;
  int variables_ = 2;
  std::vector<Access> accesses_;
  std::vector<Access> streams_;
};

}  // namespace

std::vector<KernelTactic> loop_tactics(const TacticRequest& request) {
  const Body body = with_elements_as_rows(request.region.body);
  std::vector<KernelTactic> tactics;
  const LayoutChooser chooser(request, body);
  if (const std::optional<Transposition> across = chooser.transposition()) {
    for (const LoopLayout& layout : across->layouts) {
      if (!request.wants(layout.name())) continue;
      add_unless_known(tactics, {layout.name(), {loop_kernel(request, across->body, layout)}});
    }
  }
  for (const LoopLayout& layout : chooser.layouts()) {
    if (!request.wants(layout.name())) continue;
    add_unless_known(tactics, {layout.name(), {loop_kernel(request, body, layout)}});
  }
  return tactics;
}

}  // namespace quench::cuda
