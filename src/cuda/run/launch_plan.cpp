#include "cuda/run/launch_plan.h"

#include <algorithm>

#include "runtime/nvtx.h"
#include "schedule/arena.h"

namespace quench::cuda {
namespace {

/// Outside a product, a larger constant may be a table of which little is read.
constexpr size_t small_table = 256 << 10;

}  // namespace

LaunchPlan::LaunchPlan(const Compiled& compiled, Bucket bucket, const Branches& branches)
    : compiled_(compiled),
      bucket_(std::move(bucket)),
      branches_(branches),
      tactics_(compiled.tactics_for(bucket_)) {
  std::vector<Allocation> allocations;
  for (const Buffer& buffer : compiled.buffers) {
    sizes_.push_back(byte_size(buffer.dtype, greatest_value(buffer.size, bucket_)));
    const bool has_memory = buffer.kind == Buffer::Kind::temporary && !buffer.alias;
    allocations.push_back({has_memory ? sizes_.back() : 0, {}});
  }
  for (int step = 0; step < std::ssize(compiled.steps); ++step) {
    for (const int buffer : buffers_of(step)) {
      std::vector<int>& steps = allocations[owner_of(buffer)].steps;
      if (steps.empty() || steps.back() != step) steps.push_back(step);
    }
    allocations.push_back({tactics_[step]->workspace_bytes(bucket_), {step}});
  }
  FinishesBefore order;
  if (branches.count() > 1) {
    order = [&](int earlier, int later) { return branches.finishes_before(earlier, later); };
  }
  ArenaPlan plan = plan_arena(allocations, order);
  const size_t block_bytes = round_up(compiled.arguments.words() * sizeof(int64_t));
  for (size_t& offset : plan.offsets) offset += block_bytes;
  offsets_ = std::move(plan.offsets);
  bytes_ = block_bytes + plan.bytes;
  plan_hints();
}

std::vector<ProgramInfo::Block> LaunchPlan::blocks() const {
  std::vector<ProgramInfo::Block> blocks;
  std::map<int, size_t> block_of_buffer;
  for (int step = 0; step < std::ssize(tactics_); ++step) {
    for (const int used : buffers_of(step)) {
      const int id = owner_of(used);
      const Buffer& buffer = compiled_.buffers[id];
      if (buffer.kind != Buffer::Kind::temporary || sizes_[id] == 0) continue;
      const auto [known, is_new] = block_of_buffer.try_emplace(id, blocks.size());
      if (is_new) blocks.push_back({buffer.origin, offsets_[id], sizes_[id], step});
      blocks[known->second].last_step = step;
    }
    if (const size_t bytes = tactics_[step]->workspace_bytes(bucket_); bytes > 0) {
      blocks.push_back({nullptr, offsets_[compiled_.buffers.size() + step], bytes, step, step});
    }
  }
  return blocks;
}

void LaunchPlan::substitute(const std::vector<size_t>& steps, const Tactic& tactic) {
  for (const size_t step : steps) tactics_[step] = &tactic;
  plan_hints();
}

void LaunchPlan::plan_hints() {
  std::vector<StepTraffic> steps;
  for (size_t step = 0; step < tactics_.size(); ++step) steps.push_back(traffic_of(step));
  hints_.assign(steps.size(), {});
  choose_directions(steps, hints_);
  if (compiled_.tuning_for(bucket_).prefetches) {
    plan_prefetches(steps, compiled_.context().gpu, hints_);
  }
}

StepTraffic LaunchPlan::traffic_of(size_t step) const {
  const Choice& choice = compiled_.tuning_for(bucket_).choices[step];
  StepTraffic traffic = {.microseconds = choice.expected_microseconds(),
                         .blocks = tactics_[step]->blocks(bucket_),
                         .is_reversible = tactics_[step]->can_run_backwards()};
  const std::string& kind = compiled_.steps[step].kind;
  for (const int buffer : buffers_of(step)) {
    const size_t bytes = sizes_[buffer];
    traffic.bytes += bytes;
    if (compiled_.buffers[buffer].kind != Buffer::Kind::constant) {
      if (bytes > compiled_.context().l2_bytes / 8)
        traffic.large_buffers.push_back(owner_of(buffer));
    } else if (kind == "matmul" || kind == "conv" || bytes <= small_table) {
      traffic.weights.push_back({address_of_buffer(0, buffer), bytes});
    }
  }
  std::ranges::sort(traffic.weights, {}, &DeviceRange::start);
  return traffic;
}

std::span<const int> LaunchPlan::buffers_of(size_t step) const {
  return compiled_.steps[step].buffers_for(compiled_.tuning_for(bucket_).choices[step]);
}

int LaunchPlan::owner_of(int buffer) const {
  return compiled_.buffers[buffer].alias.value_or(buffer);
}

Address LaunchPlan::address_of_buffer(Address arena, int buffer) const {
  const Buffer& facts = compiled_.buffers[buffer];
  if (belongs_to_caller(facts)) return arena + compiled_.arguments.offset_of(facts);
  if (facts.kind == Buffer::Kind::temporary) return arena + offsets_[owner_of(buffer)];
  return address_of(compiled_.weights.at({buffer, facts.dtype}).get());
}

Frontier LaunchPlan::record_step(GraphRecorder& recorder, Address arena, size_t step,
                                 const Frontier& after) const {
  const NvtxRange range(compiled_.steps[step].kind, compiled_.steps[step].origins);
  const std::span<const int> buffers = buffers_of(step);
  const Bindings& bindings =
      compiled_.steps[step].bindings_for(compiled_.tuning_for(bucket_).choices[step]);
  Addresses addresses = {.sizes = arena, .hints = hints_[step], .parameters = bindings.parameters};
  for (size_t i = 0; i < buffers.size(); ++i) {
    addresses.buffers.push_back(address_of_buffer(arena, buffers[i]) + bindings.starts[i]);
  }
  tactics_[step]->place(addresses, arena + offsets_[compiled_.buffers.size() + step],
                        [&](int buffer, DType dtype) {
                          return address_of(compiled_.weights.at({buffers[buffer], dtype}).get());
                        });
  return tactics_[step]->record(recorder, bucket_, addresses, after);
}

Frontier LaunchPlan::record_steps(GraphRecorder& recorder, Address arena,
                                  const Frontier& start) const {
  std::vector<Frontier> ends;
  for (size_t step = 0; step < tactics_.size(); ++step) {
    const Branches::Placement& placement = branches_[step];
    Frontier after = placement.previous >= 0 ? ends[placement.previous] : Frontier();
    for (const int other : placement.others) join(after, ends[other]);
    ends.push_back(record_step(recorder, arena, step, after.empty() ? start : after));
  }
  Frontier last;
  for (const int step : branches_.last_steps()) join(last, ends[step]);
  return last.empty() ? start : last;
}

}  // namespace quench::cuda
