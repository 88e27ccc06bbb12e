#pragma once

#include <vector>

#include "schedule/lowering.h"
#include "schedule/storage.h"

namespace quench {

/// The unit of fusion: filling one place, or one part of it.
struct Work {
  enum class Kind : std::uint8_t {
    define,   ///< Computes a stored value. Later work in the region can use it directly.
    copy,     ///< Evaluates a value for some other place: an output, a slice of a concat, ...
    reduce,   ///< As define, with a row for each element.
    task,     ///< As define.
    scatter,  ///< Applies the updates of a Scatter.
  };
  struct Read {
    Place place;
    Expr offset;  ///< Over the row and column variables.
  };

  Kind kind = Kind::define;
  Value value = nullptr;
  Place place;
  Expr rows = 1;  ///< 1 for define, copy and scatter.
  Expr columns = 1;

  /// For a copy: the order of its columns, and where each element of the value goes.
  Traversal order;
  Expr offset;

  std::vector<Read> reads;
  int instructions = 0;

  bool is_elementwise() const { return kind == Kind::define || kind == Kind::copy; }
  bool defines() const { return kind != Kind::copy && kind != Kind::scatter; }
  Expr size() const { return rows * columns; }
};

/// All that must be done, producers first.
std::vector<Work> list_work(const Graph& graph, const std::vector<Value>& nodes,
                            const Storage& storage);

/// Adds the work's code, for element `position` of its rows x columns in row-major order, and
/// gives its store without the buffer. For a task this is only the `result` instruction.
Store lower_work(const Work& work, Lowering& lowering, const Expr& position);

inline Expr row_major_position(const Expr& rows, const Expr& columns) {
  return Expr::variable(row_variable, rows) * columns + Expr::variable(column_variable, columns);
}

}  // namespace quench
