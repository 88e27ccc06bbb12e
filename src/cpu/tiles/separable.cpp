#include "cpu/tiles/separable.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>

#include "cpu/tiles/pieces.h"

namespace quench::cpu {
namespace {

constexpr int64_t most_lines = 1 << 14;

/// How a value depends on the axes that count the result's lines.
struct Dependence {
  std::optional<Expr> line;  ///< Through the number of one line of the source,
  bool is_other = false;     ///< or in any other way.
  int gathers = 0;           ///< The loads behind it that are irregular along the lanes.
};

/// The code of a value, with the number of its line as a variable.
struct Table {
  std::vector<Instruction> code;
  int64_t first = std::numeric_limits<int64_t>::max();
  int64_t last = std::numeric_limits<int64_t>::min();
  std::vector<int> readers;
};

bool is_fixed(const Expr& expr) {
  bool has_symbols = false;
  for_each_atom(expr, [&](const Atom& atom) { has_symbols |= atom.kind == Atom::Kind::symbol; });
  return !has_symbols;
}

class Tabulator {
 public:
  /// `lines` are the axes that count the result's lines, and `lanes` runs along one.
  Tabulator(Nest& nest, Axes lines, int lanes)
      : nest_(nest), lines_(lines), lanes_(lanes), axis_(std::countr_zero(lines)) {
    for (const Instruction& instruction : nest.code) dependences_.push_back(analyse(instruction));
  }

  std::vector<Nest> tabulate(int first_buffer) {
    std::vector<Nest> nests;
    for (const Table& table : find_tables()) {
      Nest filler = filler_of(table);
      const int64_t lanes_read = std::ssize(table.readers) * product(nest_.shape).hint();
      if (product(filler.shape).hint() > lanes_read / 4 * 3) continue;
      connect(table, filler, first_buffer + static_cast<int>(nests.size()));
      nests.push_back(std::move(filler));
    }
    return nests;
  }

 private:
  int64_t line_count() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank_of(nest_); ++axis) {
      if (lines_ & axis_bit(axis)) count *= nest_.shape[axis].constant();
    }
    return count;
  }

  /// The line whose number the offset is linear in, with its stride.
  std::optional<std::pair<Expr, int64_t>> line_of(const Expr& offset) const {
    for (const Term& term : offset.terms()) {
      if (term.factors.size() != 1 || term.factors[0]->variable_mask != lines_) continue;
      const Expr line = Expr::of(term.factors[0]);
      if (is_fixed(line) && ((offset - line * term.coefficient).variable_mask() & lines_) == 0) {
        return std::pair(line, term.coefficient);
      }
    }
    return std::nullopt;
  }

  Dependence analyse(const Instruction& instruction) const {
    const Expr& offset = instruction.access.offset;
    Axes elsewhere = instruction.expr.variable_mask();
    for (const Expr& condition : instruction.access.guard) elsewhere |= condition.variable_mask();
    Dependence own = {.is_other = (elsewhere & lines_) != 0};
    if ((offset.variable_mask() & lines_) != 0) {
      const auto found = line_of(offset);
      if (!found) return {.is_other = true};
      own.line = found->first;
      own.gathers = offset.uses(lanes_) && !stride_of(offset, lanes_) ? 1 : 0;
    }
    for (const int operand : instruction.operands) {
      const Dependence& theirs = dependences_[operand];
      own.is_other |= theirs.is_other || (own.line && theirs.line && own.line != theirs.line);
      if (theirs.line) own.line = theirs.line;
      own.gathers = std::min(own.gathers + theirs.gathers, 2);
    }
    return own;
  }

  /// Of the last values that depend on just one line.
  std::vector<Table> find_tables() const {
    std::vector<bool> ends(nest_.code.size());
    for (size_t i = 0; i < nest_.code.size(); ++i) {
      if (!dependences_[i].is_other) continue;
      for (const int operand : nest_.code[i].operands) ends[operand] = true;
    }
    std::vector<Table> tables;
    for (int i = 0; i < std::ssize(nest_.code); ++i) {
      const auto& [line, is_other, gathers] = dependences_[i];
      if (!ends[i] || !line || is_other || gathers < 2 || nest_.code[i].dtype != DType::f32)
        continue;
      std::vector<Instruction> code;
      std::vector<int> positions(nest_.code.size(), -1);
      copy_code(i, code, positions);
      auto table = std::ranges::find(tables, code, &Table::code);
      if (table == tables.end()) table = tables.insert(table, {std::move(code)});
      table->readers.push_back(i);
      cover(*line, *table);
    }
    return tables;
  }

  int copy_code(int value, std::vector<Instruction>& code, std::vector<int>& positions) const {
    if (positions[value] >= 0) return positions[value];
    Instruction copy = nest_.code[value];
    for (int& operand : copy.operands) operand = copy_code(operand, code, positions);
    if (const auto found = line_of(copy.access.offset)) {
      const auto& [line, stride] = *found;
      copy.access.offset = copy.access.offset + (Expr::variable(axis_, most_lines) - line) * stride;
    }
    code.push_back(std::move(copy));
    return positions[value] = static_cast<int>(code.size()) - 1;
  }

  /// By trying each, since a range may be wider than the lines that exist.
  void cover(const Expr& line, Table& table) const {
    Dims index(nest_.shape.size());
    for (int64_t i = 0, count = line_count(); i < count; ++i) {
      int64_t rest = i;
      for (int axis = 0; axis < rank_of(nest_); ++axis) {
        if ((lines_ & axis_bit(axis)) == 0) continue;
        index[axis] = rest % nest_.shape[axis].constant();
        rest /= nest_.shape[axis].constant();
      }
      table.first = std::min(table.first, line.hint(index));
      table.last = std::max(table.last, line.hint(index));
    }
  }

  /// Without its store.
  Nest filler_of(const Table& table) const {
    Nest filler = {nest_.shape, 0, table.code};
    Axes used = 0;
    for_each_expr(filler, [&](const Expr& expr) { used |= expr.variable_mask(); });
    for (int axis = 0; axis < rank_of(nest_); ++axis) {
      Expr& size = filler.shape[axis];
      if ((used & axis_bit(axis)) == 0 && provably_less(0, size)) size = 1;
    }
    filler.shape[axis_] = table.last - table.first + 1;
    const Expr line = variables_over(filler.shape)[axis_] + table.first;
    for_each_expr(filler, [&](Expr& expr) { expr = substitute(expr, axis_, line); });
    return filler;
  }

  void connect(const Table& table, Nest& filler, int buffer) {
    Index index = variables_over(filler.shape);
    const int value = static_cast<int>(table.code.size()) - 1;
    filler.stores = {{{buffer, flatten(index, filler.shape)}, value}};
    for (const int reader : table.readers) {
      index[axis_] = dependences_[reader].line.value_or(0) - table.first;
      nest_.code[reader] = {.kind = Instruction::Kind::load,
                            .access = {buffer, flatten(index, filler.shape)}};
    }
  }

  Nest& nest_;
  Axes lines_;
  int lanes_;
  int axis_;  ///< The first of the lines' axes, which a table has in place of them all.
  std::vector<Dependence> dependences_;
};

/// Whether the axes have fixed sizes, with more than one line but not very many.
bool has_countable_lines(const Nest& nest, Axes lines) {
  Expr count = 1;
  for (int axis = 0; axis < rank_of(nest); ++axis) {
    if ((lines & axis_bit(axis)) == 0) continue;
    if (!nest.shape[axis].is_constant()) return false;
    count = count * nest.shape[axis];
  }
  return count.constant() > 1 && count.constant() <= most_lines;
}

/// Its loads would still sway the order of the loops.
void blank_dead_code(Nest& nest) {
  std::vector<bool> is_live(nest.code.size());
  for (const Store& store : nest.stores) is_live[store.value] = true;
  for (size_t i = nest.code.size(); i-- > 0;) {
    if (!is_live[i]) nest.code[i] = {};
    for (const int operand : nest.code[i].operands) is_live[operand] = true;
  }
}

}  // namespace

std::vector<Nest> tabulate_lines(Nest& nest, int first_buffer) {
  if (nest.columns != 0 || nest.stores.empty() ||
      std::ranges::count(nest.code, Instruction::Kind::bind, &Instruction::kind) != 0) {
    return {};
  }
  int lanes = rank_of(nest) - 1;
  while (lanes >= 0 && stride_of(nest.stores[0].access.offset, lanes) != Expr(1)) --lanes;
  if (lanes < 0) return {};
  std::vector<Axes> tried;
  for (size_t i = 0; i < nest.code.size(); ++i) {
    const Expr offset = nest.code[i].access.offset;
    if (!offset.uses(lanes) || stride_of(offset, lanes)) continue;
    for (const Term& term : offset.terms()) {
      const Axes lines = term.factors.back()->variable_mask;
      if (term.factors.back()->kind == Atom::Kind::variable || (lines & axis_bit(lanes)) != 0 ||
          std::ranges::count(tried, lines) != 0 || !has_countable_lines(nest, lines)) {
        continue;
      }
      tried.push_back(lines);
      std::vector<Nest> fillers = Tabulator(nest, lines, lanes).tabulate(first_buffer);
      if (fillers.empty()) continue;
      blank_dead_code(nest);
      return fillers;
    }
  }
  return {};
}

}  // namespace quench::cpu
