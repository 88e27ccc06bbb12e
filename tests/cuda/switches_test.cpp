#include <gmock/gmock.h>

#include <cstdlib>

#include "cuda/cuda_device.h"

namespace quench::cuda {
namespace {

/// Reads the switches while one variable has this value.
Switches with(const char* name, const char* value) {
  const char* old = std::getenv(name);
  const std::shared_ptr<void> restore(nullptr,
                                      [name, text = std::string(old != nullptr ? old : "")](void*) {
                                        setenv(name, text.c_str(), 1);
                                      });
  setenv(name, value, 1);
  return Switches::from_environment();
}

TEST(Switches, ComeFromTheEnvironment) {
  EXPECT_TRUE(with("QUENCH_PORTABLE", "1").portable);
  EXPECT_FALSE(with("QUENCH_PORTABLE", "0").portable);
  EXPECT_TRUE(with("QUENCH_HOST_LOOPS", "1").host_loops);
  EXPECT_EQ(with("QUENCH_BRANCHES", "3").most_branches, 3);
  EXPECT_FALSE(with("QUENCH_TACTIC", "").force_tactic());
  const Switches forced = with("QUENCH_TACTIC", "cudnn#2");
  EXPECT_EQ(forced.tactic_prefix, "cudnn");
  EXPECT_EQ(forced.tactic_turn, 2);
}

TEST(Switches, AnOlderArchitectureBringsItsLimits) {
  const Gpu turing = with("QUENCH_ARCH", "75").applied_to({});
  EXPECT_EQ(turing.architecture, 75);
  EXPECT_EQ(turing.shared_bytes, 64 * 1024);
  EXPECT_TRUE(turing.is_emulated);
  EXPECT_FALSE(turing.launches_early());
  const Gpu ada = {89, 128, 99 * 1024};
  EXPECT_EQ(with("QUENCH_ARCH", "80").applied_to(ada).shared_bytes, ada.shared_bytes);
  EXPECT_FALSE(with("QUENCH_ARCH", "89").applied_to(ada).is_emulated);
  EXPECT_THROW(with("QUENCH_ARCH", "80").applied_to({.architecture = 75}), Error);
  EXPECT_THROW(with("QUENCH_ARCH", "90"), Error);
}

TEST(Switches, HopperRunsTheKernelsOfTheRtx50Series) {
  const Gpu rtx = with("QUENCH_ARCH", "120").applied_to({});
  EXPECT_FALSE(rtx.has_hopper_kernels());
  EXPECT_TRUE(rtx.has_tma() && rtx.launches_early());
  EXPECT_EQ(rtx.shared_bytes, 99 * 1024);
  EXPECT_THROW(with("QUENCH_ARCH", "120").applied_to({.architecture = 89}), Error);
}

TEST(Switches, AMalformedOneIsNamed) {
  EXPECT_THAT([] { with("QUENCH_BRANCHES", "0"); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("QUENCH_BRANCHES has \"0\"")));
  EXPECT_THROW(with("QUENCH_PORTABLE", "yes"), Error);
}

}  // namespace
}  // namespace quench::cuda
