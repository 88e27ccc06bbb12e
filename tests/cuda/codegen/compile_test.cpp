#include <gmock/gmock.h>

#include "base/parallel.h"
#include "cuda/codegen/ptx_hazards.h"
#include "cuda/codegen/samples.h"
#include "cuda/jit/nvrtc.h"

namespace quench::testing {
namespace {

class KernelsCompile : public ::testing::TestWithParam<cuda::Gpu> {};

// One tactic of each sample keeps this short, and each architecture takes another.
TEST_P(KernelsCompile, WithNvrtc) {
  if (!cuda::nvrtc_available()) GTEST_SKIP() << "NVRTC is not installed";
  const cuda::Gpu gpu = GetParam();
  std::vector<std::string> sources;
  size_t turn = gpu.architecture;
  for (const auto& samples :
       {pointwise_samples(), reduction_samples(), ordering_samples(), depthwise_samples(),
        quantized_samples(), attention_samples(), decoding_samples(), cache_copy_samples(),
        gpu.architecture >= 89 ? fp8_samples() : std::vector<Sample>(),
        gpu.has_hopper_kernels() ? prologue_samples() : std::vector<Sample>(),
        std::vector{pipelined_samples()[turn % 5]}, random_samples(turn, 3),
        std::vector{scalar_samples()[0], scalar_samples()[turn % 7 + 1], nms_samples()[0]}}) {
    for (const Sample& sample : samples) {
      const std::vector<cuda::KernelTactic> tactics = tactics_of(sample, gpu);
      for (const cuda::Kernel& kernel : tactics[turn++ % tactics.size()].kernels) {
        EXPECT_LE(kernel.shared_bytes, gpu.shared_bytes) << sample.name;
        sources.push_back(kernel.source);
      }
    }
  }
  parallel_for(std::ssize(sources), [&](int64_t i, int) {
    std::string ptx;
    EXPECT_THAT(cuda::compile_kernel(sources[i], gpu, &ptx).text(),
                ::testing::HasSubstr(cuda::kernel_name(sources[i])));
    EXPECT_THAT(offsets_from_moving_bases(ptx), ::testing::IsEmpty()) << sources[i];
  });
}

// One warp fills a whole tile of wide heads, in a loop that is only partly unrolled.
TEST(PtxHazards, AreAbsentFromAttentionOverWideSharedHeads) {
  if (!cuda::nvrtc_available()) GTEST_SKIP() << "NVRTC is not installed";
  for (const Sample& sample : shared_head_samples()) {
    const std::string source = tactics_of(sample).front().kernels.front().source;
    std::string ptx;
    cuda::compile_kernel(source, {}, &ptx);
    EXPECT_THAT(offsets_from_moving_bases(ptx), ::testing::IsEmpty()) << source;
  }
}

TEST(PtxHazards, IncludeAnOffsetWhoseBaseTheLoopAdvances) {
  const auto loop = [](std::string_view advanced) {
    return fmt::format(R"(
      add.s32 %r4, %r1, 256;
    $L__BB0_1:
      mad.lo.s32 %r5, %r2, 528, %r4;
      add.s32 {0}, {0}, 16;
      @%p1 bra $L__BB0_1;)",
                       advanced);
  };
  EXPECT_THAT(offsets_from_moving_bases(loop("%r1")), ::testing::ElementsAre("%r4"));
  EXPECT_THAT(offsets_from_moving_bases(loop("%r2")), ::testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(For, KernelsCompile,
                         ::testing::Values(turing, cuda::Gpu{80, 108, 163 * 1024}, cuda::Gpu{},
                                           cuda::Gpu{100, 148}, cuda::Gpu{120, 170, 99 * 1024}),
                         [](const auto& test) {
                           return fmt::format("sm_{}", test.param.architecture);
                         });

}  // namespace
}  // namespace quench::testing
