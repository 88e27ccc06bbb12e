#include "engine/run/interpreter.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace quench {
namespace {

void add_times(std::vector<double>& sums, const std::vector<double>& times) {
  sums.resize(times.size());
  std::ranges::transform(sums, times, sums.begin(), std::plus());
}

}  // namespace

std::string fault_message(std::string_view fault) {
  return fmt::format("the model cannot take these inputs: {}", fault);
}

std::string earlier_fault_message(std::string_view fault) {
  return fmt::format("an earlier run, which did not wait, gave wrong outputs: {}", fault);
}

Interpreter::Interpreter(const Variant& variant, Device& device)
    : variant_(variant),
      host_program_(variant.signature.host_program),
      device_(device),
      executors_(host_program_.parts.size()),
      loop_executors_(host_program_.parts.size()),
      device_functions_(host_program_.parts.size()),
      slots_(host_program_.slots.size()) {
  if (std::ranges::any_of(host_program_.parts, &host::Part::checks_indices)) {
    const std::shared_ptr<void> memory = device.allocate_pinned(sizeof(FaultRecord));
    faults_ = {memory, new (memory.get()) FaultRecord};
  }
}

bool Interpreter::begin(const Run& run) {
  run_ = run;
  symbols_.assign(run.symbols.begin(), run.symbols.end());
  if (run.times != nullptr) run.times->assign(host_program_.parts.size(), {});
  if (host_program_.randomness) set_random_state(*host_program_.randomness);
  try {
    take(host_program_.steps);
    variant_.signature.set_capacities(symbols_, run.leaves_room);
    check_part(host_program_.last_part());
    return true;
  } catch (const BrokenAssumption&) {
    return false;
  }
}

void Interpreter::finish(std::span<void* const> outputs) {
  last_inputs_.assign(run_.inputs.begin(), run_.inputs.end());
  for (const InPlaceOutput& cache : variant_.signature.in_place) {
    last_inputs_[cache.input] = outputs[cache.output];
  }
  run_.inputs = last_inputs_;
  part_outputs_.assign(outputs.begin(), outputs.end());
  run_segment(host_program_.last_part());
}

void Interpreter::set_random_state(const host::HostProgram::Randomness& slots) {
  const void* const source = run_.capturing ? prepare(slots.next_state) : &run_.random_state;
  queue().copy(prepare(slots.state), source, sizeof(RandomState));
}

size_t Interpreter::memory_bytes() const {
  size_t total = workspace_.capacity();
  for (const Slot& slot : slots_) total += slot.buffer.capacity();
  for (const auto& executor : executors_) total += executor ? executor->memory_bytes() : 0;
  for (const auto& executor : loop_executors_) total += executor ? executor->memory_bytes() : 0;
  return total;
}

// Steps

void Interpreter::take(const host::Statements& steps) {
  for (const host::Statement& step : steps) {
    std::visit([&](const auto& what) { take(what); }, step.what);
  }
}

void Interpreter::take(const host::Run& step) {
  const host::Part& part = host_program_.parts[step.part];
  if (part.function) return call_on_host(step.part);
  if (part.device_function) return call_on_device(step.part);
  check_part(step.part);
  part_outputs_.clear();
  run_segment(step.part);
}

void Interpreter::take(const host::Measure& step) {
  host_program_.measure(step, symbols_, [&](int slot) { return fetch(slot); });
}

void Interpreter::take(const host::Check& step) { step.requirement.enforce(symbols_); }

void Interpreter::take(const host::Move& step) {
  for (size_t i = 0; i < step.from.size(); ++i) {
    // The two change places, so both need the room, or the next run would allocate.
    slots_[step.to[i]].buffer.reserve(queue(), bytes_in(step.from[i]));
    std::swap(slots_[step.from[i]], slots_[step.to[i]]);
    set_open_sizes(step.to[i]);
  }
}

void Interpreter::take(const host::Branch& step) {
  take(step.condition.evaluate(symbols_) != 0 ? step.yes : step.no);
}

// Parts

void Interpreter::check_part(int part) const {
  for (const Requirement& requirement : variant_.parts[part].requirements) {
    if (requirement.assumed && !requirement.holds(symbols_)) throw BrokenAssumption();
    requirement.enforce(symbols_);
  }
}

void Interpreter::find_operands(int part) {
  const host::Part& described = host_program_.parts[part];
  for (const int slot : std::views::drop(described.outputs, std::ssize(part_outputs_))) {
    part_outputs_.push_back(prepare(slot));
  }
  part_inputs_.clear();
  for (const int slot : described.inputs) {
    part_inputs_.push_back(is_input(slot) ? run_.inputs[slot] : slots_[slot].buffer.data());
  }
  if (described.checks_indices) {
    part_inputs_.push_back(faults_.get());
    part_outputs_.push_back(faults_.get());
  }
}

void Interpreter::run_segment(int part) {
  find_operands(part);
  std::unique_ptr<Executor>& executor = executors_[part];
  if (!executor) executor = variant_.parts[part].program->create_executor();
  const Call call = {symbols_, part_inputs_, part_outputs_, run_.stream, run_.lent_arena};
  if (run_.times == nullptr) return executor->run(call);
  add_times((*run_.times)[part], executor->time_steps(call));
}

void Interpreter::call_on_host(int part) {
  const auto& [inputs, outputs, function, origin, checks_indices, device_function] =
      host_program_.parts[part];
  std::vector<Tensor> operands;
  for (const int slot : inputs) operands.push_back(fetch(slot));

  const auto start = std::chrono::steady_clock::now();
  std::vector<Tensor> results;
  try {
    results = function(operands);
  } catch (const Error& error) {
    fail("{}{}", place_of(origin), error.what());
  }
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  if (run_.times != nullptr) add_times((*run_.times)[part], {took.count()});

  for (size_t i = 0; i < outputs.size(); ++i) {
    const Bytes& bytes = results[i].bytes;
    Slot& slot = slots_[outputs[i]];
    slot.dims = results[i].dims;
    set_open_sizes(outputs[i]);
    queue().copy(slot.buffer.reserve(queue(), bytes.size()), bytes.data(), bytes.size());
  }
  device_.synchronize(run_.stream);  // The results are about to be freed.
}

void Interpreter::call_on_device(int part) {
  const host::Part& described = host_program_.parts[part];
  const size_t count = described.inputs.size() + described.outputs.size();
  if (part_shapes_.size() < count) part_shapes_.resize(count);
  auto shape = part_shapes_.begin();
  part_inputs_.clear();
  for (const int slot : described.inputs) {
    part_inputs_.push_back(is_input(slot) ? prepare(slot) : slots_[slot].buffer.data());
    *shape++ = slots_[slot].dims;
  }
  part_outputs_.clear();
  for (const int slot : described.outputs) {
    part_outputs_.push_back(prepare(slot));
    *shape++ = slots_[slot].dims;
  }

  try {
    std::unique_ptr<DeviceFunction>& function = device_functions_[part];
    if (!function) function = described.device_function();
    void* const workspace =
        workspace_.reserve(queue(), function->set_shapes(std::span(part_shapes_).first(count)));
    const auto enqueue = [&] {
      function->enqueue(part_inputs_, part_outputs_, workspace, run_.stream);
    };
    if (run_.times == nullptr) return enqueue();
    add_times((*run_.times)[part], {device_.time(run_.stream, enqueue)});
  } catch (const Error& error) {
    fail("{}{}", place_of(described.origin), error.what());
  }
}

// Slots

size_t Interpreter::bytes_in(int slot) const {
  return size_in_bytes(host_program_.slots[slot].dtype, slots_[slot].dims);
}

void* Interpreter::prepare(int slot) {
  Dims& dims = slots_[slot].dims;
  dims.clear();
  for (const Expr& size : host_program_.slots[slot].shape) dims.push_back(size.evaluate(symbols_));
  return is_input(slot) ? run_.inputs[slot] : slots_[slot].buffer.reserve(queue(), bytes_in(slot));
}

void Interpreter::set_open_sizes(int slot) {
  for (const auto& [axis, symbol] : host_program_.slots[slot].open_axes) {
    host_program_.set(symbol, slots_[slot].dims[axis], symbols_, nullptr);
  }
}

Tensor Interpreter::fetch(int slot) {
  const void* source = is_input(slot) ? prepare(slot) : slots_[slot].buffer.data();
  const DType dtype = host_program_.slots[slot].dtype;
  const Dims& dims = slots_[slot].dims;
  if (is_input(slot) && run_.host_inputs[slot] != nullptr) {
    return {dtype, dims, Bytes(nullptr, run_.host_inputs[slot], bytes_in(slot))};
  }
  refuse_to_wait_in_capture();
  Tensor copy = Tensor::allocate(dtype, dims);
  read_back(copy.bytes.mutable_data(), source, copy.bytes.size());
  return copy;
}

void Interpreter::refuse_to_wait_in_capture() const {
  if (!run_.capturing) return;
  fail(
      "this run cannot be captured: the host must read values from the device, which decide a "
      "size, a branch or the end of a loop. Enqueue it outside the capture");
}

void Interpreter::read_back(void* to, const void* from, size_t bytes) {
  queue().copy(to, from, bytes);
  device_.synchronize(run_.stream);
  // On what a bad index gave, a loop might never end.
  if (const auto fault = run_.stops_at_faults ? take_fault() : std::nullopt) {
    throw Error(fault_message(*fault));
  }
}

}  // namespace quench
