#include <gtest/gtest.h>

#include "support/compare.h"

namespace quench::testing {
namespace {

constexpr int graphs = 100;

TEST(RandomGraphs, WithoutPasses) {
  check_random_graphs(cpu_runner(), {.optimize = false, .seed = 0}, graphs);
}

TEST(RandomGraphs, ForTheCpuInFloat) { check_random_graphs(cpu_runner(), {.seed = 1000}, graphs); }

TEST(RandomGraphs, ForTheCpuInHalf) {
  check_random_graphs(cpu_runner(), {.precision = Precision::fp16, .seed = 2000}, graphs);
}

TEST(RandomGraphs, ForAGpuInFloat) {
  check_random_graphs(cpu_runner(), {.target = Target::gpu(), .seed = 3000}, graphs);
}

TEST(RandomGraphs, ForAGpuInHalf) {
  check_random_graphs(
      cpu_runner(), {.target = Target::gpu(), .precision = Precision::fp16, .seed = 4000}, graphs);
}

}  // namespace
}  // namespace quench::testing
