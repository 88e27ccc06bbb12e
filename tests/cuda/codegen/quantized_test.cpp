#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/codegen/samples.h"
#include "import/ops/integer_products.h"
#include "passes/codes.h"
#include "schedule/canonical_region.h"

namespace quench::testing {
namespace {

/// A scale that is a power of two leaves no doubt about how a value rounds.
Value quantized_weight(Graph& graph, const Dims& dims) {
  return quantize_and_restore(weight(graph, dims), 1.0F / 64);
}

Value quantized_conv(Value x, int64_t window) {
  const Shape pads(2, window / 2);
  const Value w = quantized_weight(*x->graph, {16, window, window, x->shape.back().constant()});
  return ir::conv(x, w, {{1, 1}, {1, 1}, pads, pads}, 1);
}

}  // namespace

std::vector<Sample> quantized_samples() {
  return {
      {"a residual block in bytes",
       [](Graph& graph) {
         const Value x = quantize_and_restore(input(graph, DType::f32, {2, 5, 7, 16}), 1.0F / 32);
         const Value y =
             quantize_and_restore(ir::maximum(quantized_conv(x, 1), 0.0), 255.0F / 127 / 32);
         output(ir::add(quantized_conv(y, 3), y));
       },
       Precision::int8, true}};
}

std::vector<Sample> fp8_samples() {
  const auto rounded = [](Value x) { return quantize_to_fp8_and_restore(x, 448.0F / 127 / 64); };
  return {
      {"two layers in FP8",
       [=](Graph& graph) {
         const Value x = rounded(input(graph, DType::f32, {70, 32}));
         const Value y = ir::matmul_transposed(x, rounded(weight(graph, {48, 32})));
         output(
             ir::matmul_transposed(rounded(ir::maximum(y, 0.0)), rounded(weight(graph, {16, 48}))));
       },
       Precision::fp8, true},
      {"attention with queries and keys in FP8",
       [=](Graph& graph) {
         const auto heads = [&](int64_t rows) { return input(graph, DType::f32, {1, rows, 96}); };
         const Value q = rounded(heads(70));
         const Value k = rounded(heads(90));
         output(ir::attention(q, k, ir::cast(heads(90), DType::f16),
                              ir::scalar(graph, DType::f32, 0.1),
                              ir::scalar(graph, DType::f32, 0.0), {}));
       },
       Precision::fp8, true}};
}

TEST(Quantized, Fp8IsStoredAsBytesAndMatchesTheReference) {
  for (const Sample& sample : fp8_samples()) {
    const auto is_fp8 = [](const Buffer& buffer) {
      return buffer.kind == Buffer::Kind::temporary && buffer.dtype == DType::f8e4m3fn;
    };
    EXPECT_EQ(std::ranges::count_if(schedule_of(sample).buffers, is_fp8), 2) << sample.name;
  }
  expect_right_on_shim(fp8_samples(), {.multiprocessors = 4});
}

TEST(Quantized, AdaMultipliesQueriesAndKeysInFp8) {
  constexpr cuda::Gpu ada = {89, 4, 99 * 1024};
  const Sample attention = fp8_samples().back();
  EXPECT_TRUE(tactics_of(attention, ada).back().name.ends_with(" fp8"));
  expect_right_on_shim({attention}, ada);
}

TEST(Quantized, LayersThatDifferOnlyInTheirScalesShareAKernel) {
  const auto build = [](Graph& graph) {
    Value x = quantize_and_restore(input(graph, DType::f32, {20, 32}), 1.0F / 32);
    for (const float scale : {1.0F / 16, 1.0F / 4, 2.0F}) {
      x = quantize_and_restore(ir::matmul_transposed(x, quantized_weight(graph, {32, 32})), scale);
    }
    output(ir::matmul_transposed(x, quantized_weight(graph, {16, 32})));
  };
  const Sample sample = {"a stack of layers", build, Precision::int8, true};
  const Schedule schedule = schedule_of(sample);
  std::set<std::string> products;
  for (const Region& region : schedule.regions) {
    if (region.kind == "matmul") products.insert(canonicalise(schedule, region).text);
  }
  EXPECT_EQ(products.size(), 2) << to_string(schedule);
  EXPECT_FALSE(schedule.parameters.empty());
  expect_right_on_shim({sample});
}

TEST(Quantized, UnsignedBytesDoWithoutWgmmaBeforePtx84) {
  const cuda::Gpu gpu = {.multiprocessors = 4, .has_ptx_8_4 = false};
  for (const cuda::KernelTactic& tactic : tactics_of(quantized_samples().front(), gpu)) {
    for (const cuda::Kernel& kernel : tactic.kernels) {
      EXPECT_TRUE(kernel.source.find("Type = unsigned char") == std::string::npos ||
                  tactic.name.starts_with("mma"))
          << tactic.name;
    }
  }
  expect_right_on_shim(quantized_samples(), gpu);
}

TEST(Quantized, ActivationsStayBytesBetweenProducts) {
  const Schedule schedule = schedule_of(quantized_samples()[0]);
  ASSERT_EQ(schedule.regions.size(), 3);
  std::vector<DType> stored;
  for (const Buffer& buffer : schedule.buffers) {
    if (buffer.kind == Buffer::Kind::temporary) stored.push_back(buffer.dtype);
  }
  EXPECT_EQ(stored, (std::vector{DType::i8, DType::u8}));
  EXPECT_EQ(std::get<MatMulTask>(schedule.regions[1].task).math, Math::i8);
  EXPECT_EQ(std::get<ConvTask>(schedule.regions[2].task).math, Math::u8);
}

TEST(Quantized, TheScaleOfAResultJoinsThoseOfItsSumsAndItsResidual) {
  const auto build = [](Graph& graph) {
    const Value x = quantize_and_restore(input(graph, DType::f32, {2, 5, 7, 16}), 1.0F / 32);
    const Value sum = ir::add(ir::add(quantized_conv(x, 3), weight(graph, {16})), x);
    output(quantized_conv(quantize_and_restore(ir::maximum(sum, 0.0), 255.0F / 127 / 4), 1));
  };
  const Sample sample = {"a residual in bytes", build, Precision::int8, true};
  const std::vector<Instruction> code = schedule_of(sample).regions.at(1).body.code;
  const auto multiplies = [](const Instruction& step) {
    return step.kind == Instruction::Kind::apply && step.scalar == ScalarOp::mul;
  };
  EXPECT_EQ(std::ranges::count_if(code, multiplies), 2);
  expect_right_on_shim({sample});
}

TEST(Quantized, ZeroPointsAreSubtractedInTheEpilogueOfAnIntegerProduct) {
  const auto build = [](Graph& graph) {
    graph.origin = std::make_shared<const Origin>(Origin{.op_type = "MatMulInteger"});
    const auto bytes = [&](const Dims& dims) {
      return ir::cast(ir::add(ir::mul(weight(graph, dims), 50.0), 128.0), DType::u8);
    };
    const Value sums =
        importer::matmul_of_codes({input(graph, DType::u8, {20, 96}), input(graph, DType::u8, {})},
                                  {bytes({96, 32}), bytes({1, 32})});
    output(sums);
  };
  const Sample sample = {"MatMulInteger", build, Precision::fp16, true};
  const Schedule schedule = schedule_of(sample);
  EXPECT_EQ(std::get<MatMulTask>(schedule.regions.back().task).math, Math::u8);
  expect_right_on_shim({sample});
}

TEST(Quantized, MatchesTheReference) { expect_right_on_shim(quantized_samples()); }

}  // namespace quench::testing
