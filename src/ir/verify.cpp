#include "ir/verify.h"

#include <algorithm>

#include "base/error.h"
#include "ir/text.h"

namespace quench {
namespace {

bool agree(std::span<const Expr> a, std::span<const Expr> b) {
  return std::ranges::equal(a, b,
                            [](const Expr& x, const Expr& y) { return !provably_differ(x, y); });
}

std::span<const Expr> without_last(const Shape& shape, size_t count) {
  return std::span(shape).first(shape.size() - count);
}

Shape with_last(std::span<const Expr> batch, const Expr& rows, const Expr& columns) {
  Shape shape(batch.begin(), batch.end());
  shape.insert(shape.end(), {rows, columns});
  return shape;
}

bool uses_only(std::span<const Expr> list, size_t variables) {
  return variables >= 64 || std::ranges::all_of(list, [&](const Expr& expr) {
           return expr.variable_mask() >> variables == 0;
         });
}

bool accepts(ScalarOp op, DType dtype) {
  if (op == ScalarOp::round_e4m3) return dtype == DType::f32;
  if (op >= ScalarOp::sqrt && op <= ScalarOp::erf) return is_float(dtype);
  const bool on_bits =
      op == ScalarOp::bit_not || (op >= ScalarOp::bit_and && op <= ScalarOp::shift_right);
  return !on_bits || !is_float(dtype);
}

/// Checks one node: a call operator for each primitive.
class Checker {
 public:
  explicit Checker(Value node) : node_(node), shape_(node->shape), operands_(node->operands) {}

  void check() const {
    expect(is_native(node_->dtype), "a type that kernels handle");
    expect(uses_only(shape_, 0), "a shape without variables");
    for (const Expr& size : shape_) expect(!provably_less(size, 0), "no negative size");
    for (const Value operand : operands_) {
      expect(operand->graph == node_->graph && operand->id < node_->id, "earlier operands");
    }
    std::visit(*this, node_->op);
  }

  void operator()(const op::Input& op) const {
    expect_operands(0);
    const std::vector<Port>& inputs = node_->graph->inputs;
    expect(
        op.position >= 0 && op.position < std::ssize(inputs) && inputs[op.position].value == node_,
        "one of the graph's inputs");
  }

  void operator()(const op::Constant& op) const {
    expect_operands(0);
    const Tensor& tensor = op.peek();
    expect(tensor.dtype == node_->dtype && static_dims(shape_) == tensor.dims, "its tensor's type");
    expect(tensor.bytes.size() >= byte_size(tensor.dtype, tensor.size()), "all of its elements");
  }

  void operator()(const op::Sizes& op) const {
    expect_operands(0);
    expect(!is_float(node_->dtype), "an integer or bool type");
    expect(node_->size() == Expr(std::ssize(op.elements)), "one expression for each element");
    expect(uses_only(op.elements, 0), "elements without variables");
  }

  void operator()(const op::Iota& op) const {
    expect_operands(0);
    expect(node_->dtype == DType::i64, "the type i64");
    expect(uses_only({&op.element, 1}, shape_.size()), "only its own variables");
  }

  void operator()(const op::Pointwise& op) const {
    expect_operands(operand_count(op.scalar));
    const DType from = operands_.back()->dtype;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const bool is_condition = op.scalar == ScalarOp::select && i == 0;
      expect_type(operands_[i], is_condition ? DType::boolean : from, shape_);
    }
    expect(accepts(op.scalar, from), "a type on which the operation is defined");
    expect(op.scalar == ScalarOp::cast ||
               node_->dtype == (is_comparison(op.scalar) ? DType::boolean : from),
           "the operation's result type");
  }

  void operator()(const op::Reindex& op) const {
    expect_operands(1);
    expect_index(op.index, shape_.size());
    expect(uses_only(op.guard, shape_.size()), "a guard over its own variables");
  }

  void operator()(const op::Gather& op) const {
    expect_operands(1 + std::ssize(op.extents));
    expect_index(op.index, shape_.size() + op.extents.size());
    expect_positions(1, shape_);
  }

  void operator()(const op::Scatter& op) const {
    expect_operands(2 + std::ssize(op.extents));
    expect_type(operands_[0], node_->dtype, shape_);
    expect(operands_[1]->dtype == node_->dtype, "updates of its own type");
    expect_index(op.index, operands_[1]->shape.size() + op.extents.size());
    expect_positions(2, operands_[1]->shape);
  }

  void operator()(const op::Concat& op) const {
    expect(op.axis >= 0 && op.axis < node_->rank(), "one of its axes");
    Expr total = 0;
    for (const Value part : operands_) {
      expect(part->rank() == node_->rank(), "parts of its own rank");
      Shape wanted = shape_;
      wanted[op.axis] = part->shape[op.axis];
      expect_type(part, node_->dtype, wanted);
      total = total + wanted[op.axis];
    }
    expect(!provably_differ(total, shape_[op.axis]), "parts that add up to its size");
  }

  void operator()(const op::Reduce& op) const {
    expect_operands(1);
    expect(op.axes >= 0 && op.axes <= operands_[0]->rank(), "no more axes than the operand has");
    expect_type(node_, operands_[0]->dtype, without_last(operands_[0]->shape, op.axes));
  }

  void operator()(const op::Scan& /*op*/) const {
    expect_operands(1, 1);
    expect_type(node_, operands_[0]->dtype, operands_[0]->shape);
  }

  void operator()(const op::Sort& /*op*/) const {
    expect_operands(1, 1);
    Shape shape = operands_[0]->shape;
    if (!shape.empty() && !shape_.empty()) shape.back() = shape_.back();
    expect_type(node_, DType::i64, shape);
  }

  void operator()(const op::Nms& op) const {
    expect_operands(2, 2);
    expect(op.limit > 0, "a positive limit");
    Shape shape = operands_[0]->shape;
    expect(shape.size() == 3 && operands_[0]->dtype == DType::f32, "f32 scores with three axes");
    expect_type(node_, DType::i64, Shape{shape[0], shape_.back()});
    shape.emplace_back(4);
    expect_type(operands_[1], DType::f32, shape);
  }

  void operator()(const op::MatMul& /*op*/) const {
    expect_operands(2, 2);
    const auto batch = without_last(shape_, 2);
    const Expr& depth = operands_[0]->shape.back();
    expect_factor(operands_[0], with_last(batch, shape_[batch.size()], depth));
    expect_factor(operands_[1], with_last(batch, shape_.back(), depth));
  }

  void operator()(const op::PackedMatMul& op) const {
    const PackedFormat& format = op.format;
    expect(format.is_valid() && shape_.size() == 2, "a valid format and two axes");
    expect_operands(4 + (format.common_zero ? 0 : 1) + (format.has_gains ? 1 : 0), 1);
    const Expr& depth = operands_[0]->shape.back();
    expect(depth.is_constant() && shape_[1].is_constant(), "weights of a fixed size");
    expect_factor(operands_[0], {shape_[0], depth});
    const int64_t n = shape_[1].constant();
    const int64_t k = depth.constant();
    const Shape blocks = format.blocks_shape(n, k);
    expect_type(operands_[op.codes], DType::u8, format.codes_shape(n, k));
    expect_type(operands_[op.scales], DType::f32, blocks);
    expect_type(operands_[op.factors], DType::f32, Shape{blocks[0], 1, blocks[2]});
    if (!format.common_zero) {
      const Value zeros = operands_[op.zeros];
      expect_type(zeros, zeros->dtype == DType::u8 ? DType::u8 : DType::f32, blocks);
    }
    if (format.has_gains) expect_type(operands_.back(), DType::f32, Shape{format.padded_k(k)});
  }

  void operator()(const op::Conv& op) const {
    expect_operands(2, 2);
    const size_t spatial = shape_.size() - 2;
    expect(
        op.strides.size() == spatial && op.dilations.size() == spatial && op.pads.size() == spatial,
        "a stride, a dilation and a pad for each spatial axis");
    for (size_t axis = 0; axis < spatial; ++axis) {
      expect(op.strides[axis] > 0 && op.dilations[axis] > 0, "positive strides and dilations");
      expect(!provably_less(op.pads[axis], 0), "no negative pad");
    }
    Shape x = operands_[0]->shape;
    Shape w = operands_[1]->shape;
    expect(x.size() == shape_.size() && w.size() == shape_.size(), "operands of its own rank");
    expect(static_dims(w).has_value(), "weights of a fixed shape");
    expect(op.groups > 0 && w[0].constant() % op.groups == 0, "groups that divide the outputs");
    x.front() = shape_.front();
    x.back() = w.back() * op.groups;
    w.front() = shape_.back();
    expect_factor(operands_[0], x);
    expect_factor(operands_[1], w);
  }

  void operator()(const op::Attention& /*op*/) const {
    expect_operands(5, 2);
    const auto batch = without_last(shape_, 2);
    const Expr& queries = shape_[batch.size()];
    const Expr& keys = operands_[3]->shape.back();
    const Expr& depth = operands_[0]->shape.back();
    expect(depth.is_constant() && shape_.back().is_constant(), "fixed head sizes");
    expect_factor(operands_[0], with_last(batch, queries, depth));
    expect_factor(operands_[1], with_last(batch, keys, depth));
    expect_factor(operands_[2], with_last(batch, keys, shape_.back()), 2);
    expect_type(operands_[3], DType::f32, with_last(batch, queries, keys));
    expect_type(operands_[4], DType::f32, with_last(batch, queries, keys));
  }

 private:
  void expect(bool condition, std::string_view expectation) const {
    if (condition) return;
    std::string lines;
    for (const Value operand : operands_) lines += "\n  " + to_string(operand);
    fail("internal error: expected the last of these nodes to have {}. Please report this{}\n  {}",
         expectation, lines, to_string(node_));
  }

  void expect_operands(int64_t count, int least_rank = 0) const {
    expect(std::ssize(operands_) == count, "the right number of operands");
    const auto has_enough_axes = [&](Value value) { return value->rank() >= least_rank; };
    expect(has_enough_axes(node_) && std::ranges::all_of(operands_, has_enough_axes), "more axes");
  }

  void expect_type(Value value, DType dtype, std::span<const Expr> shape) const {
    expect(value->dtype == dtype, "matching types");
    expect(agree(value->shape, shape), "matching shapes");
  }

  /// An operand of a product, with the type of the `like`-th.
  void expect_factor(Value value, const Shape& shape, int like = 0) const {
    for (const DType dtype : {value->dtype, node_->dtype}) {
      expect(dtype == DType::f32 || is_half(dtype), "the type f32, f16 or bf16");
    }
    expect_type(value, operands_[like]->dtype, shape);
  }

  void expect_index(const Index& index, size_t variables) const {
    expect(operands_[0]->dtype == node_->dtype, "the type of its data");
    expect(index.size() == operands_[0]->shape.size(), "a coordinate for each axis of its data");
    expect(uses_only(index, variables), "an index over its own variables");
  }

  void expect_positions(size_t first, const Shape& shape) const {
    for (const Value position : std::span(operands_).subspan(first)) {
      expect(is_integer(position->dtype), "integer positions");
      expect(agree(position->shape, shape), "positions of the full shape");
    }
  }

  Value node_;
  const Shape& shape_;
  const std::vector<Value>& operands_;
};

}  // namespace

void verify(const Graph& graph) {
  for (const Value node : graph.live_nodes()) Checker(node).check();
}

}  // namespace quench
