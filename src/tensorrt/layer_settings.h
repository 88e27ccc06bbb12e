#pragma once

#include <quench/quench.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "tensorrt/layer_type.h"

namespace quench::tensorrt {

class Plugin;

/// TensorRT's Weights: a flat list that the caller keeps alive until the build returns.
struct Weights {
  DType dtype = DType::f32;
  const void* values = nullptr;
  int64_t count = 0;
};

/// What the getters and setters of all of TensorRT's layer classes read and write. Each type of
/// layer heeds its own few. Enumerations have TensorRT's values, and are checked when the layer
/// becomes nodes. What is absent has a default that depends on the layer: see `with_defaults`.
struct LayerSettings {
  /// ActivationType, PoolingType, TripLimit, LoopOutput, or the layer's kind of Operation.
  int64_t operation = 0;
  int64_t second_operation = 0;  ///< The MatrixOperation of input 1.
  /// PaddingMode, ScaleMode, SampleMode, GatherMode, ScatterMode, BoundingBoxFormat, CausalMaskKind
  /// or KVCacheMode.
  std::optional<int64_t> mode;
  std::optional<DType> to_type;  ///< Of the result, or of the indices that it has.

  std::optional<int64_t> axis;
  std::optional<int64_t> axis_mask;
  /// Output channels; TopK's k; the window of LRN; the most boxes that NMS considers; the depth
  /// that is rotated; a plugin's shape inputs, which are its last.
  std::optional<int64_t> count;
  int64_t groups = 1;
  int64_t elementwise_axes = 0;
  bool keeps_axes = false;
  bool reverse = false;
  bool exclusive = false;
  bool interleaved = false;
  bool decomposable = false;  ///< It has no effect.

  std::optional<Scalar> alpha;
  std::optional<Scalar> beta;
  double lrn_bias = 1;
  double epsilon = 1e-5;
  std::string equation;
  std::string message;

  Weights kernel;  ///< Also a constant's elements, and a scale.
  Weights bias;    ///< Also a shift.
  Weights power;

  // Windows, padding and slices
  Dims window;
  Dims strides;
  Dims dilations;
  Dims pre_padding;
  Dims post_padding;
  bool excludes_padding = true;
  double blend_factor = 0;
  Dims start;
  std::optional<Dims> slice_axes;

  /// Of the result; for a shuffle, of its reshape.
  std::optional<Dims> shape;
  bool zero_is_placeholder = true;
  Dims first_transpose = {0, 1, 2, 3, 4, 5, 6, 7};
  Dims second_transpose = {0, 1, 2, 3, 4, 5, 6, 7};

  // Resampling
  std::vector<float> scales;
  std::optional<int64_t> interpolation;
  int64_t coordinate_transformation = 1;  ///< ASYMMETRIC
  int64_t single_pixel_selector = 0;      ///< FORMULA
  int64_t nearest_rounding = 2;           ///< FLOOR
  double cubic_coefficient = -0.75;
  bool excludes_outside = false;
  bool aligns_corners = false;

  std::shared_ptr<Plugin> plugin;
  /// Of a plugin's inputs and outputs, over all the profiles, if there are any. The build sets
  /// them.
  std::optional<std::vector<ShapeRange>> plugin_ranges;
};

// Front ends reach the settings by name, which spares binding each of TensorRT's hundreds of
// accessors.

template <typename... Types>
using SettingOf = std::variant<Types LayerSettings::*...>;
using AnySetting = SettingOf<bool, int64_t, double, std::string, Dims, std::vector<float>, Weights,
                             std::optional<int64_t>, std::optional<Dims>, std::optional<DType>,
                             std::optional<Scalar>>;

AnySetting setting_named(std::string_view name);

enum class SampleMode : std::uint8_t { strict_bounds, wrap, clamp, fill, reflect };
enum class TripLimit : std::uint8_t { count, condition };
enum class LoopOutput : std::uint8_t { last_value, concatenate, reverse };

/// Gives a new layer's strides, dilations and padding, which follow from its window.
void complete_window(LayerType type, LayerSettings& settings);

/// Whether `with_defaults` needs the rank of input 0.
bool defaults_need_rank(LayerType type, const LayerSettings& settings);
LayerSettings with_defaults(LayerType type, LayerSettings settings, int64_t rank);

/// A setting and an input may give the same thing, and the later of the two holds. This is that
/// input, for a `field` of `settings`.
std::optional<size_t> rival_input(LayerType type, const LayerSettings& settings, const void* field);

}  // namespace quench::tensorrt
