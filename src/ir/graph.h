#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "ir/packed_format.h"
#include "ir/scalar_op.h"
#include "shape/shape.h"

namespace quench {

class Graph;
struct Node;

/// A tensor in a graph: the result of a node. Equal computations are the same node.
using Value = const Node*;

/// The primitives. Each is a node's `op`. Expressions in them use variables_over(node.shape)
/// unless they say otherwise.
namespace op {

struct Input {
  int position = 0;
  bool operator==(const Input&) const = default;
};

/// One that is made of the model's weights has a recipe, so that a refit can make it again. See
/// ir/recipes.h.
class Constant {
 public:
  explicit Constant(Tensor tensor, Value recipe = nullptr)
      : tensor_(std::move(tensor)), recipe_(recipe) {}

  /// Pins the weights behind it, since the caller may now rely on their values.
  const Tensor& tensor() const;
  /// For callers whose work is right for any other elements too, or that see to the recipe.
  const Tensor& peek() const { return tensor_; }
  Value recipe() const { return recipe_; }

  /// By content if small, else by address; and by recipe.
  bool operator==(const Constant& other) const;

 private:
  Tensor tensor_;
  Value recipe_;
};

/// A small integer or bool tensor of fixed shape whose elements are functions of the symbols.
struct Sizes {
  std::vector<Expr> elements;
  bool operator==(const Sizes&) const = default;
};

/// An i64 tensor whose element is a function of its own index and the symbols.
struct Iota {
  Expr element;
  bool operator==(const Iota&) const = default;
};

/// Every operand has the node's shape: broadcasts are views.
struct Pointwise {
  ScalarOp scalar = ScalarOp::cast;
  bool operator==(const Pointwise&) const = default;
};

/// result[i] = guard(i) ? operand[index(i)] : fill.
struct Reindex {
  Index index;
  Guard guard;
  Scalar fill = 0.0;
  bool operator==(const Reindex&) const = default;
};

/// result[i] = data[index(i, k)]. Operands: data, then integer tensors of the node's shape.
/// Variable rank + j is the j-th of those at i, clamped to [0, extents[j]).
struct Gather {
  Index index;
  Shape extents;
  bool operator==(const Gather&) const = default;
};

/// A copy of data, then result[index(i, k)] = updates[i] for every i. Operands: data, updates,
/// then integer tensors of the shape of updates, over which the variables run as for Gather.
/// An update is dropped if a coordinate of its index is negative.
struct Scatter {
  Index index;
  Shape extents;
  std::optional<ReduceOp> combine;  ///< Without one, any of several writers to a place wins.
  /// The graph's output that it is, if that holds `data` when a run starts. See passes/in_place.h.
  std::optional<int> in_place;
  bool operator==(const Scatter&) const = default;
};

struct Concat {
  int axis = 0;
  bool operator==(const Concat&) const = default;
};

/// Removes the operand's last `axes` axes.
struct Reduce {
  ReduceOp combine = ReduceOp::sum;
  int axes = 1;
  bool operator==(const Reduce&) const = default;
};

/// Inclusive, along the last axis.
struct Scan {
  ReduceOp combine = ReduceOp::sum;
  bool operator==(const Scan&) const = default;
};

/// The i64 positions that put the last axis in order. Stable; NaN is the greatest value. The node's
/// last axis may be shorter than the operand's, and then has only the first of them.
struct Sort {
  bool descending = false;
  bool operator==(const Sort&) const = default;
};

/// Non-maximum suppression. f32 scores[rows, n, classes] and boxes[rows, n, classes, 4] give
/// i64[rows, k]: the positions, among a row's n x classes, of the first k candidates that are kept,
/// and then -1. A box is two opposite corners.
///
/// The candidates are the best `limit` scores above -infinity; among equals, the first. In that
/// order, each is kept unless it overlaps a kept box of its class by more than `threshold`.
struct Nms {
  int64_t limit = 0;
  float threshold = 0;  ///< Of the intersection over the union.
  // Added to the sides of each box, and of their intersection, where coordinates count pixels.
  float box_margin = 0;
  float intersection_margin = 0;
  bool operator==(const Nms&) const = default;
};

/// a[batch.., m, k] and b[batch.., n, k] give [batch.., m, n]. Types: f32, f16 and bf16.
struct MatMul {
  bool operator==(const MatMul&) const = default;
};

/// x[n, spatial.., c] and w[o, window.., c / groups] give [n, spatial.., o]. Types as for MatMul.
/// The node's shape implies the padding at the far ends. All but n and spatial are fixed sizes.
struct Conv {
  Dims strides;
  Dims dilations;
  Shape pads;  ///< Zeros before each spatial axis; never negative.
  int64_t groups = 1;
  bool operator==(const Conv&) const = default;
};

/// softmax(dot(q, k) * scale + bias) times v. Operands: q[batch.., m, d], k[batch.., n, d],
/// v[batch.., n, e], then scale and bias, both f32[batch.., m, n] and never stored at that size.
/// d and e are fixed sizes. A row whose scores are all -infinity gives zeros.
///
/// Where the scale is 0 or the bias is below `masking_bias`, the score is the bias itself, whatever
/// q and k hold: that is how a select of the scores is expressed.
struct Attention {
  static constexpr float masking_bias = -1e30F;
  bool zeroes_nan_rows = false;  ///< Whether a row whose softmax is NaN gives zeros too.
  bool operator==(const Attention&) const = default;
};

/// A MatMul of a[m, k] by weights that stay packed. Operands: a, and then the fixed u8 codes, f32
/// scales, f32 factors[tiles, 1, tile_columns], u8 or f32 zeros and f32 gains[padded k]. The last
/// two are there if the format says so.
struct PackedMatMul {
  static constexpr int codes = 1, scales = 2, factors = 3, zeros = 4;
  PackedFormat format;
  bool operator==(const PackedMatMul&) const = default;
};

}  // namespace op

using Op = std::variant<op::Input, op::Constant, op::Sizes, op::Iota, op::Pointwise, op::Reindex,
                        op::Gather, op::Scatter, op::Concat, op::Reduce, op::Scan, op::Sort,
                        op::Nms, op::MatMul, op::Conv, op::Attention, op::PackedMatMul>;

/// The ONNX node that a primitive came from. The names are users' text.
struct Origin {
  std::string node;
  std::string op_type;
  std::string tensor;  ///< Its first output.
  /// The nodes whose work a pass has merged with this one's. Only reports read it.
  std::vector<std::shared_ptr<const Origin>> merged;
  /// Whether the operator keeps float32 whatever the engine's precision.
  bool needs_float32 = false;
};
using OriginPtr = std::shared_ptr<const Origin>;
/// To begin a message: `at Reshape "name", `. Empty if there is no origin.
std::string place_of(const OriginPtr& origin);

struct Node {
  Op op;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<Value> operands;

  Graph* graph = nullptr;
  int id = 0;  ///< Greater than that of every operand.
  OriginPtr origin;
  bool reads_inputs = false;   ///< Depends on the elements of an input.
  bool reads_symbols = false;  ///< Its shape or elements depend on a symbol.

  int rank() const { return static_cast<int>(shape.size()); }
  Expr size() const { return product(shape); }
  bool is_fixed() const { return !reads_inputs && !reads_symbols; }
  template <typename T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(op);
  }
};

struct Port {
  std::string name;
  Value value = nullptr;
};

/// A condition on the symbols, checked when shapes are set.
struct Requirement {
  enum class Kind : std::uint8_t { zero, nonnegative };
  Kind kind = Kind::zero;
  Expr expr;
  /// A guess that made the program better. Shapes that break it need another variant, whereas
  /// shapes that break a true requirement are the caller's mistake.
  bool assumed = false;
  std::string what;  ///< For the message: "the inner sizes must be equal".
  OriginPtr origin;

  bool holds(std::span<const int64_t> symbols) const;
  /// Throws Error unless it holds.
  void enforce(std::span<const int64_t> symbols) const;
};

/// Owns nodes, which never change. A pass adds nodes and points the outputs at them.
class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  /// By id. Each stands alone as the size of some input axis, or has been replaced everywhere.
  std::vector<Expr> symbols;
  std::vector<Requirement> requirements;
  /// Given to new nodes and requirements.
  OriginPtr origin;
  /// Whether the builder may assume what is true at the hints, such as that two dynamic sizes
  /// which meet in a broadcast are equal.
  bool may_assume = false;

  Expr add_symbol(Range range, int64_t hint);
  Value add_input(std::string name, DType dtype, Shape shape);

  /// Throw Error, with `what` and both values, if the condition provably fails.
  void require_equal(const Expr& a, const Expr& b, std::string_view what);
  void require_at_least(const Expr& a, const Expr& b, std::string_view what);
  /// True if a == b (or a >= b) is provable, is required already, or is now assumed.
  bool assume_equal(const Expr& a, const Expr& b);
  bool assume_at_least(const Expr& a, const Expr& b);
  /// Adds it as it is, unless another says as much.
  void add_requirement(Requirement requirement);
  /// Whether a requirement says that a >= b, in nearly those terms.
  bool requires_at_least(const Expr& a, const Expr& b) const;
  /// The size without the minima and maxima that the requirements decide.
  Expr simplified(const Expr& size) const;
  /// How many symbols the inputs' shapes set. They are the oldest.
  int input_symbols() const { return input_symbols_; }

  /// The size that broadcasting gives two sizes of which either may be 1 at run time. The same
  /// sizes give the same expression, in whatever order and however often they meet.
  Expr undecided_broadcast(const Expr& a, const Expr& b);

  /// Adds a node as it is, or finds its twin. Most code wants ir/builder.h instead.
  Value intern(Op op, DType dtype, Shape shape, std::vector<Value> operands);

  /// The nodes that the outputs depend on, operands first.
  std::vector<Value> live_nodes() const;
  int node_count() const { return static_cast<int>(nodes_.size()); }  ///< Bounds the ids.

 private:
  bool is_required(Requirement::Kind kind, const Expr& expr) const;

  struct Broadcast {
    Expr size;
    std::vector<Expr> of;
  };

  int input_symbols_ = 0;
  /// Where in `requirements` to look, by the hash of an expression's terms. Entries may be stale.
  std::unordered_multimap<uint64_t, size_t> requirement_positions_;
  std::vector<Broadcast> broadcasts_;
  std::deque<Node> nodes_;
  std::unordered_multimap<uint64_t, Value> twins_;
};

/// The nodes that `roots` depend on, and the roots, operands first.
std::vector<Value> nodes_behind(const std::vector<Value>& roots);

}  // namespace quench
