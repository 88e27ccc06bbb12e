#include <set>
#include <thread>

#include "base/expect_error.h"
#include "engine/models.h"
#include "engine/pretend_gpu.h"
#include "engine/run/runner_pool.h"

namespace quench {
namespace {

using testing::ElementsAre;

const Stream capturing = PretendGpu::capturing();

class Streams : public testing::Test {
 protected:
  /// With no stream, from the host.
  void submit(Runner& runner, std::optional<Stream> stream, bool in_place = false) {
    const void* input = x.data();
    void* output = in_place ? x.data() : y.data();
    runner.set_input_shape(0, {1, 4});
    if (stream) {
      runner.submit({{&input, 1}, {&output, 1}}, *stream);
    } else {
      runner.submit_from_host({{&input, 1}, {&output, 1}});
    }
  }

  const Runner* run_pooled(std::optional<Stream> stream) {
    const auto loan = pool.take(stream);
    submit(*loan, stream);
    pool.give_back(loan);
    return &*loan;
  }

  std::vector<float> x = {0, 1, 2, 3};
  std::vector<float> y = {0, 0, 0, 0};
  std::shared_ptr<PretendGpu> gpu = std::make_shared<PretendGpu>();
  CompiledModel model{{reversal_model()}, gpu, on_cpu()};
  RunnerPool pool{model};
};

TEST_F(Streams, AnotherStreamWaitsForTheLastRun) {
  Runner runner(model);
  for (const int number : {0, 0, 3}) submit(runner, stream(number));
  EXPECT_THAT(gpu->journal,
              ElementsAre("run 0", "record 0", "run 0", "record 0", "hold 3", "run 3", "record 3"));
}

TEST_F(Streams, ThePerThreadStreamIsAnotherInEachThread) {
  const Runner* own = run_pooled(per_thread_stream());
  const Runner* other = nullptr;
  std::thread([&] { other = run_pooled(per_thread_stream()); }).join();
  EXPECT_NE(other, own);
  gpu->journal.clear();
  EXPECT_EQ(run_pooled(per_thread_stream()), own);
  EXPECT_THAT(gpu->journal, ElementsAre("hold 2", "run 2", "record 2"));
}

TEST_F(Streams, HostArraysAreCopiedBothWaysAndWaitedFor) {
  Runner runner(model);
  submit(runner, std::nullopt);
  EXPECT_THAT(gpu->journal, ElementsAre("copy 9", "run 9", "copy 9", "record 9", "synchronize 9"));
  EXPECT_THAT(y, ElementsAre(3, 2, 1, 0));
}

TEST_F(Streams, ACaptureNeitherWaitsNorAllocates) {
  Runner runner(model);
  EXPECT_ERROR(submit(runner, capturing, true), "before capturing");
  submit(runner, stream(1), true);
  gpu->journal.clear();
  submit(runner, capturing, true);
  EXPECT_THAT(gpu->journal, ElementsAre("run 8", "copy 8"));
}

TEST_F(Streams, StreamsKeepTheirOwnRunnersUpToABound) {
  const Runner* first = run_pooled(stream(1));
  EXPECT_NE(run_pooled(stream(3)), first);
  EXPECT_EQ(run_pooled(stream(1)), first);

  std::set<const Runner*> used;
  for (int number = 100; number < 150; ++number) used.insert(run_pooled(stream(number)));
  EXPECT_EQ(used.size(), 4);
}

TEST_F(Streams, ARunnerMadeForAPeakRestsAfterIt) {
  const auto usual = pool.take(std::nullopt);
  const auto extra = pool.take(std::nullopt);
  pool.give_back(usual);
  pool.give_back(extra);
  EXPECT_EQ(run_pooled(std::nullopt), &*usual);
}

TEST_F(Streams, ARunnerMadeForAPeakIsFreed) {
  run_pooled(stream(1));
  run_pooled(stream(3));
  const long held = gpu->events.use_count();
  for (int call = 0; call < 300; ++call) run_pooled(stream(1));
  EXPECT_EQ(gpu->events.use_count(), held - 1);
}

TEST_F(Streams, ACaptureTakesTheWarmRunnerOutOfOrdinaryUse) {
  const Runner* warm = run_pooled(stream(1));
  EXPECT_EQ(run_pooled(capturing), warm);
  EXPECT_EQ(run_pooled(capturing), warm);
  EXPECT_NE(run_pooled(stream(1)), warm);
  EXPECT_NE(run_pooled(std::nullopt), warm);
}

}  // namespace
}  // namespace quench
