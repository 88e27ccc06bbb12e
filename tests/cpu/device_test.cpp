#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "cpu/cpu_device.h"
#include "cpu/simd/simd.h"
#include "cpu/step/weights.h"
#include "ir/builder.h"
#include "schedule/scheduler.h"
#include "support/compare.h"
#include "support/dice.h"

namespace quench::testing {
namespace {

constexpr int64_t width = 64;

/// Two layers on [rows, width], which share `weights`.
Schedule two_layers(const Tensor& weights) {
  Graph graph;
  const Value x = graph.add_input("x", DType::f32, {graph.add_symbol({1, 4096}, 8), width});
  const Value w = ir::constant(graph, weights);
  graph.outputs = {{"y", ir::matmul(ir::maximum(ir::matmul(x, w), 0.0), w)}};
  return make_schedule(graph, Target::cpu(), Precision::fp32);
}

Tensor run(Executor& executor, const Tensor& x) {
  Tensor y = Tensor::allocate(DType::f32, x.dims);
  const std::array<const void*, 1> inputs = {x.bytes.data()};
  const std::array<void*, 1> outputs = {y.bytes.mutable_data()};
  executor.run({std::span(x.dims).first(1), inputs, outputs});
  return y;
}

class CpuDevice : public ::testing::Test {
 protected:
  Dice dice_{3};
  Tensor weights_ = dice_.tensor(DType::f32, {width, width});
  std::unique_ptr<Program> program_ = cpu::open_device()->compile(two_layers(weights_), {});
};

TEST_F(CpuDevice, KeepsOnePackedCopyOfAWeight) {
  EXPECT_EQ(program_->weight_bytes(), weights_.bytes.size());

  const Tensor x = dice_.tensor(DType::f32, {5, width});
  const Tensor before = run(*program_->create_executor(), x);
  std::fill_n(weights_.bytes.mutable_data(), weights_.bytes.size(), std::byte{0});
  EXPECT_TRUE(is_close(run(*program_->create_executor(), x), before, 0));
}

TEST_F(CpuDevice, DescribesAndTimesEachRegion) {
  const std::array<int64_t, 1> rows = {4};
  const std::vector<StepInfo> steps = program_->steps(rows);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].kind, "matmul");
  EXPECT_EQ(steps[0].kernels, 1);
  EXPECT_EQ(program_->arena_bytes(rows), 4 * width * sizeof(float));

  const Tensor x = dice_.tensor(DType::f32, {4, width});
  const auto y = cpu::open_device()->allocate(x.bytes.size());
  const std::array<const void*, 1> inputs = {x.bytes.data()};
  const std::array<void*, 1> outputs = {y.get()};
  EXPECT_EQ(program_->create_executor()->time_steps({rows, inputs, outputs}).size(), 2);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(y.get()) % 256, 0);
}

TEST_F(CpuDevice, ARowsResultDoesNotDependOnTheOtherRows) {
  const auto executor = program_->create_executor();
  const Tensor x = dice_.tensor(DType::f32, {1000, width});
  const auto first_row = [](const Tensor& tensor) {
    return Tensor{DType::f32, {1, width}, tensor.bytes.slice(0, width * sizeof(float))};
  };
  const Tensor alone = run(*executor, first_row(x));
  EXPECT_TRUE(is_close(first_row(run(*executor, x)), alone, 0));
}

TEST_F(CpuDevice, ExecutorsOfOneProgramRunSideBySide) {
  const Tensor x = dice_.tensor(DType::f32, {700, width});
  const Tensor expected = run(*program_->create_executor(), x);
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      const auto executor = program_->create_executor();
      for (int call = 0; call < 5; ++call) EXPECT_TRUE(is_close(run(*executor, x), expected, 0));
    });
  }
}

TEST(WeightStore, SharesAWeightOnlyWhileItIsHeld) {
  cpu::WeightStore store;
  ::testing::MockFunction<Bytes()> make;
  EXPECT_CALL(make, Call).Times(2).WillRepeatedly([] { return Bytes::copy_of("weight"); });
  cpu::Weight held = store.share(digest_of("key"), make.AsStdFunction());
  EXPECT_EQ(store.share(digest_of("key"), make.AsStdFunction()), held);
  held.reset();
  EXPECT_EQ(store.share(digest_of("key"), make.AsStdFunction())->text(), "weight");
}

TEST(InstructionSets, TheBestIsUsedUnlessOneIsNamed) {
  const char* named = std::getenv("QUENCH_CPU_ISA");
  const std::string name(named != nullptr ? named : cpu::supported_simd().front()->name);
  EXPECT_THAT(cpu::open_device()->description(), ::testing::HasSubstr(name));
#ifdef __aarch64__
  EXPECT_EQ(cpu::supported_simd().back()->name, "neon");
#else
  EXPECT_EQ(cpu::supported_simd().back()->name, "baseline");
#endif
}

}  // namespace
}  // namespace quench::testing
