#include "engine/accuracy/audit.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "cpu/cpu_device.h"
#include "engine/accuracy/comparison.h"

namespace quench {
namespace {

using Kind = Buffer::Kind;
using Symbols = std::span<const int64_t>;

/// Far above what another order of summing, or TF32, can explain.
constexpr double surely_wrong = 0.02;
/// The same where tensor cores cut digits off FP8 sums.
constexpr double surely_wrong_in_fp8 = 0.08;

void make_port(Buffer& buffer, Kind kind, std::vector<PortInfo>& ports) {
  buffer.kind = kind;
  buffer.position = static_cast<int>(ports.size());
  ports.push_back({"", buffer.dtype, {buffer.size}});
}

/// The same regions, and so the same kernels, followed by a copy of each temporary to an output.
Schedule with_taps(Schedule schedule) {
  const size_t regions = schedule.regions.size();
  for (int id = 0, count = static_cast<int>(schedule.buffers.size()); id < count; ++id) {
    Buffer tap = schedule.buffers[id];
    if (tap.kind != Kind::temporary) continue;
    make_port(tap, Kind::output, schedule.outputs);
    const int tap_id = static_cast<int>(schedule.buffers.size());
    const Expr position = Expr::variable(column_variable, tap.size);
    const bool is_narrow = is_float(tap.dtype) && bit_width(tap.dtype) < 32;
    const Instruction load = {.kind = Instruction::Kind::load,
                              .dtype = is_narrow ? DType::f32 : tap.dtype,
                              .access = {id, position}};
    Region copy = {.body = {1, tap.size, {load}, {{{tap_id, position}}}},
                   .reads = {id},
                   .writes = {tap_id},
                   .kind = "pointwise"};
    for (size_t i = 0; i < regions; ++i) {
      if (std::ranges::count(schedule.regions[i].writes, id) == 0) continue;
      copy.after.push_back(static_cast<int>(i));
      copy.wide_indices |= schedule.regions[i].wide_indices;
    }
    schedule.buffers.push_back(std::move(tap));
    schedule.regions.push_back(std::move(copy));
  }
  return schedule;
}

/// What the region should have written, unrounded. Elements that it does not write stay as found.
std::vector<Tensor> redo(const Schedule& whole, Region region, const std::vector<Tensor>& contents,
                         Symbols symbols) {
  Schedule alone = {.symbols = whole.symbols, .buffers = std::vector<Buffer>(whole.buffers.size())};
  std::vector<const void*> inputs;
  for (const int id : region.reads) {
    alone.buffers[id] = whole.buffers[id];
    if (alone.buffers[id].kind == Kind::constant) continue;
    make_port(alone.buffers[id], Kind::input, alone.inputs);
    inputs.push_back(contents[id].bytes.data());
  }
  std::vector<Tensor> results;
  std::vector<void*> outputs;
  for (const int id : region.writes) {
    Buffer& buffer = alone.buffers[id] = whole.buffers[id];
    if (is_half(buffer.dtype)) buffer.dtype = DType::f32;
    make_port(buffer, Kind::output, alone.outputs);
    Tensor& result = results.emplace_back(convert(contents[id], buffer.dtype));
    result.bytes = Bytes::copy_of(result.bytes.text());
    outputs.push_back(result.bytes.mutable_data());
  }
  if (auto* attention = std::get_if<AttentionTask>(&region.task)) attention->math = Math::f32;
  region.after.clear();
  alone.regions = {std::move(region)};
  const std::shared_ptr<Device> cpu = cpu::open_device();
  cpu->compile(std::move(alone), {})->create_executor()->run({symbols, inputs, outputs});
  return results;
}

/// The type whose digits the region keeps of a float32 operand. TF32 has those of half.
DType digits_used(const Region& region) {
  const Math math = std::visit(
      [](const auto& task) {
        if constexpr (requires { task.math; }) return task.math;
        return Math::f32;
      },
      region.task);
  return math == Math::tf32 ? DType::f16 : operand_type(math, 0);
}

/// With each element a little greater or smaller: by about the last place of `digits`.
Tensor shaken(const Tensor& tensor, DType digits) {
  const double last_place = digits == DType::bf16  ? 0x1p-8
                            : digits == DType::f16 ? 0x1p-11
                                                   : 0x1p-24;
  const Tensor result = Tensor::allocate(tensor.dtype, tensor.dims);
  std::bernoulli_distribution grows;
  std::minstd_rand random;
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    result.set(
        i, to_double(tensor.get(i)) * (grows(random) ? 1 + 2 * last_place : 1 - 2 * last_place));
  }
  return result;
}

/// How far the last digits of its inputs move one of the region's results. Where a step magnifies
/// them, two right kernels differ by as much.
double sensitivity(const Schedule& schedule, const Region& region, std::vector<Tensor> contents,
                   Symbols symbols, size_t position, const Tensor& expected) {
  for (const int id : region.reads) {
    const DType dtype = contents[id].dtype;
    // Every kernel reads all the digits of FP8.
    if (schedule.buffers[id].kind == Kind::constant || !is_float(dtype) || bit_width(dtype) == 8)
      continue;
    contents[id] = shaken(contents[id], is_half(dtype) ? dtype : digits_used(region));
  }
  const double moved =
      relative_error(redo(schedule, region, contents, symbols)[position], expected);
  return std::isfinite(moved) ? moved : 0;
}

/// Half-precision attention rounds its operands itself.
double largest_rounded_operand(const Region& region, const std::vector<Tensor>& contents) {
  const auto* attention = std::get_if<AttentionTask>(&region.task);
  if (attention == nullptr || attention->math != Math::f16) return 0;
  double largest = 0;
  for (const Function* operand : {&attention->q, &attention->k, &attention->v}) {
    const std::optional<Access> load = as_load(*operand);
    if (load) largest = std::max(largest, largest_magnitude(contents[load->buffer]));
  }
  return largest;
}

/// What a scatter has updated no longer shows what any one step wrote.
std::set<int> scattered_buffers(const Schedule& schedule) {
  std::set<int> buffers;
  for (const Region& region : schedule.regions) {
    if (region.kind == "scatter") buffers.insert(region.writes.begin(), region.writes.end());
  }
  return buffers;
}

std::optional<BadStep> first_bad_step(const Schedule& schedule, const std::vector<StepInfo>& steps,
                                      const std::vector<Tensor>& contents, Symbols symbols) {
  const std::set<int> scattered = scattered_buffers(schedule);
  for (const Region& region : schedule.regions) {
    const std::vector<Tensor> expected = redo(schedule, region, contents, symbols);
    const double limit =
        digits_used(region) == DType::f8e4m3fn ? surely_wrong_in_fp8 : surely_wrong;
    for (size_t i = 0; i < expected.size(); ++i) {
      const int id = region.writes[i];
      const Tensor& actual = contents[id];
      const double stored = actual.dtype == DType::f16 ? largest_magnitude(expected[i]) : 0;
      const bool overflows = stored > largest_half;
      const double error =
          relative_error(actual, overflows ? expected[i] : convert(expected[i], actual.dtype));
      if (scattered.contains(id) || error <= limit) continue;
      if (!overflows &&
          error <= 2 * sensitivity(schedule, region, contents, symbols, i, expected[i]))
        continue;
      const auto step = std::ranges::find(steps, region.origins, &StepInfo::origins);
      return BadStep{std::max(stored, largest_rounded_operand(region, contents)), error,
                     step != steps.end() ? *step : StepInfo{region.kind, "", 1, region.origins},
                     schedule.buffers[id].origin};
    }
  }
  return std::nullopt;
}

/// Poses as the schedule's program, and notes the first bad step of any run.
class AuditedProgram : public Program {
 public:
  AuditedProgram(Device& device, Schedule schedule, const CompileOptions& options,
                 std::optional<BadStep>& finding)
      : device_(device),
        schedule_(std::move(schedule)),
        tapped_(device.compile(with_taps(schedule_), options)),
        finding_(finding) {}

  std::unique_ptr<Executor> create_executor() const override {
    return std::make_unique<Auditor>(*this);
  }
  std::vector<StepInfo> steps(Symbols symbols) const override { return tapped_->steps(symbols); }
  size_t weight_bytes() const override { return tapped_->weight_bytes(); }
  size_t arena_bytes(Symbols symbols) const override { return tapped_->arena_bytes(symbols); }

 private:
  struct Auditor : Executor {
    explicit Auditor(const AuditedProgram& program)
        : program(program), inner(program.tapped_->create_executor()) {}
    void run(const Call& call) override { program.audit(*inner, call); }
    std::vector<double> time_steps(const Call& call) override { return inner->time_steps(call); }
    size_t memory_bytes() const override { return inner->memory_bytes(); }

    const AuditedProgram& program;
    std::unique_ptr<Executor> inner;
  };

  void audit(Executor& executor, const Call& call) const {
    std::vector<void*> outputs(call.outputs.begin(), call.outputs.end());
    std::vector<std::shared_ptr<void>> taps;
    std::vector<Tensor> contents;
    std::vector<const void*> sources;
    for (const Buffer& buffer : schedule_.buffers) {
      const bool is_constant = buffer.kind == Kind::constant;
      contents.push_back(
          is_constant ? buffer.constant
                      : Tensor::allocate(buffer.dtype, {buffer.size.evaluate(call.symbols)}));
      const void*& source = sources.emplace_back();
      if (buffer.kind == Kind::input) source = call.inputs[buffer.position];
      if (buffer.kind == Kind::output) source = call.outputs[buffer.position];
      if (buffer.kind != Kind::temporary) continue;
      taps.push_back(device_.allocate(std::max<size_t>(contents.back().bytes.size(), 1)));
      source = outputs.emplace_back(taps.back().get());
    }
    executor.run({call.symbols, call.inputs, outputs, call.stream});
    for (size_t id = 0; id < contents.size() && !finding_; ++id) {
      const Bytes& bytes = contents[id].bytes;
      if (sources[id] == nullptr || bytes.empty()) continue;
      device_.copy(bytes.mutable_data(), sources[id], bytes.size(), call.stream);
    }
    device_.synchronize(call.stream);
    if (!finding_)
      finding_ = first_bad_step(schedule_, steps(call.symbols), contents, call.symbols);
  }

  Device& device_;
  Schedule schedule_;
  std::unique_ptr<Program> tapped_;
  std::optional<BadStep>& finding_;
};

}  // namespace

std::optional<BadStep> audit_steps(const Engine& engine, const Feeds& feeds,
                                   const LoadOptions& options) {
  const CompiledModel& compiled = Internals::compiled(engine);
  std::optional<BadStep> finding;
  const PipelineHooks audited = {.compile = [&](Schedule schedule, const CompileOptions& settings) {
    return std::make_unique<AuditedProgram>(compiled.device(), std::move(schedule), settings,
                                            finding);
  }};
  run_with_fixed_draws(
      Internals::make_engine(compiled.plan(), compiled.shared_device(), options, audited), feeds);
  return finding;
}

}  // namespace quench
