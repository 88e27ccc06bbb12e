#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/codegen/ptx_hazards.h"
#include "cuda/codegen/samples.h"
#include "cuda/jit/nvrtc.h"
#include "ir/reference.h"
#include "passes/pipeline.h"
#include "schedule/moments.h"
#include "support/compare.h"

namespace quench::testing {
namespace {

struct Quantization {
  int bits = 4;
  int64_t block = 32;
  std::optional<DType> zeros;
};

Value random_codes(Graph& graph, const Dims& dims, int bits) {
  const Tensor bytes = Tensor::allocate(DType::u8, dims);
  uint32_t state = graph.node_count();
  for (int64_t i = 0; i < bytes.size(); ++i) {
    state = state * 1664525U + 1013904223U;
    bytes.set(i, int64_t{state >> 24U});
  }
  const Value codes = ir::apply(ScalarOp::bit_and, {ir::constant(graph, bytes), (1 << bits) - 1});
  return ir::cast(codes, DType::f32);
}

Value packed_layer(Value x, int64_t n, const Quantization& how) {
  Graph& graph = *x->graph;
  const Shape shape = {n, x->shape[1]};
  const Dims blocks = {n, ceil_div(shape[1], how.block).constant()};
  const Index at = variables_over(shape);
  const auto spread = [&](Value each) {
    return ir::reindex(each, shape, {at[0], floor_div(at[1], how.block)});
  };
  Value zeros = ir::full(graph, DType::f32, to_shape(blocks), int64_t{1} << (how.bits - 1));
  if (how.zeros == DType::u8) zeros = random_codes(graph, blocks, how.bits);
  if (how.zeros == DType::f32) zeros = ir::add(zeros, weight(graph, blocks));
  const Value codes = random_codes(graph, evaluate(shape, {}), how.bits);
  const Value scales = ir::mul(weight(graph, blocks), 0.25 / (1 << how.bits));
  return ir::matmul_transposed(x, ir::mul(ir::sub(codes, spread(zeros)), spread(scales)));
}

Sample plain_layer(const Dims& mnk, const Quantization& how, Precision precision) {
  return {fmt::format("{} bits, {}", how.bits, to_string(to_shape(mnk))),
          [=](Graph& graph) {
            const Expr rows = graph.add_symbol({1, mnk[0] + 1}, mnk[0]);
            const Value y = packed_layer(input(graph, DType::f32, {rows, mnk[2]}), mnk[1], how);
            output(ir::add(y, weight(graph, {mnk[1]})));
          },
          precision, true};
}

Sample normed_gate(int64_t rows, Precision precision) {
  return {fmt::format("a norm and a packed gate, {} rows", rows),
          [=](Graph& graph) {
            const Value x = packed_layer(input(graph, DType::f32, {rows, 64}), 136, {});
            const Value squares = ir::mean(ir::mul(x, x), {1}, true);
            const Value scale = ir::div(1.0, ir::apply(ScalarOp::sqrt, ir::add(squares, 1e-5)));
            const Value normed = ir::mul(ir::mul(x, scale), weight(graph, {136}));
            const Value gate = packed_layer(normed, 40, {});
            output(ir::mul(ir::apply(ScalarOp::tanh, gate), packed_layer(normed, 40, {})));
          },
          precision, true};
}

std::vector<Sample> packed_samples() {
  using enum Precision;
  return {plain_layer({1, 20, 2048}, {4, 32}, fp16),
          plain_layer({3, 35, 200}, {8, 16, DType::u8}, fp16),
          plain_layer({2, 20, 328}, {4, 128, DType::u8}, bf16),
          plain_layer({12, 40, 251}, {4, 64, DType::f32}, fp16),
          plain_layer({4, 18, 264}, {8, 256}, tf32),
          plain_layer({2, 34, 136}, {4, 16, DType::u8}, fp32),
          normed_gate(1, fp16),
          normed_gate(10, fp16)};
}

TEST(PackedWeights, MeanWhatTheirFormulaDoes) {
  for (const Sample& sample : packed_samples()) {
    for (const Target& target : {Target::cpu(), Target::gpu()}) {
      Graph graph;
      sample.build(graph);
      const Shape& shape = graph.inputs[0].value->shape;
      const std::vector inputs = {Dice(1).tensor(DType::f32, {shape[0].hint(), shape[1].hint()})};
      const Tensor expected = evaluate_graph(graph, inputs)[0];
      optimize(graph, {target, sample.precision});
      EXPECT_TRUE(std::ranges::none_of(graph.live_nodes(), &Node::is<op::MatMul>)) << sample.name;
      EXPECT_TRUE(is_close(evaluate_graph(graph, inputs)[0], expected, 1e-5)) << sample.name;
    }
  }
}

TEST(PackedWeights, TakeANormAndAGateIntoOneKernel) {
  const Schedule schedule = schedule_of(normed_gate(1, Precision::fp16));
  const Region& last = schedule.regions.back();
  EXPECT_TRUE(has_moments(last.body) && pairs_columns(last.body)) << to_string(schedule);
  EXPECT_TRUE(std::get<MatMulTask>(last.task).packed.value().gains) << to_string(schedule);
}

TEST(PackedWeights, MatchTheReferenceWithEveryTactic) {
  expect_right_on_shim(packed_samples(), {.multiprocessors = 2});
}

TEST(PackedWeights, MatchTheReferenceWithPortableTactics) {
  expect_right_on_shim({plain_layer({20, 70, 200}, {}, Precision::fp16),
                        plain_layer({9, 34, 136}, {8, 32, DType::u8}, Precision::bf16)},
                       turing);
}

// Each architecture takes other samples.
TEST(PackedWeights, CompileWithNvrtc) {
  if (!cuda::nvrtc_available()) GTEST_SKIP() << "NVRTC is not installed";
  const std::vector<cuda::Gpu> gpus = {{}, turing, {120, 170, 99 * 1024}};
  const std::vector<Sample> samples = packed_samples();
  for (size_t i = 0; i < samples.size(); ++i) {
    const cuda::Gpu& gpu = gpus[i % gpus.size()];
    const cuda::Kernel kernel = tactics_of(samples[i], gpu).back().kernels.back();
    EXPECT_LE(kernel.shared_bytes, gpu.shared_bytes) << samples[i].name;
    std::string ptx;
    cuda::compile_kernel(kernel.source, gpu, &ptx);
    EXPECT_TRUE(offsets_from_moving_bases(ptx).empty()) << kernel.source;
  }
}

}  // namespace
}  // namespace quench::testing
