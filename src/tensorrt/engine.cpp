#include "tensorrt/engine.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

/// Fixes the axes that have one size in every profile.
void narrow_to_ranges(IoTensor& input) {
  const auto is_listed = [](const auto& range) { return range.has_value(); };
  if (!std::ranges::all_of(input.ranges, is_listed)) return;
  input.shape = input.ranges.front()->min;
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    int64_t& size = input.shape[axis];
    for (const std::optional<ShapeRange>& range : input.ranges) {
      if (range->min.at(axis) != size || range->max.at(axis) != size) size = -1;
    }
  }
}

std::vector<IoTensor> io_tensors_of(const Engine& engine, const PlanMetadata& metadata) {
  const std::vector<Profile>& profiles = engine.profiles();
  const std::vector<std::optional<ShapeRange>> unlisted(std::max<size_t>(profiles.size(), 1));
  std::vector<IoTensor> tensors;
  for (const TensorInfo& info : engine.inputs()) {
    IoTensor input = {info, true, unlisted};
    for (size_t i = 0; i < profiles.size(); ++i) {
      if (profiles[i].contains(info.name)) input.ranges[i] = profiles[i].at(info.name);
    }
    narrow_to_ranges(input);
    tensors.push_back(std::move(input));
  }
  const auto& outputs = profiles.empty() ? engine.outputs() : engine.outputs_within_profiles();
  for (const TensorInfo& info : outputs) {
    IoTensor& output = tensors.emplace_back(IoTensor{info, false, unlisted});
    const auto rank = metadata.shape_outputs.find(info.name);
    if (rank == metadata.shape_outputs.end()) continue;
    const int64_t count = std::ssize(info.shape) - 1;
    if (count < 0 || info.shape[0] != 0 || (rank->second == 0 && count != 1)) {
      fail("the model's metadata is damaged: \"{}\" is no shape output", info.name);
    }
    output.is_shape_output = true;
    output.shape = Dims(rank->second, count);
  }
  return tensors;
}

/// Gives 0 where the model does not allow every input that corner of its range at once.
size_t arena_bytes_at(const CudaEngine& engine, int64_t profile, Dims ShapeRange::*corner) try {
  Context context = engine.create_context(profile);
  for (size_t input = 0; input < engine.input_count(); ++input) {
    context.set_input_shape(input, engine.profile_shapes(input, profile).*corner);
  }
  return context.inspect().arena_bytes;
} catch (const Error&) {
  return 0;
}

}  // namespace

struct CudaEngine::State {
  Engine compiled;
  Log log;
  PlanMetadata metadata = read_metadata(compiled.model());
  std::vector<IoTensor> tensors = io_tensors_of(compiled, metadata);
  std::vector<std::string> binding_names;
  std::vector<std::atomic<size_t>> memory_sizes;  ///< For each profile; 0 until it is asked for.
  RefitTable refit_table = read_refit_table(compiled);
  std::atomic<bool> was_refitted = false;
};

CudaEngine::CudaEngine(Engine compiled, Log log)
    : state_(new State{std::move(compiled), std::move(log)}) {
  state_->memory_sizes = std::vector<std::atomic<size_t>>(profile_count());
  for (int64_t profile = 0; profile < profile_count(); ++profile) {
    for (const IoTensor& each : tensors()) {
      state_->binding_names.push_back(name_in_profile(each.name, profile));
    }
  }
}

CudaEngine CudaEngine::deserialize(std::span<const std::byte> plan, const LoadOptions& options) {
  CudaEngine engine(Engine::deserialize(plan, options), Log(options.log));
  for (const IoTensor& each : engine.tensors()) {
    if (can_be_bound(each.dtype)) continue;
    fail("\"{}\" is {}, which TensorRT lacks. Build it through this interface", each.name,
         to_string(each.dtype));
  }
  return engine;
}

const Engine& CudaEngine::compiled() const { return state_->compiled; }

const Log& CudaEngine::log() const { return state_->log; }

const PlanMetadata& CudaEngine::metadata() const { return state_->metadata; }

const RefitTable& CudaEngine::refit_table() const { return state_->refit_table; }

bool CudaEngine::was_refitted() const { return state_->was_refitted; }

void CudaEngine::note_refit() const { state_->was_refitted = true; }

// Tensors and bindings

const std::vector<IoTensor>& CudaEngine::tensors() const { return state_->tensors; }

size_t CudaEngine::input_count() const { return compiled().inputs().size(); }

Dims CudaEngine::without_batch(Dims shape) const {
  if (metadata().max_batch_size && !shape.empty()) shape.erase(shape.begin());
  return shape;
}

size_t CudaEngine::weight_bytes() const { return compiled().inspect().weight_bytes; }

size_t CudaEngine::index_of(std::string_view name) const {
  const auto found = std::ranges::find(tensors(), name, &IoTensor::name);
  if (found != tensors().end()) return found - tensors().begin();
  const auto names = binding_names().begin();
  fail("the engine has no tensor '{}'. It has {}", name,
       list_text({names, names + std::ssize(tensors())}));
}

const IoTensor& CudaEngine::tensor(int64_t index) const {
  if (index < 0 || index >= std::ssize(tensors())) {
    fail("there is no tensor {}: the engine has {}", index, tensors().size());
  }
  return tensors()[index];
}

const IoTensor& CudaEngine::input(int64_t index) const {
  const IoTensor& found = tensor(index);
  if (!found.is_input) {
    fail("\"{}\" is an output, whose shape follows from those of the inputs", found.name);
  }
  return found;
}

const std::vector<std::string>& CudaEngine::binding_names() const { return state_->binding_names; }

size_t CudaEngine::tensor_of_binding(int64_t binding) const {
  if (binding < 0 || binding >= std::ssize(binding_names())) {
    fail("the engine has no binding {}. It has {}", binding, list_text(binding_names()));
  }
  return binding % tensors().size();
}

size_t CudaEngine::tensor_of_binding(std::string_view binding) const {
  const auto found = std::ranges::find(binding_names(), binding);
  if (found == binding_names().end()) {
    fail("the engine has no binding '{}'. It has {}", binding, list_text(binding_names()));
  }
  return tensor_of_binding(found - binding_names().begin());
}

std::string name_in_profile(const std::string& name, int64_t profile) {
  return profile == 0 ? name : fmt::format("{} [profile {}]", name, profile);
}

// Profiles

int64_t CudaEngine::profile_count() const {
  return std::max<int64_t>(std::ssize(compiled().profiles()), 1);
}

void CudaEngine::check_profile(int64_t profile) const {
  if (profile >= 0 && profile < profile_count()) return;
  fail("there is no optimization profile {}: the engine has {}, numbered from 0", profile,
       profile_count());
}

std::optional<size_t> CudaEngine::tuned_profile(int64_t profile) const {
  check_profile(profile);
  return compiled().profiles().empty() ? std::nullopt : std::optional<size_t>(profile);
}

ShapeRange CudaEngine::profile_shapes(int64_t input, int64_t profile) const {
  const IoTensor& given = this->input(input);
  check_profile(profile);
  if (const std::optional<ShapeRange>& range = given.ranges[profile]) return *range;
  const Dims shape = typical_shapes(profile)[input];
  return {shape, shape, shape};
}

std::optional<ShapeRange> CudaEngine::profile_values(const std::string& input,
                                                     int64_t profile) const {
  const std::vector<Profile>& values = metadata().shape_values;
  if (profile < 0 || profile >= std::ssize(values) || !values[profile].contains(input)) return {};
  return values[profile].at(input);
}

std::vector<Dims> CudaEngine::typical_shapes(int64_t profile) const {
  Shapes shapes;
  if (const std::optional<size_t> tuned = tuned_profile(profile)) {
    for (const auto& [name, range] : compiled().profiles()[*tuned]) shapes[name] = range.opt;
  }
  return compiled().complete_shapes(shapes);
}

bool CudaEngine::allows(int64_t input, int64_t profile, const Dims& shape) const {
  const IoTensor& given = this->input(input);
  if (const std::optional<ShapeRange>& range = given.ranges.at(profile)) {
    return is_within(shape, range->min, range->max);
  }
  return std::ranges::equal(shape, given.shape, [](int64_t size, int64_t fixed) {
    return fixed < 0 ? size >= 0 : size == fixed;
  });
}

void CudaEngine::check_shape(int64_t input, int64_t profile, const Dims& shape,
                             std::string (*spell)(const Dims&)) const {
  if (allows(input, profile, shape)) return;
  const IoTensor& given = tensors()[input];
  if (const std::optional<ShapeRange>& range = given.ranges[profile]) {
    fail(
        "input \"{}\" is given the shape {}, but the profile allows {} to {}. Choose an "
        "optimization profile other than {}, or build the engine with a wider one",
        given.name, spell(shape), spell(range->min), spell(range->max), profile);
  }
  fail("input \"{}\" is given the shape {}, but the engine takes {}. Resize the input", given.name,
       spell(shape), spell(given.shape));
}

// Contexts

size_t CudaEngine::device_memory_size(int64_t profile) const {
  check_profile(profile);
  std::atomic<size_t>& size = state_->memory_sizes[profile];
  if (size == 0) {
    size = memory_alignment + std::max(arena_bytes_at(*this, profile, &ShapeRange::opt),
                                       arena_bytes_at(*this, profile, &ShapeRange::max));
  }
  return size;
}

Context CudaEngine::create_context(int64_t profile) const {
  Context context = compiled().create_context();
  context.prefer_profile(tuned_profile(profile));
  return context;
}

}  // namespace quench::tensorrt
