#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/build/pipeline.h"
#include "engine/run/device_buffer.h"
#include "ir/random_state.h"
#include "runtime/loop_executor.h"

namespace quench {

/// By part: the milliseconds of each of its steps, summed over its runs.
using PartTimes = std::vector<std::vector<double>>;

// Of what Interpreter::take_fault gives.
std::string fault_message(std::string_view fault);
std::string earlier_fault_message(std::string_view fault);

/// Takes one caller through a variant's host program: runs the segments on the device, and between
/// them reads sizes, takes branches and counts trips. Most scripts are a single segment.
class Interpreter {
 public:
  struct Run {
    Stream stream = nullptr;
    bool capturing = false;
    std::span<const int64_t> symbols;  ///< Those that the inputs' shapes set.
    std::span<void* const> inputs;     ///< As in Call.
    /// By input: its elements in host memory, or null.
    std::span<const void* const> host_inputs;
    std::span<std::byte> lent_arena;
    PartTimes* times = nullptr;  ///< If set, the steps run one by one.
    /// A captured run ignores it, and counts on from the state that the run before it left.
    RandomState random_state;
    /// Whether a bad index is an Error wherever the host waits for the device anyway.
    bool stops_at_faults = true;
    bool leaves_room = false;  ///< See Signature::set_capacities.
  };

  Interpreter(const Variant& variant, Device& device);

  /// Takes every step, after which the outputs' shapes are known. False if sizes on the way break
  /// what the variant assumes. What `run` refers to must last until `finish`.
  bool begin(const Run& run);
  /// An output that is updated in place must hold its input.
  void finish(std::span<void* const> outputs);

  std::span<const int64_t> symbols() const { return symbols_; }
  size_t memory_bytes() const;
  /// Describes, once, a bad index that the device has met so far. It does not wait.
  std::optional<std::string> take_fault() {
    return faults_ ? faults_->take(host_program_.index_checks) : std::nullopt;
  }

 private:
  /// Thrown from any depth of the host program, and caught by `begin`.
  struct BrokenAssumption {};

  struct Slot {
    DeviceBuffer buffer;
    Dims dims;
  };

  void take(const host::Statements& steps);
  void take(const host::Run& step);
  void take(const host::Measure& step);
  void take(const host::Check& step);
  void take(const host::Move& step);
  void take(const host::Branch& step);
  void take(const host::Loop& step);

  void set_random_state(const host::HostProgram::Randomness& slots);
  void check_part(int part) const;
  /// `part_outputs_` holds its first outputs. The others go to their slots.
  void find_operands(int part);
  void run_segment(int part);
  void call_on_host(int part);
  void call_on_device(int part);

  // In interpreter_loops.cpp.
  void append(const host::Move& step);
  void add_layer(const host::Loop& loop, int stack, int layer, int64_t trip);
  void set_layers(int stack, int layer, int64_t count);
  /// Makes room in `whole` for that many more of the layer, and gives the place of the first.
  std::byte* room_for_layers(int whole, int layer, size_t kept_bytes, int64_t count);
  /// Calls `visit(whole, layer, kept_bytes)` for each stack, then for all that is appended to.
  template <typename Visit>
  void for_each_pile(const host::Loop& loop, int64_t trips, const Visit& visit);
  /// Has the device take some more trips of a steady loop. False if it cannot take the next.
  bool take_leg(const host::Loop& loop, int64_t limit, Trips::Progress& progress);
  /// Gives the loop's symbols the values that they have on a trip of the leg from `first` on.
  void look_ahead(const host::Loop& loop, int64_t first, int64_t trip);
  bool passes_checks(const host::Loop& loop) const;
  /// Whether a check or the loop's end depends on those symbols.
  bool host_watches_trips(const host::Loop& loop) const;
  /// How far a leg gets, unless data ends it. It stops short of a trip that fails a check.
  Trips::Progress plan_leg(const host::Loop& loop, int64_t first, int64_t limit);
  /// Fills in `trips_`, and redirects `part_outputs_`. The piles get room up to trip `room`.
  void describe_trips(const host::Loop& loop, int64_t first, int64_t end, int64_t room);
  void pile_up(const host::Loop& loop, int64_t first, int64_t end);

  Queue queue() const { return {device_, run_.stream, run_.capturing}; }
  bool is_input(int slot) const { return slot < std::ssize(run_.inputs); }
  size_t bytes_in(int slot) const;
  /// Gives the slot the shape that the symbols now imply.
  void* prepare(int slot);
  void set_open_sizes(int slot);
  /// Waits for the stream, unless the host has that input.
  Tensor fetch(int slot);
  void refuse_to_wait_in_capture() const;
  /// Waits for the stream.
  void read_back(void* to, const void* from, size_t bytes);

  const Variant& variant_;
  const host::HostProgram& host_program_;
  Device& device_;
  /// In pinned memory. It outlives the executors, which wait for the device as they go.
  std::shared_ptr<FaultRecord> faults_;
  std::vector<std::unique_ptr<Executor>> executors_;  ///< By part, each made on first need.
  std::vector<std::unique_ptr<LoopExecutor>> loop_executors_;      ///< Likewise.
  std::vector<std::unique_ptr<DeviceFunction>> device_functions_;  ///< Likewise.
  DeviceBuffer workspace_;                                         ///< Of those functions.
  DeviceBuffer progress_;                                          ///< Of a loop.
  std::vector<Slot> slots_;
  std::vector<int64_t> symbols_;
  Run run_;
  // Members, so that a run allocates nothing.
  std::vector<void*> last_inputs_;
  std::vector<const void*> part_inputs_;
  std::vector<void*> part_outputs_;
  std::vector<Dims> part_shapes_;
  Trips trips_;
};

}  // namespace quench
