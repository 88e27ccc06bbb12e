#include <quench/quench.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "base/error.h"
#include "engine/build/internals.h"
#include "engine/report/step_details.h"
#include "engine/run/feeds.h"
#include "engine/run/runner.h"
#include "engine/settings/names.h"

namespace quench {
namespace {

void check_position(size_t position, size_t count, std::string_view what) {
  if (position >= count) fail("there is no {} {}: the engine has {}", what, position, count);
}

/// Sets the shapes from the feeds, allocates the outputs and runs.
std::vector<Array> submit_feeds(Runner& runner, const Feeds& feeds, PartTimes* times = nullptr) {
  const Ports& ports = runner.model().ports();
  runner.forget_input_values();
  check_names(feeds, ports.inputs);

  std::vector<const void*> inputs;
  bool are_generated = false;
  for (const TensorInfo& input : ports.inputs) {
    const Array& array = feed_for(feeds, input);
    runner.set_input_shape(inputs.size(), array.shape);
    inputs.push_back(array.data);
    are_generated |= array.is_generated;
  }

  std::vector<Array> results;
  const OutputAllocator allocate = allocate_into(results, ports.outputs);
  runner.submit_from_host({.inputs = inputs, .allocate = &allocate, .are_generated = are_generated},
                          times);
  return results;
}

std::vector<Array> submit_with_fixed_draws(Runner& runner, const Feeds& feeds) {
  const bool were_fixed = runner.fix_draws(true);
  const std::shared_ptr<void> restore(nullptr, [&](void*) { runner.fix_draws(were_fixed); });
  return submit_feeds(runner, feeds);
}

Step describe_step(const StepInfo& info) {
  Step step = {info.kind, info.tactic, info.kernels};
  std::set<std::pair<std::string_view, std::string_view>> named;
  const auto name = [&](const Origin& origin) {
    if (!named.emplace(origin.node, origin.tensor).second) return;
    step.nodes.push_back(origin.node.empty() ? origin.tensor : origin.node);
    step.operators.push_back(origin.op_type);
  };
  for (const OriginPtr& origin : info.origins) {
    if (!origin) continue;
    for (const OriginPtr& merged : origin->merged) name(*merged);
    name(*origin);
  }
  return step;
}

/// Sizes that no run has set are guesses, which together may be impossible.
size_t guess_arena_bytes(const Program& program, std::span<const int64_t> symbols) {
  try {
    return program.arena_bytes(symbols);
  } catch (const Error&) {
    return 0;
  }
}

StepInfo step_of_call(const Variant& variant, size_t part) {
  if (variant.signature.host_program.parts[part].device_function) {
    return {"plugin", "custom", 0, {variant.origin_of(part)}};
  }
  return {"host", "sequential", 0, {variant.origin_of(part)}};
}

/// With `times`, of the run that has just ended.
Report report_on(Runner& runner, const PartTimes* times = nullptr) {
  const Variant& variant = runner.variant();
  const std::span<const int64_t> symbols = runner.symbols();
  Report report = {.input_shapes = runner.input_shapes(), .output_shapes = runner.output_shapes()};
  for (size_t part = 0; part < variant.parts.size(); ++part) {
    const size_t first_step = report.steps.size();
    const Program* program = variant.parts[part].program.get();
    const std::vector<StepInfo> infos =
        program != nullptr ? program->steps(symbols) : std::vector{step_of_call(variant, part)};
    for (size_t i = 0; i < infos.size(); ++i) {
      Step& step = report.steps.emplace_back(describe_step(infos[i]));
      report.kernels += step.kernels;
      // A branch that was not taken has no times.
      if (times != nullptr) step.milliseconds = (*times)[part].empty() ? 0 : (*times)[part].at(i);
    }
    if (times != nullptr && !(*times)[part].empty()) {
      add_step_details(variant, part, symbols, first_step, report);
    }
    if (program == nullptr) continue;
    report.weight_bytes += program->weight_bytes();
    report.arena_bytes = std::max(report.arena_bytes, variant.parts.size() == 1
                                                          ? program->arena_bytes(symbols)
                                                          : guess_arena_bytes(*program, symbols));
  }
  return report;
}

Report profile_on(Runner& runner, const CallerBuffers& buffers, Stream stream) {
  PartTimes times;
  runner.submit(buffers, stream, &times);
  runner.synchronize(stream);
  return report_on(runner, &times);
}

Timings time_repeats(Runner& runner, const BenchmarkOptions& options) {
  const auto time_each = [&](double seconds, int least_runs) {
    using Clock = std::chrono::steady_clock;
    const auto end = Clock::now() + std::chrono::duration<double>(seconds);
    std::vector<double> times;
    while (std::ssize(times) < least_runs || Clock::now() < end) {
      times.push_back(runner.time_repeats(1));
    }
    return times;
  };
  time_each(options.warm_up_seconds, 1);
  Timings timings = {.latencies = time_each(options.seconds, std::max(options.least_runs, 1))};
  const size_t burst = timings.latencies.size() / 4 + 1;
  timings.back_to_back = runner.time_repeats(burst) / static_cast<double>(burst);
  return timings;
}

}  // namespace

std::vector<Array> run_with_fixed_draws(const Engine& engine, const Feeds& feeds) {
  return submit_with_fixed_draws(Internals::runner(engine.borrow_context()), feeds);
}

void Context::set_input_shape(size_t input, const Dims& shape) {
  check_position(input, runner_->input_shapes().size(), "input");
  runner_->set_input_shape(input, shape);
}

const Dims& Context::input_shape(size_t input) const {
  check_position(input, runner_->input_shapes().size(), "input");
  return runner_->input_shapes()[input];
}

void Context::set_input_values(size_t input, const Dims& values) {
  check_position(input, runner_->input_shapes().size(), "input");
  runner_->set_input_values(input, values);
}

const Dims& Context::output_shape(size_t output) {
  check_position(output, runner_->model().ports().outputs.size(), "output");
  return runner_->output_shapes()[output];
}

Dims Context::largest_output_shape(size_t output) {
  check_position(output, runner_->model().ports().outputs.size(), "output");
  return runner_->largest_output_shape(output);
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

void Context::on_bad_index(BadIndexHandler handler) { runner_->on_bad_index(std::move(handler)); }

void Context::enqueue(Span<const void* const> inputs, Span<void* const> outputs, Stream stream) {
  runner_->submit({inputs, outputs}, stream);
}

void Context::enqueue(Span<const void* const> inputs, const OutputAllocator& allocate,
                      Stream stream) {
  runner_->submit({.inputs = inputs, .allocate = &allocate}, stream);
}

void Context::synchronize(Stream stream) { runner_->synchronize(stream); }

void Context::run(Span<const void* const> inputs, Span<void* const> outputs) {
  runner_->submit_from_host({inputs, outputs});
}

void Context::run(Span<const void* const> inputs, const OutputAllocator& allocate) {
  runner_->submit_from_host({.inputs = inputs, .allocate = &allocate});
}

std::vector<Array> Context::run(const Feeds& feeds) { return submit_feeds(*runner_, feeds); }

Report Context::inspect() { return report_on(*runner_); }

Report Context::profile(Span<const void* const> inputs, Span<void* const> outputs, Stream stream) {
  return profile_on(*runner_, {inputs, outputs}, stream);
}

Report Context::profile(Span<const void* const> inputs, const OutputAllocator& allocate,
                        Stream stream) {
  return profile_on(*runner_, {.inputs = inputs, .allocate = &allocate}, stream);
}

Report Context::profile(const Feeds& feeds) {
  submit_feeds(*runner_, feeds);  // Warms the caches.
  PartTimes times;
  submit_feeds(*runner_, feeds, &times);
  return report_on(*runner_, &times);
}

Timings Context::benchmark(const Feeds& feeds, const BenchmarkOptions& options) {
  const std::vector<Array> outputs = submit_with_fixed_draws(*runner_, feeds);  // Written again.
  return time_repeats(*runner_, options);
}

size_t Context::memory_bytes() const { return runner_->memory_bytes(); }

}  // namespace quench
