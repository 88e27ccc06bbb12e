#include "engine/build/pipeline.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/limits.h"
#include "base/side_job.h"
#include "base/work.h"
#include "cpu/cpu_device.h"
#include "engine/build/quantization.h"
#include "engine/build/staged_calls.h"
#include "engine/plan/optimised_graph.h"
#include "engine/settings/patterns.h"
#include "engine/weights/named_weights.h"
#include "ir/symbols.h"
#include "passes/boundaries.h"
#include "passes/pipeline.h"
#include "runtime/nvtx.h"
#include "schedule/scheduler.h"

namespace quench {
namespace {

ImportOptions generic_import() { return {.may_assume = false}; }

/// Folds weights on the CPU back end, which is far faster than the reference.
std::vector<Tensor> evaluate_on_cpu(const Graph& graph) {
  std::vector<Tensor> results;
  if (graph.outputs.empty()) return results;
  std::vector<void*> pointers;
  for (const Port& output : graph.outputs) {
    results.push_back(Tensor::allocate(output.value->dtype, evaluate(output.value->shape, {})));
    pointers.push_back(results.back().bytes.mutable_data());
  }
  cpu::run_once(make_schedule(graph, Target::cpu(), Precision::fp32), pointers);
  return results;
}

/// The symbols at the profile's `opt`, then at its `min` and `max` where the inputs are so much
/// smaller or larger that other tactics may win.
std::vector<std::vector<int64_t>> tuning_points(const Signature& signature,
                                                const Profile& profile) {
  constexpr double far = 4;
  const std::vector<int64_t> typical = signature.hints();
  std::vector<std::vector<int64_t>> points = {typical};
  for (const Dims ShapeRange::*end : {&ShapeRange::min, &ShapeRange::max}) {
    std::vector<int64_t> point = typical;
    for (size_t input = 0; input < signature.inputs.size(); ++input) {
      const auto range = profile.find(signature.inputs[input].name);
      if (range != profile.end()) signature.read_symbols(input, range->second.*end, point);
    }
    // Empty tensors time nothing.
    for (size_t id = 0; id < point.size(); ++id) {
      if (point[id] == 0 && typical[id] > 0) point[id] = 1;
      // An axis that was given no range has no ends to tune at.
      if (ir::is_open_ended(signature.host_program.symbols[id])) point[id] = typical[id];
    }

    std::vector<Dims> shapes;
    bool is_far = false;
    for (const PortInfo& input : signature.inputs) {
      shapes.push_back(evaluate(input.shape, point));
      const auto here = static_cast<double>(product(input.shape).evaluate(point));
      const auto there = static_cast<double>(product(input.shape).evaluate(typical));
      is_far |= here != there && std::max(here, there) >= far * std::min(here, there);
    }
    if (is_far && !signature.bind(shapes, point)) points.push_back(point);
  }
  return points;
}

/// The hints of sizes that data gives are guesses. Together they may be impossible or vast,
/// or leave a loop's body with nothing to read.
bool can_be_timed(const host::Segment& segment, const Schedule& schedule) {
  constexpr int64_t most_elements = int64_t{1} << 28U;
  return segment.runs_at_hints && std::ranges::all_of(schedule.buffers, [](const Buffer& buffer) {
           return buffer.size.is_constant() ||
                  (buffer.size.hint() > 0 && buffer.size.hint() <= most_elements);
         });
}

using LayersByReason = std::map<std::string, std::set<std::string>>;

/// One line for each reason. The verbose log names the other layers.
void log_layers_in_floats(const LayersByReason& layers, const Log& log) {
  for (const auto& [reason, names] : layers) {
    for (const std::string& name : names) {
      const bool is_first = name == *names.begin();
      log(is_first ? Severity::info : Severity::verbose,
          "the quantized layer \"{}\" multiplies floats: {}{}", name, reason,
          is_first && names.size() > 1 ? fmt::format(" (one of {} such layers)", names.size())
                                       : "");
    }
  }
}

Schedule run_passes(const Pipeline& pipeline, Graph& graph, const Precisions& precisions,
                    Monitor& monitor) {
  const Target target = pipeline.device.target();
  const auto observe = [&](std::string_view stage, const Graph& changed) {
    monitor.graph_changed(stage, changed);
  };
  LayersByReason in_floats;
  const auto stays_in_floats = [&](const Origin& origin, std::string_view reason) {
    in_floats[std::string(reason)].insert(origin.node.empty() ? origin.tensor : origin.node);
  };
  observe("import", graph);
  const int64_t nodes = std::ssize(graph.live_nodes());
  const int64_t steps = limits::steps + limits::optimising_steps_per_node * nodes;
  Schedule schedule;
  const bool finished = finishes_within(steps, [&] {
    if (pipeline.hooks.optimises)
      optimize(graph, {target, precisions, evaluate_on_cpu, observe, stays_in_floats});
    monitor.report("scheduling", 0, 0);
    schedule = make_schedule(graph, target, precisions);
  });
  if (!finished) {
    fail(
        "optimising the model's {} operations takes over {} steps of work, which is the limit. "
        "Give its inputs fixed shapes, and please report this, with the model",
        nodes, steps);
  }
  log_layers_in_floats(in_floats, monitor.log());
  return schedule;
}

Precisions precisions_on_device(const Pipeline& pipeline) {
  Precisions precisions = precisions_of(pipeline.settings);
  precisions.multiplies_fp8 = pipeline.device.target().multiplies_fp8;
  return precisions;
}

Digest key_of_graph(const Pipeline& pipeline, const Profile& profile) {
  return optimised_graph_key(pipeline.device.description(), pipeline.device.target(), profile);
}

/// Only the graph of a model that is one segment is kept for the plan.
Schedule lower(const Pipeline& pipeline, Graph& graph, const Precisions& precisions, bool is_whole,
               const Profile& profile, Monitor& monitor) {
  if (!is_whole || pipeline.graphs == nullptr) {
    return run_passes(pipeline, graph, precisions, monitor);
  }
  const Fingerprint fingerprint = Fingerprint::of(graph);
  Schedule schedule = run_passes(pipeline, graph, precisions, monitor);
  if (auto packed = pack_optimised_graph(graph, fingerprint, pipeline.recipes, pipeline.model)) {
    pipeline.graphs->emplace(key_of_graph(pipeline, profile), *std::move(packed));
  }
  return schedule;
}

/// Moves to the signature what can be checked when shapes are set, and gives the rest.
std::vector<Requirement> share_out(std::span<const Requirement> added, bool always_runs,
                                   Signature& signature) {
  std::vector<Requirement> own;
  for (const Requirement& requirement : added) {
    const bool is_early = (always_runs || requirement.assumed) &&
                          signature.host_program.is_set_before_running(requirement.expr, false) &&
                          !signature.depends_on_capacity(requirement.expr);
    (is_early ? signature.requirements : own).push_back(requirement);
  }
  return own;
}

/// The first `inherited` of the schedule's requirements are the segment's own.
CompiledPart compile_segment(const Pipeline& pipeline, const host::Segment& segment,
                             Schedule schedule, size_t inherited, const Profile& profile,
                             int effort, Signature& signature, Monitor& monitor) {
  std::vector<Requirement> requirements = share_out(
      std::span(schedule.requirements).subspan(inherited), segment.follows_inputs, signature);

  CompileOptions options = {
      .cache = &pipeline.cache,
      .log = monitor.log(),
      .tuning_points = tuning_points(signature, segment.follows_inputs ? profile : Profile()),
      .effort = segment.follows_inputs || can_be_timed(segment, schedule) ? effort : 0,
      .tunes = pipeline.tunes,
      .is_loop_body = segment.is_steady_body,
      .workspace_limit = pipeline.settings.workspace_limit,
      .progress = std::bind_front(&Monitor::report, &monitor)};
  if (monitor.dumps()) options.dump = std::bind_front(&Monitor::dump, &monitor);
  const auto& instead = pipeline.hooks.compile;
  return {instead ? instead(std::move(schedule), options)
                  : pipeline.device.compile(std::move(schedule), options),
          std::move(requirements)};
}

struct Imported {
  host::Pieces pieces;
  Signature signature;
};

Imported import_variant(const Pipeline& pipeline, ImportOptions options, ir::Recipes& recipes) {
  quantize_on_import(pipeline.model, pipeline.settings, pipeline.hooks.gates_rounding, options);
  options.state = pipeline.settings.state;
  options.shares_caches = !options.state.empty();
  trace_weights_on_import(pipeline.model, pipeline.settings, recipes, options);
  const std::shared_ptr<ControlFlow> flow = import_model(pipeline.model, options);
  host::Pieces pieces = host::cut(flow);
  if (const auto& gpu = pipeline.hooks.plugin_device) stage_calls_through(gpu, pieces.host_program);
  Signature signature = Signature::of(flow->graph, pieces);
  if (pipeline.hooks.optimises && !pipeline.hooks.compile) {
    signature.in_place = update_in_place(pieces, signature.outputs.size(),
                                         state_positions(pipeline.model.graph, options.state));
    signature.host_program = pieces.host_program;  // With the capacities' symbols.
  }
  return {std::move(pieces), std::move(signature)};
}

/// From the plan's optimised graph, if it has one for this profile and that passes its checks.
std::optional<Variant> compile_without_passes(const Pipeline& pipeline, const Profile& profile,
                                              Monitor& monitor) {
  if (pipeline.known_graphs == nullptr) return std::nullopt;
  const auto known = pipeline.known_graphs->find(key_of_graph(pipeline, profile));
  if (known == pipeline.known_graphs->end()) return std::nullopt;

  // Meanwhile the model is imported, for its signature and to check the graph against.
  Imported imported;
  Fingerprint fingerprint;
  size_t inherited = 0;
  SideJob importing([&] {
    ir::Recipes unused_recipes;
    imported = import_variant(pipeline, import_within(profile), unused_recipes);
    if (imported.pieces.segments.size() > 1) return imported.pieces.segments.clear();
    const std::shared_ptr<Graph> graph = std::move(imported.pieces.segments.front().graph);
    fingerprint = Fingerprint::of(*graph);
    inherited = graph->requirements.size();
  });
  importing.start();
  monitor.report("scheduling", 0, 0);
  std::unique_ptr<UnpackedGraph> unpacked;
  Schedule schedule;
  try {
    unpacked =
        unpack_optimised_graph(known->second, pipeline.recipes, pipeline.model, evaluate_on_cpu);
    if (monitor.dumps()) monitor.graph_changed("plan", unpacked->graph);
    schedule =
        make_schedule(unpacked->graph, pipeline.device.target(), precisions_on_device(pipeline));
  } catch (const Error& error) {
    monitor.log()(Severity::warning, "the plan's optimised graph is not used, since {}",
                  error.what());
    return std::nullopt;
  }
  importing.finish();
  if (fingerprint != unpacked->imported || schedule.requirements.size() < inherited) {
    return std::nullopt;
  }
  SideJob freeing([&] { unpacked.reset(); });
  freeing.start();
  pipeline.graphs->insert(*known);
  Variant variant = {std::move(imported.signature)};
  variant.parts.push_back(compile_segment(pipeline, imported.pieces.segments.front(),
                                          std::move(schedule), inherited, profile,
                                          pipeline.settings.effort, variant.signature, monitor));
  return variant;
}

Variant compile_variant(const Pipeline& pipeline, const ImportOptions& options,
                        const Profile& profile, int effort, Monitor& monitor) {
  monitor.report("importing", 0, 0);
  auto [pieces, signature] = import_variant(pipeline, options, pipeline.recipes);
  Variant variant = {std::move(signature)};
  const bool is_plain = pieces.host_program.steps.empty();
  if (monitor.dumps() && !is_plain) monitor.dump("script.txt", to_string(pieces.host_program));

  Precisions precisions = precisions_on_device(pipeline);
  const std::vector<Boundary> boundaries = find_boundaries(pieces, precisions);
  for (host::Segment& segment : pieces.segments) {
    precisions.boundary = boundaries[variant.parts.size()];
    if (!is_plain) monitor.begin_part(variant.parts.size());
    CompiledPart& part = variant.parts.emplace_back();
    if (!segment.graph) continue;
    const size_t inherited = segment.graph->requirements.size();
    Schedule schedule =
        lower(pipeline, *segment.graph, precisions, pieces.segments.size() == 1, profile, monitor);
    part = compile_segment(pipeline, segment, std::move(schedule), inherited, profile, effort,
                           variant.signature, monitor);
    segment.graph.reset();  // With its folded weights.
  }
  return variant;
}

}  // namespace

ImportOptions import_within(const Profile& profile) {
  ImportOptions options;
  for (const auto& [name, range] : profile) {
    std::vector<AxisRange>& axes = options.ranges[name];
    for (size_t axis = 0; axis < range.opt.size(); ++axis) {
      axes.push_back({range.min[axis], range.opt[axis], range.max[axis]});
    }
  }
  return options;
}

Variant Pipeline::compile(const Profile& profile, Monitor& monitor) const {
  const NvtxRange range("build");
  if (auto variant = compile_without_passes(*this, profile, monitor)) return *std::move(variant);
  return compile_variant(*this, import_within(profile), profile, settings.effort, monitor);
}

Variant Pipeline::compile_generic(Monitor& monitor) const {
  const NvtxRange range("build");
  return compile_variant(*this, generic_import(), {}, 0, monitor);
}

Signature generic_signature(const onnx::Model& model) {
  const std::shared_ptr<ControlFlow> flow = import_model(model, generic_import());
  return Signature::of(flow->graph, host::cut(flow));
}

}  // namespace quench
