#include <quench/accuracy.h>
#include <quench/quench.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iterator>

#include "base/disk_copy.h"
#include "base/error.h"
#include "base/files.h"
#include "engine/accuracy/calibration.h"
#include "engine/accuracy/means.h"
#include "engine/accuracy/repair.h"
#include "engine/accuracy/samples.h"
#include "engine/build/decoder.h"
#include "engine/build/internals.h"
#include "engine/build/interruption.h"
#include "engine/report/trace.h"
#include "engine/run/runner_pool.h"
#include "engine/settings/devices.h"
#include "engine/settings/file_uses.h"
#include "onnx/foreign_files.h"

namespace quench {

struct Engine::State {
  State(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
        const PipelineHooks& hooks) try
      : model(std::move(plan), std::move(device), options, hooks), pool(model) {
  } catch (const std::bad_alloc&) {
    fail("out of host memory while building the engine");
  }

  CompiledModel model;
  RunnerPool pool;
  std::vector<std::filesystem::path> sample_files;  ///< Which `save` must not replace.
  ForkSafeMutex mutex;
  std::set<std::filesystem::path> refit_files;  ///< Likewise. Needs the mutex.
};

Engine Internals::make_engine(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options,
                              const PipelineHooks& hooks) {
  return Engine(
      std::make_shared<Engine::State>(std::move(plan), std::move(device), options, hooks));
}

CompiledModel& Internals::compiled(const Engine& engine) { return engine.state_->model; }

namespace {

void warn_of_generated_inputs(const Settings& settings, const Log& log) {
  for (const std::string& warning : generated_input_warnings(settings)) {
    log.write(Severity::warning, warning);
  }
}

Engine build_engine(const Model& model, const BuildOptions& options) {
  const onnx::Model& source = Internals::source(model);
  Plan plan = {source, settings_of(options, source)};
  plan.settings.compact = options.compact;
  check_settings(plan.settings);
  plan.settings.decoder_profiles = decoder_profiles(source, plan.settings);
  std::vector<Sample> samples = fit_samples(plan.model, options.samples);
  if (is_quantized(options.precision)) {
    plan.settings.scales = scales_for(model, samples, options);
    plan.settings.input_means = measure_input_means(plan, samples, options);
  }
  const Log log(options.log);
  if (!samples.empty() && !options.tolerance && plan.settings.scales.empty()) {
    log(Severity::warning,
        "the samples are not used, as there is no tolerance to meet and nothing to calibrate");
  }
  warn_of_generated_inputs(plan.settings, log);
  plan.settings.tolerance_met_on_generated_inputs =
      options.tolerance && !source.graph.inputs.empty() &&
      std::ranges::all_of(samples, are_generated, &Sample::feeds);
  Engine engine = Internals::make_engine(std::move(plan), open_named_device(options), options);
  if (options.tolerance) engine = bring_within_tolerance(engine, std::move(samples), options);
  // Only now, when the build has freed its temporary copies.
  Internals::compiled(engine).own_weights();
  return engine;
}

bool trusts_code(const LoadOptions& options) {
  if (options.ignore_code.has_value()) return !*options.ignore_code;
  const char* variable = std::getenv("QUENCH_TRUST_CODE");
  const std::string_view setting = variable != nullptr ? variable : "";
  if (!setting.empty() && setting != "0" && setting != "1") {
    fail("QUENCH_TRUST_CODE is \"{}\", but must be 1 (to run the machine code in plans) or 0",
         setting);
  }
  return setting == "1";
}

Engine load_engine(Plan plan, std::shared_ptr<Device> device, const LoadOptions& options) {
  const Log log(options.log);
  warn_of_generated_inputs(plan.settings, log);
  const size_t learned = plan.learned.size();
  if (!trusts_code(options)) {
    plan.learned = tactics_among(std::move(plan.learned));
    plan.graphs.clear();
  }
  const bool left_code = plan.learned.size() < learned;

  const auto start = std::chrono::steady_clock::now();
  Engine engine = Internals::make_engine(std::move(plan), std::move(device), options);
  const bool was_slow = std::chrono::steady_clock::now() - start > std::chrono::seconds(5);
  if (left_code && was_slow && engine.cuda_ordinal() >= 0) {
    log.notice(
        Severity::info,
        "the plan's machine code was left unread. If the plan is your own, QUENCH_TRUST_CODE=1 "
        "spares compiling what the cache folder lacks");
  }
  return engine;
}

/// `content` is borrowed, and is the file at `path` unless that is empty. What is checked and used
/// is a copy, which nobody else can change: for a GPU on disk, since its runs never read it.
Engine load_content(const Bytes& content, const std::filesystem::path& path,
                    const LoadOptions& options) {
  const auto open = [&] { return open_named_device(options); };
  std::shared_ptr<Device> device = content.size() >= worth_a_disk_copy ? open() : nullptr;
  std::optional<std::vector<Bytes>> on_disk;
  if (device && device->cuda_ordinal() >= 0) {
    const std::string_view text = onnx::without_ultralytics_header(content.text());
    on_disk = copy_to_disk(std::array{Bytes(nullptr, text.data(), text.size())});
  }
  std::error_code ignored;
  const Bytes copy = on_disk ? on_disk->front()
                     : std::filesystem::is_regular_file(path, ignored)
                         ? read_file(path)
                         : Bytes::copy_of(content.text());
  Plan plan;
  try {
    plan = unpack_plan(copy);
  } catch (const Error& error) {
    if (path.empty()) throw;
    fail("cannot load \"{}\": {}", path.string(), error.what());
  }
  const bool is_all_in_file = plan.is_all_in_file;
  Engine engine = load_engine(std::move(plan), device ? device : open(), options);
  if (!is_all_in_file && engine.cuda_ordinal() >= 0) Internals::compiled(engine).own_weights();
  if (on_disk) release_pages(copy);
  return engine;
}

}  // namespace

Engine Engine::build(const Model& model, const BuildOptions& options) {
  FileUses files;
  add_model(files, model);
  add_samples(files, options.samples);
  add_dump(files, options.dump_folder);
  Engine engine =
      interruptibly(options, [&](const auto& heard) { return build_engine(model, heard); });
  for (const Sample& sample : options.samples) {
    std::ranges::copy(sample.files, std::back_inserter(engine.state_->sample_files));
  }
  return engine;
}

Engine Engine::load(const std::filesystem::path& path, const LoadOptions& options) {
  FileUses files;
  files.reads(path, "the plan");
  add_dump(files, options.dump_folder);
  return interruptibly(
      options, [&](const auto& heard) { return load_content(map_file(path), path, heard); });
}

Engine Engine::deserialize(Span<const std::byte> plan, const LoadOptions& options) {
  return interruptibly(options, [&](const auto& heard) {
    return load_content(Bytes(nullptr, plan.data(), plan.size()), {}, heard);
  });
}

bool Engine::is_plan(const std::filesystem::path& path) { return starts_as_plan(path); }

void Engine::save(const std::filesystem::path& path) const {
  FileUses files;
  add_model(files, model());
  for (const std::filesystem::path& file : state_->sample_files) files.reads(file, "the sample");
  std::unique_lock lock(state_->mutex);
  const std::set<std::filesystem::path> refit_files = state_->refit_files;
  lock.unlock();
  for (const std::filesystem::path& file : refit_files) files.reads(file, "the refit's model");
  // A source that has been removed since, or has made way for a plan, cannot be lost.
  std::error_code absent;
  if (std::filesystem::exists(path, absent) && !is_plan(path)) files.writes(path, "the plan");
  pack_plan(state_->model.plan_to_save()).write(path, true);
}

std::vector<std::byte> Engine::serialize() const {
  return pack_plan(state_->model.plan_to_save()).join();
}

std::vector<std::byte> Engine::serialize_without(const std::vector<std::string>& weights) const {
  return pack_plan(state_->model.plan_without(weights)).join();
}

const std::vector<WeightInfo>& Engine::weights() const { return state_->model.weights().list(); }

std::vector<std::string> Engine::missing_weights() const {
  std::vector<std::string> names;
  for (const size_t position : state_->model.missing_weights()) {
    names.push_back(state_->model.weights().name_at(position));
  }
  return names;
}

RefitReport Engine::refit(const NamedArrays& weights, std::optional<Stream> stream) const {
  return state_->model.refit(weights, nullptr, stream);
}

RefitReport Engine::refit(const Model& model) const {
  const onnx::Model& source = Internals::source(model);
  RefitReport report = state_->model.refit(weights_of(source), &source, std::nullopt);
  const std::lock_guard lock(state_->mutex);
  state_->refit_files.insert(source.files.begin(), source.files.end());
  return report;
}

const std::vector<TensorInfo>& Engine::inputs() const { return state_->model.ports().inputs; }

const std::vector<TensorInfo>& Engine::outputs() const { return state_->model.ports().outputs; }

const std::vector<TensorInfo>& Engine::outputs_within_profiles() const {
  return state_->model.ports_within_profiles().outputs;
}

Model Engine::model() const { return Model(*state_->model.source()); }

const std::vector<Profile>& Engine::profiles() const { return state_->model.settings().profiles; }

const StateNames& Engine::state() const { return state_->model.settings().state; }

Precision Engine::precision() const { return state_->model.settings().precision; }

const NodePrecisions& Engine::node_precisions() const {
  return state_->model.settings().node_precisions;
}

const Scales& Engine::scales() const { return state_->model.settings().scales; }

std::string Engine::device() const { return state_->model.device().name(); }

std::string Engine::device_description() const { return state_->model.device().description(); }

int Engine::cuda_ordinal() const { return state_->model.device().cuda_ordinal(); }

std::vector<Dims> Engine::complete_shapes(const Shapes& given) const {
  return state_->model.complete_shapes(given);
}

Report Engine::inspect(const Shapes& shapes) const {
  Context context = create_context();
  size_t input = 0;
  for (const Dims& shape : complete_shapes(shapes)) context.set_input_shape(input++, shape);
  return context.inspect();
}

// In both kinds of context, the deleter is what keeps the engine alive.

Context Engine::create_context() const {
  return Context({new Runner(state_->model), [state = state_](Runner* runner) { delete runner; }});
}

Context Engine::borrow_context(std::optional<Stream> stream) const {
  const auto loan = state_->pool.take(stream);
  return Context({&*loan, [state = state_, loan](Runner*) { state->pool.give_back(loan); }});
}

std::vector<Array> Engine::run(const Feeds& feeds) const {
  if (feeds.size() <= inputs().size()) return borrow_context().run(feeds);
  std::vector<std::string> fed = optional_inputs();
  std::erase_if(fed, [&](const std::string& name) { return !feeds.contains(name); });
  return with_inputs(fed).borrow_context().run(feeds);
}

std::vector<TracedRun> Engine::trace(const Feeds& feeds, const TraceOptions& options) const {
  return trace_runs(*this, state_->model.device(), feeds, options);
}

}  // namespace quench
