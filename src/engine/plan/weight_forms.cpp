#include "engine/plan/weight_forms.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/limits.h"
#include "engine/weights/compact.h"

namespace quench {
namespace {

Tensor stand_in(DType dtype, const Dims& dims) {
  constexpr int64_t period = 4099;
  const Tensor pattern = Tensor::allocate(dtype, {period});
  for (int64_t i = 0; i < period; ++i) {
    pattern.set(i, 0.125 - static_cast<double>(i * 37 % 64) / 1024);
  }
  Tensor tensor = Tensor::allocate(dtype, dims);
  for (size_t at = 0; at < tensor.bytes.size(); at += pattern.bytes.size()) {
    std::memcpy(tensor.bytes.mutable_data() + at, pattern.bytes.data(),
                std::min(pattern.bytes.size(), tensor.bytes.size() - at));
  }
  return tensor;
}

}  // namespace

std::optional<Bytes> pack_weight_forms(Plan& plan) {
  const Compaction compaction(plan.model, plan.settings);
  nlohmann::json forms = nlohmann::json::array();
  std::vector<onnx::Initializer>& weights = plan.model.graph.initializers;
  for (size_t position = 0; position < weights.size(); ++position) {
    auto& [name, tensor] = weights[position];
    if (plan.missing_weights.contains(position)) {
      forms.push_back({{"position", position}, {"form", "absent"}, {"shape", tensor.dims}});
      tensor = {tensor.dtype, {0}};
    } else if (tensor.dtype == DType::f32 && compaction.rounds(name, tensor)) {
      forms.push_back({{"position", position}, {"form", "half"}});
      tensor = convert(tensor, compaction.half);
    }
  }
  if (forms.empty()) return std::nullopt;
  return Bytes::copy_of(forms.dump());
}

void unpack_weight_forms(const Bytes& section, Plan& plan) try {
  const auto check = [](bool holds) {
    if (!holds) fail("the plan is damaged: its list of weights does not fit its graph");
  };
  std::vector<onnx::Initializer>& weights = plan.model.graph.initializers;
  for (const nlohmann::json& entry : nlohmann::json::parse(section.text())) {
    const auto position = entry.at("position").get<size_t>();
    check(position < weights.size());
    Tensor& tensor = weights[position].tensor;
    if (entry.at("form") == "half") {
      check(is_half(tensor.dtype));
      tensor = convert(tensor, DType::f32);
      continue;
    }
    const auto dims = entry.at("shape").get<Dims>();
    check(entry.at("form") == "absent" && can_be_stripped(tensor.dtype) &&
          dims.size() <= limits::rank && plan.missing_weights.insert(position).second);
    tensor = stand_in(tensor.dtype, dims);
  }
} catch (const nlohmann::json::exception& error) {
  fail("the plan's list of weights is damaged: {}", error.what());
}

}  // namespace quench
