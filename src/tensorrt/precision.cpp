#include "tensorrt/precision.h"

#include <quench/accuracy.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "tensorrt/calibration.h"
#include "tensorrt/layers/kinds.h"

namespace quench::tensorrt {
namespace {

/// A type that a build uses only if its flag allows.
struct ReducedType {
  DType dtype;
  Precision precision;
  BuilderFlag flag;
  std::string_view flag_name;
};

constexpr ReducedType reduced_types[] = {
    {DType::f16, Precision::fp16, BuilderFlag::fp16, "BuilderFlag.FP16"},
    {DType::bf16, Precision::bf16, BuilderFlag::bf16, "BuilderFlag.BF16"},
    {DType::i8, Precision::int8, BuilderFlag::int8, "BuilderFlag.INT8"},
    {DType::f8e4m3fn, Precision::fp8, BuilderFlag::fp8, "BuilderFlag.FP8"}};

Precision float32_precision(const BuilderConfig& config) {
  return config.has(BuilderFlag::tf32) ? Precision::tf32 : Precision::fp32;
}

Precision allowed_float_precision(const BuilderConfig& config) {
  if (config.has(BuilderFlag::fp16)) return Precision::fp16;
  return config.has(BuilderFlag::bf16) ? Precision::bf16 : float32_precision(config);
}

std::optional<Precision> constraint_of(const Layer& layer, std::optional<DType> dtype,
                                       const BuilderConfig& config, const Log& log) {
  if (dtype == DType::f32) return float32_precision(config);
  // Integers keep the model's types.
  constexpr DType integers[] = {DType::i32, DType::i64, DType::boolean, DType::u8};
  if (!dtype || std::ranges::count(integers, *dtype) > 0) return std::nullopt;

  const auto* type = std::ranges::find(reduced_types, *dtype, &ReducedType::dtype);
  std::string remedy = "Use FLOAT, HALF, BF16, INT8 or FP8";
  if (type != std::end(reduced_types)) {
    if (config.has(type->flag)) return type->precision;
    remedy = fmt::format("Set {} (in trtexec, --{})", type->flag_name, to_string(type->precision));
  }
  const std::string message =
      fmt::format("layer \"{}\" is constrained to {}, which this build lacks. {}", layer.name,
                  data_type_name(*dtype), remedy);
  if (config.has(BuilderFlag::obey_precision_constraints)) throw Error(message);
  log.write(Severity::warning, message);
  return std::nullopt;
}

NodePrecisions layer_constraints(const Network& network, const BuilderConfig& config,
                                 const Model& model, const Log& log) {
  std::set<std::string> computed;
  for (const ModelNode& node : model.nodes())
    computed.insert(node.outputs.begin(), node.outputs.end());
  NodePrecisions chosen;
  for (const Layer& layer : network.layers()) {
    std::optional<DType> result;  // One type serves all the outputs.
    if (!layer.output_types.empty() && !layer.converts_output()) {
      result = layer.output_types.begin()->second;
    }
    const NodePrecision own = {constraint_of(layer, layer.precision, config, log),
                               constraint_of(layer, result, config, log)};
    const std::optional<TensorId> output = layer.first_output();
    if (own == NodePrecision() || !output) continue;
    // An added layer may have become several nodes, or none.
    const std::string& name = network.name_in_model(*output);
    if (computed.contains(name)) chosen[name] = own;
    if (layer.is_parsed()) continue;
    const std::string stem = inner_name(network.tensors()[*output].key, "");
    for (auto inner = computed.lower_bound(stem);
         inner != computed.end() && inner->starts_with(stem); ++inner) {
      chosen[*inner] = own;
    }
  }
  return chosen;
}

}  // namespace

void choose_precisions(const Network& network, const BuilderConfig& config, const Model& model,
                       BuildOptions& options) {
  const Log log(options.log);
  const bool is_strong = network.is_strongly_typed();
  for (const ReducedType& type : reduced_types) {
    if (!is_strong || !config.has(type.flag)) continue;
    log(Severity::warning, "{} is ignored, as a strongly typed network keeps its own types",
        type.flag_name);
  }
  options.precision = is_strong ? float32_precision(config) : allowed_float_precision(config);
  options.node_precisions = layer_constraints(network, config, model, log);

  const bool is_int8 = is_strong ? is_quantized(model) : config.has(BuilderFlag::int8);
  if (!is_int8 && (is_strong || !config.has(BuilderFlag::fp8))) return;
  if (!is_int8 && !is_quantized(model) && !has_scales(network, config)) {
    log(Severity::warning,
        "FP8 is not used, as there are no scales. Use a model with QuantizeLinear nodes, or give a "
        "calibrator (in trtexec, --calib)");
    return;
  }
  options.float_precision =
      std::exchange(options.precision, is_int8 ? Precision::int8 : Precision::fp8);
  if (!is_quantized(model)) options.scales = int8_scales(network, config, model, options);
}

}  // namespace quench::tensorrt
