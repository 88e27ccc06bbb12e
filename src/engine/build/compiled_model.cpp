#include "engine/build/compiled_model.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "base/error.h"
#include "base/side_job.h"
#include "base/work.h"
#include "engine/settings/names.h"
#include "engine/settings/patterns.h"

namespace quench {
namespace {

std::filesystem::path default_cache_folder() {
  if (const char* folder = std::getenv("QUENCH_CACHE")) return folder;
  for (const auto& [variable, below] :
       {std::pair{"XDG_CACHE_HOME", "quench"}, std::pair{"HOME", ".cache/quench"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / below;
  }
  return {};
}

bool has_fixed_inputs(const onnx::Model& model) {
  return std::ranges::all_of(model.graph.inputs, [](const onnx::ValueInfo& input) {
    return input.shape && std::ranges::all_of(*input.shape, [](auto& a) { return a.size >= 0; });
  });
}

/// How far the symbols are from those that the variant was tuned at.
double distance(const Signature& signature, std::span<const int64_t> symbols) {
  double total = 0;
  for (int id = 0; id < signature.host_program.input_symbols; ++id) {
    const auto size = static_cast<double>(symbols[id]);
    const auto hint = static_cast<double>(signature.host_program.symbols[id].hint());
    total += std::abs(size - hint) / (size + hint + 1);
  }
  return total;
}

}  // namespace

CompiledModel::CompiledModel(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
                             PipelineHooks hooks)
    : settings_(std::move(plan.settings)),
      hooks_(std::move(hooks)),
      log_(options.log),
      dump_folder_(options.dump_folder),
      random_sequence_(options.seed),
      wider_engines_(options),
      device_(std::move(device)),
      cache_folder_(options.cache_folder.value_or(default_cache_folder())),
      cache_(cache_folder_, log_),
      weights_(plan.model.graph),
      missing_weights_(std::move(plan.missing_weights)),
      lacks_weights_(!missing_weights_.empty()) {
  check_settings(settings_);
  cache_.preload(plan.learned);
  if (options.timing_cache) cache_.preload(options.timing_cache->cache_->entries());
  for (const onnx::ValueInfo& input : plan.model.graph.optional_inputs) {
    optional_inputs_.push_back(input.name);
  }
  state_ = state_positions(plan.model.graph, settings_.state);
  // Stand-ins may compile to other regions than the real weights will.
  compilation_ =
      compile(std::move(plan.model), plan.graphs, options.progress, /*tunes=*/!lacks_weights_);
  current_ = compilation_.get();
  if (options.timing_cache) options.timing_cache->cache_->preload(tactics_among(cache_.entries()));
  describe();
}

std::shared_ptr<Compilation> CompiledModel::compile(onnx::Model model, const OptimisedGraphs& known,
                                                    const Monitor::Progress& progress, bool tunes) {
  auto made = std::make_shared<Compilation>(std::move(model), device_);
  const std::shared_ptr<const onnx::Model> source = made->model->get();
  const bool is_fixed = has_fixed_inputs(*source);
  // It starts once the model has been imported, so that one past the limits costs no more memory.
  SideJob generic_import([&] {
    try {
      made->generic_signature = generic_signature(*source);
    } catch (const Error& error) {
      made->generic_obstacle = error.what();
    }
  });
  made->variants = compile_profiles(
      {*source, settings_, *device_, cache_, hooks_, made->recipes, tunes, &known, &made->graphs},
      [&](std::string_view phase, int done, int total) {
        if (!is_fixed && phase != "importing") generic_import.start();
        if (progress) progress(phase, done, total);
      });
  if (is_fixed) {
    made->generic_signature = made->variants.front().signature;
  } else {
    generic_import.finish();
  }
  return made;
}

std::vector<Variant> CompiledModel::compile_profiles(const Pipeline& pipeline,
                                                     const Monitor::Progress& progress) const {
  std::vector<Variant> variants;
  const std::vector<Profile>& profiles =
      settings_.decoder_profiles.empty() ? settings_.profiles : settings_.decoder_profiles;
  if (profiles.empty()) {
    Monitor monitor("default", log_, progress, dump_folder_);
    variants.push_back(pipeline.compile({}, monitor));
  }
  for (const Profile& profile : profiles) {
    Monitor monitor(fmt::format("profile-{}", variants.size()), log_, progress, dump_folder_);
    variants.push_back(pipeline.compile(profile, monitor));
  }
  return variants;
}

std::shared_ptr<Compilation> CompiledModel::compilation() const {
  const std::lock_guard lock(mutex_);
  return compilation_;
}

Plan CompiledModel::plan() const {
  Plan plan = plan_to_save();
  plan.graphs.clear();
  return plan;
}

Plan CompiledModel::plan_to_save() const {
  // First, so that a refit in between cannot make stand-ins pass for weights.
  std::set<size_t> missing = missing_weights();
  const std::shared_ptr<const Compilation> current = compilation();
  Plan plan = {*current->model->get(), settings_, cache_.entries(), std::move(missing)};
  // What holds of the weights that it has now need not hold of a mix with stand-ins.
  if (plan.missing_weights.empty()) plan.graphs = current->graphs;
  return plan;
}

void CompiledModel::describe() {
  const std::shared_ptr<const onnx::Model> model = source();
  std::vector<const Signature*> signatures;
  for (const Variant& variant : compilation_->variants) signatures.push_back(&variant.signature);
  ports_within_profiles_ = describe_ports(*model, signatures);
  if (compilation_->generic_signature) signatures = {&*compilation_->generic_signature};
  ports_ = describe_ports(*model, signatures);
  // A profile can fix the length of a list of sizes, and so make it a shape input.
  for (size_t i = 0; i < ports_.inputs.size(); ++i) {
    ports_.inputs[i].is_shape_input |= ports_within_profiles_.inputs[i].is_shape_input;
  }
}

std::vector<Dims> CompiledModel::complete_shapes(const Shapes& given) const {
  // The tuned variant knows more of how sizes go together, unless its profile has fixed them.
  const std::shared_ptr<const Compilation> current = compilation();
  const Signature& tuned = current->variants.front().signature;
  const std::optional<Signature>& generic = current->generic_signature;
  const std::vector<int64_t> hints = tuned.hints();
  std::vector<Dims> shapes;
  for (const Signature* signature : {&tuned, generic ? &*generic : &tuned}) {
    std::vector<int64_t> symbols = signature->hints();
    for (size_t input = 0; input < tuned.inputs.size(); ++input) {
      signature->read_symbols(input, evaluate(tuned.inputs[input].shape, hints), symbols);
    }
    for (const auto& [name, shape] : given) {
      const size_t input = input_position(ports_.inputs, name);
      check_shape(ports_.inputs[input], shape);
      signature->read_symbols(input, shape, symbols);
    }
    shapes.clear();
    bool agrees = true;
    for (const PortInfo& input : signature->inputs) {
      const Dims implied = evaluate(input.shape, symbols);
      shapes.push_back(given.contains(input.name) ? given.at(input.name) : implied);
      agrees &= shapes.back() == implied;
    }
    if (agrees) break;
  }
  return shapes;
}

const Variant& CompiledModel::select(Compilation& among, const std::vector<Dims>& shapes,
                                     std::optional<size_t> preferred,
                                     std::vector<int64_t>& symbols) {
  const Variant* best = nullptr;
  double least = 0;
  for (size_t i = 0; i < among.variants.size(); ++i) {
    const Variant& variant = among.variants[i];
    if (variant.signature.bind(shapes, symbols)) continue;
    if (i == preferred || among.variants.size() == 1) return variant;
    const double how_far = distance(variant.signature, symbols);
    if (best == nullptr || how_far < least) {
      best = &variant;
      least = how_far;
    }
  }
  if (best == nullptr) return select_generic(among, shapes, symbols);
  bind_or_fail(best->signature, shapes, symbols);
  return *best;
}

const Variant& CompiledModel::select_generic(Compilation& among, const std::vector<Dims>& shapes,
                                             std::vector<int64_t>& symbols) {
  if (!among.generic_signature) {
    fail(
        "the input shapes {} are not among those that the engine was built for, and the model "
        "cannot be built for all shapes at once: {}. Build it with a profile that covers them",
        shapes_text(ports_.inputs, shapes), among.generic_obstacle);
  }
  // A mistake in the shapes is reported without waiting for a build.
  bind_or_fail(*among.generic_signature, shapes, symbols);

  const Variant& generic = generic_variant(among, shapes);
  bind_or_fail(generic.signature, shapes, symbols);
  return generic;
}

const Variant& CompiledModel::generic_variant(Compilation& among, const std::vector<Dims>& shapes) {
  if (among.generic != nullptr) return *among.generic;
  std::unique_lock lock(among.lock, std::defer_lock);
  while (!lock.try_lock()) allow_interruption();
  if (among.generic == nullptr) {
    log_(Severity::info,
         "the engine was not tuned for the input shapes {}, so untuned kernels for all shapes are "
         "being built. A profile that covers them avoids this",
         shapes_text(ports_.inputs, shapes));
    Monitor monitor("generic", log_, {}, dump_folder_);
    const std::shared_ptr<const onnx::Model> model = among.model->get();
    const Pipeline pipeline = {*model, settings_, *device_, cache_, hooks_, among.recipes};
    among.generic_owner = std::make_unique<const Variant>(pipeline.compile_generic(monitor));
    among.generic = among.generic_owner.get();
  }
  return *among.generic;
}

void CompiledModel::bind_or_fail(const Signature& signature, const std::vector<Dims>& shapes,
                                 std::vector<int64_t>& symbols) const {
  if (const std::optional<Misfit> misfit = signature.bind(shapes, symbols)) {
    fail("the model cannot take the input shapes {}: {}", shapes_text(ports_.inputs, shapes),
         signature.explain(*misfit, shapes, symbols));
  }
}

}  // namespace quench
