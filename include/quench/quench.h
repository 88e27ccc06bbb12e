#pragma once

#include <quench/model.h>
#include <quench/precision.h>
#include <quench/span.h>
#include <quench/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Quench compiles an ONNX model into an engine tuned for this machine, and runs it.
///
///     const Engine engine = Engine::build(Model::read("model.onnx"));
///     const std::vector<Array> outputs = engine.run({{"x", {DType::f32, {1, 3}, data}}});
///
/// Whatever fails throws Error.
namespace quench {

class Cache;
class Runner;

#pragma GCC visibility push(default)

std::string_view version();

std::string_view to_string(DType dtype);           ///< As NumPy names it: "float32", "bool", ...
std::string_view to_string(Precision precision);   ///< "fp32", "tf32", ...
Precision parse_precision(std::string_view name);  ///< In any letter case.
size_t size_in_bytes(DType dtype, const Dims& shape);

/// An input or output of an engine.
struct TensorInfo {
  std::string name;
  DType dtype = DType::f32;
  Dims shape;                           ///< -1 on a dynamic axis.
  std::vector<std::string> axis_names;  ///< For each axis; empty on a fixed one.
  /// A few integers whose values give sizes, as the second input of a Reshape does.
  bool is_shape_input = false;
  /// An output with a size that only running shows, as that of a NonZero.
  bool depends_on_data = false;
};

/// Dense row-major elements in host memory.
struct Array {
  DType dtype = DType::f32;
  Dims shape;
  const void* data = nullptr;
  std::shared_ptr<const void> owner;  ///< Keeps `data` alive. May be null for an input.
  /// Made up, as by generate_feeds. Nothing says that such inputs give valid indices, so a run on
  /// them goes on past a bad one, as it does with Context::on_bad_index.
  bool is_generated = false;
};

// All by input name.
using Feeds = std::map<std::string, Array>;
using Shapes = std::map<std::string, Dims>;

/// One of the model's initializers.
struct WeightInfo {
  std::string name;
  DType dtype = DType::f32;
  Dims shape;
};

using NamedArrays = std::map<std::string, Array>;

struct RefitReport {
  /// Whether the new values broke something that the build assumed of the old ones.
  bool rebuilt = false;
  std::string reason;  ///< What that was.
};

/// Typical inputs. Floats may have any width, and a lone item needs no batch axis.
struct Sample {
  Feeds feeds;
  std::string name;                          ///< For messages.
  std::vector<std::filesystem::path> files;  ///< That it was read from, if any.
};

struct ShapeRange {
  Dims min;
  Dims opt;
  Dims max;
};

/// Shapes that get kernels of their own, tuned at `opt`. Other shapes still run.
///
/// A key is an input's name, a pattern for several in which `*` stands for any text, or the name of
/// a dynamic axis, with shapes of one size each: {"batch", {{1}, {4}, {8}}}. The first of these
/// that applies to an input holds.
using Profile = std::map<std::string, ShapeRange>;

/// By output: the input that it is fed to in the next step of a Sequence. In patterns, each `*` of
/// the input stands for what the output's matched: {"present.*", "past_key_values.*"}.
using StateNames = std::map<std::string, std::string>;

/// The tuner's choices, to carry from one build to another. Choices for other devices and releases
/// are kept but not used. Copies share the content, and threads may share it too.
class TimingCache {
 public:
  TimingCache();
  static TimingCache deserialize(Span<const std::byte> bytes);
  std::vector<std::byte> serialize() const;

  void merge(const TimingCache& other);
  size_t size() const;

 private:
  friend class CompiledModel;
  std::shared_ptr<Cache> cache_;
};

/// Gives GPU memory at a multiple of 256, or null if there is none. It may be ready only in that
/// stream's order. The engine drops it once no work uses it. Any thread may do either.
using GpuAllocator = std::function<std::shared_ptr<void>(size_t bytes, Stream stream)>;

/// Where an engine runs and what it tells its caller. None of this is saved in a plan.
struct LoadOptions {
  /// "cpu", "cuda", "cuda:1", or "auto": QUENCH_DEVICE if set, else a GPU if one works, else the
  /// CPU. The engine binds to the current CUDA context, or else to the primary one.
  std::string device = "auto";

  /// Receives messages, from any thread, for as long as the engine lives. By default they go to
  /// stderr, filtered by QUENCH_LOG.
  std::function<void(Severity severity, std::string_view message)> log;

  /// Called often, on the calling thread, until `build` or `load` returns. `total` is 0 where it is
  /// not known. It cancels by throwing, and that exception reaches the caller.
  std::function<void(std::string_view phase, int done, int total)> progress;

  /// Holds tuning results and kernels. By default QUENCH_CACHE, or else `quench` in the user's
  /// cache folder. An empty path means none.
  std::optional<std::filesystem::path> cache_folder;

  /// Consulted before tuning, and updated afterwards.
  std::optional<TimingCache> timing_cache;

  /// If set, receives the graph after each pass, the schedule and each kernel's source.
  std::filesystem::path dump_folder;

  /// Whether a plan's machine code is left unread, so that its kernels come from the cache folder
  /// or are compiled. By default it is, unless QUENCH_TRUST_CODE is 1.
  std::optional<bool> ignore_code;

  /// Makes the draws of random operators repeatable from one engine to the next.
  std::optional<uint64_t> seed;

  /// If set, the source of the GPU memory for weights, intermediate values and tuning.
  GpuAllocator gpu_allocator;
};

/// Also what an engine computes, and how hard to tune it. These are saved in its plan.
struct BuildOptions : LoadOptions {
  /// Inputs and outputs keep the model's types whatever this is.
  Precision precision = Precision::tf32;
  std::vector<Profile> profiles;
  StateNames state;
  /// From 0, which takes the likeliest tactics untimed, to 5, which tries the most.
  int effort = 3;
  /// The most scratch memory, in bytes, that one tactic may use.
  size_t workspace_limit = size_t{1} << 30U;
  /// Rounds the weights of products and embeddings to the half type of the precision, in which the
  /// plan then stores them.
  bool compact = false;

  /// The largest relative L2 error of any output on the samples. The build raises as few nodes as
  /// it can to meet it, or else fails.
  std::optional<double> tolerance;
  /// For the tolerance, and to calibrate INT8 and FP8. They are not saved.
  std::vector<Sample> samples;
  /// Here a node may also go by its name, or by any of its outputs.
  NodePrecisions node_precisions;

  // For INT8 and FP8, unless the model has quantization nodes of its own.
  Scales scales;  ///< If empty, they are found from the samples. If not, they must suit those.
  Calibration calibration = Calibration::least_error;
  /// Of all that they leave in floats.
  Precision float_precision = Precision::fp16;
};

/// A fused part of the model.
struct Step {
  std::string kind;  ///< "matmul", "conv", "attention", "reduce", "pointwise", ...
  std::string tactic;
  int kernels = 0;
  std::vector<std::string> nodes;      ///< The ONNX nodes in it, by name or else first output.
  std::vector<std::string> operators;  ///< The operator of each of those.
  std::optional<double> milliseconds;  ///< This and the rest are set by `profile`.
  std::string precision;               ///< How its product multiplies, or else what it stores.
  /// The least it can do: its product's multiplications and additions, and the bytes that it reads
  /// and writes. Both are 0 in a loop, where the time is that of all trips.
  double operations = 0;
  double bytes = 0;
  int lane = 0;            ///< On a GPU, steps in different lanes may run side by side.
  std::vector<int> after;  ///< The earlier steps that must finish first.
};

/// Where an intermediate value lies in the arena, and during which steps.
struct ArenaBlock {
  std::string tensor;  ///< The ONNX tensor that it comes from. Empty for scratch.
  size_t offset = 0;
  size_t bytes = 0;
  int first_step = 0;
  int last_step = 0;
};

/// How an engine runs at some shapes.
struct Report {
  std::vector<Dims> input_shapes;
  std::vector<Dims> output_shapes;
  std::vector<Step> steps;
  int kernels = 0;
  size_t weight_bytes = 0;
  size_t arena_bytes = 0;         ///< Intermediate values and scratch, for one context.
  std::vector<ArenaBlock> arena;  ///< Set by `profile`.
};

struct BenchmarkOptions {
  double warm_up_seconds = 0.2;
  double seconds = 1;
  int least_runs = 10;
};

/// Times on the device, in milliseconds, with inputs and outputs staying there.
struct Timings {
  std::vector<double> latencies;  ///< Of each run that was started on an idle device.
  double back_to_back = 0;        ///< The mean of runs enqueued without waiting.
};

/// Gives the memory for an output, once its shape is known. It is called once for each output of a
/// run, in order and on the calling thread. For an empty output it may give null.
using OutputAllocator = std::function<void*(size_t output, const Dims& shape)>;

/// Receives the message for a model's index that was out of range.
using BadIndexHandler = std::function<void(std::string_view message)>;

struct TraceOptions : BenchmarkOptions {
  /// Whether each run copies its inputs from the host, and its outputs back.
  bool transfers = true;
  /// How many contexts take turns, each with streams of its own.
  int contexts = 1;
  std::optional<size_t> profile;  ///< As for Context::prefer_profile.
};

/// When the parts of one run happened, in milliseconds since the first began.
struct TracedRun {
  struct Span {
    double start = 0;
    double length = 0;
  };
  Span enqueue;  ///< On the host's clock. The others are on the device's.
  Span upload;
  Span compute;
  Span download;
};

/// One caller's shapes and working memory. It keeps its engine alive, and is used by one thread at
/// a time. Inputs and outputs are numbered as in Engine::inputs and Engine::outputs.
class Context {
 public:
  Context(Context&&) = default;
  Context& operator=(Context&&) = default;

  /// Checks the rank and the fixed sizes. An input with no dynamic axis need not be set.
  void set_input_shape(size_t input, const Dims& shape);
  /// Has -1 on the dynamic axes until it is set.
  const Dims& input_shape(size_t input) const;
  /// Gives a shape input's elements from the host; its pointer is then ignored. Otherwise each run
  /// reads them through that pointer, and so waits for the stream.
  void set_input_values(size_t input, const Dims& values);
  /// Checks the input shapes against each other. The first shapes outside every profile build
  /// kernels for all shapes, which takes time. Valid until an input's shape changes. Has -1 where
  /// a size depends on data, or on a shape input whose values have not been set.
  const Dims& output_shape(size_t output);
  /// As `output_shape`, with an upper bound for each such size; -1 if there is none.
  Dims largest_output_shape(size_t output);
  /// Where profiles overlap, takes this one rather than the one whose `opt` is nearest.
  void prefer_profile(std::optional<size_t> profile);

  /// Lends device memory for intermediate values, which must not be in other use during a run. It
  /// serves the runs whose Report::arena_bytes fit after its first multiple of 256; other runs use
  /// the context's own.
  void lend_memory(void* memory, size_t bytes);

  /// A model's index that is out of range reads zero, or has its update dropped, and is an Error.
  /// A call that waits throws it. Otherwise the context's next run or wait does, once, and such a
  /// run does nothing else. With a handler, that is called instead, and runs go on.
  void on_bad_index(BadIndexHandler handler);

  /// Runs on device pointers (on the CPU, host pointers), which may differ on every call, overlap
  /// and have any alignment. On a GPU it only enqueues, after this context's earlier runs on
  /// whatever stream. The stream may be capturing, once these shapes have run uncaptured. A cache
  /// that the model scatters into is not copied if its input and its output have one address.
  void enqueue(Span<const void* const> inputs, Span<void* const> outputs, Stream stream);
  /// For any model, and the only form for outputs that depend on data. Either form waits for the
  /// stream wherever data decides a size or a branch, and such a run cannot be captured.
  void enqueue(Span<const void* const> inputs, const OutputAllocator& allocate, Stream stream);
  void synchronize(Stream stream);

  /// Runs on host memory, whatever the device, and waits.
  void run(Span<const void* const> inputs, Span<void* const> outputs);
  void run(Span<const void* const> inputs, const OutputAllocator& allocate);
  /// Also sets the shapes and allocates the outputs.
  std::vector<Array> run(const Feeds& feeds);

  Report inspect();
  /// As `enqueue`, but times the steps one by one, and waits.
  Report profile(Span<const void* const> inputs, Span<void* const> outputs, Stream stream);
  Report profile(Span<const void* const> inputs, const OutputAllocator& allocate, Stream stream);
  Report profile(const Feeds& feeds);
  Timings benchmark(const Feeds& feeds, const BenchmarkOptions& options = {});

  /// The device memory that this context holds now.
  size_t memory_bytes() const;

 private:
  friend class Engine;
  friend struct Internals;
  explicit Context(std::shared_ptr<Runner> runner) : runner_(std::move(runner)) {}

  std::shared_ptr<Runner> runner_;
};

/// Steps of a model whose state stays on the device between them. A cache that the model appends to
/// or writes into is updated in place. It keeps its engine alive, and is used by one thread at a
/// time.
///
/// State starts as zeros, and empty on an axis that grows. To feed a state input replaces it. A
/// step that throws leaves the state as it was, but for what it has written into a cache at
/// positions that it was given.
class Sequence {
 public:
  Sequence(Sequence&&) = default;
  Sequence& operator=(Sequence&&) = default;

  /// The engine's outputs that are not state. Results are numbered so.
  const std::vector<TensorInfo>& outputs() const;

  /// These run on host memory, whatever the device, and wait.
  std::vector<Array> run(const Feeds& feeds);
  void run(const Feeds& feeds, const OutputAllocator& allocate);
  /// As Context::enqueue: the feeds' data and the outputs are the device's. It cannot be captured.
  void enqueue(const Feeds& feeds, const OutputAllocator& allocate, Stream stream);

  /// A copy on the host, by input. Empty before the first step.
  Feeds state();
  void reset();
  /// The device memory that the state holds now.
  size_t memory_bytes() const;

 private:
  friend class Engine;
  struct State;
  explicit Sequence(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// A compiled model. It owns its weights and depends on no file. Copies share it, and any number
/// of threads may use it at once.
class Engine {
 public:
  static Engine build(const Model& model, const BuildOptions& options = {});

  /// A plan from another device or release opens too, and is tuned again.
  static Engine load(const std::filesystem::path& path, const LoadOptions& options = {});
  static Engine deserialize(Span<const std::byte> plan, const LoadOptions& options = {});
  /// Whether the file starts as a plan does.
  static bool is_plan(const std::filesystem::path& path);

  /// Atomic: a failure leaves the old file whole. Refuses to replace the model or the samples that
  /// the engine was built from.
  void save(const std::filesystem::path& path) const;
  std::vector<std::byte> serialize() const;
  /// A stripped plan, whose engine runs once a refit has given it these weights. Those that are
  /// tiny or not floats stay in it, and so do those whose values the build relied on.
  std::vector<std::byte> serialize_without(const std::vector<std::string>& weights) const;

  /// In the model's order.
  const std::vector<WeightInfo>& weights() const;
  /// Those that a stripped plan left out, and no refit has given yet.
  std::vector<std::string> missing_weights() const;
  /// Gives some weights new values, in all copies and contexts of the engine, and tunes nothing. A
  /// run sees all of them or none, and an Error changes nothing. For a GPU's engine the arrays may
  /// be in device memory too, and are read in the order of `stream`. It waits until it is done.
  RefitReport refit(const NamedArrays& weights, std::optional<Stream> stream = std::nullopt) const;
  /// With all the weights of a model that has the same graph.
  RefitReport refit(const Model& model) const;

  const std::vector<TensorInfo>& inputs() const;
  /// The initializers that the model also lists as inputs. This engine has them as constants.
  std::vector<std::string> optional_inputs() const;
  /// An engine that also takes these optional inputs, after the others and in the model's order.
  /// The first call for a set of names builds it. `run` calls this if it is fed any.
  Engine with_inputs(const std::vector<std::string>& names) const;
  const std::vector<TensorInfo>& outputs() const;
  /// As `outputs`, but an axis is also fixed if it has one size throughout the profiles.
  const std::vector<TensorInfo>& outputs_within_profiles() const;
  /// By inputs' names alone. An axis that was given no range may be as long as INT32_MAX.
  const std::vector<Profile>& profiles() const;
  const StateNames& state() const;  ///< Without patterns.
  Model model() const;
  Precision precision() const;
  /// Those that were asked for, and those that the tolerance needed.
  const NodePrecisions& node_precisions() const;
  const Scales& scales() const;
  std::string device() const;              ///< "cpu" or "cuda:0"
  std::string device_description() const;  ///< "NVIDIA H100 80GB HBM3"
  int cuda_ordinal() const;                ///< -1 on the CPU.

  /// A shape for every input: those given, and for the rest what they imply or else the sizes that
  /// the engine was first tuned at.
  std::vector<Dims> complete_shapes(const Shapes& given = {}) const;
  /// At complete_shapes(shapes).
  Report inspect(const Shapes& shapes = {}) const;

  Context create_context() const;
  /// A context from the engine's pool, to which it returns when destroyed, even with work still in
  /// flight. Name the stream that it will enqueue on, if any. Set all its shapes. Throws Error for
  /// a bad index that this thread's earlier loans, or a captured run, have left unreported.
  Context borrow_context(std::optional<Stream> stream = std::nullopt) const;

  /// Any number may be open. Throws Error if the engine has no state.
  Sequence sequence() const;

  /// Runs in a borrowed context.
  std::vector<Array> run(const Feeds& feeds) const;
  /// Runs over and over, as a server would: one run's copies overlap its neighbours' work.
  std::vector<TracedRun> trace(const Feeds& feeds, const TraceOptions& options = {}) const;

 private:
  friend struct Internals;
  struct State;
  explicit Engine(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// The engine's description and the report, as `quench inspect --json` prints them.
std::string to_json(const Engine& engine, const Report& report);

#pragma GCC visibility pop

}  // namespace quench
