#include <set>

#include "base/expect_error.h"
#include "cpu/cpu_device.h"
#include "engine/models.h"
#include "engine/runner_pool.h"

namespace quench {
namespace {

using testing::ElementsAre;
using Journal = std::vector<std::string>;

Stream stream(uintptr_t number) { return reinterpret_cast<Stream>(number); }

std::string on(Stream stream) { return " " + std::to_string(reinterpret_cast<uintptr_t>(stream)); }

const Stream capturing = stream(8);

class JournalEvent : public Event {
 public:
  explicit JournalEvent(Journal& journal) : journal_(journal) {}
  void record(Stream stream) override { journal_.push_back("record" + on(stream)); }
  void hold_back(Stream stream) override { journal_.push_back("hold" + on(stream)); }

 private:
  Journal& journal_;
};

/// The CPU, posing as a GPU and noting what it is asked to do with streams.
class PretendGpu : public Device {
 public:
  Journal journal;

  std::string name() const override { return "cuda:0"; }
  std::string description() const override { return "pretend"; }
  int cuda_ordinal() const override { return 0; }
  Target target() const override { return cpu_->target(); }
  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    return cpu_->compile(std::move(schedule), options);
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    journal.push_back("copy" + on(stream));
    cpu_->copy(to, from, bytes, stream);
  }
  void synchronize(Stream stream) override { journal.push_back("synchronize" + on(stream)); }
  std::shared_ptr<void> create_stream() override {
    return {stream(9), [](void*) {}};
  }
  std::unique_ptr<Event> create_event() override { return std::make_unique<JournalEvent>(journal); }
  bool is_capturing(Stream stream) override { return stream == capturing; }
  double time(Stream stream, const std::function<void()>& enqueue) override {
    return cpu_->time(stream, enqueue);
  }

 private:
  std::shared_ptr<Device> cpu_ = cpu::open_device();
};

class Streams : public testing::Test {
 protected:
  /// With no stream, from the host.
  void submit(Runner& runner, std::optional<Stream> stream, bool in_place = false) {
    const void* input = x.data();
    void* output = in_place ? x.data() : y.data();
    const auto action = [&](Executor& executor, const Call& call) {
      gpu->journal.push_back("run" + on(call.stream));
      executor.run(call);
    };
    runner.set_input_shape(0, {1, 4});
    if (stream) {
      runner.submit({{&input, 1}, {&output, 1}}, *stream, action);
    } else {
      runner.submit_from_host({&input, 1}, {&output, 1}, action);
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
  for (const int number : {0, 0, 2}) submit(runner, stream(number));
  EXPECT_THAT(gpu->journal,
              ElementsAre("run 0", "record 0", "run 0", "record 0", "hold 2", "run 2", "record 2"));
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
  EXPECT_NE(run_pooled(stream(2)), first);
  EXPECT_EQ(run_pooled(stream(1)), first);

  std::set<const Runner*> used;
  for (int number = 100; number < 150; ++number) used.insert(run_pooled(stream(number)));
  EXPECT_EQ(used.size(), 4);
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
