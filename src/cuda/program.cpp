#include "cuda/program.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "cuda/run/executor.h"
#include "cuda/run/launch_plan.h"
#include "cuda/run/looping.h"
#include "cuda/tune/chaining.h"
#include "cuda/tune/retime.h"
#include "cuda/tune/run_tuner.h"
#include "cuda/tune/tuner.h"
#include "ir/builder.h"
#include "ir/recipes.h"
#include "schedule/chains.h"

namespace quench::cuda {
namespace {

std::vector<Point> tuning_points(const Schedule& schedule, const CompileOptions& options) {
  if (!options.tuning_points.empty()) return options.tuning_points;
  Point hints;
  for (const Expr& symbol : schedule.symbols) hints.push_back(symbol.hint());
  return {hints};
}

std::vector<int> symbols_in_use(const Schedule& schedule,
                                const std::vector<CanonicalRegion>& regions) {
  std::set<int> used;
  for (const CanonicalRegion& canonical : regions)
    used.insert(canonical.symbols.begin(), canonical.symbols.end());
  std::vector<int> symbols(used.begin(), used.end());
  for (const Buffer& buffer : schedule.buffers) {
    if (buffer.kind == Buffer::Kind::temporary) add_symbols(symbols, buffer.size);
  }
  return symbols;
}

size_t constant_bytes(const Schedule& schedule) {
  size_t bytes = 0;
  for (const Buffer& buffer : schedule.buffers) {
    if (buffer.kind == Buffer::Kind::constant)
      bytes += byte_size(buffer.dtype, buffer.size.constant());
  }
  return bytes;
}

ArgumentBlock make_argument_block(const Schedule& schedule, KernelStore& kernels) {
  ArgumentBlock block = {schedule.symbols.size(), schedule.inputs.size(), schedule.outputs.size()};
  const std::string source = block.writer_source();
  kernels.load({&source});
  block.writer = kernels.at(source);
  kernels.keep(source);
  return block;
}

/// A constant with a recipe is known by that, since a refit changes its content.
void upload_group(const Schedule& schedule, const std::vector<std::pair<int, DType>>& wanted,
                  Compiled& compiled) {
  std::vector<HostWeight> weights;
  std::vector<Value> recipes;
  for (const auto& [id, dtype] : wanted) {
    const Buffer& buffer = schedule.buffers[id];
    recipes.push_back(buffer.recipe != nullptr ? ir::cast(buffer.recipe, dtype) : nullptr);
    weights.push_back({{}, buffer.constant, buffer.dtype, dtype});
  }
  parallel_for(std::ssize(weights), [&](int64_t i, int /*worker*/) {
    HostWeight& weight = weights[i];
    weight.key = recipes[i] != nullptr
                     ? ir::identity_of(recipes[i])
                     : digest_of(weight.converted(0, weight.elements.size()).text());
  });
  const std::vector<DeviceMemory> copies = compiled.resources->weights.upload(weights);
  std::set<const void*> counted;
  for (size_t i = 0; i < wanted.size(); ++i) {
    compiled.weights[wanted[i]] = copies[i];
    if (recipes[i] != nullptr) compiled.derived_weights[recipes[i]] = copies[i];
    if (counted.insert(copies[i].get()).second) compiled.weight_bytes += weights[i].bytes();
  }
}

void upload_weights(const Schedule& schedule, Compiled& compiled) {
  std::set<std::pair<int, DType>> wanted;
  for (size_t step = 0; step < compiled.steps.size(); ++step) {
    const std::vector<int>& buffers = compiled.steps[step].own.buffers;
    for (const int id : buffers) {
      const Buffer& buffer = schedule.buffers[id];
      if (buffer.kind == Buffer::Kind::constant) wanted.emplace(id, buffer.dtype);
    }
    for (const Tuning& tuning : compiled.tunings) {
      for (const OwnBuffer& own : tuning.choices[step].best->buffers) {
        if (own.converted_from) wanted.emplace(buffers[*own.converted_from], own.dtype);
      }
    }
  }
  // In two allocations, since another engine that shares a plain constant keeps all of one alive.
  std::vector<std::pair<int, DType>> derived;
  std::vector<std::pair<int, DType>> plain;
  for (const auto& key : wanted) {
    (schedule.buffers[key.first].recipe != nullptr ? derived : plain).push_back(key);
  }
  upload_group(schedule, derived, compiled);
  upload_group(schedule, plain, compiled);
}

void wait_as_next_step_does(int step, Compiled& compiled) {
  std::vector<int>& after = compiled.steps[step].after;
  for (const int earlier : compiled.steps[step + 1].after) {
    if (earlier != step && std::ranges::count(after, earlier) == 0) after.push_back(earlier);
  }
  std::ranges::sort(after);
}

/// Appends the chains that might beat their two steps to the regions.
std::vector<ChainPlace> add_chains(const Schedule& schedule, const std::vector<Point>& points,
                                   std::vector<CanonicalRegion>& regions, Compiled& compiled) {
  std::vector<ChainPlace> places;
  std::map<std::string, bool> worth_trying;  // By the text, since layers repeat.
  for (const auto& [first, region] : find_chains(schedule)) {
    CanonicalRegion chain = canonicalise(schedule, region);
    const auto [verdict, is_new] = worth_trying.try_emplace(chain.text);
    if (is_new) {
      verdict->second = is_worth_chaining(
          {chain.schedule, chain.region(), compiled.context().gpu, points.front()});
    }
    if (!verdict->second) continue;
    const ChainPlace place = {first, region.prologue.has_value()};
    compiled.steps[place.running_step()].chains[places.size()] = Bindings::of(chain);
    if (!place.is_prologue) wait_as_next_step_does(first, compiled);
    places.push_back(place);
    regions.push_back(std::move(chain));
  }
  return places;
}

Compiled compile(const Schedule& schedule, const CompileOptions& options,
                 std::shared_ptr<Resources> resources, Libraries& libraries) {
  Compiled compiled = {std::move(resources), schedule.buffers};
  for (Buffer& buffer : compiled.buffers) buffer.constant = {};
  std::vector<CanonicalRegion> regions;
  for (const Region& region : schedule.regions) {
    const CanonicalRegion& canonical = regions.emplace_back(canonicalise(schedule, region));
    compiled.steps.push_back({Bindings::of(canonical), canonical.symbols, region.after, region.kind,
                              region.origins, RegionCost(region, schedule.buffers)});
  }
  const std::vector<Point> points = tuning_points(schedule, options);
  compiled.buckets = Buckets(schedule.symbols, symbols_in_use(schedule, regions), points);

  KernelStore kernels(compiled.context(), options);
  compiled.arguments = make_argument_block(schedule, kernels);
  // Untimed, a chain cannot show that it is faster.
  const Switches& switches = compiled.resources->switches;
  const bool forces_chains = switches.tactic_prefix.starts_with("chain");
  const std::vector<ChainPlace> chains =
      forces_chains || (options.effort > 0 && !switches.force_tactic())
          ? add_chains(schedule, points, regions, compiled)
          : std::vector<ChainPlace>();
  std::vector<std::vector<Choice>> choices =
      tune({regions, points, options, libraries, constant_bytes(schedule)}, *compiled.resources,
           kernels);
  for (size_t i = 0; i < points.size(); ++i) {
    remember(take_faster_chains(choices[i], chains, forces_chains), options, *compiled.resources,
             kernels);
    compiled.tunings.push_back({points[i], std::move(choices[i])});
  }
  upload_weights(schedule, compiled);
  tune_prefetching(compiled, options);
  retime_in_model(compiled, options);
  for (const Tuning& tuning : compiled.tunings) {
    remember(tuning.choices, options, *compiled.resources, kernels);
  }
  tune_branches(compiled, options);
  return compiled;
}

class GpuProgram final : public Program {
 public:
  GpuProgram(Compiled compiled, std::shared_ptr<Libraries> libraries, const CompileOptions& options)
      : libraries_(std::move(libraries)), compiled_(std::move(compiled)) {
    if (options.is_loop_body) loop_kernels_ = load_loop_kernels(compiled_, options);
  }

  std::unique_ptr<Executor> create_executor() const override { return make_executor(compiled_); }

  std::unique_ptr<LoopExecutor> create_loop_executor() const override {
    return loop_kernels_ ? make_loop_executor(compiled_, *loop_kernels_) : nullptr;
  }

  std::vector<StepInfo> steps(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    const std::vector<const Tactic*> tactics = compiled_.tactics_for(bucket);
    std::vector<StepInfo> infos = {
        {"arguments", "sizes and pointers", static_cast<int>(compiled_.arguments.launches()), {}}};
    for (size_t i = 0; i < tactics.size(); ++i) {
      const CompiledStep& step = compiled_.steps[i];
      infos.push_back(
          {step.kind, tactics[i]->name, tactics[i]->launch_count(bucket), step.origins});
    }
    return infos;
  }

  ProgramInfo info(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    const Branches& branches = compiled_.tuning_for(bucket).branches;
    // The step that writes the arguments comes first, and moves the others' numbers up by one.
    ProgramInfo info = {.steps = {{}}, .arena = LaunchPlan(compiled_, bucket, branches).blocks()};
    for (size_t i = 0; i < compiled_.steps.size(); ++i) {
      const CompiledStep& step = compiled_.steps[i];
      std::vector<int> after = step.after;
      for (int& earlier : after) ++earlier;
      if (after.empty()) after = {0};
      info.steps.push_back({step.cost, branches[i].branch, std::move(after)});
    }
    for (ProgramInfo::Block& block : info.arena) {
      ++block.first_step;
      ++block.last_step;
    }
    return info;
  }

  size_t weight_bytes() const override { return compiled_.weight_bytes; }

  size_t arena_bytes(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    return LaunchPlan(compiled_, bucket, compiled_.tuning_for(bucket).branches).bytes();
  }

  std::vector<Value> recipes() const override {
    std::vector<Value> all;
    for (const auto& [recipe, memory] : compiled_.derived_weights) all.push_back(recipe);
    return all;
  }

  /// The addresses stay, so every graph that has been recorded sees the new weights.
  std::function<void(Stream)> prepare_refit(const NewConstants& constants) override {
    return [this, &constants](Stream stream) {
      const ContextScope scope(compiled_.context());
      for (const auto& [recipe, memory] : compiled_.derived_weights) {
        const auto found = constants.find(recipe);
        if (found == constants.end()) continue;
        copy_memory(address_of(memory.get()), address_of(found->second),
                    byte_size(recipe->dtype, recipe->size().constant()),
                    static_cast<CUstream>(stream));
      }
    };
  }

 private:
  std::shared_ptr<Libraries> libraries_;
  Compiled compiled_;
  std::optional<LoopKernels> loop_kernels_;
};

}  // namespace

std::unique_ptr<Program> compile_program(const Schedule& schedule, const CompileOptions& options,
                                         std::shared_ptr<Resources> resources,
                                         std::shared_ptr<Libraries> libraries) {
  Compiled compiled = compile(schedule, options, std::move(resources), *libraries);
  return std::make_unique<GpuProgram>(std::move(compiled), std::move(libraries), options);
}

}  // namespace quench::cuda
