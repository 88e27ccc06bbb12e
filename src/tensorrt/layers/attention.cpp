// Attention, and the layers that prepare its operands. All take [batch, heads, tokens, depth].

#include <limits>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

enum class CausalMask : std::uint8_t { none, upper_left, lower_right };
constexpr int mask_input = 3;

void require_heads(const LayerWriter& layer, int inputs) {
  for (int i = 0; i < inputs; ++i) {
    if (layer.rank(i) == 4) continue;
    fail("input {} needs the axes batch, head, token and depth, but it is {}", i,
         tuple_text(layer.shape(i)));
  }
}

/// [queries, keys], with the last query on the last key.
Name lower_right_triangle(LayerWriter& layer) {
  const Name queries = layer.sizes(layer.input(0), 2, 3);
  const Name keys = layer.sizes(layer.input(1), 2, 3);
  const Name all =
      layer.node("Expand", {layer.number(int64_t{1}, DType::boolean), layer.join({queries, keys})});
  const Name earlier = layer.reshape(layer.node("Sub", {keys, queries}), layer.list(Dims()));
  return layer.node("Trilu", {all, earlier}, {attribute("upper", 0)});
}

/// The given mask and a lower right triangle in one. Empty if there is neither.
Name attention_mask(LayerWriter& layer, CausalMask causal, DType type) {
  const bool is_added = layer.has_input(mask_input) && layer.dtype(mask_input) != DType::boolean;
  Name given;
  if (layer.has_input(mask_input)) {
    given = layer.input_as(mask_input, is_added ? type : DType::boolean);
    // ONNX pads a mask that is short of keys, where TensorRT's clients count on a broadcast.
    given = layer.node("Expand", {given, layer.sizes(layer.input(1), 2, 3)});
  }
  if (causal != CausalMask::lower_right) return given;
  Name triangle = lower_right_triangle(layer);
  if (given.empty()) return triangle;
  if (!is_added) return layer.node("And", {triangle, given});
  const Name never = layer.number(-std::numeric_limits<double>::infinity(), type);
  return layer.node("Where", {triangle, given, never});
}

/// The heads that share keys are stacked along the tokens.
Name unnormalized_attention(LayerWriter& layer, const Name& q, const Name& k, const Name& v) {
  const Name stacked = layer.reshape(
      q, layer.join({layer.sizes(k, 0, 2), layer.list(Dims{-1}), layer.sizes(q, 3, 4)}));
  const Name scores = layer.node("MatMul", {stacked, layer.transpose(k, {0, 1, 3, 2})});
  return layer.reshape(layer.node("MatMul", {scores, v}),
                       layer.join({layer.sizes(q, 0, 3), layer.sizes(v, 3, 4)}));
}

/// Callers scale the queries themselves.
Results attention_layer(LayerWriter& layer) {
  require_heads(layer, 3);
  const LayerSettings& settings = layer.settings();
  const auto causal = static_cast<CausalMask>(checked_member(*settings.mode, 3, "CausalMaskKind"));
  const DType type = promoted(promoted(layer.dtype(0), layer.dtype(1)), layer.dtype(2));
  const Name q = layer.input_as(0, type);
  const Name k = layer.input_as(1, type);
  const Name v = layer.input_as(2, type);
  const Name mask = attention_mask(layer, causal, type);
  if (checked_member(settings.operation, 2, "AttentionNormalizationOp") == 0) {
    if (!mask.empty() || causal != CausalMask::none) fail("a mask needs the normalization SOFTMAX");
    return unnormalized_attention(layer, q, k, v);
  }
  return layer.node("Attention", {q, k, v, mask},
                    {real_attribute("scale", 1),
                     attribute("is_causal", causal == CausalMask::upper_left ? 1 : 0)});
}

Results rotary_embedding_layer(LayerWriter& layer) {
  require_heads(layer, 1);
  const LayerSettings& settings = layer.settings();
  if (*settings.count < 0) fail("its rotary_embedding_dim may not be {}", *settings.count);
  const DType type = layer.dtype(0);
  return layer.node("RotaryEmbedding",
                    {layer.input(0), layer.input_as(1, type), layer.input_as(2, type),
                     layer.has_input(3) ? layer.input_as(3, DType::i64) : ""},
                    {attribute("interleaved", settings.interleaved ? 1 : 0),
                     attribute("rotary_embedding_dim", *settings.count)});
}

Results kv_cache_update_layer(LayerWriter& layer) {
  require_heads(layer, 2);
  checked_member(*layer.settings().mode, 1, "KVCacheMode");
  return layer.node("TensorScatter", {layer.input(0), layer.input_as(1, layer.dtype(0)),
                                      layer.input_as(2, DType::i64)});
}

}  // namespace

std::vector<LayerKind> attention_layers() {
  using enum LayerType;
  constexpr Batch batch = Batch::explicit_only;
  return {
      {attention, "Attention", attention_layer, 3, 4, batch},
      {kv_cache_update, "KVCacheUpdate", kv_cache_update_layer, 3, 3, batch},
      {rotary_embedding, "RotaryEmbedding", rotary_embedding_layer, 3, 4, batch},
  };
}

}  // namespace quench::tensorrt
