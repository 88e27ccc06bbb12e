#include "cuda/run/executor.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "cuda/run/launch_plan.h"

namespace quench::cuda {
namespace {

constexpr size_t most_graphs = 64;
constexpr int timed_replays = 9;

/// The launch of the kernel that writes one part of `words` to the argument block.
class ArgumentLaunch {
 public:
  ArgumentLaunch(const ArgumentBlock& block, Address arena, std::vector<int64_t>& words,
                 size_t part)
      : start_(arena + part * block.words_per_launch() * sizeof(int64_t)),
        parameters_{&start_, &words[part * block.words_per_launch()]},
        function_(block.writer.function) {}
  ArgumentLaunch(const ArgumentLaunch&) = delete;

  KernelLaunch get() {
    return {.function = function_, .parameters = parameters_.data(), .threads = 32};
  }

 private:
  Address start_;
  std::array<void*, 2> parameters_;
  CUfunction function_;
};

class GraphExecutor final : public Executor {
 public:
  explicit GraphExecutor(const Compiled& compiled)
      : compiled_(compiled),
        context_(compiled.context()),
        capture_stream_(make_stream(context_)),
        arena_(context_, compiled.buckets.vary()),
        words_(compiled.arguments.words()) {}

  void run(const Call& call) override {
    const ContextScope scope(context_);
    auto* const stream = static_cast<CUstream>(call.stream);
    const Bucket bucket = take_arguments(call);
    if (captures(stream)) {
      // The caller's graph gets nodes of its own, and the arena that they use never moves.
      const LaunchPlan plan = plan_for(bucket);
      const Address arena = arena_for(plan);
      GraphRecorder::record(context_, stream, [&](GraphRecorder& recorder, const Frontier& start) {
        return plan.record_steps(recorder, arena, record_arguments(recorder, arena, start));
      });
      return;
    }
    BucketGraph& graph = graph_for(bucket);
    if (graph.words != words_) {
      for (size_t part = 0; part < graph.writers.size(); ++part) {
        graph.executable.update(
            graph.writers[part].node,
            ArgumentLaunch(compiled_.arguments, graph.arena, words_, part).get());
      }
      graph.words = words_;
    }
    graph.executable.launch(stream);
  }

  std::vector<double> time_steps(const Call& call) override {
    const ContextScope scope(context_);
    const Bucket bucket = take_arguments(call);
    const Branches one_branch =
        branch_out(compiled_.steps, compiled_.tuning_for(bucket).choices, 1);
    const LaunchPlan plan(compiled_, bucket, one_branch);
    auto* const stream = static_cast<CUstream>(call.stream);
    std::vector<double> times = median_laps(plan, /*each_step=*/true, stream);
    // Reading the clock between the steps takes time too: as much as it adds to the whole run.
    const double added = std::accumulate(times.begin(), times.end(), 0.0) -
                         median_laps(plan, /*each_step=*/false, stream).front();
    const double each = std::max(added, 0.0) / static_cast<double>(times.size());
    for (double& time : times) time = std::max(time - each, 0.0) / 1000;
    return times;
  }

  size_t memory_bytes() const override { return arena_.bytes(); }

 private:
  struct BucketGraph {
    Bucket bucket;
    Address arena;
    size_t arena_bytes;
    Address lent;  ///< The arena, if that is the caller's.
    ExecutableGraph executable;
    Frontier writers;
    std::vector<int64_t> words;  ///< What they write.
  };

  Bucket take_arguments(const Call& call) {
    ArgumentBlock::fill(words_, call);
    lent_ = call.lent_arena;
    return compiled_.buckets.bucket_of(call.symbols);
  }

  /// Zero if the caller has not lent that much.
  Address lent_address(size_t bytes) const {
    return bytes <= lent_.size() ? address_of(lent_.data()) : 0;
  }

  Address arena_for(const LaunchPlan& plan) {
    const Address lent = lent_address(plan.bytes());
    return lent != 0 ? lent : arena_.reserve(plan.bytes());
  }

  LaunchPlan plan_for(const Bucket& bucket) const {
    return {compiled_, bucket, compiled_.tuning_for(bucket).branches};
  }

  /// Kernels read the block before they wait, so none may start early after its writer.
  Frontier record_arguments(GraphRecorder& recorder, Address arena, const Frontier& after) {
    Frontier writers;
    for (size_t part = 0; part < compiled_.arguments.launches(); ++part) {
      ArgumentLaunch launch(compiled_.arguments, arena, words_, part);
      writers.push_back(recorder.add_kernel(launch.get(), after).front());
    }
    return finished(writers);
  }

  BucketGraph& graph_for(const Bucket& bucket) {
    const auto found = std::ranges::find_if(graphs_, [&](const BucketGraph& graph) {
      return graph.bucket == bucket && graph.lent == lent_address(graph.arena_bytes);
    });
    if (found != graphs_.end()) {
      graphs_.splice(graphs_.begin(), graphs_, found);
      return graphs_.front();
    }
    const LaunchPlan plan = plan_for(bucket);
    const Address arena = arena_for(plan);
    Frontier writers;
    ExecutableGraph executable(context_, capture_stream_.get(),
                               [&](GraphRecorder& recorder, const Frontier& start) {
                                 writers = record_arguments(recorder, arena, start);
                                 return plan.record_steps(recorder, arena, writers);
                               });
    if (graphs_.size() == most_graphs) graphs_.pop_back();
    graphs_.push_front({bucket, arena, plan.bytes(), lent_address(plan.bytes()),
                        std::move(executable), std::move(writers), words_});
    return graphs_.front();
  }

  /// Microseconds for writing the arguments and for each step, or else for the whole run.
  std::vector<double> median_laps(const LaunchPlan& plan, bool each_step, CUstream stream) {
    const size_t steps = compiled_.steps.size();
    const Address arena = arena_for(plan);
    const Stopwatch stopwatch(context_, compiled_.resources->instruments(), steps + 2);
    size_t stamps = 0;
    const ExecutableGraph graph(context_, capture_stream_.get(),
                                [&](GraphRecorder& recorder, Frontier frontier) {
                                  frontier = stopwatch.add_stamp(recorder, stamps++, frontier);
                                  frontier = record_arguments(recorder, arena, frontier);
                                  for (size_t step = 0; step < steps; ++step) {
                                    if (each_step)
                                      frontier = stopwatch.add_stamp(recorder, stamps++, frontier);
                                    frontier = plan.record_step(recorder, arena, step, frontier);
                                  }
                                  return stopwatch.add_stamp(recorder, stamps++, frontier);
                                });
    std::vector<std::vector<double>> samples(stamps - 1);
    for (int replay = 0; replay < timed_replays; ++replay) {
      const std::vector<double> laps = stopwatch.laps(graph, stamps, stream);
      for (size_t i = 0; i < laps.size(); ++i) samples[i].push_back(laps[i]);
    }
    std::vector<double> medians;
    std::ranges::transform(samples, std::back_inserter(medians), median);
    return medians;
  }

  const Compiled& compiled_;
  const Context& context_;
  Owned<CUstream> capture_stream_;
  Arena arena_;
  std::span<std::byte> lent_;      ///< Call::lent_arena of the current call.
  std::vector<int64_t> words_;     ///< The argument block of the current call.
  std::list<BucketGraph> graphs_;  ///< The most recently used first.
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Compiled& compiled) {
  const ContextScope scope(compiled.context());
  return std::make_unique<GraphExecutor>(compiled);
}

}  // namespace quench::cuda
