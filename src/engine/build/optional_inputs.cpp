#include "engine/build/optional_inputs.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "engine/build/internals.h"

namespace quench {
namespace {

/// Each may hold a copy of the weights.
constexpr size_t most_engines = 8;

Plan with_required_inputs(Plan plan, std::set<std::string> names) {
  onnx::Graph& graph = plan.model.graph;
  for (const onnx::ValueInfo& input : std::vector(graph.optional_inputs)) {
    if (names.contains(input.name) && onnx::require_input(graph, input.name)) {
      names.erase(input.name);
    }
  }
  if (!names.empty()) fail("the model has no optional input \"{}\"", *names.begin());
  return plan;
}

}  // namespace

WiderEngines::WiderEngines(const LoadOptions& options) {
  options_.log = options.log;
  options_.cache_folder = options.cache_folder;
  options_.seed = options.seed;
}

Engine WiderEngines::get(const CompiledModel& model, const std::set<std::string>& names) {
  size_t clearings = 0;
  {
    const std::lock_guard lock(mutex_);
    clearings = clearings_;
    if (const auto found = std::ranges::find(entries_, names, &Entry::first);
        found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return found->second;
    }
  }
  model.require_weights();
  Plan plan = with_required_inputs(model.plan(), names);
  model.log()(Severity::info, "\"{}\" is fed in place of its default, so kernels are being built",
              *names.begin());
  Engine engine = Internals::make_engine(std::move(plan), model.shared_device(), options_);
  std::list<Entry> dropped;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  if (clearings == clearings_ && std::ranges::count(entries_, names, &Entry::first) == 0)
    entries_.emplace_front(names, engine);
  if (entries_.size() > most_engines) dropped.splice(dropped.end(), entries_, --entries_.end());
  return engine;
}

void WiderEngines::clear() {
  std::list<Entry> dropped;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  dropped.swap(entries_);
  ++clearings_;
}

std::vector<std::string> Engine::optional_inputs() const {
  return Internals::compiled(*this).optional_inputs();
}

Engine Engine::with_inputs(const std::vector<std::string>& names) const {
  CompiledModel& model = Internals::compiled(*this);
  return names.empty() ? *this : model.wider_engines().get(model, {names.begin(), names.end()});
}

}  // namespace quench
