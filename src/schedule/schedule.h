#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "passes/product_math.h"

/// What a back end compiles: buffers, and fused regions lowered to scalar code over index
/// expressions. Offsets and strides count elements.
namespace quench {

/// Flat memory. A back end may assume that each is 16-byte aligned, and that no two overlap unless
/// it has asked for aliases. Even then no region reads an element that it writes.
struct Buffer {
  enum class Kind : std::uint8_t { input, output, constant, temporary };
  Kind kind = Kind::temporary;
  DType dtype = DType::f32;  ///< Native, or FP8. A bool is one byte, 0 or 1.
  Expr size;
  int position = 0;  ///< Among the inputs or the outputs.
  /// May lie in the model file, and have another type: a back end keeps its own copy, in `dtype`.
  Tensor constant;
  OriginPtr origin;
  int64_t row_size = 0;  ///< The last dimension of its value, if that is fixed.
  /// Another temporary, no alias itself, that has the same memory. See aliasing.h.
  std::optional<int> alias;
  Value recipe = nullptr;  ///< Of that copy, if it is made of weights. See ir/recipes.h.
};

/// One element of a buffer. Where the guard fails the offset may be wild: a load then gives 0,
/// and a store does nothing.
struct Access {
  int buffer = 0;
  Expr offset;
  Guard guard;
  bool operator==(const Access&) const = default;
};

/// One scalar step. Its operands are earlier instructions of the same list.
struct Instruction {
  enum class Kind : std::uint8_t {
    constant,   ///< `number`.
    parameter,  ///< That of Schedule::parameters whose position is `number`, as f32.
    index,      ///< `expr`, as i64.
    within,     ///< Whether `access.guard` holds, as bool.
    load,       ///< `access`, converted to `dtype`.
    apply,      ///< `scalar` of the operands.
    bind,       ///< Defines variable `variable`: the integer operand clamped to [0, `expr`).
    reduce,     ///< `combine` of the operand over all the columns of this row.
    result,     ///< The task's result at this row and column.
    partner,    ///< After a MatMul: the operand in the other column of an aligned pair.
    moment,     ///< The Moment `number` of this row of a MatMul's a (see moments.h).
  };
  Kind kind = Kind::constant;
  /// Half types appear only on a cast, which rounds and goes on as f32.
  DType dtype = DType::f32;
  std::vector<int> operands;
  Scalar number = 0.0;
  Expr expr;
  Access access;
  ScalarOp scalar = ScalarOp::cast;
  ReduceOp combine = ReduceOp::sum;
  int variable = 0;  ///< Above every loop variable. Expressions that use it come later.
  /// Must give the same bits wherever it is compiled: no fused multiply-add, no approximation.
  bool exact = false;
  bool operator==(const Instruction&) const = default;
};

/// Converts the value to the buffer's type and writes it. A float that goes to a byte fits there.
struct Store {
  Access access;
  int value = 0;
  bool per_row = false;  ///< Once for each row, rather than for each row and column.
  /// For a scatter, whose offsets may collide: merge with what is there, atomically.
  std::optional<ReduceOp> combine;
};

inline constexpr int row_variable = 0;
inline constexpr int column_variable = 1;

/// For each row of a matrix, `slots` pairs of floats. They add up to the sum of the row's elements
/// and the sum of their squares. Which columns a pair covers is up to the kernel that writes it.
struct RowSums {
  int buffer = 0;
  int slots = 0;  ///< A multiple of 8. Those that a kernel has no use for hold zeros.
};

/// Floats in the shape [image, slot, column, 2]. Over the slots they add up to the sum of a column
/// of the image's rows, and the sum of its squares. Which rows a slot covers is up to the kernel.
struct ColumnSums {
  int buffer = 0;
  int slots = 0;
  int64_t image_rows = 0;
};

/// Code to run for each of rows x columns elements. Without a task or a reduction the split
/// carries no meaning, and `rows` is 1. Either count may be 0 at run time.
struct Body {
  Expr rows = 1;
  Expr columns = 1;
  std::vector<Instruction> code;
  std::vector<Store> stores;
  /// After a product: where the sums of instruction `summed` go, in at most one of two forms. See
  /// moments.h and column_sums.h.
  std::optional<RowSums> row_sums;
  std::optional<ColumnSums> column_sums;
  int summed = 0;

  /// The buffer of either.
  std::optional<int> sums_buffer() const {
    if (row_sums) return row_sums->buffer;
    return column_sums ? std::optional(column_sums->buffer) : std::nullopt;
  }
};

/// An operand that is computed where it is needed, over variables_over(shape). Its value is that
/// of the last instruction. It has no reductions.
struct Function {
  Shape shape;
  std::vector<Instruction> code;
};

/// An operand that lies in memory. A stride is 0 on a broadcast axis and on one of size 1.
struct Strided {
  int buffer = 0;
  Expr offset;
  Shape shape;
  std::vector<Expr> strides;
};

/// The buffers of an op::PackedMatMul beside its codes. All are constants. The scales and the gains
/// have the type of `a`.
struct PackedWeights {
  PackedFormat format;
  int scales = 0;
  int factors = 0;
  std::optional<int> zeros, gains;
};

/// See op::MatMul. Rows are batch x m and columns are n. A constant `b` is dense.
struct MatMulTask {
  Strided a;
  Strided b;
  Math math = Math::f32;
  std::optional<RowSums> sums_of_a;  ///< If set, the body's moments come from these.
  /// If set, `b` has the buffer of the codes, and the shape of the weights that they stand for.
  std::optional<PackedWeights> packed;
};

/// See op::Conv. Rows are n x spatial and columns are o. `w` is dense, and the channels of `x` are
/// adjacent.
struct ConvTask {
  Strided x;
  Strided w;
  op::Conv conv;
  Shape result;
  Math math = Math::f32;
  /// Whether the sums may be rounded to the operands' type on their way to the body.
  bool may_round_result = true;
};

/// See op::Attention. Rows are batch x m and columns are e. All five functions give f32. Those of
/// q, k and v are mostly one load, from a buffer of any float type with any axis adjacent; with
/// few queries k and v may also choose among several, as a cache and a new token.
struct AttentionTask {
  Function q, k, v, scale, bias;
  Math math = Math::f32;
  bool zeroes_nan_rows = false;
  /// With few queries: where each element of k or v is written as it is read, over that function's
  /// variables. Of the heads that share an element, the guard picks the first.
  std::optional<Access> k_copy, v_copy;
};

/// See op::Scan and op::Sort. The operand's shape is {rows, columns}.
struct ScanTask {
  Function operand;
  ReduceOp combine = ReduceOp::sum;
};
struct SortTask {
  Function operand;
  bool descending = false;
};

/// See op::Nms. The shapes are {rows, n x classes} and {rows, n x classes, 4}.
struct NmsTask {
  Function scores, boxes;
  Expr classes;
  op::Nms rule;
};

using Task =
    std::variant<std::monostate, MatMulTask, ConvTask, AttentionTask, ScanTask, SortTask, NmsTask>;

/// A MatMul whose `a` is what one store of a region's body writes. See chains.h.
struct NextProduct {
  MatMulTask task;
  Body body;
  int store = 0;
  bool is_stored = false;  ///< Whether that store is still needed.
};

/// Pointwise steps that a product applies to its first operand, but not to the padding. See
/// prologues.h.
struct Prologue {
  /// Over images and channels. Its `result` is the element in memory, and its store is never made.
  Body body;
  Expr image_pitch;  ///< Of the operand.
};

/// One unit of work: a task with the body that consumes its result (and has no reductions), or a
/// body alone. It never reads a buffer that it writes.
struct Region {
  Task task;
  Body body;
  std::vector<int> reads;
  /// Several regions may write one buffer: disjoint parts of a concat, or a scatter after the
  /// copy that it updates.
  std::vector<int> writes;
  /// The earlier regions that must finish first.
  std::vector<int> after;
  /// If false, every offset and count fits in 32 bits. An `index` instruction still may not.
  bool wide_indices = false;
  std::string kind;  ///< "matmul", "conv", "attention", "reduce", "pointwise", ...
  std::vector<OriginPtr> origins;
  /// A chain has one of these two, and a schedule's own regions have neither.
  std::optional<NextProduct> next;
  std::optional<Prologue> prologue;

  bool is_chain() const { return next || prologue; }
};

struct PortInfo {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
};

struct Schedule {
  std::vector<PortInfo> inputs;
  std::vector<PortInfo> outputs;
  std::vector<Expr> symbols;  ///< By id, with their ranges and hints.
  std::vector<Requirement> requirements;
  std::vector<Buffer> buffers;
  std::vector<Region> regions;  ///< In an order that can be run.
  /// Constants, none of them zero, that kernels are given at launch. See parameters.h.
  std::vector<float> parameters;
};

/// The access, if the function is one load and nothing else.
std::optional<Access> as_load(const Function& function);
/// Over variables_over(operand.shape).
Access access_of(const Strided& operand);
/// Applies `change` to every expression of the instruction.
void for_each_expr(Instruction& instruction, const std::function<void(Expr&)>& change);
/// For each instruction, whether its value changes with `variable`, directly or through operands
/// and bound variables. A `reduce` does not change with the column; a `result` changes with both.
std::vector<bool> varies_with(const std::vector<Instruction>& code, int variable);

bool pairs_columns(const Body& body);

/// The store by which a dense product writes all of the matrix, each row from one row of its own.
const Store* store_of_matrix(const Region& region, const Strided& matrix);
/// No region that stays may wait for one that goes.
void remove_regions(Schedule& schedule, const std::vector<bool>& unwanted);

std::string to_string(const Region& region);
std::string to_string(const Schedule& schedule);

}  // namespace quench
