#pragma once

#include <quench/quench.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorrt/config.h"

namespace quench::trtexec {

/// By input name, which may hold one `*`.
struct ProfileFlags {
  Shapes min;
  Shapes opt;
  Shapes max;
};

/// By layer name, which may hold one `*`.
using LayerTypes = std::map<std::string, DType>;

/// The command line. What was left out is empty.
struct Options {
  bool help = false;
  bool verbose = false;
  std::vector<std::string> ignored;  ///< Flags that mean nothing here.

  std::vector<std::string> plugins;
  std::string onnx;
  std::string save_engine;
  std::string load_engine;
  std::string timing_cache;
  LoadOptions setting;
  tensorrt::BuilderConfig build;  ///< But for the profiles and the caches.
  bool strongly_typed = false;
  std::string calibration_cache;
  LayerTypes layer_precisions;
  LayerTypes layer_output_types;
  std::vector<ProfileFlags> profiles;
  ProfileFlags calibration_shapes;
  int calibration_profile = 0;
  std::vector<DType> input_types;
  std::vector<DType> output_types;

  bool skip_inference = false;
  bool time_deserialize = false;
  Shapes shapes;
  std::map<std::string, std::string> input_files;
  TraceOptions trace = {{.warm_up_seconds = 0.2, .seconds = 3, .least_runs = 10}};
  int average_runs = 10;
  std::vector<double> percentiles = {90, 95, 99};

  bool dump_output = false;
  bool dump_bindings = false;
  bool dump_shapes = false;
  bool dump_profile = false;
  bool dump_layers = false;
  std::string export_times;
  std::string export_output;
  std::string export_profile;
  std::string export_layers;
};

/// Throws Error, naming the flag.
Options parse_options(const std::vector<std::string>& arguments);
std::string help_text();

/// As the flags spell it: "fp32".
std::string binding_type_name(DType dtype);

/// Whether the name is the pattern, in which one `*` stands for any text.
bool matches(std::string_view pattern, std::string_view name);

/// The entry with that very name, or else one that matches it. Null if there is none.
template <typename T>
const T* find_for(const std::map<std::string, T>& entries, const std::string& name) {
  if (const auto exact = entries.find(name); exact != entries.end()) return &exact->second;
  for (const auto& [pattern, value] : entries) {
    if (matches(pattern, name)) return &value;
  }
  return nullptr;
}

/// Describes the first of the patterns that no input's name matches.
std::optional<std::string> describe_stray_name(const std::vector<std::string>& patterns,
                                               const std::vector<std::string>& inputs);

template <typename T>
std::vector<std::string> patterns_of(const std::map<std::string, T>& entries) {
  std::vector<std::string> patterns;
  for (const auto& entry : entries) patterns.push_back(entry.first);
  return patterns;
}

}  // namespace quench::trtexec
