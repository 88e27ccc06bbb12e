#pragma once

#include <cstdint>
#include <string_view>

namespace quench::tensorrt {

enum class LayerType : std::uint8_t {
  convolution = 0,
  cast = 1,
  activation = 2,
  pooling = 3,
  lrn = 4,
  scale = 5,
  softmax = 6,
  deconvolution = 7,
  concatenation = 8,
  elementwise = 9,
  unary = 11,
  padding = 12,
  shuffle = 13,
  reduce = 14,
  topk = 15,
  gather = 16,
  matrix_multiply = 17,
  constant = 19,
  identity = 20,
  plugin_v2 = 21,
  slice = 22,
  shape = 23,
  parametric_relu = 24,
  resize = 25,
  trip_limit = 26,
  recurrence = 27,
  iterator = 28,
  loop_output = 29,
  select = 30,
  fill = 31,
  quantize = 32,
  dequantize = 33,
  condition = 34,
  conditional_input = 35,
  conditional_output = 36,
  scatter = 37,
  einsum = 38,
  assertion = 39,
  one_hot = 40,
  non_zero = 41,
  grid_sample = 42,
  nms = 43,
  reverse_sequence = 44,
  normalization = 45,
  plugin_v3 = 46,
  squeeze = 47,
  unsqueeze = 48,
  cumulative = 49,
  attention = 52,  ///< TensorRT's ATTENTION_OUTPUT.
  rotary_embedding = 53,
  kv_cache_update = 54,
  fully_connected = 100,  ///< Release 8 has it as 1.
  shape_output = 101,     ///< Only the build adds it. See shape_outputs.h.
};

/// The kind of layer that TensorRT's parser makes of an ONNX operator. One that has no layer of its
/// own would be a plugin.
LayerType layer_type(std::string_view op_type);

}  // namespace quench::tensorrt
