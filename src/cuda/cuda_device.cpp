#include "cuda/cuda_device.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/codegen/gemm/statistics.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/program.h"
#include "schedule/aliasing.h"
#include "schedule/parameters.h"

namespace quench::cuda {
namespace {

CUstream as_cuda(Stream stream) { return static_cast<CUstream>(stream); }

class GpuEvent final : public TimedEvent {
 public:
  GpuEvent(const Context& context, unsigned flags)
      : context_(context), event_(make_event(context, flags)) {}

  void record(Stream stream) override {
    const ContextScope scope(context_);
    check(driver().cuEventRecord(event_.get(), as_cuda(stream)), "record an event");
  }

  void hold_back(Stream stream) override {
    const ContextScope scope(context_);
    check(driver().cuStreamWaitEvent(as_cuda(stream), event_.get(), 0), "wait for an event");
  }

  double milliseconds_since(const TimedEvent& earlier) const override {
    const ContextScope scope(context_);
    auto* const start = static_cast<const GpuEvent&>(earlier).event_.get();
    check(driver().cuEventSynchronize(event_.get()), "finish the work on a stream");
    float milliseconds = 0;
    check(driver().elapsed_time(&milliseconds, start, event_.get()), "read an event's time");
    return milliseconds;
  }

 private:
  Context context_;
  Owned<CUevent> event_;
};

/// If no NVRTC will do, that is for the first kernel to report.
bool compiles_ptx_8_4(const Gpu& gpu) try {
  return toolchain_for(gpu).version >= 12040;
} catch (const Error&) {
  return true;
}

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(std::shared_ptr<Resources> resources)
      : resources_(std::move(resources)),
        libraries_(std::make_shared<Libraries>(resources_)),
        context_(resources_->context) {}

  const Context& context() const { return context_; }
  std::string name() const override { return fmt::format("cuda:{}", context_.ordinal); }
  std::string description() const override { return context_.name; }
  int cuda_ordinal() const override { return context_.ordinal; }
  Target target() const override {
    Target target = Target::gpu(context_.gpu.multiprocessors);
    target.multiplies_fp8 = context_.gpu.multiplies_fp8();
    return target;
  }

  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    const ContextScope scope(context_);
    absorb_statistics(schedule, context_.gpu);
    alias_concat_parts(schedule);
    parameterise_factors(schedule);
    if (options.dump) options.dump("schedule.txt", to_string(schedule));
    return compile_program(schedule, options, resources_, libraries_);
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    const ContextScope scope(context_);
    return allocate_memory(context_, bytes, "a tensor");
  }

  std::shared_ptr<void> allocate_pinned(size_t bytes) override {
    const ContextScope scope(context_);
    void* memory = nullptr;
    check(driver().cuMemAllocHost(&memory, bytes > 0 ? bytes : 1), "allocate pinned memory");
    return own(context_, memory, driver().cuMemFreeHost);
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    copy_memory(address_of(to), address_of(from), bytes, as_cuda(stream));
  }

  void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t row_bytes,
                 size_t rows, Stream stream) override {
    constexpr size_t largest_pitch = INT32_MAX;
    if (std::max(to_pitch, from_pitch) > largest_pitch) {
      return Device::copy_rows(to, to_pitch, from, from_pitch, row_bytes, rows, stream);
    }
    const ContextScope scope(context_);
    const CUDA_MEMCPY2D block = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                 .srcDevice = address_of(from),
                                 .srcPitch = from_pitch,
                                 .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                 .dstDevice = address_of(to),
                                 .dstPitch = to_pitch,
                                 .WidthInBytes = row_bytes,
                                 .Height = rows};
    check(driver().cuMemcpy2DAsync(&block, as_cuda(stream)), "copy rows of memory");
  }

  void clear(void* memory, size_t bytes, Stream stream) override {
    const ContextScope scope(context_);
    set_memory(address_of(memory), 0, bytes, as_cuda(stream));
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(context_);
    wait_for(as_cuda(stream));
  }

  std::shared_ptr<void> create_stream() override {
    const ContextScope scope(context_);
    return make_stream(context_);
  }

  std::unique_ptr<Event> create_event() override {
    const ContextScope scope(context_);
    return std::make_unique<GpuEvent>(context_, CU_EVENT_DISABLE_TIMING);
  }

  std::unique_ptr<TimedEvent> create_timed_event() override {
    const ContextScope scope(context_);
    return std::make_unique<GpuEvent>(context_, CU_EVENT_DEFAULT);
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(context_);
    return captures(as_cuda(stream));
  }

  double time(Stream stream, const std::function<void()>& enqueue) override {
    const ContextScope scope(context_);
    GpuEvent start(context_, CU_EVENT_DEFAULT);
    GpuEvent end(context_, CU_EVENT_DEFAULT);
    start.record(stream);
    enqueue();
    end.record(stream);
    return end.milliseconds_since(start);
  }

 private:
  std::shared_ptr<Resources> resources_;
  std::shared_ptr<Libraries> libraries_;
  const Context& context_;
};

}  // namespace

std::optional<std::string> unavailable_reason() { return gpu_problem(); }

bool is_out_of_order() { return gpu_problem() && !lacks_gpu_by_design(); }

int architecture_of_gpu(std::optional<int> ordinal) {
  return Switches::from_environment().applied_to(describe_gpu(ordinal).gpu).architecture;
}

std::shared_ptr<Device> open_device(std::optional<int> ordinal, const Log& log,
                                    const Switches& switches, Allocator allocator) {
  Context context = bind_context(ordinal);
  context.allocator = std::move(allocator);
  context.gpu = switches.applied_to(context.gpu);
  context.gpu.has_ptx_8_4 = compiles_ptx_8_4(context.gpu);
  if (context.gpu.is_emulated) context.name += fmt::format(" as sm_{}", *switches.architecture);
  log(Severity::verbose, "cuda:{} is {}, sm_{}, with {} multiprocessors{}", context.ordinal,
      context.name, context.gpu.architecture, context.gpu.multiprocessors,
      switches.portable ? "; portable kernels only" : "");
  return std::make_shared<GpuDevice>(std::make_shared<Resources>(std::move(context), switches));
}

void record_event(const Device& device, void* event, Stream stream) {
  const ContextScope scope(static_cast<const GpuDevice&>(device).context());
  check(driver().cuEventRecord(static_cast<CUevent>(event), as_cuda(stream)),
        "record the caller's event");
}

}  // namespace quench::cuda
