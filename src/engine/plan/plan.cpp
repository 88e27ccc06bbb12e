#include "engine/plan/plan.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "engine/plan/plan_precisions.h"
#include "engine/plan/weight_forms.h"
#include "engine/settings/patterns.h"
#include "onnx/foreign_files.h"

namespace quench {
namespace {

using Json = nlohmann::json;

constexpr ContainerFormat plan_format = {"QUENCHPL", "plan", 2};
/// What is written unless a section needs more, so that earlier releases open it.
constexpr ContainerFormat first_plan_format = {plan_format.magic, plan_format.name, 1};
constexpr ContainerFormat timing_cache_format = {"QUENCHTC", "timing cache", 1};

enum SectionKind : uint32_t {
  settings_section = 1,
  graph_section = 2,
  weight_section = 3,
  precision_section = 4,
  weight_forms_section = 8,
  /// Plus a Cache::Kind. Sections from here on only save time, so unknown ones are harmless.
  learned_sections = 256,
  optimised_graph_section = 384,
};

/// A profile lists its inputs by position, since a name need not be the UTF-8 that JSON demands.
Json pack_profiles(const std::vector<Profile>& given, const onnx::Model& model) {
  Json profiles = Json::array();
  for (const Profile& profile : given) {
    Json& ranges = profiles.emplace_back(Json::array());
    for (const onnx::ValueInfo& input : model.graph.inputs) {
      Json& range = ranges.emplace_back();
      if (const auto found = profile.find(input.name); found != profile.end()) {
        range = {
            {"min", found->second.min}, {"opt", found->second.opt}, {"max", found->second.max}};
      }
    }
  }
  return profiles;
}

std::vector<Profile> unpack_profiles(const Json& json, const onnx::Model& model) {
  std::vector<Profile> profiles;
  for (const Json& ranges : json) {
    Profile& profile = profiles.emplace_back();
    for (size_t input = 0; input < model.graph.inputs.size(); ++input) {
      const Json& range = ranges.at(input);
      if (range.is_null()) continue;
      profile[model.graph.inputs[input].name] = {
          range.at("min").get<Dims>(), range.at("opt").get<Dims>(), range.at("max").get<Dims>()};
    }
  }
  return profiles;
}

StateNames unpack_state(const Json& json, const onnx::Graph& graph) {
  StateNames state;
  for (const auto& [output, input] : json.get<std::map<size_t, size_t>>()) {
    if (output >= graph.outputs.size() || input >= graph.inputs.size()) {
      fail("the plan's settings are damaged: its state is not among the model's ports");
    }
    state[graph.outputs[output].name] = graph.inputs[input].name;
  }
  return resolve_state(graph, state);
}

Bytes pack_settings(const Settings& settings, const onnx::Model& model) {
  Json json = {{"release", version()},
               {"precision", to_string(settings.precision)},
               {"effort", settings.effort},
               {"workspace_limit", settings.workspace_limit},
               {"profiles", pack_profiles(settings.profiles, model)}};
  if (!settings.state.empty()) json["state"] = state_positions(model.graph, settings.state);
  if (!settings.decoder_profiles.empty()) {
    json["decoder_profiles"] = pack_profiles(settings.decoder_profiles, model);
  }
  if (settings.compact) json["compact"] = true;
  return Bytes::copy_of(json.dump());
}

Settings unpack_settings(const Bytes& text, const onnx::Model& model) try {
  const Json json = Json::parse(text.text());
  Settings settings = {.precision = parse_precision(json.at("precision").get<std::string>()),
                       .effort = json.at("effort").get<int>(),
                       .workspace_limit = json.at("workspace_limit").get<size_t>()};
  settings.profiles = unpack_profiles(json.at("profiles"), model);
  settings.state = unpack_state(json.value("state", Json::array()), model.graph);
  settings.decoder_profiles = unpack_profiles(json.value("decoder_profiles", Json::array()), model);
  settings.compact = json.value("compact", false);
  return settings;
} catch (const Json::exception& error) {
  fail("the plan's settings are damaged: {}", error.what());
}

void append_learned(std::vector<Section>& sections, const Cache::Entries& entries) {
  for (const auto& [key, value] : entries) {
    sections.push_back({learned_sections + static_cast<uint32_t>(key.first), key.second, value});
  }
}

Cache::Entries learned_in(const std::vector<Section>& sections) {
  Cache::Entries entries;
  for (const Section& section : sections) {
    for (const Cache::Kind kind : {Cache::Kind::tactic, Cache::Kind::kernel}) {
      if (section.kind == learned_sections + static_cast<uint32_t>(kind)) {
        entries[{kind, section.key}] = section.content;
      }
    }
  }
  return entries;
}

const Bytes& required(const std::vector<Section>& sections, SectionKind kind) {
  const auto found = std::ranges::find(sections, kind, &Section::kind);
  if (found == sections.end()) fail("the plan is damaged: it lacks a section");
  return found->content;
}

void refuse_failed_download(const ContainerFormat& format, std::string_view file) {
  if (const auto mistake = onnx::describe_failed_download(file)) {
    fail("this is not a Quench {}: {}", format.name, *mistake);
  }
}

void refuse_foreign(std::string_view file) {
  refuse_failed_download(plan_format, file);
  if (plan_format.magic.starts_with(file.substr(0, plan_format.magic.size()))) return;
  if (file.starts_with("ftrt") || file.starts_with("ptrt")) {
    fail("this plan was made by NVIDIA's TensorRT. Delete it, and build again from the ONNX model");
  }
  if (const auto other = onnx::describe_foreign_file(file))
    fail("this is not a Quench plan: {}", *other);
  fail("this is not a Quench plan. If it is an ONNX model, build it instead of loading it");
}

}  // namespace

Container pack_plan(Plan plan) {
  const std::optional<Bytes> forms = pack_weight_forms(plan);
  const onnx::SplitModel split = onnx::split_model(plan.model);
  std::vector<Section> sections = {{settings_section, {}, pack_settings(plan.settings, plan.model)},
                                   {graph_section, {}, split.graph}};
  for (const Bytes& weight : split.weights) sections.push_back({weight_section, {}, weight});
  if (has_precision_choices(plan.settings)) {
    sections.push_back({precision_section, {}, pack_precision_choices(plan.settings)});
  }
  if (forms) sections.push_back({weight_forms_section, {}, *forms});
  for (const auto& [key, graph] : plan.graphs) {
    sections.push_back({optimised_graph_section, key, graph});
  }
  append_learned(sections, plan.learned);
  return {forms ? plan_format : first_plan_format, sections};
}

Plan unpack_plan(const Bytes& file) {
  const std::string_view content = onnx::without_ultralytics_header(file.text());
  refuse_foreign(content);
  // Behind a header, the weights have lost their alignment.
  const std::vector<Section> sections =
      read_container(plan_format, content.size() < file.size() ? Bytes::copy_of(content) : file);
  onnx::SplitModel split = {.graph = required(sections, graph_section)};
  for (const Section& section : sections) {
    if (section.kind == weight_section) split.weights.push_back(section.content);
  }
  Plan plan = {.model = onnx::join_model(split), .learned = learned_in(sections)};
  plan.settings = unpack_settings(required(sections, settings_section), plan.model);
  for (const Section& section : sections) {
    if (section.kind == precision_section) unpack_precision_choices(section.content, plan.settings);
    if (section.kind == optimised_graph_section) plan.graphs[section.key] = section.content;
    if (section.kind == weight_forms_section) {
      unpack_weight_forms(section.content, plan);
      plan.is_all_in_file = false;
    }
  }
  return plan;
}

bool starts_as_plan(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) &&
         onnx::without_ultralytics_header(map_file(path).text()).starts_with(plan_format.magic);
}

Cache::Entries tactics_among(Cache::Entries entries) {
  std::erase_if(entries,
                [](const auto& entry) { return entry.first.first != Cache::Kind::tactic; });
  return entries;
}

bool starts_as_timing_cache(const Bytes& file) {
  const std::string_view magic = timing_cache_format.magic;
  return magic.starts_with(file.text().substr(0, magic.size()));
}

Container pack_timing_cache(const Cache::Entries& entries) {
  std::vector<Section> sections;
  append_learned(sections, entries);
  return {timing_cache_format, sections};
}

Cache::Entries unpack_timing_cache(const Bytes& file) {
  refuse_failed_download(timing_cache_format, file.text());
  return tactics_among(learned_in(read_container(timing_cache_format, file)));
}

}  // namespace quench
