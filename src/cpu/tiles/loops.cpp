#include "cpu/tiles/loops.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/tiles/pieces.h"
#include "cpu/tiles/tile_runner.h"

namespace quench::cpu {
namespace {

/// The expression with every variable that comes from data at 0.
Expr without_data(const Expr& expr, int rank) {
  if (expr.variable_mask() >> rank == 0) return expr;
  return replace(expr, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::variable && atom.id >= rank) return Expr(0);
    return std::nullopt;
  });
}

/// How an access moves through memory at the typical sizes.
struct Pattern {
  std::vector<int64_t> strides;  ///< Their magnitudes; a guess on an irregular axis.
  Axes irregular = 0;
  double share = 1;           ///< Of the nest's lanes, the part that it really moves.
  double irregular_lane = 2;  ///< What moving one costs along an irregular axis.
};

Pattern pattern_of(const Access& access, const Dims& sizes) {
  const int rank = static_cast<int>(sizes.size());
  const Expr offset = without_data(access.offset, rank);
  Pattern pattern;
  for (int axis = 0; axis < rank; ++axis) {
    if (!offset.uses(axis)) {
      pattern.strides.push_back(0);
      pattern.share /= static_cast<double>(sizes[axis]);
    } else if (const auto stride = stride_of(offset, axis)) {
      pattern.strides.push_back(std::abs(stride->hint(Dims(rank, 0))));
    } else {
      Dims far(rank, 0);
      far[axis] = sizes[axis] - 1;
      const int64_t span = std::abs(offset.hint(far) - offset.hint(Dims(rank, 0)));
      pattern.strides.push_back(std::max<int64_t>(span / sizes[axis], 1));
      pattern.irregular |= axis_bit(axis);
    }
  }
  return pattern;
}

/// A load's lines share their offsets, and those of an enlarged image are gathered only once.
Pattern pattern_of_load(const Access& access, const Dims& sizes) {
  Pattern pattern = pattern_of(access, sizes);
  if (pattern.irregular == 0) return pattern;
  const Expr offset = without_data(access.offset, static_cast<int>(sizes.size()));
  Dims far = sizes;
  double lanes = pattern.share;
  for (int64_t& index : far) lanes *= static_cast<double>(index--);
  const auto span = static_cast<double>(offset.hint(far) - offset.hint(Dims(sizes.size(), 0)));
  pattern.irregular_lane = std::clamp(std::sqrt((std::abs(span) + 1) / lanes), 0.25, 1.0);
  return pattern;
}

/// The rough cost of moving one lane when `axis` is the innermost.
double cost_along(const Pattern& pattern, int axis, const Dims& sizes) {
  constexpr double strided_lane = 1;
  constexpr double start_of_run = 4;
  if (pattern.irregular & axis_bit(axis)) return pattern.irregular_lane;
  int64_t run = sizes[axis];
  if (pattern.strides[axis] == 1) {
    for (int outer = axis - 1; outer >= 0; --outer) {
      if (pattern.strides[outer] == run) run *= sizes[outer];
    }
  }
  return (pattern.strides[axis] > 1 ? strided_lane : 0) + start_of_run / static_cast<double>(run);
}

struct LoopOrder {
  std::vector<int> axes;  ///< From the outermost.
  /// Whether some access is contiguous along the last axis but one, instead of the last.
  bool transposes = false;
};

LoopOrder choose_order(const Nest& nest) {
  Dims sizes;
  for (const Expr& size : nest.shape) sizes.push_back(std::max<int64_t>(size.hint(), 2));
  std::vector<Pattern> patterns;
  for (const Store& store : nest.stores) patterns.push_back(pattern_of(store.access, sizes));
  for (const Instruction& instruction : nest.code) {
    if (instruction.kind != Instruction::Kind::load) continue;
    patterns.push_back(pattern_of_load(instruction.access, sizes));
  }
  LoopOrder order{std::vector<int>(sizes.size())};
  std::iota(order.axes.begin(), order.axes.end(), 0);
  if (patterns.empty()) return order;

  const Pattern& main = *std::ranges::max_element(patterns, {}, &Pattern::share);
  std::ranges::stable_sort(order.axes, std::greater{}, [&](int axis) {
    return main.strides[axis] == 0 ? std::numeric_limits<int64_t>::max() : main.strides[axis];
  });
  const auto cost = [&](int axis) {
    // A slight preference keeps the main access contiguous when two choices are alike.
    double total = axis == order.axes.back() ? -0.25 : 0;
    for (const Pattern& pattern : patterns)
      total += pattern.share * cost_along(pattern, axis, sizes);
    return total;
  };
  const auto inner = std::ranges::min_element(order.axes, {}, cost);
  std::rotate(inner, inner + 1, order.axes.end());

  for (const Pattern& pattern : patterns) {
    if (pattern.share < main.share || pattern.strides[order.axes.back()] <= 1) continue;
    const auto last = order.axes.end() - 1;
    const auto across = std::find_if(order.axes.begin(), last,
                                     [&](int axis) { return pattern.strides[axis] == 1; });
    if (across == last) continue;
    std::rotate(across, across + 1, last);
    order.transposes = true;
    break;
  }
  return order;
}

Nest reorder(Nest nest, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return nest;
  Shape shape;
  Index index(order.size());
  Axes columns = 0;
  for (const int axis : order) {
    const auto position = static_cast<int>(shape.size());
    index[axis] = Expr::variable(position, nest.shape[axis]);
    if (nest.columns & axis_bit(axis)) columns |= axis_bit(position);
    shape.push_back(nest.shape[axis]);
  }
  return reindex(std::move(nest), shape, index, columns);
}

/// The tiles of one run, along some of the axes.
class Tiling {
 public:
  Tiling(Dims sizes, Axes columns, bool transposes)
      : sizes_(std::move(sizes)), extents_(sizes_.size(), 1) {
    // First whole cache lines for every access, then whole rows, then long runs.
    constexpr int64_t short_run = 64;
    const int last = rank() - 1;
    for (int axis = last; axis >= (transposes ? last : 0); --axis) grow(axis, short_run);
    if (transposes) grow(last - 1, tile_lanes);
    for (int axis = last; axis >= 0; --axis) {
      if (columns & axis_bit(axis)) grow(axis, tile_lanes);
    }
    for (int axis = last; axis >= 0; --axis) grow(axis, tile_lanes);
  }

  int64_t count(Axes axes) const {
    int64_t tiles = 1;
    for (int axis = 0; axis < rank(); ++axis) {
      if (axes & axis_bit(axis)) tiles *= divide_up(sizes_[axis], extents_[axis]);
    }
    return tiles;
  }

  /// Narrows the tiles along these axes until there are `wanted`, or runs would get too short.
  void divide(Axes axes, int64_t wanted) {
    for (int axis = 0; axis < rank(); ++axis) {
      const int64_t least = axis == rank() - 1 ? 2 * widest_vector : 2;
      while ((axes & axis_bit(axis)) && count(axes) < wanted && extents_[axis] >= least) {
        extents_[axis] = even_extent(sizes_[axis], extents_[axis] / 2);
      }
    }
  }

  void move(TileRunner& runner, Axes axes, int64_t tile) const {
    for (int axis = rank() - 1; axis >= 0; --axis) {
      if ((axes & axis_bit(axis)) == 0) continue;
      int64_t start = 0;
      if (tile != 0 && extents_[axis] < sizes_[axis]) {
        const int64_t tiles = divide_up(sizes_[axis], extents_[axis]);
        start = tile % tiles * extents_[axis];
        tile /= tiles;
      }
      runner.move(axis, start, std::min(extents_[axis], sizes_[axis] - start));
    }
  }

 private:
  int rank() const { return static_cast<int>(sizes_.size()); }

  /// Widens one axis, while the tile has no more than `limit` lanes.
  void grow(int axis, int64_t limit) {
    const int64_t others = lanes_ / extents_[axis];
    if (limit / others <= extents_[axis]) return;
    extents_[axis] = even_extent(sizes_[axis], limit / others);
    lanes_ = others * extents_[axis];
  }

  Dims sizes_;
  Dims extents_;
  int64_t lanes_ = 1;
};

bool has_data_dependent_store(const Nest& nest) {
  return std::ranges::any_of(nest.stores, [&](const Store& store) {
    return store.combine || store.access.offset.variable_mask() >> rank_of(nest) != 0;
  });
}

/// The work on one lane, in operations. Memory is often in another core's cache.
int64_t lane_work(const TileProgram& program) {
  constexpr int64_t access_work = 16;
  int64_t work = 0;
  for (const TileOp& op : program.ops) {
    if (op.axes != program.all_axes()) continue;
    work += op.kind == TileOp::Kind::load || op.kind == TileOp::Kind::store ? access_work : 1;
  }
  return work;
}

class Loops : public Step {
 public:
  Loops(const Nest& nest, bool transposes, std::span<const Buffer> buffers)
      : program_(lower(nest, buffers)),
        transposes_(transposes),
        may_collide_(has_data_dependent_store(nest)),
        lane_ops_(lane_work(program_)) {}

  void run(const Frame& frame) const override {
    const Dims sizes = evaluate(program_.shape, frame.symbols);
    const Axes rows = program_.all_axes() & ~program_.columns;
    Tiling tiling(sizes, program_.columns, transposes_);
    if (tiling.count(rows) == 0) return;
    // Stores that may collide stay on one thread, which also makes them repeatable.
    const double work = static_cast<double>(element_count(sizes)) * static_cast<double>(lane_ops_);
    const int64_t wanted = may_collide_ ? 1 : item_count_for(work);
    tiling.divide(rows, std::min<int64_t>(wanted, thread_count()));

    const BoundProgram bound(program_, frame.symbols, frame.buffers);
    const int64_t tiles = tiling.count(rows);
    const int64_t column_tiles = tiling.count(program_.columns);
    const int64_t items = std::min(wanted, tiles);
    frame.for_each(items, [&](int64_t item, Scratch& scratch) {
      TileRunner runner(bound, scratch);
      if (column_tiles == 1) tiling.move(runner, program_.columns, 0);
      for (int64_t tile = tiles * item / items; tile < tiles * (item + 1) / items; ++tile) {
        tiling.move(runner, rows, tile);
        if (column_tiles == 1) {
          runner.run(program_.whole);
        } else {
          run_long_rows(runner, tiling, column_tiles);
        }
      }
    });
  }

  std::vector<int> buffers() const override { return program_.buffers(); }
  std::string_view tactic() const override { return "tiles"; }

 private:
  void run_long_rows(TileRunner& runner, const Tiling& tiling, int64_t column_tiles) const {
    for (const Pass& pass : program_.column_passes) {
      runner.begin(pass);
      for (int64_t tile = 0; tile < column_tiles; ++tile) {
        tiling.move(runner, program_.columns, tile);
        runner.run(pass);
      }
    }
    runner.begin(program_.per_row);
    runner.run(program_.per_row);
  }

  TileProgram program_;
  bool transposes_;
  bool may_collide_;
  int64_t lane_ops_;
};

/// Loops that each do a piece of one nest.
class Pieces : public Step {
 public:
  explicit Pieces(std::vector<StepPtr> pieces) : pieces_(std::move(pieces)) {}

  void run(const Frame& frame) const override {
    for (const StepPtr& piece : pieces_) piece->run(frame);
  }

  std::vector<int> buffers() const override {
    std::vector<int> all;
    for (const StepPtr& piece : pieces_)
      std::ranges::copy(piece->buffers(), std::back_inserter(all));
    return all;
  }
  std::string_view tactic() const override { return "tiles"; }

 private:
  std::vector<StepPtr> pieces_;
};

StepPtr in_best_order(Nest nest, std::span<const Buffer> buffers) {
  const LoopOrder order = choose_order(nest);
  return std::make_unique<Loops>(reorder(std::move(nest), order.axes), order.transposes, buffers);
}

}  // namespace

Nest nest_of(const Body& body, DType window_dtype) {
  const bool has_rows =
      std::ranges::any_of(body.stores, &Store::per_row) ||
      std::ranges::count(body.code, Instruction::Kind::reduce, &Instruction::kind) != 0;
  return {{body.rows, body.columns},
          has_rows ? axis_bit(column_variable) : 0,
          body.code,
          body.stores,
          window_dtype};
}

Nest split_loops(Nest nest) {
  std::vector<Expr> addresses;
  for_each_expr(nest, [&](Expr& expr) {
    if (expr.has_variables()) addresses.push_back(without_data(expr, rank_of(nest)));
  });
  Digits digits = split_into_digits(nest.shape, addresses);
  Axes columns = 0;
  for (size_t digit = 0; digit < digits.axis.size(); ++digit) {
    if (nest.columns & axis_bit(digits.axis[digit])) columns |= axis_bit(static_cast<int>(digit));
  }
  if (digits.sizes.empty()) digits.sizes.emplace_back(1);
  return reindex(std::move(nest), digits.sizes, digits.index, columns);
}

StepPtr make_loops(const Nest& nest, std::span<const Buffer> buffers) {
  return make_split_loops(split_loops(nest), buffers);
}

StepPtr make_split_loops(Nest split, std::span<const Buffer> buffers) {
  std::vector<StepPtr> pieces;
  // Stores that may collide keep their order.
  if (!has_data_dependent_store(split)) {
    for (Nest& piece : cut_into_pieces(split)) {
      pieces.push_back(in_best_order(split_loops(std::move(piece)), buffers));
    }
  }
  if (pieces.empty()) return in_best_order(std::move(split), buffers);
  return std::make_unique<Pieces>(std::move(pieces));
}

}  // namespace quench::cpu
