#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "base/error.h"
#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/gemm/tma.h"
#include "cuda/jit/nvrtc.h"
#include "gemm_cases.h"
#include "ptx_hazards.h"
#include "shim_runner.h"

namespace quench::testing {
namespace {

using cuda::GemmPlan;
using cuda::Gpu;
using ::testing::ContainsRegex;
using ::testing::StartsWith;

// Few multiprocessors and little shared memory make small GEMMs reuse their stages.
constexpr Gpu small_hopper = {90, 4, 80 * 1024};
constexpr Gpu small_ampere = {80, 4, 25 * 1024};
constexpr Gpu ampere = {80, 8, 48 * 1024};
constexpr Gpu small_blackwell = {120, 4, 32 * 1024};
constexpr Gpu small_turing = {75, 4, 24 * 1024};

const Expr length = Expr::symbol(0, {0, 1000}, 40);

struct GemmTrial {
  GemmCase gemm;
  Gpu gpu;
  /// For each of these patterns, the likeliest plan whose name has it is run.
  std::vector<std::string> patterns;
  /// Values of `length`. The plans are made for the first.
  std::vector<int64_t> lengths = {0};
  double mean_of_a = 0;
};

Tensor random_tensor(const Buffer& buffer, int64_t size, std::mt19937& random) {
  Tensor tensor = Tensor::allocate(buffer.dtype, {buffer.size.evaluate({&size, 1})});
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.set(i,
               is_float(buffer.dtype) ? Scalar(uniform(random)) : static_cast<int64_t>(random()));
  }
  return tensor;
}

Region copy_region(int from, int to, const Expr& size) {
  const Expr position = Expr::variable(column_variable, size);
  return {.body = {1,
                   size,
                   {{.kind = Instruction::Kind::load, .access = {from, position}}},
                   {{{to, position}}}},
          .reads = {from},
          .writes = {to}};
}

/// The GEMM's schedule, with ports, and with a first region that fills the temporary A.
Schedule complete(const GemmCase& gemm, const std::vector<Tensor>& contents) {
  Schedule schedule = gemm.schedule;
  schedule.symbols = {length};
  schedule.buffers.push_back(schedule.buffers[GemmCase::a]);
  const int source = static_cast<int>(schedule.buffers.size()) - 1;
  const auto make_port = [&](int id, Buffer::Kind kind, std::vector<PortInfo>& ports) {
    Buffer& buffer = schedule.buffers[id];
    buffer.kind = kind;
    buffer.position = static_cast<int>(ports.size());
    ports.push_back({"", buffer.dtype, {buffer.size}});
  };
  make_port(source, Buffer::Kind::input, schedule.inputs);
  make_port(GemmCase::residual, Buffer::Kind::input, schedule.inputs);
  make_port(GemmCase::result, Buffer::Kind::output, schedule.outputs);
  for (const int id : {GemmCase::b, GemmCase::bias}) {
    if (schedule.buffers[id].size.is_constant()) {
      schedule.buffers[id].constant = contents[id];
    } else {
      make_port(id, Buffer::Kind::input, schedule.inputs);
    }
  }
  schedule.regions.front().after = {0};
  schedule.regions.insert(schedule.regions.begin(),
                          copy_region(source, GemmCase::a, schedule.buffers[source].size));
  return schedule;
}

cuda::KernelTactic tactic_like(const cuda::TacticRequest& request, const std::string& pattern) {
  const cuda::Gemm gemm = cuda::gemm_of(request.schedule, request.region);
  const cuda::GemmSizes sizes = cuda::sizes_of(gemm, request);
  const auto is_wanted = ::testing::Matcher<std::string>(ContainsRegex(pattern));
  std::vector<GemmPlan> plans = cuda::possible_plans(gemm, sizes, request.gpu);
  std::erase_if(plans, [&](const GemmPlan& plan) { return !is_wanted.Matches(to_string(plan)); });
  if (plans.empty()) fail("no plan is like '{}'", pattern);
  return cuda::write_gemm(request, gemm, sizes,
                          std::ranges::min(plans, {}, [&](const GemmPlan& plan) {
                            return cuda::estimate_cycles(gemm, sizes, plan, request.gpu);
                          }));
}

void expect_right(const std::vector<GemmTrial>& trials) {
  std::mt19937 random(1);
  std::vector<ShimRun> runs;
  std::vector<std::vector<double>> expected;
  std::vector<double> tolerances;
  for (const GemmTrial& trial : trials) {
    for (const int64_t size : trial.lengths) {
      std::vector<Tensor> contents;
      for (const Buffer& buffer : trial.gemm.schedule.buffers) {
        contents.push_back(random_tensor(buffer, size, random));
      }
      const Tensor& a = contents[GemmCase::a];
      for (int64_t i = 0; trial.mean_of_a != 0 && i < a.size(); ++i)
        a.set(i, to_double(a.get(i)) + trial.mean_of_a);
      std::vector<double> result(contents[GemmCase::result].size());
      for (size_t i = 0; i < result.size(); ++i) {
        result[i] = trial.gemm.expected(contents, {&size, 1}, static_cast<int64_t>(i));
      }
      ShimRun run = {complete(trial.gemm, contents), {}, {}, {size}};
      const Schedule& schedule = run.schedule;
      run.inputs = {contents[GemmCase::a], contents[GemmCase::residual]};
      for (const int id : {GemmCase::b, GemmCase::bias}) {
        if (schedule.buffers[id].kind == Buffer::Kind::input) run.inputs.push_back(contents[id]);
      }
      const auto tuned = std::span(trial.lengths).first(1);
      for (const std::string& pattern : trial.patterns) {
        run.tactics = {cuda::loop_tactics({schedule, schedule.regions[0], trial.gpu, tuned})[0],
                       tactic_like({schedule, schedule.regions[1], trial.gpu, tuned}, pattern)};
        runs.push_back(run);
        expected.push_back(result);
        tolerances.push_back(trial.gemm.tolerance());
      }
    }
  }
  const std::vector<std::vector<Tensor>> outputs = run_on_shim(runs);
  for (size_t i = 0; i < runs.size(); ++i) {
    double differences = 0;
    double norm = 0;
    for (int64_t j = 0; j < std::ssize(expected[i]); ++j) {
      differences += std::pow(to_double(outputs[i][0].get(j)) - expected[i][j], 2);
      norm += std::pow(expected[i][j], 2);
    }
    EXPECT_LE(std::sqrt(differences), tolerances[i] * std::sqrt(norm))
        << "run " << i << ", " << runs[i].tactics[1].name << ", length " << runs[i].symbols[0];
  }
}

GemmCase linear(Math math, const Expr& rows, const Expr& k_size, const Expr& columns,
                Tail tail = Tail::residual) {
  return matmul_case(math, laid_out({rows, k_size}), laid_out({columns, k_size}), tail);
}

TEST(Gemm, BytesMultiplyExactlyInEveryKernel) {
  expect_right({
      {linear(Math::u8, 70, 656, 41), small_ampere, {"mma 32x48", "teams=2"}},
      {linear(Math::i8, 19, 77, 9), small_ampere, {"mma"}},
      {linear(Math::u8, 20, 400, 16), small_turing, {"mma"}},
      {linear(Math::u8, 3, 528, 21), small_ampere, {"gemv"}},
      {linear(Math::u8, 30, 800, 60), small_hopper, {"swapped.*splits=2"}},
      {linear(Math::i8, 600, 144, 48, Tail::relu), small_hopper, {"64x48 .*kept=1"}},
      {conv_case(Math::u8, {2, 9, 14, 24}, {16, 3, 3, 24}), small_hopper, {"wgmma"}},
      {conv_case(Math::u8, {2, 19, 21, 64}, {32, 3, 3, 64}), small_hopper, {"64x32 halo.*kept=2"}},
  });
}

TEST(Gemm, Fp8MultipliesInEveryKernel) {
  constexpr Gpu small_ada = {89, 4, 25 * 1024};
  expect_right({
      {linear(Math::e4m3, 19, 77, 9), small_ada, {"mma"}},
      {linear(Math::e4m3, 3, 528, 21), small_ada, {"gemv"}},
      {conv_case(Math::e4m3, {2, 9, 14, 24}, {16, 3, 3, 24}), small_hopper, {"wgmma"}},
      // These are long enough for their sums to be promoted twice.
      {linear(Math::e4m3, 70, 4400, 16), small_hopper, {"streamed", "swapped tma.*residents=.$"}},
  });
}

TEST(Gemm, PortableKernelsTakeRaggedTiles) {
  expect_right({
      {linear(Math::f16, 70, 328, 41),
       small_ampere,
       {"mma 32x48 .*stages=2", "mma 16x.*warp=16x8 "}},
      {linear(Math::tf32, 33, 100, 24, Tail::gelu), small_ampere, {"mma"}},
      {linear(Math::f32, 37, 132, 50), small_ampere, {"fma 32x32"}},
      {linear(Math::bf16, 20, 72, 16), small_turing, {"fma"}},
  });
}

TEST(Gemm, TuringHoldsTheNextStepInRegisters) {
  expect_right({
      {linear(Math::f16, 37, 328, 41, Tail::norm), small_turing, {"mma.*stages=2 residents=.$"}},
      {linear(Math::f16, 9, length, 8), small_turing, {"mma.*stages=2"}, {140, 0, 7, 203}},
      {conv_case(Math::f32, {1, 6, 7, 10}, {18, 3, 3, 10}), small_turing, {"fma.*stages=2"}},
  });
}

TEST(Gemm, TeamsAndBlocksDivideKWithoutClusters) {
  expect_right({
      {linear(Math::f16, 30, 1160, 41, Tail::norm),
       ampere,
       {"16x24 .*teams=4.*residents=.$", "32x48 .*teams=2.*splits=3"}},
      {linear(Math::f16, 20, 904, 16), small_turing, {"teams=2.*stages=2.*splits=2"}},
      {linear(Math::tf32, 9, length, 8), ampere, {"splits=2"}, {300, 0, 33}},
      {conv_case(Math::f16, {length, 2, 3, 64}, {24, 3, 3, 64}), ampere, {"splits=2"}, {2, 0, 7}},
  });
}

TEST(Gemm, AResidentPatchServesEveryPositionOfTheWindow) {
  const op::Conv strided = {.strides = {2, 1}, .dilations = {1, 2}, .pads = {3, 0}, .groups = 2};
  expect_right({
      {conv_case(Math::f16, {2, 11, 13, 24}, {40, 3, 3, 24}), ampere, {"64x40 .*halo"}},
      {conv_case(Math::f16, {1, 3, 5, 8, 32}, {8, 3, 3, 3, 32}), small_turing, {"halo.*teams=2"}},
      {conv_case(Math::tf32, {2, 9, 14, 16}, {16, 3, 3, 8}, Tail::gelu, strided), ampere, {"halo"}},
      {conv_case(Math::u8, {2, length, 64}, {16, 3, 64}), small_ampere, {"halo"}, {40, 0, 1, 77}},
  });
}

TEST(Gemm, TmaFeedsMmaSyncAfterHopper) {
  expect_right({
      {linear(Math::f16, length, 456, 72, Tail::norm), small_blackwell, {"tma"}, {90, 1}},
      {conv_case(Math::tf32, {2, 5, 9, 40}, {24, 3, 3, 40}), small_blackwell, {"tma"}},
  });
}

TEST(Gemm, LoadsOperandsWithAnyLayout) {
  Strided shifted = laid_out({3, 21, 68});
  shifted.offset = 2;
  Strided shared = laid_out({2, 3, 10, 24}, {0, 2, 1, 3});
  shared.strides[0] = 0;
  expect_right({
      {linear(Math::f16, 19, 77, 9), small_hopper, {"wgmma"}},
      {matmul_case(Math::f16, shifted, laid_out({3, 17, 68}, {0, 2, 1})), small_ampere, {"mma"}},
      {matmul_case(Math::tf32, laid_out({40, 450}, {1, 0}), laid_out({70, 450})),
       small_hopper,
       {"swapped.*residents=.$", "splits=3"}},
      {matmul_case(Math::bf16, laid_out({2, 3, 9, 24}), shared), small_hopper, {"tma"}},
  });
}

TEST(Gemm, TmaFeedsWarpgroups) {
  expect_right({
      {linear(Math::f16, 150, 456, 72),
       small_hopper,
       {"128x72 tma.* warps=8.*residents=.$", "40x128 swapped.* warps=4"}},
      {linear(Math::tf32, 30, 400, 60), small_hopper, {"swapped.*splits=4"}},
  });
}

TEST(Gemm, ConvolutionsReadOnlyWhatIsInside) {
  const op::Conv strided = {.strides = {2, 3}, .dilations = {2, 1}, .pads = {3, 0}};
  const op::Conv grouped = {.groups = 3};
  expect_right({
      {conv_case(Math::f16, {2, 9, 14, 24}, {16, 3, 2, 24}, Tail::relu, strided),
       small_hopper,
       {"tma", "x16 warps"}},
      {conv_case(Math::f16, {1, 6, 7, 24}, {18, 3, 3, 8}, Tail::residual, grouped),
       small_hopper,
       {"halo"}},
      {conv_case(Math::f32, {2, 4, 5, 6, 3}, {5, 2, 3, 3, 3}), small_ampere, {"fma"}},
  });
}

TEST(Gemm, HaloServesEveryPositionOfTheWindow) {
  expect_right({
      {conv_case(Math::f16, {1, 11, 13, 144}, {24, 3, 3, 144}),
       small_hopper,
       {"64x24 halo.*residents=.$", "swapped halo.*splits"}},
      {conv_case(Math::f16, {1, 5, 9, 10, 32}, {8, 3, 3, 3, 32}), small_hopper, {"256x8 halo"}},
      {conv_case(Math::tf32, {2, 70, 8}, {8, 5, 8}, Tail::gelu, {.dilations = {3}}),
       small_hopper,
       {"halo"}},
  });
}

TEST(Gemm, PersistentBlocksTakeSeveralTiles) {
  expect_right({
      {linear(Math::f16, length, 136, 96),
       small_hopper,
       {"64x64 .*kept=2", "128x32 .*warps=4.*streamed=2", "128x64 .*warps=8.*=1x"},
       {900, 0, 70}},
      {linear(Math::tf32, 600, 72, 48, Tail::gelu), small_hopper, {"64x48 .*kept=1"}},
      {linear(Math::f16, 700, 128, 32, Tail::norm), small_hopper, {"64x32 .*kept=2"}},
      {conv_case(Math::f16, {2, 19, 21, 80}, {32, 3, 3, 80}),
       small_hopper,
       {"halo.*streamed", "tma.*streamed=2"}},
      {conv_case(Math::f16, {2, 19, 21, 32}, {32, 3, 3, 32}), small_hopper, {"64x32 halo.*kept=2"}},
  });
}

TEST(Gemm, ClustersShareAnOperandByMulticast) {
  expect_right({
      {linear(Math::f16, length, 264, 96),
       small_hopper,
       {"64x32 .*streamed=2.*multicast=A", "128x64 .*warps=8.*multicast=B"},
       {600, 0, 70}},
      {conv_case(Math::f16, {1, 19, 21, 80}, {32, 3, 3, 80}), small_hopper, {"halo.*multicast=B"}},
  });
}

TEST(Gemm, FewRowsNeedNoTensorCores) {
  expect_right({
      {linear(Math::f32, 3, 520, 21), small_ampere, {"gemv 4x16", "gemv 4x2.*stages=3"}},
      {linear(Math::f16, length, 264, 10), small_hopper, {"gemv"}, {2, 7}},
      {linear(Math::f16, 1, 8 * length, 5), small_hopper, {"gemv"}, {8, 100}},
  });
}

TEST(Gemm, SumsTheRowsThatItMultiplies) {
  expect_right({
      {linear(Math::f16, 45, 600, 72, Tail::norm),
       small_hopper,
       {"48x64 swapped.*residents=.$", "64x72.*splits=3"}},
      {linear(Math::f16, 20, 28, 16, Tail::norm), small_turing, {"mma"}},
      {linear(Math::tf32, 2, 264, 12, Tail::norm), small_hopper, {"gemv"}},
  });
}

TEST(Gemm, ALargeMeanLeavesTheDeviationsOfARow) {
  constexpr double mean = 600;
  expect_right({
      {linear(Math::f16, 700, 128, 32, Tail::norm), small_hopper, {"64x32 .*kept=2"}, {0}, mean},
      {linear(Math::f16, 20, 28, 16, Tail::norm), small_turing, {"mma"}, {0}, mean},
      {linear(Math::f16, 2, 264, 12, Tail::norm), small_hopper, {"gemv"}, {0}, mean},
  });
}

TEST(Gemm, OneKernelServesEverySize) {
  expect_right({
      {linear(Math::f16, length, 64, 24), small_hopper, {"tma"}, {40, 0, 1, 131}},
      {matmul_case(Math::f16, laid_out({2, 12, length}), laid_out({2, length, length}), Tail::relu),
       small_hopper,
       {"splits=2"},
       {100, 1, 270}},
      {linear(Math::tf32, 9, length, 8), small_ampere, {"mma"}, {40, 0, 203}},
      {conv_case(Math::f16, {2, length, 16}, {16, 3, 16}), small_hopper, {"wgmma"}, {40, 1, 77}},
      {conv_case(Math::f16, {length, 3, 4, 16}, {8, 3, 3, 16}),
       small_hopper,
       {"halo", "tma"},
       {2, 19}},
  });
}

std::vector<cuda::KernelTactic> gemm_tactics_of(const GemmCase& gemm, const Gpu& gpu, int effort) {
  const int64_t size = length.hint();
  return cuda::gemm_tactics({gemm.schedule, gemm.region(), gpu, {&size, 1}, effort});
}

TEST(GemmTactics, AreFewDistinctAndFitTheGpu) {
  const GemmCase gemm = conv_case(Math::f16, {8, 56, 56, 64}, {128, 3, 3, 64});
  for (const Gpu& gpu : {Gpu{}, Gpu{75, 40, 64 * 1024}, Gpu{89, 128, 99 * 1024}}) {
    EXPECT_EQ(gemm_tactics_of(gemm, gpu, 0).size(), 1);
    std::set<std::string> names;
    for (const cuda::KernelTactic& tactic : gemm_tactics_of(gemm, gpu, 5)) {
      EXPECT_TRUE(names.insert(tactic.name).second) << tactic.name;
      EXPECT_LE(tactic.kernels[0].shared_bytes, gpu.shared_bytes);
      EXPECT_THAT(tactic.name, StartsWith(gpu.has_hopper_kernels() ? "wgmma" : "mma"));
    }
    EXPECT_GT(names.size(), gemm_tactics_of(gemm, gpu, 3).size());
  }
}

TEST(GemmTactics, PortableOnesCompileForTheirGpus) {
  if (!cuda::nvrtc_available()) GTEST_SKIP() << "NVRTC is not installed";
  const GemmCase gemm = conv_case(Math::f16, {1, 7, 7, 256}, {128, 3, 3, 256});
  for (const auto& [gpu, pattern] : {std::pair(Gpu{75, 40, 64 * 1024}, "halo"),
                                     {Gpu{86, 84, 99 * 1024}, "splits"},
                                     {Gpu{120, 170, 99 * 1024}, "tma"}}) {
    const cuda::KernelTactic tactic = tactic_like({gemm.schedule, gemm.region(), gpu}, pattern);
    for (const cuda::Kernel& kernel : tactic.kernels) {
      std::string ptx;
      cuda::compile_kernel(kernel.source, gpu, &ptx);
      EXPECT_THAT(offsets_from_moving_bases(ptx), ::testing::IsEmpty()) << kernel.source;
    }
  }
}

TEST(GemmTactics, WithoutTensorCoresFmasRaceToo) {
  const GemmCase gemm = conv_case(Math::f16, {8, 56, 56, 64}, {128, 3, 3, 64});
  Gpu gtx = {75, 22, 64 * 1024};
  gtx.has_tensor_cores = false;
  std::set<std::string> kinds;
  for (const auto& tactic : gemm_tactics_of(gemm, gtx, 3)) kinds.insert(tactic.name.substr(0, 3));
  EXPECT_THAT(kinds, ::testing::ElementsAre("fma", "mma"));
}

TEST(GemmTactics, TensorMapsDescribeOnlyWhatTheyCan) {
  const auto fits = [](const GemmCase& gemm) {
    return cuda::fits_tensor_maps(cuda::gemm_of(gemm.schedule, gemm.region()));
  };
  GemmCase from_caller = linear(Math::f16, 64, 64, 64);
  EXPECT_TRUE(fits(from_caller));
  from_caller.schedule.buffers[GemmCase::a].kind = Buffer::Kind::input;
  EXPECT_FALSE(fits(from_caller));
  EXPECT_FALSE(fits(linear(Math::f16, 64, 60, 64)));
  EXPECT_FALSE(fits(conv_case(Math::f16, {1, length, 64}, {64, 3, 64})));
  EXPECT_TRUE(fits(conv_case(Math::f16, {2, length, 64}, {64, 1, 64})));
}

}  // namespace
}  // namespace quench::testing
