// CompiledModel's refit: in place where the programs suit the new weights, else by a rebuild.

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "base/error.h"
#include "base/work.h"
#include "engine/build/compiled_model.h"
#include "runtime/nvtx.h"

namespace quench {
namespace {

using Question = ir::Recipes::Question;

std::unique_lock<LongLock> lock_interruptibly(LongLock& lock) {
  std::unique_lock held(lock, std::defer_lock);
  while (!held.try_lock()) allow_interruption();
  return held;
}

std::vector<Program*> programs_of(const Compilation& compilation) {
  std::vector<Program*> programs;
  const auto add = [&](const Variant& variant) {
    for (const CompiledPart& part : variant.parts) {
      if (part.program) programs.push_back(part.program.get());
    }
  };
  std::ranges::for_each(compilation.variants, add);
  if (const Variant* generic = compilation.generic) add(*generic);
  return programs;
}

/// Those of the recipes that read any of the weights, once each and in the order of their making.
std::vector<Value> reading(std::vector<Value> recipes, const WeightContents& weights) {
  std::unordered_set<Value> readers;
  const auto reads = [&](Value node) { return readers.contains(node); };
  for (const Value node : nodes_behind(recipes)) {
    const auto* weight = node->as<op::Input>();
    if (weight != nullptr ? weights.contains(weight->position)
                          : std::ranges::any_of(node->operands, reads)) {
      readers.insert(node);
    }
  }
  std::erase_if(recipes, std::not_fn(reads));
  std::ranges::sort(recipes, {}, &Node::id);
  recipes.erase(std::unique(recipes.begin(), recipes.end()), recipes.end());
  return recipes;
}

/// A refit that keeps the programs. Nothing changes until `commit`.
class InPlaceRefit {
 public:
  InPlaceRefit(Compilation& compilation, const NamedWeights& names, Device& device, Stream stream)
      : compilation_(compilation), names_(names), device_(device), stream_(stream) {}

  /// Says why the programs do not suit these weights, if so. Needs the compilation's lock.
  std::optional<std::string> prepare(WeightContents given, Cache& cache, const Log& log) {
    if (const std::optional<size_t> position = drop_pinned(given)) {
      return fmt::format("the build relied on the values of \"{}\"", names_.name_at(*position));
    }
    weights_ = copy_to_device(given);
    choose_work();
    if (wanted_.empty()) return std::nullopt;
    std::unique_ptr<RecipeProgram>& program = compilation_.recipe_program;
    if (!program || program->recipes() != wanted_) {
      program = std::make_unique<RecipeProgram>(wanted_, device_, cache, log);
    }
    run(*program);
    if (const Value recipe = changed_answer()) return out_of_range(recipe);
    for (Program* each : programs_of(compilation_)) {
      if (!commits_.emplace_back(each->prepare_refit(constants_))) {
        return "a kernel was chosen for the values of the old weights";
      }
    }
    return std::nullopt;
  }

  void commit() {
    for (const auto& commit : commits_) commit(stream_);
    device_.synchronize(stream_);
    compilation_.model->replace(weights_);
  }

 private:
  /// Gives the first pinned weight whose values change.
  std::optional<size_t> drop_pinned(WeightContents& given) const {
    for (const size_t position : compilation_.recipes.pinned) {
      const auto weight = given.extract(position);
      if (weight.empty()) continue;
      if (on_host(weight.mapped()).text() != on_host(compilation_.model->weight(position)).text()) {
        return position;
      }
    }
    return std::nullopt;
  }

  Bytes on_host(const Bytes& bytes) const {
    if (device_.cuda_ordinal() < 0) return bytes;
    Bytes copy = Bytes::allocate(bytes.size());
    device_.copy(copy.mutable_data(), bytes.data(), bytes.size(), stream_);
    device_.synchronize(stream_);
    return copy;
  }

  /// The CPU keeps each copy for as long as it is current, so there they are apart.
  WeightContents copy_to_device(const WeightContents& weights) const {
    std::vector<size_t> sizes;
    for (const auto& [position, bytes] : weights) sizes.push_back(bytes.size());
    std::vector<Bytes> memory;
    if (device_.cuda_ordinal() >= 0) {
      memory = allocate_together(device_, sizes);
    } else {
      std::ranges::transform(sizes, std::back_inserter(memory), Bytes::allocate);
    }
    WeightContents copies;
    for (const auto& [position, bytes] : weights) {
      const Bytes& copy = memory[copies.size()];
      device_.copy(copy.mutable_data(), bytes.data(), bytes.size(), stream_);
      copies[position] = copy;
    }
    device_.synchronize(stream_);
    return copies;
  }

  /// The recipes that the host must look at come first, so that one copy fetches them.
  void choose_work() {
    std::vector<Value> asked;
    for (const auto& [question, answer] : compilation_.recipes.answers) {
      asked.push_back(questions_.emplace_back(ir::summarised(question), answer).first.first);
    }
    wanted_ = reading(std::move(asked), weights_);
    for (const Value recipe : wanted_) place_of_answer_.emplace(recipe, place_of_answer_.size());

    std::vector<Value> held;
    for (const Program* program : programs_of(compilation_)) {
      std::ranges::copy(program->recipes(), std::back_inserter(held));
    }
    for (const Value recipe : reading(std::move(held), weights_)) {
      if (!place_of_answer_.contains(recipe)) wanted_.push_back(recipe);
    }
  }

  void run(const RecipeProgram& program) {
    WeightContents unchanged;
    for (const size_t position : program.weights()) {
      if (!weights_.contains(position)) unchanged[position] = compilation_.model->weight(position);
    }
    unchanged = copy_to_device(unchanged);
    std::vector<const void*> inputs;
    for (const size_t position : program.weights()) {
      inputs.push_back((weights_.contains(position) ? weights_ : unchanged).at(position).data());
    }
    results_ = program.run(inputs, stream_);
    for (size_t i = 0; i < wanted_.size(); ++i) constants_[wanted_[i]] = results_[i].data();
  }

  /// The subject of a question that the new weights answer otherwise.
  Value changed_answer() const {
    if (place_of_answer_.empty()) return nullptr;
    const auto offset_of = [&](const Bytes& result) { return result.data() - results_[0].data(); };
    const Bytes& last = results_[place_of_answer_.size() - 1];
    const Bytes all = on_host(Bytes(nullptr, results_[0].data(), offset_of(last) + last.size()));
    for (const auto& [question, answer] : questions_) {
      const auto& [recipe, test] = question;
      const auto place = place_of_answer_.find(recipe);
      if (place == place_of_answer_.end()) continue;
      const Bytes& result = results_[place->second];
      const Tensor tensor = {
          recipe->dtype, {recipe->size().constant()}, all.slice(offset_of(result), result.size())};
      if (ir::test_range(tensor, test) != answer) return recipe;
    }
    return nullptr;
  }

  std::string out_of_range(Value recipe) const {
    std::vector<int> behind = ir::weights_behind({recipe});
    std::erase_if(behind, [&](int position) { return !weights_.contains(position); });
    return fmt::format("the magnitudes of \"{}\"{} call for other arithmetic",
                       names_.name_at(behind.at(0)),
                       behind.size() > 1 ? ", with the weights that are folded into it," : "");
  }

  Compilation& compilation_;
  const NamedWeights& names_;
  Device& device_;
  Stream stream_;
  WeightContents weights_;  ///< The new ones, in device memory.
  std::vector<std::pair<Question, ir::RangeAnswer>> questions_;
  std::vector<Value> wanted_;
  std::map<Value, size_t> place_of_answer_;  ///< In `wanted_` and `results_`.
  std::vector<Bytes> results_;
  NewConstants constants_;
  std::vector<std::function<void(Stream)>> commits_;
};

bool have_same_shapes(const Signature& a, const Signature& b, const Ports& ports) {
  for (size_t i = 0; i < a.outputs.size(); ++i) {
    const Shape& before = a.outputs[i].shape;
    const Shape& after = b.outputs[i].shape;
    const bool is_same = ports.outputs[i].depends_on_data ? before.size() == after.size()
                                                          : to_string(before) == to_string(after);
    if (!is_same) return false;
  }
  const auto shape_of = [](const PortInfo& port) { return to_string(port.shape); };
  return std::ranges::equal(a.inputs, b.inputs, {}, shape_of, shape_of) &&
         a.host_program.shape_inputs == b.host_program.shape_inputs;
}

/// Callers have allocated for the shapes that the engine has told them.
void check_same_shapes(const Compilation& before, const Compilation& after, const Ports& ports) {
  bool is_same = before.generic_signature.has_value() == after.generic_signature.has_value();
  if (is_same && before.generic_signature) {
    is_same = have_same_shapes(*before.generic_signature, *after.generic_signature, ports);
  }
  for (size_t i = 0; is_same && i < before.variants.size(); ++i) {
    is_same = have_same_shapes(before.variants[i].signature, after.variants[i].signature, ports);
  }
  if (!is_same) {
    fail("these weights change the shapes of the model's inputs or outputs. Build a new engine");
  }
}

}  // namespace

RefitReport CompiledModel::refit(const NamedArrays& arrays, const onnx::Model* whole,
                                 std::optional<Stream> given_stream) {
  const NvtxRange range("refit");
  const auto lock = lock_interruptibly(refit_lock_);
  std::optional<onnx::Model> edited;
  if (whole != nullptr) edited = with_inner_tensors_of(*source(), *whole);
  const WeightContents weights = weights_.check(arrays);
  for (const WeightInfo& weight : weights_.list()) {
    if (whole == nullptr || arrays.contains(weight.name)) continue;
    fail("this model lacks the engine's weight \"{}\"", weight.name);
  }
  const std::shared_ptr<void> own_stream = given_stream ? nullptr : device_->create_stream();
  const Stream stream = given_stream.value_or(own_stream.get());
  if (device_->is_capturing(stream)) fail("a refit cannot be captured. Do it outside the capture");

  const std::optional<std::string> obstacle =
      edited ? "its Constant nodes or subgraphs hold other values"
             : refit_in_place(weights, stream);
  if (obstacle) {
    onnx::Model model = edited ? *std::move(edited) : *source();
    for (const auto& [position, bytes] : keep_on_host(weights, *device_, stream)) {
      model.graph.initializers[position].tensor.bytes = bytes;
    }
    rebuild(std::move(model));
  }
  {
    const std::lock_guard state(mutex_);
    std::erase_if(missing_weights_, [&](size_t position) { return weights.contains(position); });
    lacks_weights_ = !missing_weights_.empty();
  }
  wider_engines_.clear();
  if (!obstacle) return {};
  log_(Severity::warning, "the refit rebuilt the engine, because {}{}", *obstacle,
       device_->cuda_ordinal() < 0
           ? ""
           : ". Steps that changed are untuned until a saved plan is loaded, and any CUDA graph "
             "that was captured must be captured again");
  return {true, *obstacle};
}

std::optional<std::string> CompiledModel::refit_in_place(const WeightContents& weights,
                                                         Stream stream) {
  const std::shared_ptr<Compilation> current = compilation();
  Cache cache(cache_folder_, log_);  // The recipes' kernels have no place in a plan.
  for (bool is_done = false; !is_done;) {
    InPlaceRefit refit(*current, weights_, *device_, stream);
    // A run may wait for this lock, to build the generic variant, so the gate must close first.
    auto lock = lock_interruptibly(current->lock);
    const Variant* const generic = current->generic;
    try {
      if (auto obstacle = refit.prepare(weights, cache, log_)) return obstacle;
    } catch (const Error& error) {
      // A rebuild needs less of the device's memory.
      return fmt::format("it could not be done in place: {}", error.what());
    }
    lock.unlock();
    gate_.between_runs(stream, [&] {
      const auto again = lock_interruptibly(current->lock);
      is_done = current->generic == generic;
      if (is_done) refit.commit();
    });
  }
  return std::nullopt;
}

void CompiledModel::rebuild(onnx::Model model) {
  std::shared_ptr<Compilation> next = compile(std::move(model), {}, {}, /*tunes=*/false);
  check_same_shapes(*compilation(), *next, ports_);
  const std::lock_guard lock(mutex_);
  compilation_.swap(next);  // The old one is freed after the lock's release.
  current_ = compilation_.get();
}

std::set<size_t> CompiledModel::missing_weights() const {
  const std::lock_guard lock(mutex_);
  return missing_weights_;
}

void CompiledModel::fail_for_missing_weights() const {
  const std::set<size_t> missing = missing_weights();
  if (missing.empty()) return;
  fail("the plan was stripped, and the engine lacks {} of its weights, such as \"{}\". Refit it",
       missing.size(), weights_.name_at(*missing.begin()));
}

Plan CompiledModel::plan_without(const std::vector<std::string>& names) const {
  constexpr size_t least_bytes = 64;
  Plan stripped = plan();
  const std::shared_ptr<Compilation> current = compilation();
  const auto lock = lock_interruptibly(current->lock);
  for (const std::string& name : names) {
    const auto [position, weight] = weights_.find(name);
    if (can_be_stripped(weight.dtype) &&
        byte_size(weight.dtype, element_count(weight.shape)) >= least_bytes &&
        !current->recipes.pinned.contains(static_cast<int>(position))) {
      stripped.missing_weights.insert(position);
    }
  }
  return stripped;
}

}  // namespace quench
