#include "engine/run/runner.h"

#include <quench/errors.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "engine/settings/names.h"
#include "runtime/nvtx.h"

namespace quench {
namespace {

bool is_known(const Dims& shape) { return std::ranges::count(shape, -1) == 0; }

void check_pointer(const CallerBuffer& buffer, std::string_view side, const TensorInfo& port) {
  if (buffer.pointer == nullptr && buffer.bytes > 0) {
    throw DetailedError(fmt::format("the pointer for {} \"{}\" is null", side, port.name),
                        {.kind = ErrorKind::null_pointer, .tensors = {port.name}});
  }
}

}  // namespace

Runner::Runner(CompiledModel& model)
    : model_(model),
      device_(model.device()),
      compilation_(model.compilation()),
      output_shapes_(model.ports().outputs.size()),
      last_run_(device_.create_event()),
      pass_(model.gate(), last_run_.get()) {
  for (const TensorInfo& input : model.ports().inputs) input_shapes_.push_back(input.shape);
}

// Shapes

void Runner::set_input_shape(size_t input, const Dims& shape) {
  check_shape(model_.ports().inputs[input], shape);
  if (shape == input_shapes_[input]) return;
  variant_ = nullptr;
  input_shapes_[input] = shape;
  input_values_.erase(input);
}

void Runner::set_input_values(size_t input, const Dims& values) {
  const TensorInfo& port = model_.ports().inputs[input];
  if (!port.is_shape_input) fail("input \"{}\" is not a shape input", port.name);
  const Dims& shape = input_shapes_[input];
  if (!is_known(shape) || element_count(shape) != std::ssize(values)) {
    fail("input \"{}\" has the shape {}, but is given {} values", port.name, shape_text(shape),
         values.size());
  }
  const Tensor tensor = convert(Tensor::of_integers(shape, values), port.dtype);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (to_integer(tensor.get(i)) == values[i]) continue;
    fail("input \"{}\" is {}, which cannot hold {}", port.name, to_string(port.dtype), values[i]);
  }
  input_values_[input] = tensor;
  variant_ = nullptr;
}

void Runner::forget_input_values() {
  if (!input_values_.empty()) variant_ = nullptr;
  input_values_.clear();
}

void Runner::set_input_location(size_t input, bool on_host) {
  inputs_on_host_.resize(input_shapes_.size());
  inputs_on_host_.at(input) = on_host;
  if (input_values_.erase(input) > 0) variant_ = nullptr;
}

void Runner::prefer_profile(std::optional<size_t> profile) {
  if (profile != preferred_profile_) variant_ = nullptr;
  preferred_profile_ = profile;
}

const std::vector<Dims>& Runner::output_shapes() {
  resolve();
  return output_shapes_;
}

Dims Runner::largest_output_shape(size_t output) {
  const Signature& signature = variant().signature;
  Dims shape;
  for (const Expr& size : signature.outputs[output].shape) {
    shape.push_back(signature.host_program.upper_bound(size, symbols_, foresees_).value_or(-1));
  }
  return shape;
}

const Variant& Runner::variant() {
  resolve();
  return *variant_;
}

std::span<const int64_t> Runner::symbols() {
  resolve();
  return symbols_;
}

void Runner::resolve() {
  if (variant_ != nullptr) return;
  const Ports& ports = model_.ports();
  input_bytes_.clear();
  for (size_t i = 0; i < input_shapes_.size(); ++i) {
    if (!is_known(input_shapes_[i])) {
      fail("the shape of input \"{}\" is dynamic, {}, and has not been set", ports.inputs[i].name,
           shape_text(ports.inputs[i]));
    }
    input_bytes_.push_back(size_in_bytes(ports.inputs[i].dtype, input_shapes_[i]));
  }
  adopt(model_.select(*compilation_, input_shapes_, preferred_profile_, symbols_));
}

/// `symbols_` holds what the inputs' shapes give for that variant.
void Runner::adopt(const Variant& variant) {
  variant_ = nullptr;
  const Ports& ports = model_.ports();
  const host::HostProgram& host_program = variant.signature.host_program;
  foresees_ = true;
  for (size_t i = 0; i < input_shapes_.size(); ++i) {
    foresees_ &= !host_program.shape_inputs[i] || input_values_.contains(i);
  }
  if (foresees_) host_program.foresee(symbols_, [&](int input) { return input_values_.at(input); });

  for (size_t i = 0; i < output_shapes_.size(); ++i) {
    Dims& shape = output_shapes_[i];
    shape.clear();
    bool is_negative = false;
    for (const Expr& size : variant.signature.outputs[i].shape) {
      const bool is_set = host_program.is_set_before_running(size, foresees_);
      shape.push_back(is_set ? size.evaluate(symbols_) : -1);
      is_negative |= is_set && shape.back() < 0;
    }
    if (is_negative) {
      fail("the input shapes {} are too small: output \"{}\" would have the shape {}",
           shapes_text(ports.inputs, input_shapes_), ports.outputs[i].name, shape_text(shape));
    }
  }
  variant_ = &variant;
}

void Runner::follow_rebuild(bool capturing) {
  const std::optional<std::string> fault = capturing ? take_fault() : take_last_fault();
  if (was_captured_ || capturing) retired_.emplace_back(compilation_, std::move(interpreters_));
  interpreters_.clear();
  variant_ = nullptr;
  compilation_ = model_.compilation();
  if (fault) report(earlier_fault_message(*fault));
}

// Buffers

void Runner::check_buffers(const CallerBuffers& buffers) const {
  const auto check_count = [](std::string_view side, size_t ports, size_t pointers) {
    if (pointers == ports) return;
    fail("the model has {} {}s, but {} pointers were given", ports, side, pointers);
  };
  const auto& [inputs, outputs] = model_.ports();
  check_count("input", inputs.size(), buffers.inputs.size());
  if (buffers.allocate != nullptr) return;
  check_count("output", outputs.size(), buffers.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].depends_on_data || is_known(output_shapes_[i])) continue;
    fail("the shape of output \"{}\" depends on the data. Give an allocator for the outputs",
         outputs[i].name);
  }
}

void Runner::find_inputs(const CallerBuffers& buffers, bool capturing) {
  const std::vector<TensorInfo>& ports = model_.ports().inputs;
  inputs_.clear();
  host_inputs_.clear();
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool on_host = buffers.on_host || (!inputs_on_host_.empty() && inputs_on_host_[i]);
    CallerBuffer input = {buffers.inputs[i], input_bytes_[i], on_host};
    if (const auto given = input_values_.find(i); given != input_values_.end()) {
      const bool is_read = variant_->signature.host_program.kernels_read(static_cast<int>(i));
      if (is_read && capturing) {
        fail("this run cannot be captured: the shape input \"{}\" must be copied to the device",
             ports[i].name);
      }
      input = {given->second.bytes.data(), is_read ? input.bytes : 0, true};
    }
    const auto* kept = buffers.state != nullptr ? buffers.state->at_input(i) : nullptr;
    if (kept != nullptr && !kept->is_fed) input = {kept->memory.data(), input.bytes};
    check_pointer(input, "input", ports[i]);
    inputs_.push_back(input);
    host_inputs_.push_back(input.on_host ? input.pointer : nullptr);
  }
}

void Runner::find_outputs(const CallerBuffers& buffers, const Queue& queue) {
  const std::vector<TensorInfo>& ports = model_.ports().outputs;
  const Signature& signature = variant_->signature;
  auto next_cache = signature.in_place.begin();  // They are in the outputs' order.
  outputs_.clear();
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool is_cache = next_cache != signature.in_place.end() && next_cache->output == i;
    const InPlaceOutput* cache = is_cache ? &*next_cache++ : nullptr;
    const Dims measured =
        is_known(output_shapes_[i]) ? Dims() : evaluate(signature.outputs[i].shape, symbols_);
    const Dims& shape = measured.empty() ? output_shapes_[i] : measured;
    CallerBuffer output = {nullptr, size_in_bytes(ports[i].dtype, shape), buffers.on_host};
    if (buffers.state != nullptr && buffers.state->at_output(i) != nullptr) {
      output.pointer = buffers.state->place(queue, i, shape, is_cache ? room_of(*cache) : shape);
      output.on_host = false;
      output.is_its_input = is_cache;
    } else {
      output.pointer =
          buffers.allocate != nullptr ? (*buffers.allocate)(i, shape) : buffers.outputs[i];
      output.is_its_input = is_cache && output.pointer == run_.inputs[cache->input] &&
                            output.bytes == input_bytes_[cache->input];
    }
    check_pointer(output, "output", ports[i]);
    outputs_.push_back(output);
  }
}

Dims Runner::room_of(const InPlaceOutput& cache) const {
  Dims room = input_shapes_[cache.input];
  if (cache.axis) room[*cache.axis] = symbols_[cache.capacity];
  return room;
}

void Runner::start_in_place_outputs(const Queue& queue, const SequenceState* state) const {
  for (const InPlaceOutput& cache : variant_->signature.in_place) {
    void* const to = staged_outputs_[cache.output];
    const void* const from = run_.inputs[cache.input];
    if (to == from || to == nullptr) continue;
    const DType dtype = model_.ports().inputs[cache.input].dtype;
    const Dims& shape = input_shapes_[cache.input];
    const Dims room = room_of(cache);
    const auto* kept = state != nullptr ? state->at_input(cache.input) : nullptr;
    if (cache.needs_zeros && room != shape) queue.clear(to, size_in_bytes(dtype, room));
    queue.copy(dtype, shape, to, room, from, kept != nullptr && !kept->is_fed ? kept->room : shape);
  }
}

// Running

Interpreter& Runner::interpreter() {
  return interpreters_.try_emplace(variant_, *variant_, device_).first->second;
}

void Runner::run(const CallerBuffers& buffers, const Queue& queue, PartTimes* times) {
  if (buffers.state != nullptr) buffers.state->prepare(queue, variant_->signature);
  find_inputs(buffers, queue.capturing);
  run_ = {queue.stream, queue.capturing, symbols_, staging_.stage_inputs(queue, inputs_),
          host_inputs_, lent_arena_,     times};
  run_.stops_at_faults = !on_bad_index_ && !buffers.are_generated;
  run_.leaves_room = buffers.state != nullptr;
  if (variant_->signature.host_program.randomness && !fixes_draws_ && !queue.capturing) {
    if (!random_state_) random_state_ = model_.random_sequence().next();
    run_.random_state = *random_state_;
  }
  Interpreter& current = interpreter();
  if (!current.begin(run_)) {
    // No output has been written, so the variant that assumes nothing can start over.
    adopt(model_.select_generic(*compilation_, input_shapes_, symbols_));
    return run(buffers, queue, times);
  }
  std::ranges::copy(current.symbols(), symbols_.begin());
  find_outputs(buffers, queue);
  staged_outputs_ = staging_.stage_outputs(queue, outputs_);
  start_in_place_outputs(queue, buffers.state);
  current.finish(staged_outputs_);
  staging_.finish(queue);
}

void Runner::submit(const CallerBuffers& buffers, Stream stream, PartTimes* times) {
  const NvtxRange range("run");
  const std::lock_guard between_refits(pass_);
  model_.require_weights();
  if (!model_.is_current(*compilation_)) {
    follow_rebuild(!buffers.on_host && device_.is_capturing(stream));
  }
  resolve();
  check_buffers(buffers);

  // A capture may not wait on work outside it, and runs nothing that later work could wait on.
  const bool capturing = !buffers.on_host && device_.is_capturing(stream);
  if (const std::optional<std::string> fault = take_fault()) report(earlier_fault_message(*fault));
  had_generated_inputs_ = buffers.are_generated;
  random_state_.reset();
  was_captured_ |= capturing;
  const bool ordered = last_run_ && !capturing;
  if (ordered && busy_stream_ && (*busy_stream_ != stream || stream == per_thread_stream())) {
    last_run_->hold_back(stream);
  }
  const auto mark_end = [&] {
    if (!ordered) return;
    last_run_->record(stream);
    if (buffers.state != nullptr) buffers.state->mark_end(stream);
    busy_stream_ = stream;
  };

  try {
    run(buffers, {device_, stream, capturing}, times);
  } catch (const std::bad_alloc&) {
    mark_end();
    fail("out of host memory, running on the shapes {}. Use smaller ones, or free some memory",
         shapes_text(model_.ports().inputs, input_shapes_));
  } catch (...) {
    mark_end();  // Earlier segments may be in flight.
    throw;
  }
  mark_end();
  if (!last_run_) report_fault();  // The work is done.
}

void Runner::submit_from_host(CallerBuffers buffers, PartTimes* times) {
  buffers.on_host = true;
  const auto wait = [&] {
    device_.synchronize(own_stream());
    busy_stream_.reset();
  };
  const bool follows_other_work = busy_stream_.has_value();
  try {
    submit(buffers, own_stream(), times);
  } catch (...) {
    // What a run has met before it failed is not the next one's to report.
    if (!follows_other_work) {
      wait();
      take_fault();
    }
    throw;
  }
  wait();
  report_fault();
}

void Runner::synchronize(Stream stream) {
  device_.synchronize(stream);
  report_fault();
}

Stream Runner::own_stream() {
  if (!own_stream_) own_stream_ = device_.create_stream();
  return own_stream_.get();
}

double Runner::time_repeats(size_t count) {
  const std::lock_guard between_refits(pass_);
  Interpreter& current = interpreter();
  const double milliseconds = device_.time(run_.stream, [&] {
    for (size_t i = 0; i < count; ++i) {
      // The outputs have room only for the sizes of the first run.
      if (!current.begin(run_) || !std::ranges::equal(current.symbols(), symbols_)) {
        fail("the model cannot be timed on these inputs: its sizes differ from run to run");
      }
      start_in_place_outputs({device_, run_.stream}, nullptr);
      current.finish(staged_outputs_);
    }
  });
  take_fault();  // The first run has reported it.
  return milliseconds;
}

// Bad indices

std::optional<std::string> Runner::take_fault() {
  std::optional<std::string> first;
  for (auto& [variant, interpreter] : interpreters_) {
    std::optional<std::string> fault = interpreter.take_fault();
    if (!first) first = std::move(fault);
  }
  return first;
}

std::optional<std::string> Runner::take_last_fault() {
  const auto checks = [](const auto& entry) {
    return !entry.first->signature.host_program.index_checks.empty();
  };
  if (busy_stream_ && std::ranges::any_of(interpreters_, checks)) {
    last_run_->hold_back(own_stream());  // The busy stream itself may be gone.
    device_.synchronize(own_stream());
  }
  return take_fault();
}

void Runner::report(const std::string& message) const {
  if (!on_bad_index_) throw Error(message);
  on_bad_index_(message);
}

void Runner::report_fault() {
  const std::optional<std::string> fault = take_fault();
  if (!fault) return;
  if (!had_generated_inputs_) return report(fault_message(*fault));
  model_.log()(Severity::info, "on the generated inputs, {}. The run goes on without it", *fault);
}

size_t Runner::memory_bytes() const {
  size_t total = staging_.memory_bytes();
  for (const auto& [variant, interpreter] : interpreters_) total += interpreter.memory_bytes();
  return total;
}

}  // namespace quench
