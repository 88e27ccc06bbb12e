#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "base/target.h"
#include "runtime/cache.h"
#include "runtime/program_info.h"
#include "schedule/schedule.h"

/// The interface of a back end.
namespace quench {

/// One run. The symbols meet the schedule's requirements and lie in their ranges. The pointers
/// are the device's, 16-byte aligned, and no output overlaps anything else, but for one that is
/// updated in place and its input, of which no kernel reads what another writes.
struct Call {
  std::span<const int64_t> symbols;
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  Stream stream = nullptr;
  /// Takes the place of the executor's own arena, if it is large enough. 256-byte aligned.
  std::span<std::byte> lent_arena;
};

/// How one region runs at some sizes.
struct StepInfo {
  std::string kind;
  std::string tactic;
  int kernels = 1;
  std::vector<OriginPtr> origins;
};

/// The state of one caller: its arena and, on a GPU, its graphs. Used by one thread at a time.
class Executor {
 public:
  virtual ~Executor() = default;
  /// On a GPU this only enqueues.
  virtual void run(const Call& call) = 0;
  /// Runs the steps one by one, waits, and gives each one's time in milliseconds.
  virtual std::vector<double> time_steps(const Call& call) = 0;
  virtual size_t memory_bytes() const = 0;
};

class LoopExecutor;

/// By recipe: device memory with a constant's new elements.
using NewConstants = std::map<Value, const void*>;

/// A compiled schedule. It owns its weights, changes only by a refit, and may be shared by threads.
/// It must outlive its executors.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Executor> create_executor() const = 0;
  /// Null unless it was compiled as a loop's body, and the device can loop by itself.
  virtual std::unique_ptr<LoopExecutor> create_loop_executor() const;
  virtual std::vector<StepInfo> steps(std::span<const int64_t> symbols) const = 0;
  virtual ProgramInfo info(std::span<const int64_t> /*symbols*/) const { return {}; }
  virtual size_t weight_bytes() const = 0;
  virtual size_t arena_bytes(std::span<const int64_t> symbols) const = 0;

  /// Of the constants that it holds.
  virtual std::vector<Value> recipes() const { return {}; }
  /// Does all of a refit that may fail, and gives the rest, which must be called between runs and
  /// may only enqueue. Gives nothing if the program does not suit these elements.
  virtual std::function<void(Stream)> prepare_refit(const NewConstants& /*constants*/) {
    return {};
  }
};

struct CompileOptions {
  Cache* cache = nullptr;
  Log log;
  /// Values of the symbols to tune at. The first is the most important. Empty: the hints.
  std::vector<std::vector<int64_t>> tuning_points;
  /// 0 takes the likeliest tactic untimed; 3 is the default; 5 tries the most.
  int effort = 3;
  /// If false, nothing is timed: a choice that the cache lacks is the likeliest one.
  bool tunes = true;
  bool is_loop_body = false;  ///< See Program::create_loop_executor.
  size_t workspace_limit = size_t{1} << 30U;
  /// Called often, on the calling thread. It cancels the build by throwing.
  std::function<void(std::string_view phase, int done, int total)> progress;
  /// Receives each kernel's source, under a file name.
  std::function<void(std::string_view name, std::string_view text)> dump;
};

/// A point in a stream's work. It stays valid when that stream is destroyed.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  /// Later work on `stream` waits for the last recorded point. The host does not.
  virtual void hold_back(Stream stream) = 0;
};

class TimedEvent : public Event {
 public:
  /// Waits for this point. The other is of the same device.
  virtual double milliseconds_since(const TimedEvent& earlier) const = 0;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual std::string name() const = 0;         ///< "cpu" or "cuda:0"
  virtual std::string description() const = 0;  ///< "NVIDIA H100 80GB HBM3"
  virtual int cuda_ordinal() const = 0;         ///< -1 on the CPU.
  virtual Target target() const = 0;

  /// Programs of one device share equal weights while any of them lives.
  virtual std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) = 0;

  /// 256-byte aligned. Freeing waits for work that may still use it.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  /// Host memory that the device copies to and from at full speed.
  virtual std::shared_ptr<void> allocate_pinned(size_t bytes) { return allocate(bytes); }
  /// Between any two of host and device memory, in stream order.
  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) = 0;
  /// The same for rows of device memory, each `pitch` bytes after the one before.
  virtual void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t row_bytes, size_t rows, Stream stream);
  /// Sets device memory to zero, in stream order.
  virtual void clear(void* memory, size_t bytes, Stream stream);
  virtual void synchronize(Stream stream) = 0;
  /// A stream of its own, not ordered with the default stream.
  virtual std::shared_ptr<void> create_stream() = 0;
  /// Null on a device whose work is done when the call returns.
  virtual std::unique_ptr<Event> create_event() { return nullptr; }
  virtual std::unique_ptr<TimedEvent> create_timed_event() { return nullptr; }
  virtual bool is_capturing(Stream stream) = 0;
  /// The device's time, in milliseconds, for what `enqueue` puts on the stream. Waits for it.
  virtual double time(Stream stream, const std::function<void()>& enqueue) = 0;
};

}  // namespace quench
