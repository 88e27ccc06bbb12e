#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cpu/simd/simd.h"
#include "schedule/schedule.h"

/// Scalar code lowered to operations on tiles.
///
/// A tile is a box of the loops' index space that fits in the first-level cache. Each value is an
/// array over just the axes that it varies along, so a bias, a mask or the quotient of an outer
/// index costs little, and is not computed again until one of those axes moves.
namespace quench::cpu {

inline constexpr int64_t tile_lanes = 2048;

/// Bit i stands for axis i. The last axis is the innermost.
using Axes = uint64_t;
inline constexpr int max_axes = 63;
constexpr Axes axis_bit(int axis) { return Axes{1} << axis; }

/// In an Access: the memory that a task hands over with each box. `result` reads it too.
inline constexpr int window_buffer = -1;

/// Code to run at every index of a shape. It is over variables_over(shape).
struct Nest {
  Shape shape;
  Axes columns = 0;  ///< What `reduce` runs over, and `per_row` stores do not.
  std::vector<Instruction> code;
  std::vector<Store> stores;
  DType window_dtype = DType::f32;
};

/// A nest that writes the function's values to the window.
Nest nest_of(const Function& function, DType window_dtype);

/// An access, taken apart. Members name ops, and are -1 where there is nothing to add.
struct Addressing {
  int buffer = 0;
  int width = 0;  ///< Bytes in an element.
  int size = -1;  ///< Of the buffer.
  int base = -1;
  std::vector<int> strides;  ///< For each axis.
  /// The terms of the offset that are not linear: without the innermost axis, and with it.
  int outer_offsets = -1;
  int inner_offsets = -1;
  int mask = -1;
  /// For a store that merges with what is there, by its op's `map`.
  MapKernel unpack = nullptr;
  MapKernel pack = nullptr;
};

struct TileOp {
  enum class Kind : std::uint8_t {
    parameter,   ///< parameters[index], which is set once for a run.
    coordinate,  ///< Along axis `index`.
    map,
    chain,       ///< `links`, whose operands are ops.
    load,        ///< From places[index].
    store,       ///< The operand, or else the result of `links`, to places[index].
    fold,        ///< The operand, reduced over the tile's columns.
    accumulate,  ///< Folds, merged by `map` over a row's tiles. Operand 1 is the identity.
  };
  Kind kind = Kind::map;
  int width = 0;  ///< Bytes in a lane.
  std::array<int, 3> operands = {-1, -1, -1};
  int index = 0;
  MapKernel map = nullptr;
  FoldKernel fold = nullptr;
  ScalarOp scalar = ScalarOp::cast;
  DType from = DType::f32;
  DType to = DType::f32;
  std::optional<Link::Op> link;  ///< What does a map's work in a chain.
  std::vector<Link> links;
  bool is_read_in_place = false;  ///< A load that only chains read, so it need not be copied.

  Axes axes = 0;      ///< Those that the value varies along.
  Axes triggers = 0;  ///< It is computed again when the tile moves along one of these.
  int outlet = -1;  ///< The place of a store that follows at once, which a map may write to itself.
  size_t offset = 0;  ///< Of its lanes, in the runner's memory.
};

/// Ops to run for each tile, in order.
struct Pass {
  std::vector<int> ops;
  std::vector<int> accumulators;  ///< Those of the ops that start afresh with each row.
};

struct TileProgram {
  Shape shape;
  Axes columns = 0;
  std::vector<TileOp> ops;
  std::vector<Addressing> places;
  /// The low bytes of each are a lane: floats appear as their bits.
  std::vector<Expr> parameters;
  size_t bytes = 0;

  /// All there is to do, for tiles that hold whole rows.
  Pass whole;
  /// For longer rows: passes over the columns, each with the totals of those before. Then
  /// `per_row`.
  std::vector<Pass> column_passes;
  Pass per_row;

  Axes all_axes() const { return axis_bit(static_cast<int>(shape.size())) - 1; }
  /// The ops that an op reads, parameters aside.
  std::vector<int> inputs_of(const TileOp& op) const;
  /// Those that it reads or writes, after `others`.
  std::vector<int> buffers(std::vector<int> others = {}) const;
};

TileProgram lower(const Nest& nest, std::span<const Buffer> buffers);

/// Room for `count` lanes and for kernels to overrun them. It keeps arrays in different cache sets.
constexpr size_t lane_bytes(int64_t count, int width) {
  return (count * width + 63) / 64 * 64 + 192;
}

}  // namespace quench::cpu
