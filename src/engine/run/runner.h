#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/build/compiled_model.h"
#include "engine/run/interpreter.h"
#include "engine/run/sequence_state.h"
#include "engine/run/staging.h"

namespace quench {

/// The caller's memory for one run.
struct CallerBuffers {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  const OutputAllocator* allocate = nullptr;  ///< Takes the place of `outputs`.
  bool on_host = false;                       ///< Even if the device is a GPU.
  bool are_generated = false;                 ///< See Array::is_generated.
  /// Has the memory for its own outputs, and for those of its inputs that are not fed.
  SequenceState* state = nullptr;
};

/// CU_STREAM_PER_THREAD. It stands for another stream in each thread.
inline Stream per_thread_stream() { return reinterpret_cast<Stream>(2); }

/// The state behind a Context. Running at shapes seen before allocates no device memory.
class Runner {
 public:
  explicit Runner(CompiledModel& model);

  const CompiledModel& model() const { return model_; }

  void set_input_shape(size_t input, const Dims& shape);
  void set_input_values(size_t input, const Dims& values);
  void forget_input_values();
  /// Whether the input's pointer is to host memory, even where the others' are not. Any values that
  /// were set for it are forgotten.
  void set_input_location(size_t input, bool on_host);
  void prefer_profile(std::optional<size_t> profile);
  void lend_arena(std::span<std::byte> arena) { lent_arena_ = arena; }
  void on_bad_index(BadIndexHandler handler) { on_bad_index_ = std::move(handler); }
  /// Makes every run draw the same random numbers, which are the same in every engine, and leaves
  /// the engine's sequence where it is. Gives the earlier setting.
  bool fix_draws(bool fixed) { return std::exchange(fixes_draws_, fixed); }
  const std::vector<Dims>& input_shapes() const { return input_shapes_; }
  /// With -1 where only a run can tell.
  const std::vector<Dims>& output_shapes();
  Dims largest_output_shape(size_t output);
  const Variant& variant();
  /// Those that only a run can tell are as the last run left them, or else typical.
  std::span<const int64_t> symbols();

  /// Stages the buffers, runs on them, and copies the results back, all in the stream's order and
  /// after this runner's earlier work.
  void submit(const CallerBuffers& buffers, Stream stream, PartTimes* times = nullptr);
  /// The same from host memory, on a stream of the runner's own. Waits.
  void submit_from_host(CallerBuffers buffers, PartTimes* times = nullptr);
  /// Waits for the stream, and reports a bad index.
  void synchronize(Stream stream);
  /// The device's milliseconds for that many more runs on the buffers of the last, without copies.
  double time_repeats(size_t count);

  /// See Interpreter::take_fault.
  std::optional<std::string> take_fault();
  /// The same, once the work in flight is done.
  std::optional<std::string> take_last_fault();

  /// Where work may still be in flight.
  std::optional<Stream> busy_stream() const { return busy_stream_; }
  /// Whether a graph of the caller's refers to this runner's memory.
  bool was_captured() const { return was_captured_; }
  size_t memory_bytes() const;

 private:
  /// Finds the variant and the output shapes, unless nothing has changed.
  void resolve();
  void adopt(const Variant& variant);
  /// Moves over to what a refit has compiled.
  void follow_rebuild(bool capturing);
  Interpreter& interpreter();
  void check_buffers(const CallerBuffers& buffers) const;
  void find_inputs(const CallerBuffers& buffers, bool capturing);
  void find_outputs(const CallerBuffers& buffers, const Queue& queue);
  /// The shape of the memory of an output that is updated in place.
  Dims room_of(const InPlaceOutput& cache) const;
  /// Sees that those outputs hold their inputs.
  void start_in_place_outputs(const Queue& queue, const SequenceState* state) const;
  void run(const CallerBuffers& buffers, const Queue& queue, PartTimes* times);
  Stream own_stream();
  void report(const std::string& message) const;
  /// Of the run that has just been waited for.
  void report_fault();

  CompiledModel& model_;
  Device& device_;
  std::shared_ptr<Compilation> compilation_;
  std::vector<Dims> input_shapes_;
  std::map<size_t, Tensor> input_values_;
  std::vector<bool> inputs_on_host_;  ///< Empty until one is set.
  std::optional<size_t> preferred_profile_;
  std::span<std::byte> lent_arena_;
  BadIndexHandler on_bad_index_;
  bool fixes_draws_ = false;

  const Variant* variant_ = nullptr;  ///< Null while the rest of this group is stale.
  std::vector<int64_t> symbols_;
  bool foresees_ = false;  ///< Whether the shape inputs' values are among what set `symbols_`.
  std::vector<size_t> input_bytes_;
  std::vector<Dims> output_shapes_;

  // Of the last run.
  bool had_generated_inputs_ = false;
  std::optional<RandomState> random_state_;
  std::vector<CallerBuffer> inputs_;
  std::vector<const void*> host_inputs_;
  std::vector<CallerBuffer> outputs_;
  Interpreter::Run run_;
  std::span<void* const> staged_outputs_;

  std::shared_ptr<void> own_stream_;
  std::unique_ptr<Event> last_run_;
  RunGate::Pass pass_;
  std::optional<Stream> busy_stream_;
  bool was_captured_ = false;
  std::map<const Variant*, Interpreter> interpreters_;
  /// From before a rebuild. Graphs that the caller has captured may still use them.
  std::list<std::pair<std::shared_ptr<Compilation>, decltype(interpreters_)>> retired_;
  Staging staging_;
};

}  // namespace quench
