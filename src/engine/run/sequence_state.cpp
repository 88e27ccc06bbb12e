#include "engine/run/sequence_state.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/run/runner.h"
#include "engine/settings/patterns.h"
#include "ir/symbols.h"

namespace quench {
namespace {

/// The size of some axis of a fed input for which `is_like` holds.
std::optional<int64_t> size_where(const std::vector<const Dims*>& shapes,
                                  const std::function<bool(size_t input, size_t axis)>& is_like) {
  for (size_t input = 0; input < shapes.size(); ++input) {
    for (size_t axis = 0; shapes[input] != nullptr && axis < shapes[input]->size(); ++axis) {
      if (is_like(input, axis)) return (*shapes[input])[axis];
    }
  }
  return std::nullopt;
}

/// Leaves the entry's elements in `spare`, with no room between them.
void* pack_into_spare(const Queue& queue, SequenceState::Entry& entry) {
  void* const dense = entry.spare.reserve(queue, size_in_bytes(entry.dtype, entry.shape));
  queue.copy(entry.dtype, entry.shape, dense, entry.shape, entry.memory.data(), entry.room);
  return dense;
}

}  // namespace

SequenceState::SequenceState(const CompiledModel& model)
    : model_(model),
      by_input_(model.ports().inputs.size()),
      by_output_(model.ports().outputs.size()),
      last_step_(model.device().create_event()) {
  const auto& [inputs, outputs] = model.ports();
  for (const auto& [output, input] : model.state()) {
    check_state(outputs[output], inputs[input]);
    entries_.push_back({input, output, inputs[input].dtype});
  }
  if (entries_.empty()) {
    fail(
        "this engine has no state. Build it with `state`, which says the input that each such "
        "output goes to, as in {{\"present.*\": \"past_key_values.*\"}}");
  }
  for (Entry& entry : entries_) by_input_[entry.input] = by_output_[entry.output] = &entry;
}

// The first step

int64_t SequenceState::first_size(const Entry& entry, size_t axis,
                                  const std::vector<const Dims*>& shapes) const {
  const std::vector<TensorInfo>& ports = model_.ports().inputs;
  bool grows = false;
  std::optional<int64_t> most;
  const std::shared_ptr<const Compilation> compilation = model_.compilation();
  for (const Variant& variant : compilation->variants) {
    const Signature& signature = variant.signature;
    const Expr& size = signature.inputs[entry.input].shape[axis];
    const std::optional<int64_t> tied = size_where(shapes, [&](size_t input, size_t other) {
      return !size.is_constant() && signature.inputs[input].shape[other] == size;
    });
    if (tied) return *tied;
    grows |= signature.outputs[entry.output].shape[axis] != size;
    if (!ir::is_open_ended(size)) most = std::max(most.value_or(0), size.range().max);
  }
  if (grows) return 0;
  // Exporters' names are unreliable, so they come last.
  const std::string& name = ports[entry.input].axis_names[axis];
  const std::optional<int64_t> named = size_where(
      shapes, [&](size_t input, size_t other) { return ports[input].axis_names[other] == name; });
  if (named) return *named;
  if (most) return *most;
  fail(
      "the state \"{}\" starts as zeros, but nothing gives the size of its axis \"{}\". Feed it in "
      "the first step, or give that axis a size when building",
      ports[entry.input].name, name);
}

Dims SequenceState::first_shape(const Entry& entry, const std::vector<const Dims*>& shapes) const {
  Dims shape = model_.ports().inputs[entry.input].shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) shape[axis] = first_size(entry, axis, shapes);
  }
  return shape;
}

// A step

void SequenceState::begin_step(std::vector<const Dims*>& shapes) {
  for (Entry& entry : entries_) {
    entry.is_fed = shapes[entry.input] != nullptr;
    if (!is_set_ && !entry.is_fed) entry.room = entry.shape = first_shape(entry, shapes);
  }
  for (const Entry& entry : entries_) {
    if (!entry.is_fed) shapes[entry.input] = &entry.shape;
  }
}

void SequenceState::follow_last_step(Stream stream) {
  if (last_stream_ && (*last_stream_ != stream || stream == per_thread_stream())) {
    last_step_->hold_back(stream);
  }
}

void SequenceState::prepare(const Queue& queue, const Signature& signature) {
  follow_last_step(queue.stream);
  for (Entry& entry : entries_) entry.is_in_place = false;
  for (const InPlaceOutput& cache : signature.in_place) {
    if (Entry* entry = by_output_[cache.output]) entry->is_in_place = true;
  }
  for (Entry& entry : entries_) {
    if (entry.is_fed) continue;
    if (!is_set_) {
      const size_t bytes = size_in_bytes(entry.dtype, entry.shape);
      queue.clear(entry.memory.reserve(queue, bytes), bytes);
    } else if (!entry.is_in_place && entry.room != entry.shape) {
      pack_into_spare(queue, entry);
      std::swap(entry.memory, entry.spare);
      entry.room = entry.shape;
    }
  }
}

void* SequenceState::place(const Queue& queue, size_t output, const Dims& shape, const Dims& room) {
  Entry& entry = *by_output_[output];
  entry.next_shape = shape;
  entry.next_room = room;
  const bool is_empty = std::ranges::count(entry.shape, 0) > 0;
  entry.moves = entry.is_fed || !entry.is_in_place || (room != entry.room && !is_empty);
  return (entry.moves ? entry.spare : entry.memory)
      .reserve(queue, size_in_bytes(entry.dtype, room));
}

void SequenceState::mark_end(Stream stream) {
  if (!last_step_) return;
  last_step_->record(stream);
  last_stream_ = stream;
}

void SequenceState::commit() {
  is_set_ = true;
  for (Entry& entry : entries_) {
    std::swap(entry.shape, entry.next_shape);
    std::swap(entry.room, entry.next_room);
    if (entry.moves) std::swap(entry.memory, entry.spare);
    if (entry.is_in_place) entry.spare = {};  // It is needed again only after many steps.
  }
}

// Between steps

Feeds SequenceState::copy_to_host() {
  Feeds feeds;
  if (!is_set_) return feeds;
  const std::shared_ptr<void> stream = model_.device().create_stream();
  const Queue queue = {model_.device(), stream.get()};
  follow_last_step(queue.stream);
  for (Entry& entry : entries_) {
    const auto bytes =
        std::make_shared<Bytes>(Bytes::allocate(size_in_bytes(entry.dtype, entry.shape)));
    const bool is_dense = entry.room == entry.shape;
    queue.copy(bytes->mutable_data(),
               is_dense ? entry.memory.data() : pack_into_spare(queue, entry), bytes->size());
    queue.device.synchronize(queue.stream);
    if (!is_dense) entry.spare = {};
    feeds[model_.ports().inputs[entry.input].name] = {entry.dtype, entry.shape, bytes->data(),
                                                      bytes};
  }
  return feeds;
}

size_t SequenceState::memory_bytes() const {
  size_t total = 0;
  for (const Entry& entry : entries_) total += entry.memory.capacity() + entry.spare.capacity();
  return total;
}

}  // namespace quench
