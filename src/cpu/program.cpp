#include "cpu/program.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <set>
#include <utility>

#include "cpu/ops/tasks.h"
#include "cpu/tiles/loops.h"
#include "cpu/tiles/separable.h"
#include "runtime/loop_executor.h"
#include "runtime/nvtx.h"
#include "schedule/arena.h"

namespace quench::cpu {
namespace {

/// Rounds a size that varies up by at most a quarter, so that one plan serves many shapes.
size_t with_headroom(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 1);
  return (bytes + step - 1) / step * step;
}

void add_task(StepList& steps, std::monostate /*none*/, const Body& body) {
  Nest nest = split_loops(nest_of(body));
  for (const Nest& table : tabulate_lines(nest, static_cast<int>(steps.buffers().size()))) {
    steps.add_temporary(product(table.shape));
    steps.add(make_loops(table, steps.buffers()));
  }
  steps.add(make_split_loops(std::move(nest), steps.buffers()));
}

/// A processor has no such products: they are plain float32.
template <typename AnyTask>
void forgo_tf32(AnyTask& task) {
  if constexpr (requires { task.math; }) {
    if (task.math == Math::tf32) task.math = Math::f32;
  }
}

class CpuProgram : public Program {
 public:
  CpuProgram(Schedule schedule, const CompileOptions& options, WeightStore& store) : store_(store) {
    StepList list(std::move(schedule.buffers), store);
    for (Region& region : schedule.regions) {
      if (options.progress) {
        options.progress("compiling", static_cast<int>(regions_.size()),
                         static_cast<int>(schedule.regions.size()));
      }
      std::visit([](auto& task) { forgo_tf32(task); }, region.task);
      step_infos_.push_back({.cost = {region, list.buffers()}, .after = region.after});
      const size_t before = list.size();
      std::visit([&](const auto& task) { add_task(list, task, region.body); }, region.task);
      regions_.push_back({.kind = std::move(region.kind),
                          .kernels = static_cast<int>(list.size() - before),
                          .origins = std::move(region.origins)});
    }
    parts_ = std::move(list).finish();
    size_t steps = 0;
    for (StepInfo& region : regions_) {
      steps += region.kernels;
      region.tactic = parts_.steps[steps - 1]->tactic();
    }
    find_lifetimes();
    for (const Weight& weight : std::set(parts_.weights.begin(), parts_.weights.end())) {
      if (weight) weight_bytes_ += weight->size();
    }
  }

  std::unique_ptr<Executor> create_executor() const override;
  std::unique_ptr<LoopExecutor> create_loop_executor() const override {
    return loop_on_host(create_executor());
  }

  std::vector<StepInfo> steps(std::span<const int64_t> /*symbols*/) const override {
    return regions_;
  }

  ProgramInfo info(std::span<const int64_t> symbols) const override {
    std::vector<int> region_of_step;
    for (int region = 0; region < std::ssize(regions_); ++region) {
      region_of_step.insert(region_of_step.end(), regions_[region].kernels, region);
    }
    std::vector<Allocation> allocations = lifetimes_;
    enlarge(allocations, symbols);
    const ArenaPlan plan = plan_arena(allocations);
    ProgramInfo info = {.steps = step_infos_};
    for (size_t i = 0; i < allocations.size(); ++i) {
      const auto& [bytes, steps] = allocations[i];
      if (bytes == 0 || steps.empty()) continue;
      info.arena.push_back({parts_.buffers[i].origin, plan.offsets[i], bytes,
                            region_of_step[steps.front()], region_of_step[steps.back()]});
    }
    return info;
  }

  size_t weight_bytes() const override { return weight_bytes_; }

  size_t arena_bytes(std::span<const int64_t> symbols) const override {
    std::vector<Allocation> allocations = lifetimes_;
    enlarge(allocations, symbols);
    return plan_arena(allocations).bytes;
  }

  std::vector<Value> recipes() const override {
    std::vector<Value> all;
    for (const Buffer& buffer : parts_.buffers) {
      if (buffer.recipe != nullptr) all.push_back(buffer.recipe);
    }
    return all;
  }

  /// Other programs may share a weight, so it is replaced rather than written to.
  std::function<void(Stream)> prepare_refit(const NewConstants& constants) override {
    const auto new_elements = [&](int id) -> std::optional<Tensor> {
      const Buffer& buffer = parts_.buffers[id];
      const auto found = constants.find(buffer.recipe);
      if (found == constants.end()) return std::nullopt;
      const int64_t size = buffer.size.constant();
      return Tensor{buffer.dtype, {size}, {nullptr, found->second, byte_size(buffer.dtype, size)}};
    };
    for (const Condition& condition : parts_.conditions) {
      const std::optional<Tensor> tensor = new_elements(condition.buffer);
      if (tensor && !condition.holds(*tensor)) return {};
    }
    std::vector<Weight> weights = parts_.weights;
    for (const auto& [target, packing] : parts_.packings) {
      if (const std::optional<Tensor> tensor = new_elements(packing.source.buffer)) {
        weights[target] = packing.pack(*tensor, digest_of(tensor->bytes.text()), store_);
      }
    }
    return [this, weights = std::move(weights)](Stream) mutable {
      std::ranges::swap_ranges(parts_.weights, weights);
    };
  }

 private:
  friend class CpuExecutor;

  void find_lifetimes() {
    lifetimes_.resize(parts_.buffers.size());
    for (size_t step = 0; step < parts_.steps.size(); ++step) {
      for (const int buffer : parts_.steps[step]->buffers()) {
        std::vector<int>& steps = lifetimes_[buffer].steps;
        if (steps.empty() || steps.back() != step) steps.push_back(static_cast<int>(step));
      }
    }
  }

  /// Makes room for each temporary buffer at these sizes. Returns whether any needed more.
  bool enlarge(std::vector<Allocation>& allocations, std::span<const int64_t> symbols) const {
    bool grew = false;
    for (size_t i = 0; i < allocations.size(); ++i) {
      const Buffer& buffer = parts_.buffers[i];
      if (buffer.kind != Buffer::Kind::temporary) continue;
      const size_t bytes = byte_size(buffer.dtype, buffer.size.evaluate(symbols));
      if (bytes <= allocations[i].bytes) continue;
      allocations[i].bytes = buffer.size.is_constant() ? bytes : with_headroom(bytes);
      grew = true;
    }
    return grew;
  }

  WeightStore& store_;
  size_t weight_bytes_ = 0;
  StepList::Result parts_;
  std::vector<StepInfo> regions_;
  std::vector<ProgramInfo::Step> step_infos_;
  std::vector<Allocation> lifetimes_;  ///< Of each buffer, without a size.
};

class CpuExecutor : public Executor {
 public:
  explicit CpuExecutor(const CpuProgram& program)
      : program_(program),
        allocations_(program.lifetimes_),
        memory_(allocations_.size()),
        scratch_(thread_count()) {}

  void run(const Call& call) override {
    const Frame frame = prepare(call);
    auto step = program_.parts_.steps.begin();
    for (const StepInfo& region : program_.regions_) run_region(region, step, frame);
  }

  std::vector<double> time_steps(const Call& call) override {
    const Frame frame = prepare(call);
    auto step = program_.parts_.steps.begin();
    std::vector<double> times;
    for (const StepInfo& region : program_.regions_) {
      times.push_back(milliseconds([&] { run_region(region, step, frame); }));
    }
    return times;
  }

  size_t memory_bytes() const override {
    size_t bytes = arena_.size() + shared_.size();
    for (const Scratch& scratch : scratch_) bytes += scratch.size();
    return bytes;
  }

 private:
  static void run_region(const StepInfo& region, std::vector<StepPtr>::const_iterator& step,
                         const Frame& frame) {
    const NvtxRange range(region.kind, region.origins);
    for (int i = 0; i < region.kernels; ++i) (*step++)->run(frame);
  }

  Frame prepare(const Call& call) {
    if (program_.enlarge(allocations_, call.symbols)) plan_ = plan_arena(allocations_);
    std::byte* const arena = arena_for(call);
    for (size_t i = 0; i < memory_.size(); ++i) memory_[i] = address_of(i, call, arena);
    return {call.symbols, memory_, scratch_, &shared_};
  }

  std::byte* arena_for(const Call& call) {
    if (plan_.bytes > std::max(arena_.size(), call.lent_arena.size())) {
      if (!call.lent_arena.empty()) plan_only_for(call.symbols);
      if (plan_.bytes > call.lent_arena.size()) grow_arena();
    }
    return plan_.bytes <= call.lent_arena.size() ? call.lent_arena.data() : arena_.mutable_data();
  }

  /// Gives up the room that was kept for earlier shapes.
  void plan_only_for(std::span<const int64_t> symbols) {
    allocations_ = program_.lifetimes_;
    program_.enlarge(allocations_, symbols);
    plan_ = plan_arena(allocations_);
  }

  void grow_arena() {
    // If memory runs out, the next run starts again from nothing.
    std::vector<Allocation> wanted = std::exchange(allocations_, program_.lifetimes_);
    arena_ = {};
    arena_ = Bytes::allocate(plan_.bytes);
    allocations_ = std::move(wanted);
  }

  std::byte* address_of(size_t buffer, const Call& call, std::byte* arena) const {
    const Buffer& described = program_.parts_.buffers[buffer];
    switch (described.kind) {
      case Buffer::Kind::input:
        return static_cast<std::byte*>(const_cast<void*>(call.inputs[described.position]));
      case Buffer::Kind::output:
        return static_cast<std::byte*>(call.outputs[described.position]);
      case Buffer::Kind::constant: {
        const Weight& weight = program_.parts_.weights[buffer];
        return weight ? weight->mutable_data() : nullptr;
      }
      case Buffer::Kind::temporary:
        break;
    }
    return plan_.bytes == 0 ? nullptr : arena + plan_.offsets[buffer];
  }

  const CpuProgram& program_;
  std::vector<Allocation> allocations_;  ///< What the arena is planned for.
  ArenaPlan plan_;
  Bytes arena_;
  std::vector<std::byte*> memory_;
  std::vector<Scratch> scratch_;
  Scratch shared_;
};

std::unique_ptr<Executor> CpuProgram::create_executor() const {
  return std::make_unique<CpuExecutor>(*this);
}

}  // namespace

std::unique_ptr<Program> compile_program(Schedule schedule, const CompileOptions& options,
                                         WeightStore& store) {
  return std::make_unique<CpuProgram>(std::move(schedule), options, store);
}

double milliseconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace quench::cpu
