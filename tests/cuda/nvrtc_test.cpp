#include "cuda/jit/nvrtc.h"

#include <gmock/gmock.h>

#include <csignal>

#include "cuda/jit/compilers.h"
#include "cuda/run/compiled.h"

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

TEST_F(Nvrtc, LeavesTheHostsSignalHandlersAsTheyWere) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // It takes a process's first compilation.
  const auto keeps_flags = [] {
    struct sigaction action = {};
    action.sa_sigaction = [](int, siginfo_t*, void*) {};
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGTERM, &action, nullptr);
    compile_kernel("", {});
    sigaction(SIGTERM, nullptr, &action);
    return (action.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_SIGINFO;
  };
  EXPECT_EXIT(std::_Exit(keeps_flags() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

TEST_F(Nvrtc, AHelperGivesTheSameCodeAndTheSameErrors) {
  const std::string source(Instruments::source);
  Compilers compilers(QUENCH_HELPER, 0);
  for (const Gpu gpu : {Gpu{.architecture = 80}, Gpu{.architecture = 90}}) {
    EXPECT_EQ(compilers.compile(source, gpu).text(), compile_kernel(source, gpu).text());
  }
  EXPECT_EQ(compilers.helped(), 2);
  EXPECT_THAT([&] { compilers.compile("int x = missing;", {}); },
              ::testing::ThrowsMessage<Error>(HasSubstr("\"missing\" is undefined")));
}

TEST_F(Nvrtc, CompilesHereIfTheHelperIsMissingOrEnds) {
  for (const char* helper : {"", "/no/such/helper", "/bin/true"}) {
    Compilers compilers(helper, 0);
    EXPECT_THAT(compilers.compile(std::string(Instruments::source), {}).text(), HasSubstr("stamp"));
    EXPECT_EQ(compilers.helped(), 0);
  }
}

TEST_F(Nvrtc, TheKeyCoversTheSourceAndTheGpu) {
  EXPECT_EQ(kernel_key("a", {}), kernel_key("a", {}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("b", {}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("a", {.architecture = 80}));
  EXPECT_NE(kernel_key("a", {}), kernel_key("a", {.portable = true}));
}

}  // namespace
}  // namespace quench::cuda
