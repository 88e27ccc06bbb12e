#include "cpu/cpu_device.h"

#include <cstring>

#include "base/parallel.h"
#include "cpu/program.h"
#include "cpu/simd/simd.h"

namespace quench::cpu {
namespace {

/// Work is done when its call returns, so streams mean nothing.
class CpuDevice : public Device {
 public:
  std::string name() const override { return "cpu"; }
  std::string description() const override {
    const int threads = thread_count();
    return fmt::format("CPU ({}, {} thread{})", simd().name, threads, threads == 1 ? "" : "s");
  }
  int cuda_ordinal() const override { return -1; }
  Target target() const override {
    Target target = Target::cpu();
    // Splits reductions with under 64 results. It is fixed, so that no sum depends on the threads.
    target.parallelism = 1 << 15;
    return target;
  }

  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    if (options.dump) options.dump("schedule.txt", to_string(schedule));
    return compile_program(std::move(schedule), options, weights_);
  }

  std::shared_ptr<void> allocate(size_t bytes) override {
    constexpr size_t alignment = 256;
    const auto block = std::make_shared<Bytes>(Bytes::allocate(bytes + alignment));
    const size_t excess = reinterpret_cast<uintptr_t>(block->data()) % alignment;
    return {block, block->mutable_data() + (alignment - excess) % alignment};
  }

  void copy(void* to, const void* from, size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memmove(to, from, bytes);
  }
  void synchronize(Stream /*stream*/) override {}
  std::shared_ptr<void> create_stream() override { return nullptr; }
  bool is_capturing(Stream /*stream*/) override { return false; }
  double time(Stream /*stream*/, const std::function<void()>& enqueue) override {
    return milliseconds(enqueue);
  }

 private:
  WeightStore weights_;
};

}  // namespace

std::shared_ptr<Device> open_device() {
  static const auto device = std::make_shared<CpuDevice>();
  return device;
}

void run_once(Schedule schedule, std::span<void* const> outputs) {
  WeightStore store(/*borrows=*/true);
  compile_program(std::move(schedule), {}, store)->create_executor()->run({.outputs = outputs});
}

}  // namespace quench::cpu
