#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/model.h"
#include "tensorrt/network.h"

/// Each type of layer that can be added, and the ONNX nodes that it becomes.
namespace quench::tensorrt {

class LayerWriter;

/// The operator set that those nodes are written in.
inline constexpr int64_t layers_opset = 23;
inline constexpr int any_number = std::numeric_limits<int>::max();

/// Of a tensor in a model.
using Name = std::string;

/// What a layer's function returns: one result or several.
struct Results : std::vector<Name> {
  Results(Name only) : vector{std::move(only)} {}  // NOLINT(google-explicit-constructor)
  explicit Results(std::vector<Name> all) : vector(std::move(all)) {}
  Results(std::initializer_list<Name> all) : vector(all) {}
};

enum class Batch : std::uint8_t { any, explicit_only };

struct LayerKind {
  LayerType type;
  std::string_view name;  ///< As in a default layer name.
  /// Null for a layer whose nodes to_onnx.cpp writes.
  Results (*lower)(LayerWriter& layer);
  int least_inputs = 1;
  int most_inputs = 1;
  Batch batch = Batch::any;
  int outputs = 1;
};

// One for each file.
std::vector<LayerKind> attention_layers();
std::vector<LayerKind> boundary_layers();
std::vector<LayerKind> indexing_layers();
std::vector<LayerKind> plugin_layers();
std::vector<LayerKind> pointwise_layers();
std::vector<LayerKind> reducing_layers();
std::vector<LayerKind> shaping_layers();
std::vector<LayerKind> window_layers();

/// Throws Error for a type that cannot be added.
const LayerKind& layer_kind(LayerType type);

/// Types are wanted while a layer is half set up, when its weights may not yet fit.
enum class Purpose : std::uint8_t { types, build };

/// An added layer's nodes and initializers. They read and give tensors by their keys. Throws
/// LayerError.
onnx::Graph lower_layer(const Network& network, Deduction& deduction, LayerId id, Purpose purpose);

/// The tensors among a layer's nodes are named after its first output, with this between.
inline constexpr char inner_mark = '#';
inline Name inner_name(const Name& stem, std::string_view part) {
  return stem + inner_mark + std::string(part);
}

// Loops and conditionals

bool is_boundary(LayerType type);
bool gives_last_value(const Layer& loop_output);
std::optional<TensorId> trip_limit_of(const Network& network, ConstructId loop, TripLimit kind);
/// For the inner names of a construct's own nodes.
Name construct_stem(ConstructId id);
inline Name trip_name(ConstructId loop) { return inner_name(construct_stem(loop), "trip"); }
/// What the Loop node calls a recurrence's last value, or the stack for a loop output.
inline Name after_loop(const Name& key) { return inner_name(key, "after"); }

}  // namespace quench::tensorrt
