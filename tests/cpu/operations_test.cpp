// Every scalar operation, in every type, at the values where implementations go wrong.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "cpu/cpu_device.h"
#include "ir/builder.h"
#include "ir/reference.h"
#include "schedule/scheduler.h"
#include "support/compare.h"

namespace quench::testing {
namespace {

using enum ScalarOp;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::array integer_types = {DType::i8,  DType::u8,  DType::i16, DType::u16,
                                      DType::i32, DType::u32, DType::i64, DType::u64};
constexpr std::array float_types = {DType::f32, DType::f64, DType::f16, DType::bf16};

Tensor awkward_values(DType dtype) {
  std::vector<Scalar> values;
  if (is_float(dtype)) {
    values = {0.0, std::nan("")};
    for (const double magnitude :
         {1e-40, 1e-20, 6e-8, 1e-3,  0.3,   0.5,     1.0,     1.00390625, 1.5,  2.5,  3.9,
          9.0,   87.5,  88.5, 100.0, 300.7, 65519.0, 65520.0, 3e9,        1e19, 3e38, infinity}) {
      values.insert(values.end(), {magnitude, -magnitude});
    }
  } else {
    for (const int bit : {0, 1, 3, 5, 6, 7, 8, 15, 16, 31, 32, 53, 63}) {
      const uint64_t power = uint64_t{1} << bit;
      for (const uint64_t bits : {power, power - 1, -power}) {
        values.emplace_back(static_cast<int64_t>(bits));
      }
    }
  }
  Tensor tensor = Tensor::allocate(dtype, {std::ssize(values)});
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, values[i]);
  return tensor;
}

/// Unlike `is_close`, this holds each element to its own magnitude.
void expect_each_close(const Graph& graph, const std::vector<Tensor>& inputs) {
  const Schedule schedule = make_schedule(graph, Target::cpu(), Precision::fp32);
  const std::vector<Tensor> actual = run_schedule(schedule, cpu_runner()(schedule), {}, inputs);
  const std::vector<Tensor> expected = evaluate_graph(graph, inputs);
  for (size_t output = 0; output < expected.size(); ++output) {
    SCOPED_TRACE(graph.outputs[output].name);
    const DType dtype = expected[output].dtype;
    const double relative = dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 6e-7;
    const bool is_exact = !is_float(dtype) || graph.outputs[output].name.starts_with("cast");
    if (is_exact) {
      EXPECT_TRUE(is_close(actual[output], expected[output], 0));
      continue;
    }
    for (int64_t i = 0; i < expected[output].size(); ++i) {
      const double a = to_double(actual[output].get(i));
      const double b = to_double(expected[output].get(i));
      if (a == b || (std::isnan(a) && std::isnan(b))) continue;
      EXPECT_TRUE(std::isfinite(b) && std::abs(a - b) <= relative * std::abs(b) + 2e-38)
          << "element " << i << " is " << a << ", not " << b;
    }
  }
}

/// Applies each operation to every awkward value, or to every pair of them.
void check_operations(DType dtype, std::initializer_list<ScalarOp> operations) {
  SCOPED_TRACE(dtype_name(dtype));
  const Tensor values = awkward_values(dtype);
  Graph graph;
  const Value x = graph.add_input("x", dtype, to_shape(values.dims));
  for (const ScalarOp op : operations) {
    const Value y =
        operand_count(op) == 1 ? ir::apply(op, x) : ir::apply(op, {ir::unsqueeze(x, 1), x});
    graph.outputs.push_back({std::string(op_name(op)), y});
  }
  expect_each_close(graph, {values});
}

TEST(Operations, OnFloats) {
  for (const DType dtype : float_types) {
    check_operations(
        dtype, {neg,  abs,  sqrt, exp,   expm1, log,   log1p, sin, cos,     tan,   asin,      acos,
                atan, sinh, cosh, asinh, acosh, atanh, tanh,  erf, sigmoid, floor, ceil,      round,
                add,  sub,  mul,  div,   rem,   pow,   min,   max, equal,   less,  less_equal});
  }
}

TEST(Operations, OnIntegers) {
  for (const DType dtype : integer_types) {
    check_operations(dtype, {neg, abs, bit_not, add, sub, mul, div, rem, min, max, bit_and, bit_or,
                             bit_xor, shift_left, shift_right, equal, less, less_equal});
  }
  check_operations(DType::boolean, {bit_not, bit_and, bit_or, bit_xor, equal});
}

TEST(Operations, CastsBetweenAllTypes) {
  std::vector<DType> types = {DType::boolean};
  types.insert(types.end(), integer_types.begin(), integer_types.end());
  types.insert(types.end(), float_types.begin(), float_types.end());
  for (const DType from : types) {
    const Tensor values = awkward_values(from);
    Graph graph;
    const Value x = graph.add_input("x", from, to_shape(values.dims));
    for (const DType to : types) {
      graph.outputs.push_back(
          {fmt::format("cast {} to {}", dtype_name(from), dtype_name(to)), ir::cast(x, to)});
    }
    expect_each_close(graph, {values});
  }
}

TEST(Operations, VectorMathsIsAccurateThroughout) {
  std::vector<float> sweep;
  for (int i = -4000; i <= 4000; ++i) sweep.push_back(static_cast<float>(std::sinh(i * 0.00137)));
  Graph graph;
  const Value x = graph.add_input("x", DType::f32, {std::ssize(sweep)});
  for (const ScalarOp op : {exp, expm1, log, log1p, sin, cos, tanh, erf, sigmoid}) {
    graph.outputs.push_back({std::string(op_name(op)), ir::apply(op, x)});
  }
  expect_each_close(graph, {Tensor::of_floats({std::ssize(sweep)}, sweep)});
}

TEST(Operations, QuantizingRoundsTheVeryQuotientOfADivision) {
  for (const float scale : {1.0F, 0.1F, 0.033593F, 1.9999999F, 7.3e-9F, 3e-39F, -0.7F, 0.0F}) {
    const Tensor awkward = awkward_values(DType::f32);
    std::vector<float> values;
    for (int64_t i = 0; i < awkward.size(); ++i) {
      values.push_back(static_cast<float>(to_double(awkward.get(i))));
    }
    for (int code = -260; code < 260; ++code) {
      const float tie = (static_cast<float>(code) + 0.5F) * scale;
      values.insert(values.end(),
                    {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
    }
    Graph graph;
    const Value x = graph.add_input("x", DType::f32, {std::ssize(values)});
    const Value quotient = ir::div(x, graph.add_input("scale", DType::f32, {}));
    for (const double zero_point : {0.0, 3.0, 2.5, -131.0}) {
      for (const DType byte : {DType::u8, DType::i8}) {
        const double least = byte == DType::i8 ? -128 : 0;
        const Value sum = ir::add(ir::apply(ScalarOp::round, quotient), zero_point);
        const Value codes = ir::cast(ir::minimum(ir::maximum(sum, least), least + 255), byte);
        graph.outputs.push_back({fmt::format("{} {} {}", scale, zero_point, least), codes});
      }
    }
    expect_each_close(
        graph, {Tensor::of_floats({std::ssize(values)}, values), Tensor::of_floats({}, {scale})});
  }
}

TEST(Operations, AnExtremeOfALongRowIsNaNWhereverOneLies) {
  constexpr int64_t length = 150;
  std::vector<float> values(length * length, -INFINITY);
  for (int64_t i = 0; i < length; ++i) values[i * length + i] = i % 3 == 0 ? INFINITY : NAN;
  Graph graph;
  const Value x = graph.add_input("x", DType::f32, {length, length});
  graph.outputs = {{"min", ir::reduce(ReduceOp::min, x, {1}, false)},
                   {"max", ir::reduce(ReduceOp::max, x, {0}, false)}};
  expect_each_close(graph, {Tensor::of_floats({length, length}, values)});
}

TEST(Operations, AnEmptyGatherInAConcatReadsNothing) {
  Graph graph;
  const Expr rows = graph.add_symbol({0, 9}, 4);
  const Value x = graph.add_input("x", DType::f32, {rows, 3});
  const Value at = graph.add_input("at", DType::i64, {rows, 1});
  const Index index = {Expr::variable(2, rows), Expr::variable(1, 3)};
  const Value picked = ir::gather(x, x->shape, index, {at}, {rows});
  const Value others = graph.add_input("others", DType::f32, {2, 3});
  graph.outputs = {{"y", ir::apply(neg, ir::concat({picked, others}, 0))}};
  const Schedule schedule = make_schedule(graph, Target::cpu(), Precision::fp32);

  // The engine gives null for an empty input.
  const Tensor ones = Tensor::filled(DType::f32, {2, 3}, 1.0);
  const Tensor y = Tensor::allocate(DType::f32, {2, 3});
  const std::array<const void*, 3> pointers = {nullptr, nullptr, ones.bytes.data()};
  void* const output = y.bytes.mutable_data();
  cpu::open_device()
      ->compile(schedule, {})
      ->create_executor()
      ->run({Dims{0}, pointers, {&output, 1}});
  EXPECT_TRUE(is_close(y, Tensor::filled(DType::f32, {2, 3}, -1.0), 0));
}

TEST(Operations, ReductionsScansAndSortsInEveryType) {
  std::vector<DType> types(integer_types.begin(), integer_types.end());
  types.insert(types.end(), {DType::f32, DType::f64});
  for (const DType dtype : types) {
    SCOPED_TRACE(dtype_name(dtype));
    const Tensor values = awkward_values(dtype);
    Graph graph;
    const Value x = graph.add_input("x", dtype, to_shape(values.dims));
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
      graph.outputs.push_back({"reduce", ir::reduce(op, x, {0}, false)});
      graph.outputs.push_back({"scan", ir::scan(op, x, 0)});
    }
    graph.outputs.push_back({"ascending", ir::argsort(x, 0, false)});
    graph.outputs.push_back({"descending", ir::argsort(x, 0, true)});
    expect_each_close(graph, {values});
  }
}

}  // namespace
}  // namespace quench::testing
