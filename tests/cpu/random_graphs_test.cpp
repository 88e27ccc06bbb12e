#include <gtest/gtest.h>

#include <set>

#include "passes/pipeline.h"
#include "support/compare.h"
#include "support/random_graph.h"

namespace quench::testing {
namespace {

constexpr int graphs = 100;

/// What the graphs that the tests below run have in them, once optimised.
struct Coverage {
  std::set<size_t> primitives;
  std::set<ScalarOp> scalars;
  std::set<ReduceOp> reductions;
  std::set<ReduceOp> scans;
  std::set<std::optional<ReduceOp>> scatters;
  std::set<bool> sorts;

  void add(Value node) {
    primitives.insert(node->op.index());
    if (const auto* found = node->as<op::Pointwise>()) scalars.insert(found->scalar);
    if (const auto* found = node->as<op::Reduce>()) reductions.insert(found->combine);
    if (const auto* found = node->as<op::Scan>()) scans.insert(found->combine);
    if (const auto* found = node->as<op::Scatter>()) scatters.insert(found->combine);
    if (const auto* found = node->as<op::Sort>()) sorts.insert(found->descending);
  }
};

TEST(RandomGraphs, CoverEveryPrimitive) {
  Coverage seen;
  for (int first = 0; first <= 4000; first += 1000) {
    for (int seed = first; seed < first + graphs; ++seed) {
      Graph graph;
      build_random_graph(graph, seed);
      optimize(graph, {.target = Target::cpu()});
      for (const Value node : graph.live_nodes()) seen.add(node);
    }
  }
  // All but Nms, which tests/import/test_detection.py has, and PackedMatMul, which
  // tests/import/test_packed_weights.py has.
  EXPECT_EQ(seen.primitives.size(), std::variant_size_v<Op> - 2);
  for (int number = 0; number <= static_cast<int>(ScalarOp::select); ++number) {
    const auto scalar = static_cast<ScalarOp>(number);
    EXPECT_TRUE(seen.scalars.contains(scalar)) << op_name(scalar);
  }
  constexpr size_t combiners = static_cast<size_t>(ReduceOp::max) + 1;
  EXPECT_EQ(seen.reductions.size(), combiners);
  EXPECT_EQ(seen.scans.size(), combiners);
  EXPECT_EQ(seen.scatters.size(), combiners + 1);
  EXPECT_EQ(seen.sorts.size(), 2);
}

TEST(RandomGraphs, WithoutPasses) {
  check_random_graphs(cpu_runner(), {.optimize = false, .seed = 0}, graphs);
}

TEST(RandomGraphs, ForTheCpuInFloat) { check_random_graphs(cpu_runner(), {.seed = 1000}, graphs); }

TEST(RandomGraphs, ForTheCpuInHalf) {
  check_random_graphs(cpu_runner(), {.precision = Precision::fp16, .seed = 2000}, graphs);
}

TEST(RandomGraphs, LargeOnesForTheCpu) {
  check_random_graphs(cpu_runner(), {.seed = 5000, .scale = Scale::large}, 6);
}

TEST(RandomGraphs, LargeOnesForAGpuInHalf) {
  check_random_graphs(cpu_runner(),
                      {.target = gpu_like_target(),
                       .precision = Precision::fp16,
                       .seed = 6000,
                       .scale = Scale::large},
                      6);
}

TEST(RandomGraphs, ForAGpuInFloat) {
  check_random_graphs(cpu_runner(), {.target = gpu_like_target(), .seed = 3000}, graphs);
}

TEST(RandomGraphs, ForAGpuInHalf) {
  check_random_graphs(cpu_runner(),
                      {.target = gpu_like_target(), .precision = Precision::fp16, .seed = 4000},
                      graphs);
}

}  // namespace
}  // namespace quench::testing
