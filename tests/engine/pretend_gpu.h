#pragma once

#include <string>
#include <vector>

#include "cpu/cpu_device.h"

namespace quench {

using Journal = std::vector<std::string>;

inline Stream stream(uintptr_t number) { return reinterpret_cast<Stream>(number); }

/// The CPU, posing as a GPU and noting what it is asked to do with streams. The addresses that it
/// allocates fault if anyone else reads them.
class PretendGpu : public Device {
 public:
  Journal journal;
  /// Each event that lives, of which a runner has one, holds a copy.
  std::shared_ptr<void> events = std::make_shared<int>();

  static Stream capturing() { return stream(8); }

  std::string name() const override { return "cuda:0"; }
  std::string description() const override { return "pretend"; }
  int cuda_ordinal() const override { return 0; }
  Target target() const override { return cpu_->target(); }
  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    return std::make_unique<NotingProgram>(*this, cpu_->compile(std::move(schedule), options));
  }
  std::shared_ptr<void> allocate(size_t bytes) override {
    std::shared_ptr<void> memory = cpu_->allocate(bytes);
    return {memory, reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory.get()) | disguise)};
  }
  std::shared_ptr<void> allocate_pinned(size_t bytes) override { return cpu_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    note("copy", stream);
    cpu_->copy(real(to), real(from), bytes, stream);
  }
  void synchronize(Stream stream) override { note("synchronize", stream); }
  std::shared_ptr<void> create_stream() override {
    return {stream(9), [](void*) {}};
  }
  std::unique_ptr<Event> create_event() override { return std::make_unique<NotingEvent>(*this); }
  bool is_capturing(Stream stream) override { return stream == capturing(); }
  double time(Stream stream, const std::function<void()>& enqueue) override {
    return cpu_->time(stream, enqueue);
  }

 private:
  static constexpr uintptr_t disguise = uintptr_t{1} << 54U;

  struct NotingEvent : Event {
    explicit NotingEvent(PretendGpu& gpu) : gpu(gpu) {}
    void record(Stream stream) override { gpu.note("record", stream); }
    void hold_back(Stream stream) override { gpu.note("hold", stream); }

    PretendGpu& gpu;
    std::shared_ptr<void> counted = gpu.events;
  };

  struct NotingExecutor : Executor {
    NotingExecutor(PretendGpu& gpu, std::unique_ptr<Executor> inner)
        : gpu(gpu), inner(std::move(inner)) {}
    void run(const Call& call) override { time_steps(call); }
    std::vector<double> time_steps(const Call& call) override {
      gpu.note("run", call.stream);
      std::vector<const void*> inputs;
      std::vector<void*> outputs;
      for (const void* input : call.inputs) inputs.push_back(real(input));
      for (const void* output : call.outputs) outputs.push_back(real(output));
      return inner->time_steps({call.symbols, inputs, outputs});
    }
    size_t memory_bytes() const override { return inner->memory_bytes(); }

    PretendGpu& gpu;
    std::unique_ptr<Executor> inner;
  };

  struct NotingProgram : Program {
    NotingProgram(PretendGpu& gpu, std::unique_ptr<Program> inner)
        : gpu(gpu), inner(std::move(inner)) {}
    std::unique_ptr<Executor> create_executor() const override {
      return std::make_unique<NotingExecutor>(gpu, inner->create_executor());
    }
    std::vector<StepInfo> steps(std::span<const int64_t> symbols) const override {
      return inner->steps(symbols);
    }
    size_t weight_bytes() const override { return inner->weight_bytes(); }
    size_t arena_bytes(std::span<const int64_t> symbols) const override {
      return inner->arena_bytes(symbols);
    }

    PretendGpu& gpu;
    std::unique_ptr<Program> inner;
  };

  static void* real(const void* pointer) {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointer) & ~disguise);
  }

  void note(const std::string& what, Stream stream) {
    journal.push_back(what + " " + std::to_string(reinterpret_cast<uintptr_t>(stream)));
  }

  std::shared_ptr<Device> cpu_ = cpu::open_device();
};

}  // namespace quench
