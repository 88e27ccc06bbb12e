#include "schedule/prologues.h"

#include <algorithm>

namespace quench {
namespace {

/// After a prologue's own two, the image and the channel.
constexpr int pixel_variable = 2;

Strided* first_operand(Region& product) {
  if (auto* conv = std::get_if<ConvTask>(&product.task)) return &conv->x;
  auto* matmul = std::get_if<MatMulTask>(&product.task);
  return matmul != nullptr && !matmul->packed && !matmul->sums_of_a ? &matmul->a : nullptr;
}

/// Whether the region has one store, which writes all of the operand in its order.
bool writes_just(const Region& pointwise, const Strided& operand) {
  const Body& body = pointwise.body;
  const auto is_plain = [](const Instruction& step) {
    return step.kind != Instruction::Kind::reduce && step.kind != Instruction::Kind::bind;
  };
  return pointwise.task.index() == 0 && body.rows == 1 && body.stores.size() == 1 &&
         body.columns == product(operand.shape) && std::ranges::all_of(body.code, is_plain) &&
         !body.stores[0].combine && !body.stores[0].per_row &&
         body.stores[0].access ==
             Access{operand.buffer, Expr::variable(column_variable, body.columns), {}} &&
         access_of(operand).offset == flatten(variables_over(operand.shape), operand.shape);
}

/// The rows of an image, which the greatest divisor of the element's position shows.
Expr rows_of_image(std::vector<Instruction> code, const Expr& rows, int64_t channels) {
  int64_t image_size = channels;
  const auto note = [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::floor_div && atom.a.has_variables() && atom.b.is_constant()) {
      image_size = std::max(image_size, atom.b.constant());
    }
  };
  for (Instruction& step : code) {
    for_each_expr(step, [&](const Expr& expr) { for_each_atom(expr, note); });
  }
  return image_size > channels && image_size % channels == 0 ? image_size / channels : rows;
}

/// Puts `result` in the place of the one load that changes with the pixel, and gives its access.
std::optional<Access> take_source(std::vector<Instruction>& code) {
  std::optional<Access> source;
  for (Instruction& step : code) {
    bool uses_pixel = false;
    for_each_expr(step, [&](const Expr& expr) { uses_pixel |= expr.uses(pixel_variable); });
    if (!uses_pixel) continue;
    if (source || step.kind != Instruction::Kind::load || step.dtype != DType::f32 ||
        !step.access.guard.empty()) {
      return std::nullopt;
    }
    source = step.access;
    step = {.kind = Instruction::Kind::result};
  }
  return source;
}

}  // namespace

std::optional<Region> with_prologue(const Schedule& schedule, const Region& pointwise,
                                    Region product) {
  Strided* operand = first_operand(product);
  if (operand == nullptr || !writes_just(pointwise, *operand)) return std::nullopt;
  const Expr channels = operand->shape.back();
  if (!channels.is_constant() || channels.constant() < 2) return std::nullopt;
  const Expr rows = quench::product(std::span(operand->shape).first(operand->shape.size() - 1));
  const Expr image_rows = rows_of_image(pointwise.body.code, rows, channels.constant());
  const std::optional<Expr> images = image_rows == rows ? 1 : exact_div(rows, image_rows);
  if (!images) return std::nullopt;

  Body body = {*images, channels, pointwise.body.code, pointwise.body.stores};
  body.stores[0].access.offset = 0;
  const Expr row = Expr::variable(row_variable, *images) * image_rows +
                   Expr::variable(pixel_variable, image_rows);
  const Expr channel = Expr::variable(column_variable, channels);
  for (Instruction& step : body.code) {
    for_each_expr(step, [&](Expr& expr) {
      expr = join_digits(substitute(expr, column_variable, row * channels + channel));
    });
  }
  const std::optional<Access> source = take_source(body.code);
  if (!source ||
      schedule.buffers[source->buffer].dtype != schedule.buffers[operand->buffer].dtype) {
    return std::nullopt;
  }
  // The source may be some columns of a wider tensor.
  const Expr pitch = stride_of(source->offset, pixel_variable).value_or(0);
  const Expr start = source->offset - row * pitch - channel;
  if (!pitch.is_constant() || pitch.constant() < 1 || start.has_variables()) return std::nullopt;

  std::erase(product.reads, operand->buffer);
  for (const int buffer : pointwise.reads) {
    if (std::ranges::count(product.reads, buffer) == 0) product.reads.push_back(buffer);
  }
  operand->buffer = source->buffer;
  operand->offset = start;
  for (Expr& stride : std::span(operand->strides).first(operand->strides.size() - 1)) {
    stride = floor_div(stride, channels) * pitch;
  }
  product.prologue = {std::move(body), image_rows * pitch};
  product.wide_indices |= pointwise.wide_indices;
  return product;
}

}  // namespace quench
