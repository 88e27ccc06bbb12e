#include "engine/build/compiled_model.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "base/error.h"
#include "base/side_job.h"
#include "base/work.h"
#include "engine/settings/names.h"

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
    : model_(std::move(plan.model)),
      settings_(std::move(plan.settings)),
      hooks_(std::move(hooks)),
      log_(options.log),
      dump_folder_(options.dump_folder),
      random_sequence_(options.seed),
      wider_engines_(options),
      device_(std::move(device)),
      cache_(options.cache_folder.value_or(default_cache_folder()), log_) {
  check_settings(settings_);
  cache_.preload(plan.learned);
  if (options.timing_cache) cache_.preload(options.timing_cache->cache_->entries());
  const bool is_fixed = has_fixed_inputs(model_);
  // It starts once the model has been imported, so that one past the limits costs no more memory.
  SideJob generic_import([this] { import_generic_signature(); });
  compile_profiles([&](std::string_view phase, int done, int total) {
    if (!is_fixed && phase != "importing") generic_import.start();
    if (options.progress) options.progress(phase, done, total);
  });
  if (is_fixed) {
    generic_signature_ = variants_.front().signature;
  } else {
    generic_import.finish();
  }
  if (options.timing_cache) options.timing_cache->cache_->preload(tactics_among(cache_.entries()));
  describe();
}

void CompiledModel::compile_profiles(const Monitor::Progress& progress) {
  const std::vector<Profile>& profiles =
      settings_.decoder_profiles.empty() ? settings_.profiles : settings_.decoder_profiles;
  if (profiles.empty()) {
    Monitor monitor("default", log_, progress, dump_folder_);
    variants_.push_back(pipeline().compile({}, monitor));
  }
  for (const Profile& profile : profiles) {
    Monitor monitor(fmt::format("profile-{}", variants_.size()), log_, progress, dump_folder_);
    variants_.push_back(pipeline().compile(profile, monitor));
  }
}

void CompiledModel::import_generic_signature() {
  try {
    generic_signature_ = generic_signature(model_);
  } catch (const Error& error) {
    generic_obstacle_ = error.what();
  }
}

void CompiledModel::describe() {
  std::vector<const Signature*> signatures;
  for (const Variant& variant : variants_) signatures.push_back(&variant.signature);
  ports_within_profiles_ = describe_ports(model_, signatures);
  if (generic_signature_) signatures = {&*generic_signature_};
  ports_ = describe_ports(model_, signatures);
  // A profile can fix the length of a list of sizes, and so make it a shape input.
  for (size_t i = 0; i < ports_.inputs.size(); ++i) {
    ports_.inputs[i].is_shape_input |= ports_within_profiles_.inputs[i].is_shape_input;
  }
}

std::vector<Dims> CompiledModel::complete_shapes(const Shapes& given) const {
  // The tuned variant knows more of how sizes go together, unless its profile has fixed them.
  const Signature& tuned = variants_.front().signature;
  const std::vector<int64_t> hints = tuned.hints();
  std::vector<Dims> shapes;
  for (const Signature* signature : {&tuned, generic_signature_ ? &*generic_signature_ : &tuned}) {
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

const Variant& CompiledModel::select(const std::vector<Dims>& shapes,
                                     std::optional<size_t> preferred,
                                     std::vector<int64_t>& symbols) {
  const Variant* best = nullptr;
  double least = 0;
  for (size_t i = 0; i < variants_.size(); ++i) {
    const Variant& variant = variants_[i];
    if (variant.signature.bind(shapes, symbols)) continue;
    if (i == preferred || variants_.size() == 1) return variant;
    const double how_far = distance(variant.signature, symbols);
    if (best == nullptr || how_far < least) {
      best = &variant;
      least = how_far;
    }
  }
  if (best == nullptr) return select_generic(shapes, symbols);
  bind_or_fail(best->signature, shapes, symbols);
  return *best;
}

const Variant& CompiledModel::select_generic(const std::vector<Dims>& shapes,
                                             std::vector<int64_t>& symbols) {
  if (!generic_signature_) {
    fail(
        "the input shapes {} are not among those that the engine was built for, and the model "
        "cannot be built for all shapes at once: {}. Build it with a profile that covers them",
        shapes_text(ports_.inputs, shapes), generic_obstacle_);
  }
  // A mistake in the shapes is reported without waiting for a build.
  bind_or_fail(*generic_signature_, shapes, symbols);

  const Variant& generic = generic_variant(shapes);
  bind_or_fail(generic.signature, shapes, symbols);
  return generic;
}

const Variant& CompiledModel::generic_variant(const std::vector<Dims>& shapes) {
  if (generic_ != nullptr) return *generic_;
  std::unique_lock lock(generic_lock_, std::defer_lock);
  while (!lock.try_lock()) allow_interruption();
  if (generic_ == nullptr) {
    log_(Severity::info,
         "the engine was not tuned for the input shapes {}, so untuned kernels for all shapes are "
         "being built. A profile that covers them avoids this",
         shapes_text(ports_.inputs, shapes));
    Monitor monitor("generic", log_, {}, dump_folder_);
    generic_owner_ = std::make_unique<const Variant>(pipeline().compile_generic(monitor));
    generic_ = generic_owner_.get();
  }
  return *generic_;
}

void CompiledModel::bind_or_fail(const Signature& signature, const std::vector<Dims>& shapes,
                                 std::vector<int64_t>& symbols) const {
  if (const std::optional<Misfit> misfit = signature.bind(shapes, symbols)) {
    fail("the model cannot take the input shapes {}: {}", shapes_text(ports_.inputs, shapes),
         signature.explain(*misfit, shapes, symbols));
  }
}

}  // namespace quench
