#include "cuda/codegen/gemm/gemm.h"

#include <numeric>

namespace quench::cuda {
namespace {

bool is_one(const Expr& size) { return size == Expr(1); }

RowAxis plain_axis(const Expr& size, const Expr& pitch) { return {size, pitch, size}; }

/// Whether the axis has neither window nor padding, and so is a strided axis of a matrix.
bool is_plain(const RowAxis& axis) { return axis.window == 1 && !axis.reads_padding(); }

void append_axis(std::vector<RowAxis>& axes, RowAxis axis) {
  if (is_plain(axis)) {
    if (is_one(axis.size)) return;
    axis = plain_axis(axis.size, axis.pitch * axis.stride);
    if (!axes.empty() && is_plain(axes.back()) &&
        provably_equal(axes.back().pitch, axis.size * axis.pitch)) {
      axes.back() = plain_axis(axes.back().size * axis.size, axis.pitch);
      return;
    }
  }
  axes.push_back(axis);
}

void append_axis(std::vector<BatchAxis>& axes, const BatchAxis& axis) {
  if (is_one(axis.size)) return;
  if (!axes.empty() && provably_equal(axes.back().a_pitch, axis.size * axis.a_pitch) &&
      provably_equal(axes.back().b_pitch, axis.size * axis.b_pitch)) {
    axes.back() = {axes.back().size * axis.size, axis.a_pitch, axis.b_pitch};
  } else {
    axes.push_back(axis);
  }
}

GemmOperand operand_of(const Schedule& schedule, const Strided& operand) {
  return {operand.buffer, operand.offset, operand.strides.back(),
          schedule.buffers[operand.buffer].kind};
}

Gemm matmul_gemm(const Schedule& schedule, const MatMulTask& task) {
  const Strided& a = task.a;
  const Strided& b = task.b;
  const size_t m_axis = a.shape.size() - 2;
  Gemm result{.math = task.math,
              .columns = b.shape[m_axis],
              .column_pitch = b.strides[m_axis],
              .channels = a.shape.back(),
              .a = operand_of(schedule, a),
              .b = operand_of(schedule, b)};
  // Inner batch axes that share one B are only more rows.
  size_t batch_rank = m_axis;
  while (batch_rank > 0 && b.strides[batch_rank - 1] == Expr(0)) --batch_rank;
  for (size_t axis = 0; axis <= m_axis; ++axis) {
    if (axis < batch_rank) {
      append_axis(result.batch_axes, {a.shape[axis], a.strides[axis], b.strides[axis]});
    } else {
      append_axis(result.row_axes, plain_axis(a.shape[axis], a.strides[axis]));
    }
  }
  return result;
}

Gemm conv_gemm(const Schedule& schedule, const ConvTask& task) {
  const Strided& x = task.x;
  const Shape& filter = task.w.shape;
  Gemm result{.math = task.math,
              .columns = floor_div(filter.front(), task.conv.groups),
              .column_pitch = product(std::span(filter).subspan(1)),
              .channels = filter.back(),
              .grouped = task.conv.groups > 1,
              .a = operand_of(schedule, x),
              .b = operand_of(schedule, task.w)};
  result.a.channel_pitch = result.b.channel_pitch = 1;
  append_axis(result.batch_axes,
              {task.conv.groups, result.channels, result.columns * result.column_pitch});
  append_axis(result.row_axes, plain_axis(x.shape[0], x.strides[0]));
  for (size_t axis = 1; axis + 1 < x.shape.size(); ++axis) {
    append_axis(result.row_axes, {task.result[axis], x.strides[axis], x.shape[axis],
                                  filter[axis].constant(), task.conv.strides[axis - 1],
                                  task.conv.dilations[axis - 1], task.conv.pads[axis - 1]});
  }
  return result;
}

/// `pitches` are all of the operand's but that of its channels, the innermost row's last.
void describe_layout(GemmOperand& operand, const Gemm& whole, std::vector<Expr> pitches) {
  const bool channels_adjacent = is_one(operand.channel_pitch);
  operand.rows_adjacent = !channels_adjacent && is_one(pitches.back());
  int64_t elements = channels_adjacent ? 16 / whole.element_bytes() : 1;
  pitches.insert(pitches.end(), {operand.offset, whole.channels});
  for (const Expr& pitch : pitches) {
    elements = std::gcd(elements, pitch.constant());
    for (const Term& term : pitch.terms()) elements = std::gcd(elements, term.coefficient);
  }
  operand.piece_bytes = static_cast<int>(elements) * whole.element_bytes();
}

template <typename Axis, typename Size>
Shape shape_of(const std::vector<Axis>& axes, Size Axis::*size) {
  Shape shape;
  for (const Axis& axis : axes) shape.emplace_back(axis.*size);
  return shape;
}

}  // namespace

bool RowAxis::reads_padding() const {
  return pad != Expr(0) || !provably_less((size - 1) * stride + span(1) - 1, input_size);
}

Shape Gemm::batch_shape() const { return shape_of(batch_axes, &BatchAxis::size); }
Shape Gemm::row_shape() const { return shape_of(row_axes, &RowAxis::size); }
Shape Gemm::window_shape() const { return shape_of(row_axes, &RowAxis::window); }

Gemm gemm_of(const Schedule& schedule, const Region& region) {
  const auto* matmul = std::get_if<MatMulTask>(&region.task);
  Gemm result = matmul != nullptr ? matmul_gemm(schedule, *matmul)
                                  : conv_gemm(schedule, std::get<ConvTask>(region.task));
  if (result.row_axes.empty()) {
    result.row_axes.push_back(plain_axis(1, result.channels * result.a.channel_pitch));
  }
  Shape a_pitches = shape_of(result.batch_axes, &BatchAxis::a_pitch);
  for (const RowAxis& axis : result.row_axes) a_pitches.push_back(axis.pitch);
  describe_layout(result.a, result, a_pitches);
  Shape b_pitches = shape_of(result.batch_axes, &BatchAxis::b_pitch);
  b_pitches.push_back(result.column_pitch);
  describe_layout(result.b, result, b_pitches);
  return result;
}

}  // namespace quench::cuda
