#include "tensorrt/metadata.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

constexpr const char* name_key = "tensorrt.name";
constexpr const char* verbosity_key = "tensorrt.profiling_verbosity";
constexpr const char* shape_values_key = "tensorrt.shape_values";
/// Followed by the output's name. The value is its rank, since the model has its length.
constexpr std::string_view shape_output_key = "tensorrt.shape_output.";
constexpr const char* max_batch_key = "tensorrt.max_batch_size";

constexpr std::array<std::string_view, 3> verbosity_names = {"LAYER_NAMES_ONLY", "NONE",
                                                             "DETAILED"};

/// Min, opt and max, by profile and input.
using StoredValues = std::vector<std::map<std::string, std::array<Dims, 3>>>;

std::string shape_values_text(const std::vector<Profile>& profiles) {
  StoredValues stored;
  for (const Profile& profile : profiles) {
    auto& inputs = stored.emplace_back();
    for (const auto& [name, range] : profile) inputs[name] = {range.min, range.opt, range.max};
  }
  return nlohmann::json(stored).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::vector<Profile> parse_shape_values(const std::string& text) try {
  std::vector<Profile> profiles;
  for (const auto& inputs : nlohmann::json::parse(text).get<StoredValues>()) {
    Profile& profile = profiles.emplace_back();
    for (const auto& [name, values] : inputs) profile[name] = {values[0], values[1], values[2]};
  }
  return profiles;
} catch (const nlohmann::json::exception& error) {
  fail("the model's metadata \"{}\" is damaged: {}", shape_values_key, error.what());
}

}  // namespace

void write_metadata(const PlanMetadata& metadata, Model& model) {
  const std::string_view verbosity = verbosity_names.at(static_cast<size_t>(metadata.verbosity));
  model.set_metadata(name_key, metadata.name);
  model.set_metadata(verbosity_key, std::string(verbosity));
  model.set_metadata(shape_values_key, shape_values_text(metadata.shape_values));
  for (const auto& [output, rank] : metadata.shape_outputs) {
    model.set_metadata(std::string(shape_output_key) + output, std::to_string(rank));
  }
  if (metadata.max_batch_size) {
    model.set_metadata(max_batch_key, std::to_string(*metadata.max_batch_size));
  }
}

PlanMetadata read_metadata(const Model& model) {
  PlanMetadata metadata;
  for (const auto& [key, value] : model.metadata()) {
    if (key == name_key) metadata.name = value;
    if (key == shape_values_key) metadata.shape_values = parse_shape_values(value);
    if (key.starts_with(shape_output_key)) {
      metadata.shape_outputs[key.substr(shape_output_key.size())] = value == "0" ? 0 : 1;
    }
    if (int64_t size = 0; key == max_batch_key) {
      std::from_chars(value.data(), value.data() + value.size(), size);
      if (size > 0) metadata.max_batch_size = size;
    }
    if (key != verbosity_key) continue;
    const auto* name = std::ranges::find(verbosity_names, value);
    if (name == verbosity_names.end()) continue;
    metadata.verbosity = static_cast<ProfilingVerbosity>(name - verbosity_names.begin());
  }
  return metadata;
}

}  // namespace quench::tensorrt
