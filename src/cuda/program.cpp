#include "cuda/program.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "cuda/executor.h"
#include "cuda/layout.h"
#include "cuda/rematch.h"
#include "cuda/run_tuner.h"

namespace quench::cuda {
namespace {

/// They travel as one kernel's parameters, which may have 32,764 bytes.
constexpr size_t most_argument_words = 4080;

std::vector<Point> tuning_points(const Schedule& schedule, const CompileOptions& options) {
  if (!options.tuning_points.empty()) return options.tuning_points;
  Point hints;
  for (const Expr& symbol : schedule.symbols) hints.push_back(symbol.hint());
  return {hints};
}

std::vector<int> symbols_in_use(const Schedule& schedule, const std::vector<LoneRegion>& regions) {
  std::set<int> used;
  for (const LoneRegion& lone : regions) used.insert(lone.symbols.begin(), lone.symbols.end());
  std::vector<int> symbols(used.begin(), used.end());
  for (const Buffer& buffer : schedule.buffers) {
    if (buffer.kind == Buffer::Kind::temporary) add_symbols(symbols, buffer.size);
  }
  return symbols;
}

size_t constant_bytes(const Schedule& schedule) {
  size_t bytes = 0;
  for (const Buffer& buffer : schedule.buffers) bytes += buffer.constant.bytes.size();
  return bytes;
}

ArgumentBlock make_argument_block(const Schedule& schedule, KernelStore& kernels) {
  ArgumentBlock block = {schedule.symbols.size(), schedule.inputs.size(), schedule.outputs.size()};
  if (block.words() > most_argument_words) {
    fail(
        "the model has {} inputs, {} outputs and {} dynamic sizes, and a GPU takes fewer than {} "
        "in all",
        block.inputs, block.outputs, block.symbols, most_argument_words);
  }
  const std::string source = block.writer_source();
  kernels.load({&source});
  block.writer = kernels.at(source);
  kernels.keep(source);
  return block;
}

void upload_weights(const Schedule& schedule, Compiled& compiled) {
  std::set<std::pair<int, DType>> wanted;
  for (size_t step = 0; step < compiled.steps.size(); ++step) {
    const std::vector<int>& buffers = compiled.steps[step].buffers;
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
  std::vector<Bytes> contents;
  for (const auto& [id, dtype] : wanted) {
    contents.push_back(convert(schedule.buffers[id].constant, dtype).bytes);
  }
  const std::vector<DeviceMemory> copies = compiled.resources->weights.upload(contents);
  std::set<const void*> counted;
  size_t i = 0;
  for (const auto& key : wanted) {
    compiled.weights[key] = copies[i];
    if (counted.insert(copies[i].get()).second) compiled.weight_bytes += contents[i].size();
    ++i;
  }
}

Compiled compile(const Schedule& schedule, const CompileOptions& options,
                 std::shared_ptr<Resources> resources) {
  Compiled compiled = {std::move(resources), schedule.buffers};
  for (Buffer& buffer : compiled.buffers) buffer.constant = {};
  std::vector<LoneRegion> regions;
  for (const Region& region : schedule.regions) {
    const LoneRegion& lone = regions.emplace_back(cut_out(schedule, region));
    compiled.steps.push_back({lone.buffers, lone.symbols, region.after, region.kind, region.origins,
                              Demand(region, schedule.buffers)});
  }
  const std::vector<Point> points = tuning_points(schedule, options);
  compiled.buckets = Buckets(schedule.symbols, symbols_in_use(schedule, regions), points);

  KernelStore kernels(compiled.context(), options);
  compiled.arguments = make_argument_block(schedule, kernels);
  std::vector<std::vector<Choice>> choices =
      tune({regions, points, options, constant_bytes(schedule)}, *compiled.resources, kernels);
  for (size_t i = 0; i < points.size(); ++i) {
    compiled.tunings.push_back({points[i], std::move(choices[i])});
  }
  upload_weights(schedule, compiled);
  tune_prefetching(compiled, options);
  hold_rematches(compiled, options);
  for (const Tuning& tuning : compiled.tunings) {
    remember(tuning.choices, options, *compiled.resources, kernels);
  }
  tune_lanes(compiled, options);
  return compiled;
}

class GpuProgram final : public Program {
 public:
  explicit GpuProgram(Compiled compiled) : compiled_(std::move(compiled)) {}

  std::unique_ptr<Executor> create_executor() const override { return make_executor(compiled_); }

  std::vector<StepInfo> steps(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    const std::vector<const Tactic*> tactics = compiled_.tactics_for(bucket);
    std::vector<StepInfo> infos = {{"arguments", "sizes and pointers", 1, {}}};
    for (size_t i = 0; i < tactics.size(); ++i) {
      const Step& step = compiled_.steps[i];
      infos.push_back(
          {step.kind, tactics[i]->name, tactics[i]->launch_count(bucket), step.origins});
    }
    return infos;
  }

  Anatomy anatomy(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    const Branches& branches = compiled_.tuning_for(bucket).branches;
    // The step that writes the arguments comes first, and moves the others' numbers up by one.
    Anatomy anatomy = {.steps = {{}}, .arena = Layout(compiled_, bucket, branches).blocks()};
    for (size_t i = 0; i < compiled_.steps.size(); ++i) {
      const Step& step = compiled_.steps[i];
      std::vector<int> after = step.after;
      for (int& earlier : after) ++earlier;
      if (after.empty()) after = {0};
      anatomy.steps.push_back({step.demand, branches[i].lane, std::move(after)});
    }
    for (Anatomy::Block& block : anatomy.arena) {
      ++block.first_step;
      ++block.last_step;
    }
    return anatomy;
  }

  size_t weight_bytes() const override { return compiled_.weight_bytes; }

  size_t arena_bytes(std::span<const int64_t> symbols) const override {
    const Bucket bucket = compiled_.buckets.bucket_of(symbols);
    return Layout(compiled_, bucket, compiled_.tuning_for(bucket).branches).bytes();
  }

 private:
  Compiled compiled_;
};

}  // namespace

std::unique_ptr<Program> compile_program(const Schedule& schedule, const CompileOptions& options,
                                         std::shared_ptr<Resources> resources) {
  return std::make_unique<GpuProgram>(compile(schedule, options, std::move(resources)));
}

}  // namespace quench::cuda
