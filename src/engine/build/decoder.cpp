#include "engine/build/decoder.h"

#include <algorithm>
#include <set>

#include "engine/build/pipeline.h"
#include "engine/settings/patterns.h"
#include "ir/query.h"
#include "ir/symbols.h"

namespace quench {
namespace {

/// Every open axis has this size when the model is examined, so that any two which meet are taken
/// to be equal, and all are within whatever tables the model has.
constexpr int64_t probe_size = 8;
// The lengths of the cache that the phases are tuned at. An empty one would time nothing.
constexpr int64_t past_of_step = 512;
constexpr int64_t past_of_prefill = 16;

std::optional<int> lone_symbol(const Expr& size) {
  const Atom* atom = size.as_atom();
  if (atom == nullptr || atom->kind != Atom::Kind::symbol) return std::nullopt;
  return atom->id;
}

/// What the symbols of a decoder's inputs stand for.
struct Roles {
  std::set<int> past;    ///< The length of a cache that grows.
  std::set<int> tokens;  ///< How many are added to it.
  std::set<int> cache;   ///< Any size of a cache.
  std::optional<Expr> total;

  void add(Value input, const CacheUpdate& update) {
    for (const Expr& size : input->shape) {
      if (const auto id = lone_symbol(size)) cache.insert(*id);
    }
    if (const auto id = lone_symbol(update.tokens)) tokens.insert(*id);
    if (!update.axis) return;
    if (const auto id = lone_symbol(input->shape[*update.axis])) past.insert(*id);
    if (!total) total = input->shape[*update.axis] + update.tokens;
  }
  bool counts_tokens(int id) const { return past.contains(id) || tokens.contains(id); }
};

/// The nodes that some product depends on.
std::vector<Value> behind_products(const Graph& graph) {
  std::vector<Value> products = graph.live_nodes();
  std::erase_if(products, std::not_fn(ir::is_product));
  return nodes_behind(products);
}

Roles find_roles(const Graph& graph, const std::map<size_t, size_t>& state) {
  Roles roles;
  for (const auto& [output, position] : state) {
    const Value input = graph.inputs[position].value;
    const Value result = graph.outputs[output].value;
    if (const std::optional<CacheUpdate> update = find_cache_update(input, result)) {
      roles.add(input, *update);
      continue;
    }
    for (int axis = 0; axis < input->rank(); ++axis) {
      const Expr added = result->shape[axis] - input->shape[axis];
      if (added != 0) roles.add(input, {axis, ir::is_set_by_inputs(graph, added) ? added : 1});
    }
  }
  if (!state.empty()) return roles;

  for (const Value node : behind_products(graph)) {
    const auto* input = node->as<op::Input>();
    if (input == nullptr || input->position >= std::ssize(graph.inputs) || node->rank() < 3)
      continue;
    for (const Port& output : graph.outputs) {
      if (const auto update = find_cache_update(node, output.value)) roles.add(node, *update);
    }
  }
  return roles;
}

/// Makes the profiles of the phases from a model that has been imported at the probe's sizes.
class Phases {
 public:
  Phases(const Graph& graph, Roles roles, Profile given, bool has_state)
      : graph_(graph), roles_(std::move(roles)), given_(std::move(given)), has_state_(has_state) {
    for (const Expr& symbol : graph.symbols) hints_.push_back(symbol.hint());
  }

  std::vector<Profile> profiles() const {
    const auto may_split = [&](int id) {
      return graph_.symbols[id].range().min <= 1 && (has_state_ || is_open(id));
    };
    if (roles_.tokens.empty() || !std::ranges::all_of(roles_.tokens, may_split)) {
      return {profile_at(typical(past_of_step, std::nullopt), std::nullopt)};
    }
    const int tokens = *roles_.tokens.begin();
    const int64_t most = graph_.symbols[tokens].range().max;
    const int64_t many =
        is_open(tokens) || hints_[tokens] < 2 ? std::min(typical_length, most) : hints_[tokens];
    return {profile_at(typical(past_of_step, 1), Range{1, 1}),
            profile_at(typical(past_of_prefill, many), Range{2, most})};
  }

 private:
  bool is_open(int id) const { return ir::is_open_ended(graph_.symbols[id]); }

  /// A value for each symbol.
  std::vector<int64_t> typical(int64_t past, std::optional<int64_t> tokens) const {
    std::vector<int64_t> values = hints_;
    std::set<int> batches;
    for (const Port& input : graph_.inputs) {
      if (input.value->rank() == 0) continue;
      if (const auto id = lone_symbol(input.value->shape[0])) batches.insert(*id);
    }
    for (int id = 0; id < graph_.input_symbols(); ++id) {
      if (tokens && roles_.tokens.contains(id)) {
        values[id] = *tokens;
      } else if (is_open(id) && hints_[id] == probe_size) {
        values[id] = roles_.past.contains(id)                              ? past
                     : batches.contains(id) && !roles_.tokens.contains(id) ? typical_batch
                                                                           : typical_length;
      }
    }
    shorten_to_fit(values);

    // A mask is as long as the past and the tokens together, which the model is then seen to need.
    for (int id = 0; roles_.total && id < graph_.input_symbols(); ++id) {
      if (roles_.counts_tokens(id) || roles_.cache.contains(id)) continue;
      if (is_open(id) ? !batches.contains(id) : hints_[id] == roles_.total->hint()) {
        values[id] = roles_.total->evaluate(values);
      }
    }
    return values;
  }

  /// The model may have a limit of its own, such as the length of a table of positions.
  void shorten_to_fit(std::vector<int64_t>& values) const {
    for (const Requirement& limit : graph_.requirements) {
      if (limit.kind != Requirement::Kind::nonnegative || limit.expr.constant() <= 0) continue;
      std::vector<int> ids;
      ir::for_each_symbol(limit.expr, [&](int id) { ids.push_back(id); });
      if (ids.empty() ||
          !std::ranges::all_of(ids, [&](int id) { return roles_.counts_tokens(id); }))
        continue;
      while (!limit.holds(values)) {
        int64_t& longest = values[std::ranges::max(ids, {}, [&](int id) { return values[id]; })];
        if (longest < probe_size) break;
        longest /= 2;
      }
    }
  }

  Profile profile_at(std::span<const int64_t> values, std::optional<Range> tokens) const {
    Profile profile = given_;
    for (const auto& [name, input] : graph_.inputs) {
      auto& [min, opt, max] = profile.at(name);
      for (int axis = 0; axis < input->rank(); ++axis) {
        const int id = lone_symbol(input->shape[axis]).value_or(-1);
        if (roles_.past.contains(id) && (has_state_ || is_open(id))) min[axis] = 0;
        if (tokens && roles_.tokens.contains(id)) {
          min[axis] = tokens->min;
          max[axis] = tokens->max;
        }
        const int64_t size = input->shape[axis].evaluate(values);
        if (min[axis] < max[axis]) min[axis] = std::min(min[axis], std::max<int64_t>(size, 0));
        opt[axis] = std::clamp(size, min[axis], max[axis]);
      }
    }
    return profile;
  }

  const Graph& graph_;
  Roles roles_;
  Profile given_;
  bool has_state_;
  std::vector<int64_t> hints_;
};

/// Only a size that the model itself gives counts as fixed, since other shapes than a profile's
/// run.
TensorInfo declared(const Port& port, const onnx::ValueInfo& info) {
  TensorInfo result = {port.name, port.value->dtype, Dims(port.value->rank(), -1)};
  result.axis_names.assign(result.shape.size(), "?");
  if (info.shape && info.shape->size() == result.shape.size()) {
    for (size_t axis = 0; axis < result.shape.size(); ++axis) {
      const auto& [size, name] = (*info.shape)[axis];
      if (size >= 0 && port.value->shape[axis] == size) result.shape[axis] = size;
      if (!name.empty()) result.axis_names[axis] = name;
    }
  }
  return result;
}

/// Empty if the profile needs no change.
std::vector<Profile> phases_of(const onnx::Model& model, const Profile& given,
                               const StateNames& state) {
  const Profile profile = with_open_inputs(model.graph, given, probe_size);
  const bool has_open_axis = std::ranges::any_of(profile, [](const auto& entry) {
    return std::ranges::count(entry.second.max, open_end) > 0;
  });
  if (state.empty() && !has_open_axis) return {};

  ImportOptions options = import_within(profile);
  options.shares_caches = true;
  std::shared_ptr<ControlFlow> flow;
  try {
    flow = import_model(model, options);
  } catch (const Error&) {
    return {};  // The build reports it, if the probe's sizes are not to blame.
  }
  const std::map<size_t, size_t> positions = state_positions(model.graph, state);
  for (const auto& [output, input] : positions) {
    check_state(declared(flow->graph.outputs[output], model.graph.outputs[output]),
                declared(flow->graph.inputs[input], model.graph.inputs[input]));
  }
  Roles roles = find_roles(flow->graph, positions);
  if (roles.past.empty() && roles.tokens.empty()) return {};
  return Phases(flow->graph, std::move(roles), profile, !state.empty()).profiles();
}

}  // namespace

std::vector<Profile> decoder_profiles(const onnx::Model& model, const Settings& settings) {
  // A decoder takes tokens and a cache, and gives a result and that cache.
  const bool has_few_ports = model.graph.inputs.size() < 2 || model.graph.outputs.size() < 2;
  if (has_few_ports && settings.state.empty()) return {};

  std::vector<Profile> profiles = settings.profiles;
  if (profiles.empty()) profiles.emplace_back();
  bool is_decoder = false;
  for (size_t i = 0, count = profiles.size(); i < count; ++i) {
    const std::vector<Profile> phases = phases_of(model, profiles[i], settings.state);
    if (phases.empty()) continue;
    is_decoder = true;
    profiles[i] = phases.front();
    profiles.insert(profiles.end(), phases.begin() + 1, phases.end());
  }
  return is_decoder ? profiles : std::vector<Profile>();
}

}  // namespace quench
