#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/codegen/shim_runner.h"
#include "ir/builder.h"

namespace quench::testing {

/// A graph to generate kernels for.
struct Sample {
  std::string name;
  std::function<void(Graph&)> build;
  Precision precision = Precision::fp32;
  bool optimize = false;
  bool chains = false;  ///< Whether the last two products that can be are one region.
};

/// So small that tensors which the shim runs quickly get the tactics of large ones.
inline constexpr cuda::Gpu tiny_gpu = {.multiprocessors = 1};
inline constexpr cuda::Gpu turing = {
    .architecture = 75, .multiprocessors = 40, .shared_bytes = 64 * 1024};

Schedule schedule_of(const Sample& sample, const cuda::Gpu& gpu = {});

/// Every tactic of every region, tuned at the hints.
std::vector<cuda::KernelTactic> tactics_of(const Sample& sample, const cuda::Gpu& gpu = {});

/// Runs every tactic of every sample on the shim, with the symbols at their hints, their least and
/// their most (or thrice the hints), and fails the current test where the reference disagrees.
void expect_right_on_shim(const std::vector<Sample>& samples, const cuda::Gpu& gpu = {});

}  // namespace quench::testing
