#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/build/compiled_model.h"
#include "engine/run/device_buffer.h"

namespace quench {

/// The tensors that a Sequence keeps on the device, and their part in a step: `begin_step`, then a
/// Runner's calls, and `commit` if the step succeeds.
class SequenceState {
 public:
  /// One output and the input that it goes to.
  struct Entry {
    size_t input = 0;
    size_t output = 0;
    DType dtype = DType::f32;
    Dims shape;
    Dims room;  ///< The shape of `memory`, which may be longer on one axis.
    DeviceBuffer memory;

    // Of the step.
    bool is_fed = false;
    bool moves = false;  ///< Whether its next value goes to `spare`.
    bool is_in_place = false;
    Dims next_shape;
    Dims next_room;
    DeviceBuffer spare;
  };

  /// Throws Error if the model has no state, or an output that does not suit its input.
  explicit SequenceState(const CompiledModel& model);

  /// Null for a port that is not state.
  const Entry* at_input(size_t input) const { return by_input_[input]; }
  const Entry* at_output(size_t output) const { return by_output_[output]; }

  /// `shapes` has one for each input that is fed, and null for the state that is not, which it
  /// sets.
  void begin_step(std::vector<const Dims*>& shapes);
  /// Orders the queue after the earlier steps, and lays the state out as that variant reads it.
  void prepare(const Queue& queue, const Signature& signature);
  /// The memory, of the shape `room`, for an output that is state.
  void* place(const Queue& queue, size_t output, const Dims& shape, const Dims& room);
  /// After all that the step has enqueued, even if it has failed.
  void mark_end(Stream stream);
  void commit();

  Feeds copy_to_host();
  void reset() { is_set_ = false; }
  size_t memory_bytes() const;

 private:
  Dims first_shape(const Entry& entry, const std::vector<const Dims*>& shapes) const;
  int64_t first_size(const Entry& entry, size_t axis, const std::vector<const Dims*>& shapes) const;
  void follow_last_step(Stream stream);

  const CompiledModel& model_;
  std::vector<Entry> entries_;
  std::vector<Entry*> by_input_;
  std::vector<Entry*> by_output_;
  bool is_set_ = false;
  std::unique_ptr<Event> last_step_;
  std::optional<Stream> last_stream_;
};

}  // namespace quench
