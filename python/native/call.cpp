#include "call.h"

#include <algorithm>

#include "base/error.h"

namespace quench::python {
namespace {

namespace nb = nanobind;

constexpr int host = -1;

/// The GPU that holds the array, or `host`.
int location_of(const InputArray& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return host;
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    return array.device_id();
  }
  fail("only arrays on the CPU or on a CUDA device can be inputs");
}

std::string location_name(int location) {
  return location == host ? "the CPU" : fmt::format("cuda:{}", location);
}

std::vector<void*> to_pointers(const std::vector<uintptr_t>& addresses) {
  std::vector<void*> pointers;
  pointers.reserve(addresses.size());
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
  return pointers;
}

OutputAllocator to_allocator(const PendingCall::Allocate& allocate) {
  return [&](size_t output, const Dims& shape) {
    return reinterpret_cast<void*>(allocate(output, shape));
  };
}

}  // namespace

PendingCall::PendingCall(const Engine& engine, std::vector<InputArray> inputs,
                         std::optional<uintptr_t> stream)
    : engine_(engine), inputs_(std::move(inputs)) {
  if (stream) stream_ = reinterpret_cast<Stream>(*stream);
  context_ = engine.borrow_context(stream_);
  ensure(inputs_.size() == engine.inputs().size(), "every input has an array");

  const int expected = stream ? engine.cuda_ordinal() : host;
  bool new_shapes = false;
  Dims shape;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const InputArray& array = inputs_[i];
    const TensorInfo& input = engine.inputs()[i];
    if (location_of(array) != expected) {
      fail("input \"{}\" is on {}, but this run takes its inputs on {}. Move it there", input.name,
           location_name(location_of(array)), location_name(expected));
    }
    shape.assign(array.shape_ptr(), array.shape_ptr() + array.ndim());
    new_shapes |= shape != context_->input_shape(i);
    context_->set_input_shape(i, shape);
    ensure(array.nbytes() == size_in_bytes(input.dtype, shape), "an array has its input's type");
    pointers_.push_back(array.data());
  }

  // New shapes may need a build. Otherwise, winning the GIL back would cost more than the work.
  std::optional<nb::gil_scoped_release> released;
  if (new_shapes) released.emplace();
  std::vector<Dims> shapes;
  for (size_t i = 0; i < engine.outputs().size(); ++i) {
    if (std::ranges::count(shapes.emplace_back(context_->output_shape(i)), -1) > 0) return;
  }
  output_shapes_ = std::move(shapes);
}

Context PendingCall::take_context() {
  ensure(context_.has_value(), "a call runs once");
  return *std::exchange(context_, std::nullopt);
}

void PendingCall::run(const std::vector<uintptr_t>& outputs) {
  const nb::gil_scoped_release released;
  if (stream_) {
    take_context().enqueue(pointers_, to_pointers(outputs), *stream_);
  } else {
    take_context().run(pointers_, to_pointers(outputs));
  }
}

void PendingCall::run_allocating(const Allocate& allocate) {
  const nb::gil_scoped_release released;
  if (stream_) {
    take_context().enqueue(pointers_, to_allocator(allocate), *stream_);
  } else {
    take_context().run(pointers_, to_allocator(allocate));
  }
}

std::string PendingCall::profile(const Allocate& allocate) {
  const nb::gil_scoped_release released;
  Context context = take_context();
  if (stream_)
    return to_json(engine_, context.profile(pointers_, to_allocator(allocate), *stream_));
  Feeds feeds;
  for (size_t i = 0; i < pointers_.size(); ++i) {
    const TensorInfo& input = engine_.inputs()[i];
    feeds[input.name] = {input.dtype, context.input_shape(i), pointers_[i]};
  }
  return to_json(engine_, context.profile(feeds));
}

}  // namespace quench::python
