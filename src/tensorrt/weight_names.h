#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace quench::tensorrt {

class Network;
struct BuilderConfig;

enum class WeightsRole : std::uint8_t { kernel, bias, shift, scale, constant, any };

/// What a network has been told about its weights.
struct WeightLabels {
  std::map<std::pair<const void*, int64_t>, std::string> names;  ///< By address and count.
  std::set<std::string> marked;  ///< As refittable, for BuilderFlag::refit_individual.
};

/// TensorRT's `setWeightsName`. Throws Error if other weights have that name.
void set_weights_name(Network& network, const void* values, int64_t count, const std::string& name);
/// Throws Error if no weights have that name.
void mark_refittable(Network& network, const std::string& name, bool is_refittable);

/// One layer's use of some weights. Layers that share weights have one name for them.
struct NamedWeight {
  std::string name;
  std::string layer;
  WeightsRole role = WeightsRole::constant;
  WeightInfo initializer;
};

/// What a refitter knows of an engine. It travels in the model's metadata.
struct RefitTable {
  bool is_refittable = false;  ///< Whether the build asked for it. A refitter works regardless.
  bool strips_plan = false;
  std::vector<NamedWeight> weights;
};

/// `model` is that of the network.
void write_refit_table(const Network& network, const BuilderConfig& config, Model& model);
/// Without metadata, each of the engine's weights is a constant layer of its own name.
RefitTable read_refit_table(const Engine& engine);

}  // namespace quench::tensorrt
