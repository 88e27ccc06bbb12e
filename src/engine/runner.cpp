#include "engine/runner.h"

#include <algorithm>

#include "base/error.h"
#include "engine/names.h"

namespace quench {

Runner::Runner(CompiledModel& model)
    : model_(model),
      device_(model.device()),
      output_shapes_(model.ports().outputs.size()),
      last_run_(device_.create_event()),
      staging_(device_) {
  for (const TensorInfo& input : model.ports().inputs) input_shapes_.push_back(input.shape);
}

void Runner::set_input_shape(size_t input, const Dims& shape) {
  check_shape(model_.ports().inputs[input], shape);
  if (shape == input_shapes_[input]) return;
  variant_ = nullptr;
  input_shapes_[input] = shape;
}

void Runner::prefer_profile(std::optional<size_t> profile) {
  if (profile != preferred_profile_) variant_ = nullptr;
  preferred_profile_ = profile;
}

const std::vector<Dims>& Runner::output_shapes() {
  resolve();
  return output_shapes_;
}

const Program& Runner::program() {
  resolve();
  return *variant_->program;
}

std::span<const int64_t> Runner::symbols() {
  resolve();
  return symbols_;
}

void Runner::resolve() {
  if (variant_ != nullptr) return;
  const Ports& ports = model_.ports();
  byte_sizes_.clear();
  for (size_t i = 0; i < input_shapes_.size(); ++i) {
    if (std::ranges::count(input_shapes_[i], -1) > 0) {
      fail("the shape of input \"{}\" is dynamic, {}, and has not been set", ports.inputs[i].name,
           shape_text(ports.inputs[i]));
    }
    byte_sizes_.push_back(size_in_bytes(ports.inputs[i].dtype, input_shapes_[i]));
  }

  const Variant& variant = model_.select(input_shapes_, preferred_profile_, symbols_);
  for (size_t i = 0; i < output_shapes_.size(); ++i) {
    Dims& shape = output_shapes_[i];
    shape.clear();
    for (const Expr& size : variant.signature.outputs[i].shape) {
      shape.push_back(size.evaluate(symbols_));
    }
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
      fail("the input shapes {} are too small: output \"{}\" would have the shape {}",
           shapes_text(ports.inputs, input_shapes_), ports.outputs[i].name, shape_text(shape));
    }
    byte_sizes_.push_back(size_in_bytes(ports.outputs[i].dtype, shape));
  }
  variant_ = &variant;
}

void Runner::check_buffers(const CallerBuffers& buffers) const {
  const auto check = [](std::string_view side, const std::vector<TensorInfo>& ports,
                        std::span<const void* const> pointers, const size_t* sizes) {
    if (pointers.size() != ports.size()) {
      fail("the model has {} {}s, but {} pointers were given", ports.size(), side, pointers.size());
    }
    for (size_t i = 0; i < ports.size(); ++i) {
      if (pointers[i] == nullptr && sizes[i] > 0) {
        fail("the pointer for {} \"{}\" is null", side, ports[i].name);
      }
    }
  };
  check("input", model_.ports().inputs, buffers.inputs, byte_sizes_.data());
  check("output", model_.ports().outputs, buffers.outputs,
        byte_sizes_.data() + input_shapes_.size());
}

void Runner::submit(const CallerBuffers& buffers, Stream stream, const Action& action) {
  resolve();
  check_buffers(buffers);
  std::unique_ptr<Executor>& executor = executors_[variant_];
  if (!executor) executor = variant_->program->create_executor();

  // A capture may not wait on work outside it, and runs nothing that later work could wait on.
  const bool capturing = !buffers.on_host && device_.is_capturing(stream);
  was_captured_ |= capturing;
  const bool ordered = last_run_ && !capturing;
  if (ordered && busy_stream_ && *busy_stream_ != stream) last_run_->hold_back(stream);

  Call call = staging_.begin(buffers, byte_sizes_, stream, capturing);
  call.symbols = symbols_;
  call.lent_arena = lent_arena_;
  action(*executor, call);
  staging_.finish(stream);

  if (ordered) {
    last_run_->record(stream);
    busy_stream_ = stream;
  }
}

void Runner::submit_from_host(std::span<const void* const> inputs, std::span<void* const> outputs,
                              const Action& action) {
  if (!own_stream_) own_stream_ = device_.create_stream();
  submit({inputs, outputs, true}, own_stream_.get(), action);
  device_.synchronize(own_stream_.get());
  busy_stream_.reset();
}

size_t Runner::memory_bytes() const {
  size_t total = staging_.memory_bytes();
  for (const auto& [variant, executor] : executors_) {
    if (executor) total += executor->memory_bytes();
  }
  return total;
}

}  // namespace quench
