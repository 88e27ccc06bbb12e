// How programs run on a GPU: shapes, pointers, streams, captures, threads, contexts and memory.

#include <gmock/gmock.h>

#include <deque>
#include <thread>

#include "cuda/gpu_fixture.h"
#include "cuda/layers.h"
#include "cuda/run/weights.h"
#include "ir/reference.h"
#include "support/compare.h"

namespace quench::cuda {
namespace {

using ::testing::HasSubstr;
using testing::Layers;

constexpr int64_t width = 32;
constexpr int64_t tuned_rows = 24;

Value two_branches(Layers& net) {
  const Value x = net.linear(net.input({net.size({0, 1 << 24}, tuned_rows), width}), width);
  Value left = x;
  Value right = ir::softmax(x, 1);
  for (int layer = 0; layer < 3; ++layer) {
    left = Layers::relu(net.linear(left, width));
    right = ir::apply(ScalarOp::tanh, net.linear(right, width));
  }
  return ir::softmax(ir::add(left, right), 1);
}

/// The buffers of one call of `two_branches`.
class Request {
 public:
  Request(Device& device, int64_t rows, Stream stream = nullptr)
      : device_(device),
        rows_(rows),
        stream_(stream),
        memory_{device.allocate(bytes()), device.allocate(bytes())},
        input_(memory_[0].get()),
        output_(memory_[1].get()) {
    set_input(rows);
  }

  void set_input(uint64_t seed) {
    x_ = testing::Dice(seed).tensor(DType::f32, {rows_, width});
    device_.copy(memory_[0].get(), x_.bytes.data(), bytes(), stream_);
  }

  Call call() const { return {{&rows_, 1}, {&input_, 1}, {&output_, 1}, stream_}; }

  Tensor result() const {
    Tensor y = Tensor::allocate(DType::f32, {rows_, width});
    device_.copy(y.bytes.mutable_data(), output_, bytes(), stream_);
    device_.synchronize(stream_);
    return y;
  }

  ::testing::AssertionResult is_right() const {
    Graph graph;
    const Layers layers(graph, two_branches);
    return testing::is_close(result(), evaluate_graph(graph, {x_}).at(0), 1e-5) << rows_ << " rows";
  }

 private:
  size_t bytes() const { return byte_size(DType::f32, rows_ * width); }

  Device& device_;
  int64_t rows_;
  Stream stream_;
  std::array<std::shared_ptr<void>, 2> memory_;
  const void* input_;
  void* output_;
  Tensor x_;
};

class GpuExecution : public testing::GpuTest {
 protected:
  /// The tuned sizes then run through cuBLASLt, and the others through generated kernels.
  static std::shared_ptr<Device> open_mixed() {
    return open({.tactic_prefix = "cublaslt", .tactic_turn = 0, .most_branches = 2});
  }

  std::unique_ptr<Program> compile(Device& device) {
    return device.compile(testing::gpu_schedule(two_branches), options());
  }
};

TEST_F(GpuExecution, CallsInFlightMayDifferInShapeAndPointers) {
  const auto device = open_mixed();
  const auto program = compile(*device);
  const auto executor = program->create_executor();
  std::deque<Request> requests;
  for (const int64_t rows : {24, 23, 0, 1, 17, 24, 22, 300, 5, 257}) {
    requests.emplace_back(*device, rows);
  }
  for (const Request& request : requests) executor->run(request.call());
  for (const Request& request : requests) EXPECT_TRUE(request.is_right());
}

TEST_F(GpuExecution, TheArenaGrowsToWhatTheLargestShapeNeedsAndOldGraphsStillRun) {
  const auto device = open_mixed();
  const auto program = compile(*device);
  const auto executor = program->create_executor();
  Request small(*device, 7);
  const Request large(*device, 100'000);
  executor->run(small.call());
  executor->run(large.call());
  small.set_input(1);
  executor->run(small.call());
  EXPECT_TRUE(small.is_right());
  const size_t needed = program->arena_bytes(large.call().symbols);
  EXPECT_GE(executor->memory_bytes(), needed);
  EXPECT_LE(executor->memory_bytes(), needed + (size_t{4} << 20U));
}

TEST_F(GpuExecution, RunsInsideTheCallersCaptureWithoutARunBefore) {
  const auto device = open_mixed();
  const auto program = compile(*device);
  const auto executor = program->create_executor();
  const std::shared_ptr<void> owner = device->create_stream();
  auto* const stream = static_cast<CUstream>(owner.get());
  Request tuned(*device, tuned_rows, stream);
  Request other(*device, 50, stream);

  const Context context = bind_context(std::nullopt);
  const ContextScope scope(context);
  const Driver& api = driver();
  ASSERT_EQ(api.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  EXPECT_TRUE(device->is_capturing(stream));
  executor->run(tuned.call());
  executor->run(other.call());
  CUgraph graph = nullptr;
  ASSERT_EQ(api.cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  const auto graph_owner = own(context, graph, api.cuGraphDestroy);
  CUgraphExec replay = nullptr;
  ASSERT_EQ(api.cuGraphInstantiateWithFlags(&replay, graph, 0), CUDA_SUCCESS);
  const auto replay_owner = own(context, replay, api.cuGraphExecDestroy);

  size_t nodes = 0;
  api.cuGraphGetNodes(graph, nullptr, &nodes);
  size_t reported = 0;
  for (const Request* request : {&tuned, &other}) {
    for (const StepInfo& step : program->steps(request->call().symbols)) reported += step.kernels;
  }
  EXPECT_EQ(reported, nodes);

  const Request larger(*device, 50'000, stream);
  executor->run(larger.call());
  tuned.set_input(1);
  other.set_input(2);
  ASSERT_EQ(api.cuGraphLaunch(replay, stream), CUDA_SUCCESS);
  EXPECT_TRUE(tuned.is_right());
  EXPECT_TRUE(other.is_right());
}

TEST_F(GpuExecution, ThreadsShareAProgram) {
  const auto device = open_mixed();
  const auto program = compile(*device);
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      const auto executor = program->create_executor();
      const std::shared_ptr<void> stream = device->create_stream();
      testing::Dice dice(seed);
      for (int call = 0; call < 20; ++call) {
        const Request request(*device, dice.one_in(3) ? tuned_rows : dice.below(100), stream.get());
        executor->run(request.call());
        EXPECT_TRUE(request.is_right());
      }
    });
  }
}

TEST_F(GpuExecution, BindsToTheCurrentContextAndLeavesTheThreadAsItWas) {
  const Driver& api = driver();
  CUcontext own_context = nullptr;
  const auto create = reinterpret_cast<CUresult (*)(CUcontext*, unsigned, CUdevice)>(
      api.library.require("cuCtxCreate_v2"));
  const auto destroy =
      reinterpret_cast<CUresult (*)(CUcontext)>(api.library.require("cuCtxDestroy_v2"));
  ASSERT_EQ(create(&own_context, 0, 0), CUDA_SUCCESS);
  {
    EXPECT_EQ(bind_context(std::nullopt).handle, own_context);
    const auto device = open_mixed();
    CUcontext current = nullptr;
    api.cuCtxPopCurrent(&current);
    const auto program = compile(*device);
    const auto executor = program->create_executor();
    const Request request(*device, tuned_rows);
    executor->run(request.call());
    EXPECT_TRUE(request.is_right());
    api.cuCtxGetCurrent(&current);
    EXPECT_EQ(current, nullptr);
  }
  destroy(own_context);
}

TEST_F(GpuExecution, AWarmCacheGivesTheSameTacticsAndBitsWithoutTiming) {
  const auto describe = [&](CompileOptions compile_options) {
    compile_options.tuning_points = {{tuned_rows}, {1}, {500'000}};
    const auto device = open();
    const auto program = device->compile(testing::gpu_schedule(two_branches), compile_options);
    const auto executor = program->create_executor();
    const Request request(*device, tuned_rows);
    executor->run(request.call());
    std::string text(request.result().bytes.text());
    for (const std::vector<int64_t>& point : compile_options.tuning_points) {
      for (const StepInfo& step : program->steps(point)) text += step.tactic;
    }
    return text;
  };
  const std::string cold = describe(options());
  Cache loaded;
  loaded.preload(cache_.entries());
  std::string messages;
  const Log log([&](Severity /*severity*/, std::string_view message) { messages += message; });
  EXPECT_EQ(describe({.cache = &loaded, .log = log}), cold);
  EXPECT_THAT(messages, ::testing::Not(HasSubstr(" us ")));
  EXPECT_EQ(loaded.entries().size(), cache_.entries().size());
}

TEST_F(GpuExecution, TimesEachStepThatItReports) {
  const auto device = open_mixed();
  const auto program = compile(*device);
  const auto executor = program->create_executor();
  const Request request(*device, tuned_rows);
  EXPECT_EQ(executor->time_steps(request.call()).size(),
            program->steps(request.call().symbols).size());
  EXPECT_TRUE(request.is_right());
}

TEST_F(GpuExecution, RunningOutOfMemoryIsAnErrorAfterWhichWorkGoesOn) {
  const auto device = open_mixed();
  EXPECT_THAT([&] { device->allocate(size_t{1} << 40U); },
              ::testing::ThrowsMessage<Error>(HasSubstr("cannot allocate 1048576 MiB")));
  const auto program = compile(*device);
  const auto executor = program->create_executor();
  const Request request(*device, 3);
  executor->run(request.call());
  EXPECT_TRUE(request.is_right());
}

TEST_F(GpuExecution, HandlesAreReleasedWhileTheirContextLivesAndNotAfter) {
  const Context primary = bind_context(std::nullopt);
  int releases = 0;
  const auto handle_in = [&](const Context& context) {
    return own(context, &releases, [](int* count) { ++*count; });
  };
  std::thread([handle = handle_in(primary)]() mutable { handle.reset(); }).join();
  EXPECT_EQ(releases, 1);

  const SharedLibrary& library = driver().library;
  const auto create = reinterpret_cast<CUresult (*)(CUcontext*, unsigned, CUdevice)>(
      library.require("cuCtxCreate_v2"));
  const auto destroy =
      reinterpret_cast<CUresult (*)(CUcontext)>(library.require("cuCtxDestroy_v2"));
  CUcontext theirs = nullptr;
  ASSERT_EQ(create(&theirs, 0, primary.ordinal), CUDA_SUCCESS);
  Owned<int*> orphan = handle_in(bind_context(std::nullopt));
  ASSERT_EQ(destroy(theirs), CUDA_SUCCESS);
  // A new context may well get the address of the old one.
  ASSERT_EQ(create(&theirs, 0, primary.ordinal), CUDA_SUCCESS);
  orphan.reset();
  EXPECT_EQ(releases, 1);
  EXPECT_EQ(destroy(theirs), CUDA_SUCCESS);
}

TEST_F(GpuExecution, EqualWeightsAreUploadedOnce) {
  const Context context = bind_context(std::nullopt);
  const ContextScope scope(context);
  WeightStore store(context);
  const auto weight = [](std::string_view text) {
    return HostWeight{
        digest_of(text), {DType::u8, {1}, Bytes::copy_of(text)}, DType::u8, DType::u8};
  };
  const auto first = store.upload({weight("a"), weight("b"), weight("a")});
  const auto second = store.upload({weight("c"), weight("b")});
  EXPECT_EQ(first[0], first[2]);
  EXPECT_NE(first[0], first[1]);
  EXPECT_EQ(second[1], first[1]);
}

}  // namespace
}  // namespace quench::cuda
