// Every tactic against the reference, on a GPU.

#include <gmock/gmock.h>

#include <set>

#include "cuda/driver/shared_library.h"
#include "cuda/gpu_fixture.h"
#include "cuda/layers.h"
#include "support/compare.h"

namespace quench::cuda {
namespace {

using testing::Layers;

Value dense_layers(Layers& net) {
  const Value x = Layers::relu(net.linear(net.input({2, net.size({1, 90}, 37), 64}), 64));
  const Value y = Layers::relu(ir::add(net.linear(x, 64), x));
  return net.linear(ir::apply(ScalarOp::tanh, net.linear(y, 136)), 24);
}

Value batched_products(Layers& net) {
  const Value x = net.linear(net.input({2, net.size({1, 50}, 24), 48}), 48);
  const Value heads = ir::transpose(ir::reshape(x, {2, x->shape[1], 3, 16}), {0, 2, 1, 3});
  const Value scores = ir::apply(ScalarOp::tanh, ir::matmul_transposed(heads, heads));
  const Value mixed = ir::matmul(scores, heads);
  return ir::matmul(ir::apply(ScalarOp::sigmoid, mixed), net.input({2, 3, 16, 8}));
}

Layers::Model convolutions(size_t axes) {
  return [axes](Layers& net) {
    Shape shape(axes + 2, axes == 3 ? 4 : 9);
    shape.front() = net.size({1, 3}, 2);
    shape.back() = 16;
    const Value x = Layers::relu(net.conv(net.input(shape), 32));
    const Value y = Layers::relu(ir::add(net.conv(x, 32), x));
    return net.conv(ir::apply(ScalarOp::tanh, net.conv(y, 32, 2, 2)), 8);
  };
}

class GpuTactics : public testing::GpuTest, public ::testing::WithParamInterface<Precision> {
 protected:
  testing::Trial trial(const Device& device, uint64_t seed = 0) const {
    return {.target = device.target(), .precision = GetParam(), .seed = seed};
  }

  /// Forces each tactic whose name starts with `prefix` in turn, until no new one appears.
  std::set<std::string> check_each_tactic(const Layers::Model& model, const std::string& prefix) {
    std::set<std::string> names;
    Switches switches = Switches::from_environment();
    switches.tactic_prefix = prefix;
    for (switches.tactic_turn = 0;; ++*switches.tactic_turn) {
      const std::shared_ptr<Device> device = open(switches);
      const size_t known = names.size();
      std::string used;
      const testing::Runner runner = [&](const Schedule& schedule) {
        const std::vector<int64_t> hints = {schedule.symbols.at(0).hint()};
        for (const StepInfo& step : device->compile(schedule, options())->steps(hints)) {
          names.insert(step.tactic);
          used += step.tactic + '\n';
        }
        return testing::runner_on(device, options())(schedule);
      };
      Graph graph;
      const Layers layers(graph, model);
      EXPECT_TRUE(testing::matches_reference(graph, runner, trial(*device))) << used;
      if (names.size() == known) return names;
    }
  }

  void check_library(const Layers::Model& model, const std::string& library) {
    EXPECT_THAT(check_each_tactic(model, library),
                ::testing::Contains(::testing::StartsWith(library)));
  }
};

TEST_P(GpuTactics, RandomGraphsWhenTuned) {
  const std::shared_ptr<Device> device = open();
  testing::check_random_graphs(testing::runner_on(device, options()), trial(*device), 20);
}

TEST_P(GpuTactics, LargeRandomGraphsWhenTuned) {
  const std::shared_ptr<Device> device = open();
  testing::Trial large = trial(*device);
  large.scale = testing::Scale::large;
  testing::check_random_graphs(testing::runner_on(device, options()), large, 10);
}

TEST_P(GpuTactics, RandomGraphsWithEachTacticInTurnAndBranches) {
  Switches switches = Switches::from_environment();
  switches.most_branches = 3;
  for (size_t turn = 0; turn < 6; ++turn) {
    switches.tactic_turn = turn;
    const std::shared_ptr<Device> device = open(switches);
    testing::check_random_graphs(testing::runner_on(device, options()),
                                 trial(*device, 100 * (turn + 1)), 4);
  }
}

TEST_P(GpuTactics, RandomGraphsWithPortableKernels) {
  const std::shared_ptr<Device> device = open({.portable = true});
  testing::check_random_graphs(testing::runner_on(device, options()), trial(*device, 1000), 10);
}

TEST_P(GpuTactics, EachGeneratedProduct) {
  for (const Layers::Model& model : {{dense_layers}, {batched_products}, convolutions(2)}) {
    check_each_tactic(model, "");
  }
}

TEST_P(GpuTactics, EachChainOfProducts) {
  const Layers::Model mlp = [](Layers& net) {
    const Value x = Layers::relu(net.input({net.size({1, 20000}, 9000), 16}));
    return ir::add(x, net.linear(Layers::relu(net.linear(x, 128)), 16));
  };
  const std::set<std::string> names = check_each_tactic(mlp, "chain");
  const bool is_in_half = GetParam() == Precision::fp16 || GetParam() == Precision::bf16;
  const bool lacks_mma = GetParam() == Precision::bf16 && architecture_of_gpu(std::nullopt) < 80;
  EXPECT_EQ(names.contains("in the chain before"), is_in_half && !lacks_mma);
}

TEST_P(GpuTactics, EachAlgorithmOfCublasLt) {
  if (!SharedLibrary::open(toolkit_sonames("libcublasLt"))) GTEST_SKIP() << "no cuBLASLt";
  check_library(dense_layers, "cublaslt");
  check_library(batched_products, "cublaslt");
  check_library(testing::normed_gate, "cublaslt");
}

TEST_P(GpuTactics, EachEngineOfCudnn) {
  if (!SharedLibrary::open({"libcudnn.so.9"})) GTEST_SKIP() << "no cuDNN";
  for (const size_t axes : {1, 2, 3}) check_library(convolutions(axes), "cudnn");
}

TEST_P(GpuTactics, AttentionOfCudnn) {
  if (!SharedLibrary::open({"libcudnn.so.9"})) GTEST_SKIP() << "no cuDNN";
  if (architecture_of_gpu(std::nullopt) < 80) GTEST_SKIP() << "cuDNN's attention needs Ampere";
  const bool is_in_half = GetParam() == Precision::fp16 || GetParam() == Precision::bf16;
  const Layers::Model causal = [](Layers& net) {
    return testing::attention_layer(net, net.size({1, 3}, 2), 70,
                                    [](Value scores) { return testing::banded(scores, 0, 99); });
  };
  if (is_in_half) check_library(causal, "cudnn");
}

std::string precision_name(const ::testing::TestParamInfo<Precision>& info) {
  return std::array{"fp32", "tf32", "fp16", "bf16"}.at(info.index);
}

INSTANTIATE_TEST_SUITE_P(, GpuTactics,
                         ::testing::Values(Precision::fp32, Precision::tf32, Precision::fp16,
                                           Precision::bf16),
                         precision_name);

}  // namespace
}  // namespace quench::cuda
