#include <gmock/gmock.h>

#include "base/parallel.h"
#include "cuda/codegen/samples.h"
#include "cuda/nvrtc.h"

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
        quantized_samples(), attention_samples(), decoding_samples(), random_samples(turn, 3),
        std::vector{scalar_samples()[0], scalar_samples()[turn % 7 + 1]}}) {
    for (const Sample& sample : samples) {
      const std::vector<cuda::KernelTactic> tactics = tactics_of(sample, gpu);
      for (const cuda::Kernel& kernel : tactics[turn++ % tactics.size()].kernels) {
        EXPECT_LE(kernel.shared_bytes, gpu.shared_bytes) << sample.name;
        sources.push_back(kernel.source);
      }
    }
  }
  parallel_for(std::ssize(sources), [&](int64_t i, int) {
    EXPECT_THAT(cuda::compile_kernel(sources[i], gpu).text(),
                ::testing::HasSubstr(cuda::kernel_name(sources[i])));
  });
}

INSTANTIATE_TEST_SUITE_P(For, KernelsCompile,
                         ::testing::Values(turing, cuda::Gpu{80, 108, 163 * 1024}, cuda::Gpu{},
                                           cuda::Gpu{100, 148}, cuda::Gpu{120, 170, 99 * 1024}),
                         [](const auto& test) {
                           return fmt::format("sm_{}", test.param.architecture);
                         });

}  // namespace
}  // namespace quench::testing
