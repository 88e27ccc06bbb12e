#include "cuda/nvrtc.h"

#include <gmock/gmock.h>

#include "cuda/compiled.h"

namespace quench::cuda {
namespace {

using ::testing::HasSubstr;

class Nvrtc : public ::testing::Test {
  void SetUp() override {
    if (!nvrtc_available()) GTEST_SKIP() << "NVRTC is not installed";
  }
};

TEST_F(Nvrtc, CompilesTheHostSidesOwnKernels) {
  const std::string writer = ArgumentBlock{2, 300, 300}.writer_source();
  for (const Gpu gpu : {Gpu{.architecture = 75}, Gpu{.architecture = 90}}) {
    EXPECT_THAT(compile_kernel(writer, gpu).text(), HasSubstr(kernel_name(writer)));
    EXPECT_THAT(compile_kernel(std::string(Instruments::source), gpu).text(), HasSubstr("stamp"));
  }
}

TEST_F(Nvrtc, AnErrorHasTheCompilersMessage) {
  EXPECT_THAT([] { compile_kernel("int x = missing;", {}); },
              ::testing::ThrowsMessage<Error>(HasSubstr("\"missing\" is undefined")));
}

TEST_F(Nvrtc, TheKeyCoversTheSourceAndTheGpu) {
  EXPECT_EQ(kernel_key("a", {}), kernel_key("a", {}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("b", {}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("a", {.architecture = 80}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("a", {.portable = true}));
}

}  // namespace
}  // namespace quench::cuda
