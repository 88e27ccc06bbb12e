#include "engine/report/trace.h"

#include <array>
#include <chrono>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "engine/build/internals.h"
#include "engine/run/runner.h"

namespace quench {
namespace {

using Clock = std::chrono::steady_clock;

/// Of each context. With two, the next run is ready when one ends.
constexpr size_t runs_in_flight = 2;

double milliseconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double, std::milli>(end - start).count();
}

/// For a device whose work is done when the call returns.
class HostEvent final : public TimedEvent {
 public:
  void record(Stream /*stream*/) override { time_ = Clock::now(); }
  void hold_back(Stream /*stream*/) override {}
  double milliseconds_since(const TimedEvent& earlier) const override {
    return milliseconds_between(static_cast<const HostEvent&>(earlier).time_, time_);
  }

 private:
  Clock::time_point time_;
};

std::unique_ptr<TimedEvent> make_event(Device& device) {
  std::unique_ptr<TimedEvent> event = device.create_timed_event();
  return event ? std::move(event) : std::make_unique<HostEvent>();
}

/// The events around one part of a run.
struct Stage {
  explicit Stage(Device& device) : start(make_event(device)), end(make_event(device)) {}

  /// Waits for it.
  TracedRun::Span since(const TimedEvent& origin) const {
    const double length = end->milliseconds_since(*start);
    return {start->milliseconds_since(origin), length};
  }

  std::unique_ptr<TimedEvent> start;
  std::unique_ptr<TimedEvent> end;
};

struct Flight {
  explicit Flight(Device& device) : upload(device), compute(device), download(device) {}

  Stage upload;
  Stage compute;
  Stage download;
  Clock::time_point enqueue_start;
  Clock::time_point enqueue_end;
};

/// A tensor on both sides.
struct Mirror {
  Mirror(Device& owner, const Array& array)
      : shape(array.shape),
        bytes(size_in_bytes(array.dtype, array.shape)),
        host(owner.allocate_pinned(bytes)),
        device(owner.allocate(bytes)) {
    if (bytes > 0) std::memcpy(host.get(), array.data, bytes);
  }

  Dims shape;
  size_t bytes;
  std::shared_ptr<void> host;
  std::shared_ptr<void> device;
};

/// A context with its buffers, and a stream for each stage.
class Caller {
 public:
  Caller(const Engine& engine, Device& device, const Feeds& feeds, const TraceOptions& options)
      : device_(device),
        transfers_(options.transfers),
        streams_{device.create_stream(), device.create_stream(), device.create_stream()},
        context_(engine.create_context()) {
    context_.prefer_profile(options.profile);
    // No output is given, so all that matters of them is that their sizes stay the same.
    context_.on_bad_index([](std::string_view /*message*/) {});
    Internals::runner(context_).fix_draws(true);
    for (const Array& output : context_.run(feeds)) outputs_.emplace_back(device, output);
    for (const TensorInfo& input : engine.inputs()) {
      input_pointers_.push_back(inputs_.emplace_back(device, feeds.at(input.name)).device.get());
    }
    upload(streams_[0].get());
    device.synchronize(streams_[0].get());
  }

  void launch(Flight& flight) {
    const auto [in, compute, out] =
        std::array{streams_[0].get(), streams_[1].get(), streams_[2].get()};
    if (transfers_) {
      flight.upload.start->record(in);
      upload(in);
      flight.upload.end->record(in);
      flight.upload.end->hold_back(compute);
    }
    flight.compute.start->record(compute);
    flight.enqueue_start = Clock::now();
    context_.enqueue(input_pointers_, std::bind_front(&Caller::memory_for, this), compute);
    flight.enqueue_end = Clock::now();
    flight.compute.end->record(compute);
    if (transfers_) {
      flight.compute.end->hold_back(out);
      flight.download.start->record(out);
      download(out);
      flight.download.end->record(out);
    }
  }

 private:
  void* memory_for(size_t output, const Dims& shape) const {
    const Mirror& mirror = outputs_[output];
    if (shape != mirror.shape) {
      fail("the model cannot be timed on these inputs: its sizes differ from run to run");
    }
    return mirror.device.get();
  }

  void upload(Stream stream) {
    for (const auto& [shape, bytes, host, device] : inputs_) {
      device_.copy(device.get(), host.get(), bytes, stream);
    }
  }

  void download(Stream stream) {
    for (const auto& [shape, bytes, host, device] : outputs_) {
      device_.copy(host.get(), device.get(), bytes, stream);
    }
  }

  Device& device_;
  bool transfers_;
  std::array<std::shared_ptr<void>, 3> streams_;
  std::vector<Mirror> inputs_;
  std::vector<Mirror> outputs_;
  std::vector<const void*> input_pointers_;
  Context context_;
};

std::vector<TracedRun> run_for(double seconds, int least_runs, std::deque<Caller>& callers,
                               Device& device, bool transfers) {
  std::vector<Flight> flights;
  while (flights.size() < callers.size() * runs_in_flight) flights.emplace_back(device);
  const std::shared_ptr<void> stream = device.create_stream();
  const std::unique_ptr<TimedEvent> origin = make_event(device);
  origin->record(stream.get());
  device.synchronize(stream.get());
  const Clock::time_point start = Clock::now();

  std::vector<TracedRun> runs;
  const auto land_oldest = [&] {
    const Flight& flight = flights[runs.size() % flights.size()];
    TracedRun& run = runs.emplace_back();
    run.enqueue = {milliseconds_between(start, flight.enqueue_start),
                   milliseconds_between(flight.enqueue_start, flight.enqueue_end)};
    run.compute = flight.compute.since(*origin);
    run.upload = transfers ? flight.upload.since(*origin) : TracedRun::Span{run.compute.start};
    run.download = transfers ? flight.download.since(*origin)
                             : TracedRun::Span{run.compute.start + run.compute.length};
  };

  size_t launched = 0;
  while (std::cmp_less(launched, least_runs) ||
         milliseconds_between(start, Clock::now()) < 1000 * seconds) {
    if (launched >= flights.size()) land_oldest();
    callers[launched % callers.size()].launch(flights[launched % flights.size()]);
    ++launched;
  }
  while (runs.size() < launched) land_oldest();
  return runs;
}

}  // namespace

std::vector<TracedRun> trace_runs(const Engine& engine, Device& device, const Feeds& feeds,
                                  const TraceOptions& options) {
  if (options.contexts < 1) fail("a trace needs at least one context, not {}", options.contexts);
  std::deque<Caller> callers;
  while (std::ssize(callers) < options.contexts)
    callers.emplace_back(engine, device, feeds, options);
  run_for(options.warm_up_seconds, options.contexts, callers, device, options.transfers);
  return run_for(options.seconds, std::max(options.least_runs, 1), callers, device,
                 options.transfers);
}

}  // namespace quench
