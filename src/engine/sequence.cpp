#include <quench/quench.h>

#include <atomic>

#include "base/error.h"
#include "engine/build/internals.h"
#include "engine/run/feeds.h"
#include "engine/run/runner.h"

namespace quench {
namespace {

/// Two steps at once would free each other's memory, so the second is refused.
class Turn {
 public:
  explicit Turn(std::atomic_flag& is_taken) : is_taken_(is_taken) {
    if (is_taken.test_and_set()) {
      fail("this sequence is in the middle of a call. Give each thread a sequence of its own");
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { is_taken_.clear(); }

 private:
  std::atomic_flag& is_taken_;
};

}  // namespace

struct Sequence::State {
  explicit State(const Engine& engine) : engine(engine), kept(Internals::compiled(engine)) {
    for (const TensorInfo& output : engine.outputs()) {
      const bool is_state = kept.at_output(numbers.size()) != nullptr;
      numbers.push_back(outputs.size());
      if (!is_state) outputs.push_back(output);
    }
  }

  /// Without a stream, from host memory.
  void step(const Feeds& feeds, const OutputAllocator& allocate, std::optional<Stream> stream) {
    const Turn turn(is_in_use);
    const std::vector<TensorInfo>& inputs = engine.inputs();
    check_names(feeds, inputs);
    std::vector<const Dims*> shapes(inputs.size());
    std::vector<const void*> pointers(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (kept.at_input(i) != nullptr && !feeds.contains(inputs[i].name)) continue;
      const Array& array = feed_for(feeds, inputs[i]);
      check_shape(inputs[i], array.shape);
      shapes[i] = &array.shape;
      pointers[i] = array.data;
    }
    kept.begin_step(shapes);

    // Sequences share the engine's contexts, and with them its arenas and graphs.
    const Context context = engine.borrow_context(stream);
    Runner& runner = Internals::runner(context);
    for (size_t i = 0; i < inputs.size(); ++i) runner.set_input_shape(i, *shapes[i]);
    const OutputAllocator renumbered = [&](size_t output, const Dims& shape) {
      return allocate(numbers[output], shape);
    };
    const CallerBuffers buffers = {.inputs = pointers, .allocate = &renumbered, .state = &kept};
    if (stream) {
      runner.submit(buffers, *stream);
    } else {
      runner.submit_from_host(buffers);
    }
    kept.commit();
  }

  Engine engine;
  SequenceState kept;
  std::vector<TensorInfo> outputs;
  std::vector<size_t> numbers;  ///< Of the engine's outputs, among those.
  std::atomic_flag is_in_use;
};

Sequence Engine::sequence() const { return Sequence(std::make_shared<Sequence::State>(*this)); }

const std::vector<TensorInfo>& Sequence::outputs() const { return state_->outputs; }

std::vector<Array> Sequence::run(const Feeds& feeds) {
  std::vector<Array> results;
  run(feeds, allocate_into(results, outputs()));
  return results;
}

void Sequence::run(const Feeds& feeds, const OutputAllocator& allocate) {
  state_->step(feeds, allocate, std::nullopt);
}

void Sequence::enqueue(const Feeds& feeds, const OutputAllocator& allocate, Stream stream) {
  if (Internals::compiled(state_->engine).device().is_capturing(stream)) {
    fail(
        "a sequence's step cannot be captured, since a replay would not move its state on. Enqueue "
        "it outside the capture");
  }
  state_->step(feeds, allocate, stream);
}

Feeds Sequence::state() {
  const Turn turn(state_->is_in_use);
  return state_->kept.copy_to_host();
}

void Sequence::reset() {
  const Turn turn(state_->is_in_use);
  state_->kept.reset();
}

size_t Sequence::memory_bytes() const {
  const Turn turn(state_->is_in_use);
  return state_->kept.memory_bytes();
}

}  // namespace quench
