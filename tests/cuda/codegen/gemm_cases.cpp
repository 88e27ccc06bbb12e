#include "gemm_cases.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "schedule/moments.h"

namespace quench::testing {
namespace {

Body body_of(const Expr& rows, const Expr& columns, const Expr& k_size, Tail tail) {
  using Kind = Instruction::Kind;
  Body body{rows, columns};
  const auto add = [&](const Instruction& instruction) {
    body.code.push_back(instruction);
    return static_cast<int>(body.code.size()) - 1;
  };
  const auto number = [&](double value) { return add({.kind = Kind::constant, .number = value}); };
  const auto apply = [&](ScalarOp op, const std::vector<int>& operands) {
    return add({.kind = Kind::apply, .operands = operands, .scalar = op});
  };
  const auto plus_load = [&](int value, int buffer, const Expr& offset) {
    return apply(ScalarOp::add, {value, add({.kind = Kind::load, .access = {buffer, offset}})});
  };
  const Expr column = Expr::variable(column_variable, columns);
  const Expr position = Expr::variable(row_variable, rows) * columns + column;

  int value = add({.kind = Kind::result});
  if (tail == Tail::norm) {
    const int deviations =
        add({.kind = Kind::moment, .number = static_cast<int64_t>(Moment::deviations)});
    const int variance =
        apply(ScalarOp::mul, {deviations, number(1 / static_cast<double>(k_size.constant()))});
    value = apply(ScalarOp::mul,
                  {value, apply(ScalarOp::div, {number(1), apply(ScalarOp::sqrt, {variance})})});
  }
  if (tail != Tail::none) value = plus_load(value, GemmCase::bias, column);
  if (tail == Tail::residual) value = plus_load(value, GemmCase::residual, position);
  if (tail == Tail::relu) value = apply(ScalarOp::max, {value, number(0)});
  if (tail == Tail::gelu) {
    const int scaled = apply(ScalarOp::mul, {value, number(1 / std::numbers::sqrt2)});
    const int gate = apply(ScalarOp::add, {apply(ScalarOp::erf, {scaled}), number(1)});
    value = apply(ScalarOp::mul, {apply(ScalarOp::mul, {value, gate}), number(0.5)});
  }
  body.stores.push_back({{GemmCase::result, position}, value});
  return body;
}

Expr extent_of(const Strided& operand) {
  Expr last = operand.offset;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    last = last + (operand.shape[axis] - 1) * operand.strides[axis];
  }
  return max(last + 1, 0);
}

GemmCase case_of(Task task, Math math, const Strided& a, const Strided& b, const Shape& result,
                 Tail tail) {
  using Kind = Buffer::Kind;
  const DType dtype = is_quantized(math) ? DType::f32 : operand_type(math, 0);
  const Expr rows = product(std::span(result).first(result.size() - 1));
  GemmCase made{.tail = tail};
  made.schedule.buffers = {{Kind::temporary, operand_type(math, 0), extent_of(a)},
                           {Kind::constant, operand_type(math, 1), extent_of(b)},
                           {Kind::constant, DType::f32, result.back()},
                           {Kind::temporary, dtype, product(result)},
                           {Kind::temporary, dtype, product(result)}};
  Region region{.task = std::move(task),
                .body = body_of(rows, result.back(), a.shape.back(), tail),
                .reads = {GemmCase::a, GemmCase::b},
                .writes = {GemmCase::result}};
  if (tail != Tail::none) region.reads.push_back(GemmCase::bias);
  if (tail == Tail::residual) region.reads.push_back(GemmCase::residual);
  made.schedule.regions.push_back(std::move(region));
  return made;
}

Dims coordinates(int64_t position, const Dims& dims) {
  Dims index(dims.size());
  for (size_t axis = dims.size(); axis-- > 0; position /= dims[axis]) {
    index[axis] = position % dims[axis];
  }
  return index;
}

/// Along the last axes of two operands, from these indices on.
double dot(std::span<const Tensor> buffers, std::span<const int64_t> symbols, const Strided& a,
           const Dims& a_index, const Strided& b, const Dims& b_index) {
  const int64_t a_start = access_of(a).offset.evaluate(symbols, a_index);
  const int64_t b_start = access_of(b).offset.evaluate(symbols, b_index);
  const int64_t a_stride = a.strides.back().evaluate(symbols);
  const int64_t b_stride = b.strides.back().evaluate(symbols);
  double sum = 0;
  for (int64_t k = b.shape.back().evaluate(symbols); k-- > 0;) {
    sum += to_double(buffers[a.buffer].get(a_start + k * a_stride)) *
           to_double(buffers[b.buffer].get(b_start + k * b_stride));
  }
  return sum;
}

double sum_at(const MatMulTask& task, std::span<const Tensor> buffers,
              std::span<const int64_t> symbols, int64_t row, int64_t column) {
  Dims rows = evaluate(task.a.shape, symbols);
  rows.back() = 1;
  const Dims a_index = coordinates(row, rows);
  Dims b_index = a_index;
  b_index[b_index.size() - 2] = column;
  return dot(buffers, symbols, task.a, a_index, task.b, b_index);
}

double sum_at(const ConvTask& task, std::span<const Tensor> buffers,
              std::span<const int64_t> symbols, int64_t row, int64_t column) {
  const Dims input = evaluate(task.x.shape, symbols);
  const Dims filter = evaluate(task.w.shape, symbols);
  Dims pixels = evaluate(task.result, symbols);
  Dims window = filter;
  pixels.back() = window.front() = window.back() = 1;
  double sum = 0;
  for (int64_t position = 0; position < element_count(window); ++position) {
    Dims w_index = coordinates(position, window);
    Dims x_index = coordinates(row, pixels);
    w_index.front() = column;
    x_index.back() = column / (filter.front() / task.conv.groups) * filter.back();
    bool inside = true;
    for (size_t axis = 1; axis + 1 < input.size(); ++axis) {
      x_index[axis] = x_index[axis] * task.conv.strides[axis - 1] +
                      w_index[axis] * task.conv.dilations[axis - 1] -
                      task.conv.pads[axis - 1].evaluate(symbols);
      inside = inside && x_index[axis] >= 0 && x_index[axis] < input[axis];
    }
    if (inside) sum += dot(buffers, symbols, task.x, x_index, task.w, w_index);
  }
  return sum;
}

double deviation(const Tensor& matrix, int64_t k_size, int64_t row) {
  double mean = 0;
  double mean_square = 0;
  for (int64_t k = 0; k < k_size; ++k) {
    const double element = to_double(matrix.get(row * k_size + k));
    mean += element / static_cast<double>(k_size);
    mean_square += element * element / static_cast<double>(k_size);
  }
  return std::sqrt(mean_square - mean * mean);
}

}  // namespace

double GemmCase::tolerance() const {
  const auto* matmul = std::get_if<MatMulTask>(&region().task);
  const Math math = matmul != nullptr ? matmul->math : std::get<ConvTask>(region().task).math;
  return math == Math::f32 || is_quantized(math) ? 2e-6 : math == Math::bf16 ? 3e-3 : 4e-4;
}

double GemmCase::expected(std::span<const Tensor> buffers, std::span<const int64_t> symbols,
                          int64_t position) const {
  const int64_t columns = region().body.columns.evaluate(symbols);
  const int64_t row = position / columns;
  const int64_t column = position % columns;
  const auto* matmul = std::get_if<MatMulTask>(&region().task);
  double value = matmul != nullptr
                     ? sum_at(*matmul, buffers, symbols, row, column)
                     : sum_at(std::get<ConvTask>(region().task), buffers, symbols, row, column);
  if (tail == Tail::norm) value /= deviation(buffers[a], matmul->a.shape.back().constant(), row);
  if (tail != Tail::none) value += to_double(buffers[bias].get(column));
  if (tail == Tail::residual) value += to_double(buffers[residual].get(position));
  if (tail == Tail::relu) value = std::max(value, 0.0);
  if (tail == Tail::gelu) value *= (1 + std::erf(value / std::numbers::sqrt2)) / 2;
  return value;
}

Strided laid_out(const Shape& shape, const std::vector<int>& order) {
  Strided operand{.shape = shape, .strides = Shape(shape.size())};
  Expr stride = 1;
  for (size_t place = shape.size(); place-- > 0;) {
    const size_t axis = order.empty() ? place : order[place];
    if (shape[axis] != Expr(1)) operand.strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return operand;
}

GemmCase matmul_case(Math math, Strided a, Strided b, Tail tail) {
  a.buffer = GemmCase::a;
  b.buffer = GemmCase::b;
  Shape result = a.shape;
  result.back() = b.shape[b.shape.size() - 2];
  return case_of(MatMulTask{a, b, math}, math, a, b, result, tail);
}

GemmCase conv_case(Math math, const Shape& x, const Dims& w, Tail tail, op::Conv conv) {
  const size_t rank = x.size() - 2;
  conv.strides.resize(rank, 1);
  conv.dilations.resize(rank, 1);
  Shape result = {x.front()};
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t reach = (w[axis + 1] - 1) * conv.dilations[axis];
    if (conv.pads.size() == axis) conv.pads.emplace_back(reach / 2);
    result.push_back(floor_div(x[axis + 1] + 2 * conv.pads[axis] - reach - 1, conv.strides[axis]) +
                     1);
  }
  result.emplace_back(w.front());
  ConvTask task{laid_out(x), laid_out(to_shape(w)), conv, result, math};
  task.x.buffer = GemmCase::a;
  task.w.buffer = GemmCase::b;
  return case_of(task, math, task.x, task.w, result, tail);
}

}  // namespace quench::testing
