#include "cuda/codegen/loops/loop_kernel.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "cuda/codegen/sizing.h"
#include "cuda/codegen/vector_lowering.h"

namespace quench::cuda {
namespace {

using Id = ScalarGraph::Id;

// How many bytes of loads a thread may have in flight ahead of their uses.
constexpr int early_constant_bytes = 256;
constexpr int early_input_bytes = 512;

/// The shared memory through which warps combine one value of each row.
int exchange_bytes(const LoopLayout& layout, DType dtype) {
  if (layout.warps_per_row() == 1) return 0;
  const size_t bytes = byte_size(dtype, int64_t{layout.warps_per_row()} * layout.row_threads);
  return static_cast<int>(divide_up(static_cast<int64_t>(bytes), 8) * 8);
}

/// One reduction of one of the thread's rows.
struct Reduction {
  const Instruction* instruction = nullptr;
  std::string partial;  ///< The name of the thread's partial result.
  std::string total;
  Id update = 0;             ///< That result with this iteration's columns added.
  bool is_gathered = false;  ///< If so, the first pass did its work, and `update` is all of it.
};

/// The instructions of sum((x - mean)^2), where `mean` comes from the sum of the same x.
struct Variance {
  int x = 0;
  int mean = 0;
  std::optional<int> mask;  ///< Where it is false, the term is 0.
};

std::optional<Variance> variance_of(const Body& body, const Instruction& reduction) {
  const std::vector<Instruction>& code = body.code;
  const auto applies = [&](int i, ScalarOp op) {
    return code[i].kind == Instruction::Kind::apply && code[i].scalar == op && !code[i].exact;
  };
  const auto is_sum = [](const Instruction& step) {
    return is_reduce(step) && step.combine == ReduceOp::sum && step.dtype == DType::f32;
  };
  if (!is_sum(reduction)) return std::nullopt;
  Variance variance;
  int square = reduction.operands[0];
  if (applies(square, ScalarOp::select)) {
    const std::vector<int>& choice = code[square].operands;
    if (code[choice[0]].kind != Instruction::Kind::within ||
        code[choice[2]].kind != Instruction::Kind::constant ||
        to_double(code[choice[2]].number) != 0) {
      return std::nullopt;
    }
    variance.mask = choice[0];
    square = choice[1];
  }
  if (!applies(square, ScalarOp::mul)) return std::nullopt;
  const int deviation = code[square].operands[0];
  if (code[square].operands[1] != deviation || !applies(deviation, ScalarOp::sub)) return {};
  variance.x = code[deviation].operands[0];
  variance.mean = code[deviation].operands[1];
  if (!applies(variance.mean, ScalarOp::div) || varies_with(code, column_variable)[variance.mean]) {
    return std::nullopt;
  }
  const Instruction& total = code[code[variance.mean].operands[0]];
  return is_sum(total) ? std::optional(variance) : std::nullopt;
}

class LoopWriter {
 public:
  LoopWriter(const TacticRequest& request, const Body& body, const LoopLayout& layout)
      : body_(body),
        layout_(layout),
        writer_(request.schedule, request.region),
        lowering_(writer_, /*pin_constants=*/true),
        code_(lowering_.graph()) {
    const Expr tiles = ceil_div(body.rows, layout.row_period * layout.rows_per_thread());
    blocks_ = ceil_div(tiles * layout.row_period, layout.row_threads);
    const int reach = layout.column_vector_width * layout.column_steps * layout.column_threads;
    iterations_ = body.columns.range().max <= reach ? 1 : ceil_div(body.columns, reach);
  }

  Kernel write() {
    expand();
    write_prologue();
    for (const auto& [stage, reductions] : stages_) {
      write_stage(reductions, stage == stages_.rbegin()->first && element_stores_.empty());
    }
    code_.write(row_stores_);
    if (!element_stores_.empty()) over_columns(element_stores_);

    writer_.include("block_reduce.cuh");
    writer_.add_member(fmt::format("using Threads = BlockReduce<{}, {}, {}>;", layout_.row_threads,
                                   layout_.column_threads, layout_.rows_adjacent));
    writer_.add_method("void run()", code_.text());
    Kernel kernel = writer_.finish("problem.run();", layout_.row_threads * layout_.column_threads);
    kernel.grid[0] = blocks_;
    kernel.is_reversible = true;
    kernel.shared_bytes = shared_bytes_for(body_, layout_);
    return kernel;
  }

 private:
  bool loops() const { return iterations_ != 1; }
  int columns_per_thread() const { return layout_.column_vector_width * layout_.column_steps; }

  Expr thread_variable(std::string text, const Expr& extent) {
    return lowering_.indices().variable(lowering_.graph().value("index_t", std::move(text), {}),
                                        extent);
  }
  Expr column_thread() { return thread_variable("Threads::column()", layout_.column_threads); }

  std::vector<Coordinate> thread_rows() {
    const Expr slot = thread_variable("index_t(block)", blocks_) * layout_.row_threads +
                      thread_variable("Threads::row()", layout_.row_threads);
    const Expr& period = layout_.row_period;
    const Expr first = floor_div(slot, period) * layout_.row_steps * period + mod(slot, period);
    // Where tiles are whole a thread has all its rows or none, and then they can share loads.
    const auto tiles = exact_div(body_.rows, period * layout_.rows_per_thread());
    std::vector<Coordinate> rows;
    for (int step = 0; step < layout_.row_steps; ++step) {
      for (int i = 0; i < layout_.row_vector_width; ++i) {
        rows.push_back(bounded((first + period * step) * layout_.row_vector_width + i, body_.rows));
        if (tiles) rows.back().exists = bounded(slot, *tiles * period).exists;
      }
    }
    return rows;
  }

  std::vector<Coordinate> thread_columns() {
    const Expr iteration = lowering_.indices().variable("pass", iterations_, ScalarGraph::loop);
    std::vector<Coordinate> columns;
    for (int step = 0; step < layout_.column_steps; ++step) {
      const Expr group =
          (iteration * layout_.column_steps + step) * layout_.column_threads + column_thread();
      for (int i = 0; i < layout_.column_vector_width; ++i) {
        columns.push_back(bounded(group * layout_.column_vector_width + i, body_.columns));
      }
    }
    return columns;
  }

  static std::string total_name(int instruction, int row) {
    return fmt::format("total{}_{}", instruction, row);
  }

  void expand() {
    const std::vector<Coordinate> columns = thread_columns();
    std::vector<ElementIndex> elements;
    std::vector<int> row_starts;
    for (const Coordinate& row : thread_rows()) {
      row_starts.push_back(static_cast<int>(elements.size()));
      for (const Coordinate& column : columns) elements.push_back({row, column});
    }
    const VectorLowering::Expansion expansion =
        lowering_.expand(body_, elements, [&](int i, int element) {
          return lowering_.graph().leaf(total_name(i, element / columns_per_thread()),
                                        ScalarGraph::results);
        });

    VectorLowering::Expansion once_a_row = expansion.subset(row_starts);
    for (ElementIndex& element : once_a_row.elements)
      element[column_variable] = {0, {-column_thread()}};
    for (const Store& store : body_.stores) {
      std::ranges::copy(lowering_.write(body_, store, store.per_row ? once_a_row : expansion),
                        std::back_inserter(store.per_row ? row_stores_ : element_stores_));
    }

    const std::vector<int> stages = stage_of_each_instruction();
    for (int i = 0; i < std::ssize(body_.code); ++i) {
      if (!is_reduce(body_.code[i])) continue;
      const std::optional<Variance> variance = variance_of(body_, body_.code[i]);
      const bool gathers = loops() && variance && stages[variance->x] == 0 &&
                           (!variance->mask || stages[*variance->mask] == 0);
      for (int row = 0; row < layout_.rows_per_thread(); ++row) {
        stages_[stages[i]].push_back(gathers ? gathered_variance(i, row, *variance, expansion)
                                             : reduction_of(i, row, expansion));
      }
    }
  }

  /// How many reductions, one after another, each instruction has behind it.
  std::vector<int> stage_of_each_instruction() const {
    std::vector<int> stages;
    std::vector<int> binds;
    for (const Instruction& instruction : body_.code) {
      int stage = 0;
      for (const int operand : instruction.operands) stage = std::max(stage, stages[operand]);
      Instruction copy = instruction;
      for_each_expr(copy, [&](const Expr& expr) {
        for (const int bind : binds) {
          if (expr.uses(body_.code[bind].variable)) stage = std::max(stage, stages[bind]);
        }
      });
      if (instruction.kind == Instruction::Kind::bind) binds.push_back(std::ssize(stages));
      stages.push_back(stage + (is_reduce(instruction) ? 1 : 0));
    }
    return stages;
  }

  Reduction reduction_of(int index, int row, const VectorLowering::Expansion& expansion) {
    const Instruction& instruction = body_.code[index];
    const ReduceOp op = instruction.combine;
    const DType dtype = instruction.dtype;
    Reduction reduction{&instruction, fmt::format("partial{}_{}", index, row),
                        total_name(index, row)};
    std::vector<Id> terms;
    if (loops()) terms.push_back(lowering_.graph().leaf(reduction.partial, ScalarGraph::loop));
    for (int i = 0; i < columns_per_thread(); ++i) {
      const int element = row * columns_per_thread() + i;
      const Id exists = lowering_.exists({expansion.elements[element][column_variable]});
      terms.push_back(lowering_.masked(exists, expansion.values[instruction.operands[0]][element],
                                       identity_of(op, dtype), dtype));
    }
    // A chain turns into fused multiply-adds. A few chains hide each other's latency.
    const size_t chains = std::min<size_t>(divide_up(4, layout_.rows_per_thread()), terms.size());
    for (size_t i = chains; i < terms.size(); ++i) {
      terms[i % chains] = lowering_.combine(op, dtype, terms[i % chains], terms[i]);
    }
    reduction.update = terms[0];
    for (size_t i = 1; i < chains; ++i) {
      reduction.update = lowering_.combine(op, dtype, reduction.update, terms[i]);
    }
    return reduction;
  }

  /// Where a row does not stay in registers, its variance is gathered while it is summed.
  Reduction gathered_variance(int index, int row, const Variance& variance,
                              const VectorLowering::Expansion& expansion) {
    const std::string name = fmt::format("deviations{}_{}", index, row);
    std::vector<Id> operands;
    std::vector<Id> conditions;
    for (int i = 0; i < columns_per_thread(); ++i) {
      const int element = row * columns_per_thread() + i;
      operands.push_back(expansion.values[variance.x][element]);
      const Id exists = lowering_.exists({expansion.elements[element][column_variable]});
      conditions.push_back(variance.mask ? lowering_.indices().both(
                                               exists, expansion.values[*variance.mask][element])
                                         : exists);
    }
    const std::vector<std::string_view> each(operands.size(), "$");
    const std::vector<std::string_view> each_bool(operands.size(), "bool($)");
    operands.insert(operands.end(), conditions.begin(), conditions.end());
    code_.line(fmt::format("RunningDeviations {};", name));
    gathering_.push_back(
        lowering_.graph().effect(fmt::format("{}.add({{{}}}, {{{}}})", name, fmt::join(each, ", "),
                                             fmt::join(each_bool, ", ")),
                                 operands));
    const Id mean =
        expansion.values[variance.mean][static_cast<size_t>(row) * columns_per_thread()];
    return {&body_.code[index], fmt::format("partial{}_{}", index, row), total_name(index, row),
            lowering_.graph().phrase(name + ".squares_about($)", {mean}), true};
  }

  void write_prologue() {
    if (!blocks_.is_constant()) {
      code_.line(fmt::format("if (index_t(block) >= {}) return wait_for_inputs();",
                             code_.use(lowering_.indices().index(blocks_))));
    }
    std::vector<Id> roots = row_stores_;
    roots.insert(roots.end(), element_stores_.begin(), element_stores_.end());
    for (const auto& [stage, reductions] : stages_) {
      for (const Reduction& reduction : reductions) roots.push_back(reduction.update);
    }
    constexpr ScalarGraph::Needs later = ScalarGraph::loop | ScalarGraph::results;
    code_.issue_loads(roots, later | ScalarGraph::inputs, early_constant_bytes);
    code_.line("wait_for_inputs();");
    code_.issue_loads(roots, later, early_input_bytes);
  }

  void over_columns(const std::vector<Id>& statements) {
    if (loops()) {
      code_.issue_loads(statements, ScalarGraph::loop);
      const std::string count = code_.use(lowering_.indices().index(iterations_));
      code_.line("#pragma unroll 1");
      code_.open(fmt::format("for (index_t pass = 0; pass < {}; ++pass)", count));
    }
    code_.write(statements);
    if (loops()) code_.close();
  }

  /// Reductions that do not depend on each other share a pass over the columns, and a barrier.
  void write_stage(const std::vector<Reduction>& reductions, bool ends_columns) {
    std::vector<Id> updates = std::exchange(gathering_, {});
    for (const auto& [instruction, partial, total, update, is_gathered] : reductions) {
      const DType dtype = instruction->dtype;
      code_.line(fmt::format("{} {} = {};", value_type(dtype), partial,
                             literal(identity_of(instruction->combine, dtype), dtype)));
      const Id statement = lowering_.graph().effect(partial + " = $", {update});
      if (is_gathered) {
        code_.write(std::span(&statement, 1));
      } else {
        updates.push_back(statement);
      }
    }
    if (!updates.empty()) over_columns(updates);

    const bool spans_warps = layout_.warps_per_row() > 1;
    std::vector<std::string> totals;
    for (const auto& [instruction, partial, total, update, is_gathered] : reductions) {
      const std::string_view type = value_type(instruction->dtype);
      const std::string_view combine = combiner_type(instruction->combine);
      std::string value =
          fmt::format("Threads::within_warp<{}>({}, {})", combine, partial, shared_used_);
      if (spans_warps) {
        code_.line(value + ";");
        value = fmt::format("Threads::across_warps<{}, {}>({})", combine, type, shared_used_);
      }
      totals.push_back(fmt::format("const {} {} = {};", type, total, value));
      shared_used_ += exchange_bytes(layout_, instruction->dtype);
    }
    if (spans_warps) code_.line("__syncthreads();");
    if (spans_warps && ends_columns)
      code_.line("if (Threads::column() >= Threads::in_warp) return;");
    for (const std::string& line : totals) code_.line(line);
  }

  const Body& body_;
  const LoopLayout& layout_;
  KernelWriter writer_;
  VectorLowering lowering_;
  Printer code_;
  Expr blocks_;
  Expr iterations_;
  std::map<int, std::vector<Reduction>> stages_;
  std::vector<Id> gathering_;  ///< Statements for the first pass.
  std::vector<Id> row_stores_;
  std::vector<Id> element_stores_;
  int shared_used_ = 0;
};

}  // namespace

int LoopLayout::warps_per_row() const {
  const int in_warp = rows_adjacent ? std::max(warp_size / row_threads, 1) : warp_size;
  return std::max(column_threads / in_warp, 1);
}

std::string LoopLayout::name() const {
  const auto axis = [](std::string_view what, int threads, int steps, int vector_width) {
    return fmt::format("{} {}x{}x{}", what, threads, steps, vector_width);
  };
  const bool is_tiled = row_steps > 1 && row_period != row_threads;
  std::string rows = axis(is_tiled ? "tiles" : "rows", row_threads, row_steps, row_vector_width);
  if (column_threads * column_steps * column_vector_width == 1) return rows;
  const std::string columns = axis("columns", column_threads, column_steps, column_vector_width);
  return rows_adjacent ? rows + " " + columns : columns + " " + rows;
}

int shared_bytes_for(const Body& body, const LoopLayout& layout) {
  int bytes = 0;
  for (const Instruction& instruction : body.code) {
    if (is_reduce(instruction)) bytes += exchange_bytes(layout, instruction.dtype);
  }
  return bytes * layout.rows_per_thread();
}

Kernel loop_kernel(const TacticRequest& request, const Body& body, const LoopLayout& layout) {
  return LoopWriter(request, body, layout).write();
}

}  // namespace quench::cuda
