#include <quench/quench.h>

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "engine/names.h"
#include "engine/runner.h"

namespace quench {
namespace {

void run_once(Executor& executor, const Call& call) { executor.run(call); }

void check_position(size_t position, size_t count, std::string_view what) {
  if (position >= count) fail("there is no {} {}: the engine has {}", what, position, count);
}

/// Sets the shapes from the feeds, allocates the outputs and submits `action`.
std::vector<Array> submit_feeds(Runner& runner, const Feeds& feeds, const Runner::Action& action) {
  const Ports& ports = runner.model().ports();
  for (const auto& [name, array] : feeds) input_position(ports.inputs, name);

  std::vector<const void*> inputs;
  for (const TensorInfo& input : ports.inputs) {
    const auto feed = feeds.find(input.name);
    if (feed == feeds.end()) {
      fail("input \"{}\" is missing. It is {} {}", input.name, to_string(input.dtype),
           shape_text(input));
    }
    const Array& array = feed->second;
    if (array.dtype != input.dtype) {
      fail("input \"{}\" is {}, but the model takes {}. Convert it", input.name,
           to_string(array.dtype), to_string(input.dtype));
    }
    runner.set_input_shape(inputs.size(), array.shape);
    inputs.push_back(array.data);
  }

  std::vector<Array> results;
  std::vector<void*> outputs;
  for (const Dims& shape : runner.output_shapes()) {
    const DType dtype = ports.outputs[results.size()].dtype;
    const auto bytes = std::make_shared<Bytes>(Bytes::allocate(size_in_bytes(dtype, shape)));
    results.push_back({dtype, shape, bytes->data(), bytes});
    outputs.push_back(bytes->mutable_data());
  }
  runner.submit_from_host(inputs, outputs, action);
  return results;
}

Step describe_step(const StepInfo& info) {
  Step step = {info.kind, info.tactic, info.kernels};
  for (const OriginPtr& origin : info.origins) {
    if (!origin) continue;
    step.nodes.push_back(origin->node.empty() ? origin->tensor : origin->node);
    step.operators.push_back(origin->op_type);
  }
  return step;
}

Runner::Action time_steps_into(Report& report) {
  return [&report](Executor& executor, const Call& call) {
    const std::vector<double> times = executor.time_steps(call);
    ensure(times.size() == report.steps.size(), "every step is timed");
    for (size_t i = 0; i < times.size(); ++i) report.steps[i].milliseconds = times[i];
  };
}

Timings measure(Device& device, Executor& executor, const Call& call,
                const BenchmarkOptions& options) {
  const auto time_runs = [&](size_t count) {
    return device.time(call.stream, [&] {
      for (size_t i = 0; i < count; ++i) executor.run(call);
    });
  };
  const auto time_each = [&](double seconds, int least_runs) {
    using Clock = std::chrono::steady_clock;
    const auto end = Clock::now() + std::chrono::duration<double>(seconds);
    std::vector<double> times;
    while (std::ssize(times) < least_runs || Clock::now() < end) times.push_back(time_runs(1));
    return times;
  };
  time_each(options.warm_up_seconds, 1);
  Timings timings = {.latencies = time_each(options.seconds, std::max(options.least_runs, 1))};
  const size_t burst = timings.latencies.size() / 4 + 1;
  timings.back_to_back = time_runs(burst) / static_cast<double>(burst);
  return timings;
}

std::vector<void*> allocate_outputs(Runner& runner, const OutputAllocator& allocate) {
  std::vector<void*> outputs;
  for (const Dims& shape : runner.output_shapes()) {
    outputs.push_back(allocate(outputs.size(), shape));
  }
  return outputs;
}

}  // namespace

void Context::set_input_values(size_t input, const Dims& /*values*/) {
  check_position(input, runner_->input_shapes().size(), "input");
  fail("input \"{}\" is not a shape input", runner_->model().ports().inputs[input].name);
}

Dims Context::largest_output_shape(size_t output) { return output_shape(output); }

void Context::enqueue(std::span<const void* const> inputs, const OutputAllocator& allocate,
                      Stream stream) {
  enqueue(inputs, allocate_outputs(*runner_, allocate), stream);
}

void Context::run(std::span<const void* const> inputs, const OutputAllocator& allocate) {
  run(inputs, allocate_outputs(*runner_, allocate));
}

Report Context::profile(std::span<const void* const> inputs, const OutputAllocator& allocate,
                        Stream stream) {
  return profile(inputs, allocate_outputs(*runner_, allocate), stream);
}

void Context::set_input_shape(size_t input, const Dims& shape) {
  check_position(input, runner_->input_shapes().size(), "input");
  runner_->set_input_shape(input, shape);
}

const Dims& Context::input_shape(size_t input) const {
  check_position(input, runner_->input_shapes().size(), "input");
  return runner_->input_shapes()[input];
}

const Dims& Context::output_shape(size_t output) {
  check_position(output, runner_->model().ports().outputs.size(), "output");
  return runner_->output_shapes()[output];
}

void Context::prefer_profile(std::optional<size_t> profile) {
  if (profile) check_position(*profile, runner_->model().settings().profiles.size(), "profile");
  runner_->prefer_profile(profile);
}

void Context::lend_memory(void* memory, size_t bytes) {
  constexpr size_t alignment = 256;
  if (memory == nullptr || std::align(alignment, 1, memory, bytes) == nullptr) bytes = 0;
  runner_->lend_arena({static_cast<std::byte*>(memory), bytes});
}

void Context::enqueue(std::span<const void* const> inputs, std::span<void* const> outputs,
                      Stream stream) {
  runner_->submit({inputs, outputs}, stream, run_once);
}

void Context::synchronize(Stream stream) { runner_->model().device().synchronize(stream); }

void Context::run(std::span<const void* const> inputs, std::span<void* const> outputs) {
  runner_->submit_from_host(inputs, outputs, run_once);
}

std::vector<Array> Context::run(const Feeds& feeds) {
  return submit_feeds(*runner_, feeds, run_once);
}

Report Context::inspect() {
  const Program& program = runner_->program();
  Report report = {.input_shapes = runner_->input_shapes(),
                   .output_shapes = runner_->output_shapes(),
                   .weight_bytes = program.weight_bytes(),
                   .arena_bytes = program.arena_bytes(runner_->symbols())};
  for (const StepInfo& info : program.steps(runner_->symbols())) {
    report.steps.push_back(describe_step(info));
    report.kernels += info.kernels;
  }
  return report;
}

Report Context::profile(std::span<const void* const> inputs, std::span<void* const> outputs,
                        Stream stream) {
  Report report = inspect();
  runner_->submit({inputs, outputs}, stream, time_steps_into(report));
  synchronize(stream);
  return report;
}

Report Context::profile(const Feeds& feeds) {
  Report report;
  submit_feeds(*runner_, feeds, [&](Executor& executor, const Call& call) {
    report = inspect();
    executor.run(call);  // Warms the caches.
    time_steps_into(report)(executor, call);
  });
  return report;
}

Timings Context::benchmark(const Feeds& feeds, const BenchmarkOptions& options) {
  Timings timings;
  submit_feeds(*runner_, feeds, [&](Executor& executor, const Call& call) {
    timings = measure(runner_->model().device(), executor, call, options);
  });
  return timings;
}

size_t Context::memory_bytes() const { return runner_->memory_bytes(); }

}  // namespace quench
