#include "tensorrt/layer_settings.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"

namespace quench::tensorrt {
namespace {

/// Alpha and beta, by ActivationType.
std::pair<double, double> activation_defaults(int64_t type) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  switch (type) {
    case 3:  // LEAKY_RELU
      return {0.01, 0};
    case 5:  // SELU
      return {1.6732632423543772, 1.0507009873554805};
    case 8:  // CLIP
      return {-infinity, infinity};
    case 9:  // HARD_SIGMOID
      return {0.2, 0.5};
    default:
      return {1, 1};
  }
}

template <typename T, typename Value>
void default_to(std::optional<T>& setting, Value value) {
  if (!setting) setting = value;
}

}  // namespace

AnySetting setting_named(std::string_view name) {
  using S = LayerSettings;
  using Row = std::pair<std::string_view, AnySetting>;
  static constexpr Row fields[] = {
      {"aligns_corners", &S::aligns_corners},
      {"alpha", &S::alpha},
      {"axis", &S::axis},
      {"axis_mask", &S::axis_mask},
      {"beta", &S::beta},
      {"bias", &S::bias},
      {"blend_factor", &S::blend_factor},
      {"coordinate_transformation", &S::coordinate_transformation},
      {"count", &S::count},
      {"cubic_coefficient", &S::cubic_coefficient},
      {"decomposable", &S::decomposable},
      {"dilations", &S::dilations},
      {"elementwise_axes", &S::elementwise_axes},
      {"epsilon", &S::epsilon},
      {"equation", &S::equation},
      {"excludes_outside", &S::excludes_outside},
      {"excludes_padding", &S::excludes_padding},
      {"exclusive", &S::exclusive},
      {"first_transpose", &S::first_transpose},
      {"groups", &S::groups},
      {"interleaved", &S::interleaved},
      {"interpolation", &S::interpolation},
      {"keeps_axes", &S::keeps_axes},
      {"kernel", &S::kernel},
      {"lrn_bias", &S::lrn_bias},
      {"message", &S::message},
      {"mode", &S::mode},
      {"nearest_rounding", &S::nearest_rounding},
      {"operation", &S::operation},
      {"post_padding", &S::post_padding},
      {"power", &S::power},
      {"pre_padding", &S::pre_padding},
      {"reverse", &S::reverse},
      {"scales", &S::scales},
      {"second_operation", &S::second_operation},
      {"second_transpose", &S::second_transpose},
      {"shape", &S::shape},
      {"single_pixel_selector", &S::single_pixel_selector},
      {"slice_axes", &S::slice_axes},
      {"start", &S::start},
      {"strides", &S::strides},
      {"to_type", &S::to_type},
      {"window", &S::window},
      {"zero_is_placeholder", &S::zero_is_placeholder},
  };
  const auto* found = std::ranges::find(fields, name, &Row::first);
  if (found == std::end(fields)) fail("a layer has no setting \"{}\"", name);
  return found->second;
}

void complete_window(LayerType type, LayerSettings& settings) {
  const size_t rank = settings.window.size();
  if (rank == 0) return;
  // TensorRT's header says 1 for a pool too, but its samples and its clients count on the window.
  settings.strides = type == LayerType::pooling ? settings.window : Dims(rank, 1);
  settings.dilations.assign(rank, 1);
  settings.pre_padding.assign(rank, 0);
  settings.post_padding.assign(rank, 0);
}

bool defaults_need_rank(LayerType type, const LayerSettings& settings) {
  if (type == LayerType::softmax) return !settings.axis_mask;
  return (type == LayerType::concatenation || type == LayerType::scale) && !settings.axis;
}

LayerSettings with_defaults(LayerType type, LayerSettings settings, int64_t rank) {
  const int64_t channel_axis = std::clamp<int64_t>(rank - 3, 0, 62);
  switch (type) {
    case LayerType::activation:
      default_to(settings.alpha, activation_defaults(settings.operation).first);
      default_to(settings.beta, activation_defaults(settings.operation).second);
      break;
    case LayerType::concatenation:
    case LayerType::scale:
      default_to(settings.axis, channel_axis);
      break;
    case LayerType::softmax:
      default_to(settings.axis_mask, int64_t{1} << channel_axis);
      break;
    case LayerType::grid_sample:
      default_to(settings.interpolation, 1);  // LINEAR
      default_to(settings.mode, static_cast<int64_t>(SampleMode::fill));
      break;
    case LayerType::nms:
      default_to(settings.count, 5000);
      [[fallthrough]];
    case LayerType::non_zero:
    case LayerType::topk:
      default_to(settings.to_type, DType::i32);
      break;
    case LayerType::quantize:
      default_to(settings.to_type, DType::i8);
      [[fallthrough]];
    case LayerType::dequantize:
      default_to(settings.axis, -1);
      break;
    default:
      break;
  }
  default_to(settings.mode, 0);
  default_to(settings.axis, 0);
  default_to(settings.axis_mask, 0);
  default_to(settings.count, 0);
  default_to(settings.interpolation, 0);
  default_to(settings.alpha, 0.0);
  default_to(settings.beta, 1.0);
  return settings;
}

std::optional<size_t> rival_input(LayerType type, const LayerSettings& settings,
                                  const void* field) {
  std::vector<const void*> by_input;
  if (type == LayerType::shuffle) by_input = {nullptr, &settings.shape};
  if (type == LayerType::topk) by_input = {nullptr, &settings.count};
  if (type == LayerType::fill) by_input = {&settings.shape, &settings.alpha, &settings.beta};
  if (type == LayerType::slice) {
    by_input = {nullptr,           &settings.start, &settings.shape,
                &settings.strides, nullptr,         &settings.slice_axes};
  }
  const auto found = std::ranges::find(by_input, field);
  return found == by_input.end() ? std::nullopt : std::optional<size_t>(found - by_input.begin());
}

}  // namespace quench::tensorrt
