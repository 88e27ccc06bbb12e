#include <limits>

#include "cuda/codegen/samples.h"
#include "support/random_graph.h"

namespace quench::testing {
namespace {

using ir::apply;

Value normalized(Value x, const std::vector<int>& axes) {
  const Value centred = ir::sub(x, ir::mean(x, axes, true));
  const Value variance = ir::mean(ir::mul(centred, centred), axes, true);
  return ir::div(centred, apply(ScalarOp::sqrt, ir::add(variance, 1e-2)));
}

Sample scatter_sample(DType dtype, ReduceOp combine) {
  return {
      fmt::format("scatter {} of {}", op_name(combine), dtype_name(dtype)), [=](Graph& graph) {
        const Value data = input(graph, dtype, {9, 8});
        const Value updates = input(graph, dtype, {6, 8});
        const Index index = {Expr::variable(2, 9), Expr::variable(1, 8)};
        output(ir::scatter(data, updates, index, {input(graph, DType::i64, {6, 1})}, {9}, combine));
      }};
}

Sample scan_sample(DType dtype, ReduceOp op, const Dims& dims, int axis) {
  return {fmt::format("scan of {}", to_string(to_shape(dims))),
          [=](Graph& graph) { output(ir::scan(op, input(graph, dtype, to_shape(dims)), axis)); }};
}

/// Ordinary values, signed zeros, infinities and NaN, or the extremes of an integer type.
Value awkward_values(Graph& graph, DType dtype, const Dims& dims) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const std::vector<Scalar> reals = {0.0,
                                     -0.0,
                                     0.5,
                                     -1.0,
                                     2.5,
                                     -3.5,
                                     6.0,
                                     1e-3,
                                     infinity,
                                     -infinity,
                                     std::numeric_limits<double>::quiet_NaN(),
                                     3.0};
  std::vector<Scalar> wholes = {identity_of(ReduceOp::min, dtype),
                                identity_of(ReduceOp::max, dtype)};
  for (const int64_t whole : {0, 1, -1, 2, -3, 7, 8, 31, 64, 100}) wholes.emplace_back(whole);
  const Tensor values = Tensor::allocate(dtype, dims);
  for (int i = 0; i < 12; ++i) values.set(i, (is_float(dtype) ? reals : wholes)[i]);
  // Choosing by an input keeps the builder from folding the operation.
  const Value known = ir::constant(graph, values);
  return ir::select(input(graph, DType::boolean, {12, 12}), known,
                    ir::slice(known, dims[0] == 12 ? 0 : 1, 11, 12, -1));
}

bool is_defined(ScalarOp op, DType dtype) {
  if (op == ScalarOp::cast || op == ScalarOp::select) return false;
  const bool is_bitwise =
      op == ScalarOp::bit_not || (op >= ScalarOp::bit_and && op <= ScalarOp::shift_right);
  if (is_float(dtype)) return !is_bitwise;
  if (dtype == DType::boolean)
    return op == ScalarOp::equal || (is_bitwise && op < ScalarOp::shift_left);
  return op < ScalarOp::sqrt || op >= ScalarOp::bit_not;
}

}  // namespace

Sample layer_norm_sample(DType dtype, int64_t rows, int64_t columns) {
  return {fmt::format("layer norm of {}", columns), [=](Graph& graph) {
            const Shape shape = {graph.add_symbol({1, 4 * rows}, rows), columns};
            const Value x = float_input(graph, dtype, shape);
            const Value sum = ir::add(x, float_input(graph, dtype, shape));
            const Value scaled = ir::mul(normalized(sum, {1}), weight(graph, {columns}));
            output(ir::cast(ir::add(scaled, weight(graph, {columns})), dtype));
          }};
}

Sample transpose_sample(int64_t channels, int64_t pixels) {
  return {"transpose", [=](Graph& graph) {
            const Value x = input(graph, DType::f32, {2, channels, pixels});
            output(ir::cast(ir::transpose(x, {0, 2, 1}), DType::f16));
          }};
}

Sample pooling_sample(int64_t window, int64_t side, int64_t channels) {
  return {fmt::format("pooling {}", window),
          [=](Graph& graph) {
            const Shape pads = {0, window / 2, window / 2, 0};
            const Value x = float_input(graph, DType::f16, {1, side, side, channels});
            const Shape shape = {1, side, side, channels, window, window};
            const Index at = variables_over(shape);
            const Value windows = ir::reindex(ir::pad(x, pads, pads), shape,
                                              {at[0], at[1] + at[4], at[2] + at[5], at[3]});
            output(ir::cast(ir::reduce(ReduceOp::max, windows, {4, 5}, false), DType::f16));
          },
          Precision::fp16, true};
}

std::vector<Sample> pointwise_samples() {
  return {
      {"channels last to first, through a guard",
       [](Graph& graph) {
         const Value x = float_input(graph, DType::f16, {graph.add_symbol({1, 4}, 3), 68, 24});
         output(ir::pad(ir::transpose(ir::slice(x, 2, 0, 19), {0, 2, 1}), {0, 2, 0}, {0, 0, 0}));
       }},
      {"bias and GELU",
       [](Graph& graph) {
         const Value x = float_input(graph, DType::f16, {graph.add_symbol({0, 999}, 300), 64});
         const Value y = ir::add(x, weight(graph, {64}));
         const Value gate = ir::add(apply(ScalarOp::erf, ir::div(y, 1.4142135)), 1.0);
         output(ir::cast(ir::mul(apply(ScalarOp::tanh, y), gate), DType::f16));
       }},
      {"padding of a dynamic axis",
       [](Graph& graph) {
         const Value x = input(graph, DType::f32,
                               {graph.add_symbol({1, 9}, 5), 3, graph.add_symbol({1, 400}, 131)});
         output(ir::pad(x, {0, 1, 2}, {1, 0, 3}, -1.0));
       }},
      {"every other element",
       [](Graph& graph) {
         const Value x = input(graph, DType::f32, {50, 64});
         output(ir::sub(ir::slice(x, 1, 0, 32, 2), ir::slice(x, 1, 63, 32, -2)));
       }},
      {"embedding",
       [](Graph& graph) {
         const Index index = {Expr::variable(2, 10), Expr::variable(1, 48)};
         output(ir::gather(weight(graph, {10, 48}), {70, 48}, index,
                           {input(graph, DType::i64, {70, 1})}, {10}));
       }},
      {"64-bit indices",
       [](Graph& graph) {
         const Expr rows = graph.add_symbol({0, int64_t{1} << 40}, 37);
         const Value x = ir::transpose(input(graph, DType::i64, {rows, 6}), {1, 0});
         output(ir::add(x, ir::iota(graph, x->shape, Expr::variable(0, 6) * (int64_t{1} << 33))));
       }},
      transpose_sample(24, 80),
      transpose_sample(100, 16),
      transpose_sample(3, 700),
      scatter_sample(DType::f32, ReduceOp::sum),
      scatter_sample(DType::f16, ReduceOp::max),
      scatter_sample(DType::i8, ReduceOp::product),
  };
}

std::vector<Sample> reduction_samples() {
  return {
      layer_norm_sample(DType::f16, 7, 768),
      layer_norm_sample(DType::f16, 70, 48),
      layer_norm_sample(DType::f32, 2, 4100),
      layer_norm_sample(DType::bf16, 9, 77),
      pooling_sample(3, 12, 24),
      pooling_sample(7, 12, 16),
      {"sum of rows picked from a table that may be empty",
       [](Graph& graph) {
         const Expr rows = graph.add_symbol({0, 9}, 5);
         const Value table = input(graph, DType::f32, {rows, 4});
         const Value picked =
             ir::gather(table, {rows, 4}, {Expr::variable(2, rows), Expr::variable(1, 4)},
                        {input(graph, DType::i64, {rows, 1})}, {rows});
         output(ir::reduce(ReduceOp::sum, picked, {0}, false));
       }},
      {"bags of embeddings",
       [](Graph& graph) {
         const Shape shape = {graph.add_symbol({1, 70}, 41), 16, 3};
         const Value picked = ir::gather(input(graph, DType::f16, {9, 16}), shape,
                                         {Expr::variable(3, 9), Expr::variable(1, 16)},
                                         {input(graph, DType::i64, {shape[0], 1, 3})}, {9});
         output(ir::reduce(ReduceOp::sum, ir::cast(picked, DType::f32), {2}, false));
       }},
      {"softmax of a dynamic row",
       [](Graph& graph) {
         output(ir::softmax(input(graph, DType::f32, {5, graph.add_symbol({1, 90000}, 300)}), 1));
       }},
      {"softmax across memory",
       [](Graph& graph) {
         output(ir::softmax(input(graph, DType::f32, {2, 48, 36}), 1));
       },
       Precision::fp32, true},
      {"channel statistics",
       [](Graph& graph) {
         const Value x = float_input(graph, DType::f16, {2, graph.add_symbol({0, 900}, 200), 64});
         output(ir::reduce(ReduceOp::sum, x, {1}, false));
         output(ir::reduce(ReduceOp::max, x, {1}, false));
       }},
      {"group norm",
       [](Graph& graph) {
         output(normalized(float_input(graph, DType::f16, {2, 150, 8, 4}), {1, 3}));
       },
       Precision::fp32, true},
      {"instance norm in chunks, far from zero",
       [](Graph& graph) {
         const Value x = input(graph, DType::f32, {1, graph.add_symbol({1, 3000}, 2100), 16});
         output(normalized(ir::add(x, 10.0), {1}));
       },
       Precision::fp32, true},
      {"norm of rows of any length",
       [](Graph& graph) {
         output(
             normalized(input(graph, DType::f32, {3, graph.add_symbol({1, 1 << 20}, 700)}), {1}));
       }},
      {"everything to one number",
       [](Graph& graph) {
         output(ir::reduce(ReduceOp::sum, input(graph, DType::i64, {61, 83}), {0, 1}, false));
       }},
  };
}

std::vector<Sample> ordering_samples() {
  return {
      scan_sample(DType::f32, ReduceOp::sum, {3, 2500}, 1),
      scan_sample(DType::f32, ReduceOp::sum, {3, 100}, 1),
      scan_sample(DType::f32, ReduceOp::sum, {3, 200}, 1),
      scan_sample(DType::f32, ReduceOp::sum, {3, 400}, 1),
      scan_sample(DType::i64, ReduceOp::sum, {41, 300}, 0),
      scan_sample(DType::f16, ReduceOp::max, {5, 9}, 1),
      {"short sorts",
       [](Graph& graph) {
         output(ir::argsort(awkward_values(graph, DType::f32, {1, 12}), 1, true));
       }},
      {"sorts of several chunks",
       [](Graph& graph) {
         const Expr columns = graph.add_symbol({0, 4500}, 1500);
         output(ir::argsort(input(graph, DType::i64, {2, columns}), 1, false));
       }},
      {"the first half of a sort",
       [](Graph& graph) {
         output(ir::argsort(input(graph, DType::u8, {1, 2500}), 1, true, 1300));
       }},
      {"the best of awkward values",
       [](Graph& graph) {
         const Value values = awkward_values(graph, DType::f64, {1, 12});
         output(ir::argsort(ir::reshape(values, {1, 144}), 1, true, 30));
       }},
      {"the best one of each row",
       [](Graph& graph) {
         output(ir::argsort(input(graph, DType::i32, {300, 3}), 0, false, 1));
       }},
      {"the best of a row in parts",
       [](Graph& graph) {
         const Expr columns = graph.add_symbol({0, 30000}, 17000);
         output(ir::argsort(input(graph, DType::f16, {2, columns}), 1, true, min(columns, 300)));
       }},
  };
}

std::vector<Sample> scalar_samples() {
  static constexpr std::array types = {DType::f32, DType::f64, DType::i8,  DType::u16,
                                       DType::i32, DType::i64, DType::u64, DType::boolean};
  std::vector<Sample> samples;
  for (const DType dtype : types) {
    const auto build = [=](Graph& graph) {
      const Value a = awkward_values(graph, dtype, {12, 1});
      const Value b = awkward_values(graph, dtype, {1, 12});
      for (int code = 0; code <= static_cast<int>(ScalarOp::select); ++code) {
        const auto op = static_cast<ScalarOp>(code);
        if (is_defined(op, dtype))
          output(operand_count(op) == 1 ? apply(op, a) : apply(op, {a, b}));
      }
      for (const DType to : types) output(ir::cast(a, to));
      output(ir::cast(a, DType::bf16));
    };
    samples.push_back({fmt::format("operations on {}", dtype_name(dtype)), build});
  }
  return samples;
}

std::vector<Sample> random_samples(uint64_t first_seed, int count) {
  constexpr std::array precisions = {Precision::fp32, Precision::fp16, Precision::tf32,
                                     Precision::fp16, Precision::bf16};
  std::vector<Sample> samples;
  for (uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    samples.push_back({fmt::format("random graph {}", seed),
                       [=](Graph& graph) { build_random_graph(graph, seed); },
                       precisions.at(seed % precisions.size()), true});
  }
  return samples;
}

}  // namespace quench::testing
