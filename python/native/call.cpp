#include "call.h"

#include <algorithm>

#include "base/error.h"
#include "base/host_memory.h"
#include "signals.h"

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

}  // namespace

void check_location(const InputArray& array, const TensorInfo& input, const Engine& engine,
                    bool on_host) {
  const int expected = on_host ? host : engine.cuda_ordinal();
  if (location_of(array) == expected) return;
  fail("input \"{}\" is on {}, but this run takes its inputs on {}. Move it there", input.name,
       location_name(location_of(array)), location_name(expected));
}

// Linux would grant an array that it has no memory for, and kill the process that fills it.
void check_host_memory(size_t bytes) {
  constexpr size_t worth_asking = size_t{64} << 20U;
  if (bytes >= worth_asking && bytes > host_memory().available) fail_out_of_host_memory(bytes);
}

PendingCall::PendingCall(const Engine& engine, std::vector<InputArray> inputs,
                         std::optional<uintptr_t> stream)
    : engine_(engine), inputs_(std::move(inputs)) {
  if (stream) stream_ = reinterpret_cast<Stream>(*stream);
  context_ = engine.borrow_context(stream_);
  ensure(inputs_.size() == engine.inputs().size(), "every input has an array");

  bool new_shapes = false;
  Dims shape;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const InputArray& array = inputs_[i];
    const TensorInfo& input = engine.inputs()[i];
    check_location(array, input, engine, !stream);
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
  heeding_signals([&] {
    while (shapes.size() < engine.outputs().size()) {
      shapes.push_back(context_->output_shape(shapes.size()));
    }
  });
  const auto is_known = [](const Dims& dims) { return std::ranges::count(dims, -1) == 0; };
  if (!std::ranges::all_of(shapes, is_known)) return;
  for (size_t i = 0; i < shapes.size(); ++i) count_output(i, shapes[i]);
  output_shapes_ = std::move(shapes);
}

void PendingCall::count_output(size_t output, const Dims& shape) {
  if (stream_) return;
  if (output == 0) output_bytes_ = 0;
  output_bytes_ += size_in_bytes(engine_.outputs()[output].dtype, shape);
  check_host_memory(output_bytes_);
}

OutputAllocator PendingCall::to_allocator(const Allocate& allocate) {
  return [this, &allocate](size_t output, const Dims& shape) {
    count_output(output, shape);
    return reinterpret_cast<void*>(allocate(output, shape));
  };
}

Context PendingCall::take_context() {
  ensure(context_.has_value(), "a call runs once");
  return *std::exchange(context_, std::nullopt);
}

template <typename Outputs>
void PendingCall::submit(const Outputs& outputs) {
  const nb::gil_scoped_release released;
  heeding_signals([&] {
    if (stream_) {
      take_context().enqueue(pointers_, outputs, *stream_);
    } else {
      take_context().run(pointers_, outputs);
    }
  });
}

void PendingCall::run(const std::vector<uintptr_t>& outputs) { submit(to_pointers(outputs)); }

void PendingCall::run_allocating(const Allocate& allocate) { submit(to_allocator(allocate)); }

std::string PendingCall::profile(const Allocate& allocate) {
  const nb::gil_scoped_release released;
  Context context = take_context();
  Feeds feeds;
  for (size_t i = 0; i < pointers_.size(); ++i) {
    const TensorInfo& input = engine_.inputs()[i];
    feeds[input.name] = {input.dtype, context.input_shape(i), pointers_[i]};
  }
  Report report;
  heeding_signals([&] {
    report = stream_ ? context.profile(pointers_, to_allocator(allocate), *stream_)
                     : context.profile(feeds);
  });
  return to_json(engine_, report);
}

}  // namespace quench::python
