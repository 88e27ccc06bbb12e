#pragma once

#include <gtest/gtest.h>

#include "cuda/cuda_device.h"

namespace quench::testing {

/// Skips without a GPU. Every warning fails the test, as one means that a tactic was dropped.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = cuda::unavailable_reason()) GTEST_SKIP() << "no GPU: " << *reason;
  }

  static std::shared_ptr<Device> open(
      const cuda::Switches& switches = cuda::Switches::from_environment()) {
    return cuda::open_device(std::nullopt, {}, switches);
  }

  CompileOptions options(int effort = 3) {
    const Log log([](Severity severity, std::string_view message) {
      if (severity <= Severity::warning) {
        ADD_FAILURE() << message;
      } else {
        Log().write(severity, message);
      }
    });
    return {.cache = &cache_, .log = log, .effort = effort};
  }

  Cache cache_;
};

}  // namespace quench::testing
