// Bad indices and random numbers, in runs that only enqueue.

#include <array>
#include <set>
#include <thread>

#include "base/expect_error.h"
#include "engine/models.h"
#include "engine/pretend_gpu.h"
#include "engine/run/runner_pool.h"

namespace quench {
namespace {

using testing::ElementsAre;

/// y[2] = {10, 20, 30}[i[2]].
onnx::Model lookup_model() {
  return model_of(
      {.inputs = {{"i", onnx::ValueInfo::Kind::tensor, DType::i64, {{{2}}}}},
       .outputs = {{"y"}},
       .initializers = {{"table", Tensor::of_floats({3}, {10, 20, 30})}},
       .nodes = {
           {.name = "lookup", .op_type = "Gather", .inputs = {"table", "i"}, .outputs = {"y"}}}});
}

class BadIndices : public testing::Test {
 protected:
  void enqueue(Runner& on, int64_t index, Stream where = stream(1)) {
    indices[1] = index;
    const void* input = indices.data();
    void* output = y.data();
    on.submit({{&input, 1}, {&output, 1}}, where);
  }

  void enqueue_pooled(int64_t index, Stream where) {
    const auto loan = pool.take(where);
    enqueue(*loan, index, where);
    pool.give_back(loan);
  }

  alignas(16) std::array<int64_t, 2> indices = {};
  alignas(16) std::array<float, 2> y = {};
  std::shared_ptr<PretendGpu> gpu = std::make_shared<PretendGpu>();
  CompiledModel model{{lookup_model()}, gpu, on_cpu()};
  Runner runner{model};
  RunnerPool pool{model};
};

TEST_F(BadIndices, GiveZeroWithoutWaitingAndTheNextRunReportsThemOnce) {
  for (int round = 0; round < 3; ++round) {
    gpu->journal.clear();
    enqueue(runner, 3);
    EXPECT_THAT(y, ElementsAre(10, 0));
    EXPECT_ERROR(enqueue(runner, 1), "Gather \"lookup\", the index 3 is out of range");
    EXPECT_THAT(gpu->journal, ElementsAre("run 1", "record 1"));
    enqueue(runner, 1);
    EXPECT_THAT(y, ElementsAre(10, 20));
  }
}

TEST_F(BadIndices, AWaitReportsThem) {
  enqueue(runner, -4);
  EXPECT_ERROR(runner.synchronize(stream(1)), "the index -4");
  runner.synchronize(stream(1));
}

TEST_F(BadIndices, AHandlerLetsTheNextRunGoOn) {
  int reports = 0;
  runner.on_bad_index([&](std::string_view /*message*/) { ++reports; });
  for (const int64_t index : {7, 2, 2}) enqueue(runner, index);
  EXPECT_EQ(reports, 1);
  EXPECT_THAT(y, ElementsAre(10, 30));
}

TEST_F(BadIndices, ThePoolTellsTheThreadThatMetThemOnWhateverStream) {
  enqueue_pooled(3, stream(1));
  std::thread([&] { EXPECT_NO_THROW(enqueue_pooled(1, stream(3))); }).join();
  EXPECT_ERROR(enqueue_pooled(1, stream(4)), "an earlier run");
  enqueue_pooled(1, stream(1));
}

TEST_F(BadIndices, AreNotLostWithARunnerThatIsFreed) {
  std::thread([&] { enqueue_pooled(3, stream(1)); }).join();
  const auto keep_running = [&] {
    for (int call = 0; call < 300; ++call) enqueue_pooled(1, stream(3));
  };
  EXPECT_ERROR(keep_running(), "the index 3");
}

// The pretend GPU runs what is captured at once, so each capture stands for a replay.
TEST(RandomNumbers, ACapturedRunCountsOnInDeviceMemory) {
  const auto gpu = std::make_shared<PretendGpu>();
  const onnx::Model noise =
      model_of({.inputs = {float_port("x", {{4}})},
                .outputs = {{"y"}},
                .nodes = {{.op_type = "RandomUniformLike", .inputs = {"x"}, .outputs = {"y"}}}});
  CompiledModel model({noise}, gpu, on_cpu());
  Runner runner(model);
  alignas(16) const std::array<float, 4> x = {};
  alignas(16) std::array<float, 4> y = {};
  const void* input = x.data();
  void* output = y.data();
  std::set<std::array<float, 4>> draws;
  for (const Stream where : {stream(1), PretendGpu::capturing(), PretendGpu::capturing()}) {
    runner.submit({{&input, 1}, {&output, 1}}, where);
    draws.insert(y);
  }
  EXPECT_EQ(draws.size(), 3);
}

}  // namespace
}  // namespace quench
