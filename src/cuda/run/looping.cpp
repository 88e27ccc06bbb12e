#include "cuda/run/looping.h"

#include <algorithm>
#include <list>

#include "base/error.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/run/launch_plan.h"

namespace quench::cuda {
namespace {

constexpr size_t most_loop_graphs = 64;

/// Each output may make two links, and each link has a thread.
size_t link_count(const ArgumentBlock& block) { return round_up(2 * block.outputs + 1, 32); }
/// Of `Loop` in kernels/looping.cuh.
size_t loop_words(const ArgumentBlock& block) { return 7 + 3 * link_count(block); }

/// Fills in `Start` of kernels/looping.cuh.
void fill_start(std::span<int64_t> words, const ArgumentBlock& block, const Call& call,
                const Trips& trips) {
  ArgumentBlock::fill(words, call);
  auto next = words.subspan(block.words()).begin();
  const auto add = [&](auto... values) { ((*next++ = static_cast<int64_t>(values)), ...); };
  const size_t first_input = block.symbols;
  const size_t first_output = block.symbols + block.inputs;
  add(trips.counter, call.symbols[trips.counter], trips.end, address_of(trips.enters),
      address_of(trips.goes_on), address_of(trips.progress),
      trips.carries.size() + trips.layers.size() + trips.counts.size());
  for (const auto& [input, output, bytes] : trips.carries) {
    add(first_input + input, first_output + output, bytes);
  }
  for (const auto& [output, pitch] : trips.layers) add(-1, first_output + output, pitch);
  for (const Trips::Count& count : trips.counts) add(-1, count.symbol, count.step);
}

/// How many trips a WHILE node's body has. Going round costs 3.5 us on an H200, so short trips
/// share that. Where data ends the loop, some of them may be wasted.
int stride_for(const Tuning& tuning, const Trips& trips) {
  double microseconds = 1;
  for (const Choice& choice : tuning.choices) microseconds += choice.expected_microseconds();
  const auto [enough, most] = trips.goes_on != nullptr ? std::pair(60, 4) : std::pair(200, 8);
  return std::clamp(static_cast<int>(enough / microseconds), 1, most);
}

/// The parameters of those kernels.
struct LoopParameters {
  Address block = 0;
  Address loop = 0;
  GraphCondition condition = 0;
  int stride = 0;
  std::array<void*, 5> pointers = {};

  /// Each kernel takes as many of them as it needs.
  KernelLaunch launch(CUfunction function, size_t threads, int64_t* start = nullptr) {
    pointers = {&block, &loop, &condition, &stride, start};
    return {.function = function,
            .parameters = pointers.data(),
            .threads = static_cast<unsigned>(threads)};
  }
};

class GraphLoopExecutor final : public LoopExecutor {
 public:
  GraphLoopExecutor(const Compiled& body, const LoopKernels& kernels)
      : body_(body),
        kernels_(kernels),
        context_(body.context()),
        outer_stream_(make_stream(context_)),
        inner_stream_(make_stream(context_)),
        arena_(context_, body.buckets.vary()),
        loop_(allocate_memory(context_, loop_words(body.arguments) * sizeof(int64_t), "a loop")),
        words_(body.arguments.words() + loop_words(body.arguments)) {}

  bool run(const Call& call, const Trips& trips) override {
    const ContextScope scope(context_);
    auto* const stream = static_cast<CUstream>(call.stream);
    fill_start(words_, body_.arguments, call, trips);
    lent_ = call.lent_arena;
    LoopGraph& graph = graph_for(bucket_for(call, trips), trips);
    if (!graph.executable) return false;
    if (captures(stream)) {
      // A WHILE node would keep the caller's graph from being cloned, or nested in another.
      const int64_t count = trips.end - call.symbols[trips.counter];
      LoopGraph callers = {graph.bucket, graph.arena_bytes, graph.lent, {graph.parameters.block}};
      GraphRecorder::record(context_, stream, [&](GraphRecorder& recorder, const Frontier& after) {
        return record(recorder, callers, plan_for(graph.bucket), trips,
                      trips.depend_on_data() ? std::nullopt : std::optional(count), after);
      });
      return true;
    }
    if (graph.words != words_) {
      graph.executable->update(graph.start, start_launch(graph.parameters));
      graph.words = words_;
    }
    graph.executable->launch(stream);
    return true;
  }

  size_t memory_bytes() const override { return arena_.bytes(); }

 private:
  struct LoopGraph {
    Bucket bucket;
    size_t arena_bytes = 0;
    Address lent = 0;           ///< The arena, if that is the caller's.
    LoopParameters parameters;  ///< Of the next node.
    CUgraphNode start = nullptr;
    std::vector<int64_t> words;                 ///< What it is given.
    std::optional<ExecutableGraph> executable;  ///< Unless the driver has refused it.
  };

  /// One for all trips.
  Bucket bucket_for(const Call& call, const Trips& trips) {
    symbols_.assign(call.symbols.begin(), call.symbols.end());
    const Point& tuned = body_.tunings.front().point;
    symbols_[trips.counter] = tuned[trips.counter];
    for (const Trips::Count& count : trips.counts) symbols_[count.symbol] = tuned[count.symbol];
    Bucket bucket = body_.buckets.bucket_of(symbols_);
    const auto widen = [&](int symbol, Range range) {
      bucket.low[symbol] = range.min;
      bucket.high[symbol] = range.max;
    };
    widen(trips.counter, trips.counter_range);
    for (const Trips::Count& count : trips.counts) widen(count.symbol, count.range);
    return bucket;
  }

  LaunchPlan plan_for(const Bucket& bucket) const {
    return {body_, bucket, body_.tuning_for(bucket).branches};
  }

  /// Zero if the caller has not lent that much.
  Address lent_address(size_t bytes) const {
    return bytes <= lent_.size() ? address_of(lent_.data()) : 0;
  }

  LoopGraph& graph_for(const Bucket& bucket, const Trips& trips) {
    const auto found = std::ranges::find_if(graphs_, [&](const LoopGraph& graph) {
      return graph.bucket == bucket && graph.lent == lent_address(graph.arena_bytes);
    });
    if (found != graphs_.end()) {
      graphs_.splice(graphs_.begin(), graphs_, found);
      return graphs_.front();
    }
    const LaunchPlan plan = plan_for(bucket);
    const Address lent = lent_address(plan.bytes());
    LoopGraph graph = {
        bucket, plan.bytes(), lent, {lent != 0 ? lent : arena_.reserve(plan.bytes())}};
    try {
      graph.executable.emplace(context_, outer_stream_.get(),
                               [&](GraphRecorder& recorder, const Frontier& after) {
                                 return record(recorder, graph, plan, trips, std::nullopt, after);
                               });
    } catch (const Error& error) {
      // The node takes only some kinds of work. The host's loop will meet any other error again.
      graph.executable.reset();
    }
    if (graphs_.size() == most_loop_graphs) graphs_.pop_back();
    return graphs_.emplace_front(std::move(graph));
  }

  KernelLaunch start_launch(LoopParameters& parameters) {
    return parameters.launch(kernels_.start, 128, words_.data());
  }

  /// Records that many trips one after another, or else WHILE nodes.
  Frontier record(GraphRecorder& recorder, LoopGraph& graph, const LaunchPlan& plan,
                  const Trips& trips, std::optional<int64_t> count, const Frontier& after) {
    LoopParameters& parameters = graph.parameters;
    parameters.loop = address_of(loop_.get());
    if (!count) {
      parameters.condition = recorder.add_condition();
      parameters.stride = stride_for(body_.tuning_for(graph.bucket), trips);
    }
    // Kernels read the block before they wait, so none may start early after one that writes it.
    Frontier last = finished(recorder.add_kernel(start_launch(parameters), after));
    graph.start = last.front().node;
    graph.words = words_;
    last = count ? add_trips(recorder, plan, parameters, *count, last)
                 : add_while(recorder, plan, parameters, last);
    if (parameters.stride > 1) {
      LoopParameters rest = {parameters.block, parameters.loop, recorder.add_condition(), 1};
      last = add_while(recorder, plan, rest,
                       recorder.add_kernel(rest.launch(kernels_.resume, 1), last));
    }
    return trips.carries.empty() ? last : recorder.add_kernel(settle(parameters, trips), last);
  }

  Frontier add_while(GraphRecorder& recorder, const LaunchPlan& plan,
                     const LoopParameters& parameters, const Frontier& after) const {
    const auto body = [&](GraphRecorder& inner, const Frontier& start) {
      return add_trips(inner, plan, parameters, parameters.stride, start);
    };
    return recorder.add_while(parameters.condition, inner_stream_.get(), body, after);
  }

  /// Only the last one sets the condition.
  Frontier add_trips(GraphRecorder& recorder, const LaunchPlan& plan, LoopParameters parameters,
                     int64_t count, Frontier last) const {
    const int stride = parameters.stride;
    for (int64_t left = count; left > 0; --left) {
      parameters.stride = left == 1 ? stride : 0;
      KernelLaunch advance =
          parameters.launch(kernels_.advance.function, link_count(body_.arguments));
      advance.waits = true;
      const Frontier ends = plan.record_steps(recorder, parameters.block, last);
      last =
          finished(recorder.add_kernel(advance, ends == last ? ends : recorder.early_after(ends)));
    }
    return last;
  }

  /// Any grid will do for other sizes of the bucket.
  KernelLaunch settle(LoopParameters& parameters, const Trips& trips) const {
    constexpr size_t threads = 256;
    const size_t bytes = std::ranges::max(trips.carries, {}, &Trips::Carry::bytes).bytes;
    KernelLaunch launch = parameters.launch(kernels_.settle, threads);
    launch.grid[0] =
        std::min<size_t>(bytes / (threads * 16) + 1, size_t{8} * context_.gpu.multiprocessors);
    return launch;
  }

  const Compiled& body_;
  const LoopKernels& kernels_;
  const Context& context_;
  Owned<CUstream> outer_stream_;  ///< For captures, as is the next.
  Owned<CUstream> inner_stream_;
  Arena arena_;
  DeviceMemory loop_;
  std::list<LoopGraph> graphs_;  ///< The most recently used first.
  // Of the current call.
  std::vector<int64_t> words_;
  std::vector<int64_t> symbols_;
  std::span<std::byte> lent_;
};

}  // namespace

std::optional<LoopKernels> load_loop_kernels(const Compiled& body, const CompileOptions& options) {
  const ArgumentBlock& block = body.arguments;
  const Gpu& gpu = body.context().gpu;
  constexpr size_t most_threads = 1024;
  if (body.resources->switches.host_loops ||
      std::min(driver_version(), toolchain_for(gpu).version) < first_release_with_while ||
      block.words() + loop_words(block) > block.most_words_per_launch ||
      link_count(block) > most_threads) {
    return std::nullopt;
  }
  const std::string source = fmt::format(
      "constexpr int word_count = {};\nconstexpr int link_count = {};\n#include \"looping.cuh\"\n",
      block.words(), link_count(block));
  KernelStore store(body.context(), options);
  store.load({&source});
  LoadedKernel advance;
  try {
    advance = store.at(source);
  } catch (const Error& error) {
    options.log(Severity::warning, "{}. The host will launch each trip of a loop", error.what());
    return std::nullopt;
  }
  store.keep(source);
  return LoopKernels{advance, advance.module.function(gpu, "start"),
                     advance.module.function(gpu, "resume"),
                     advance.module.function(gpu, "settle")};
}

std::unique_ptr<LoopExecutor> make_loop_executor(const Compiled& body, const LoopKernels& kernels) {
  const ContextScope scope(body.context());
  return std::make_unique<GraphLoopExecutor>(body, kernels);
}

}  // namespace quench::cuda
