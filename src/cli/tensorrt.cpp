#include "cli/tensorrt.h"

#include <fmt/format.h>

#include <cstdlib>
#include <set>

#include "base/dtype.h"
#include "base/error.h"

namespace quench::tensorrt {

bool acts_as_8() {
  const char* setting = std::getenv("QUENCH_TENSORRT_API");
  const std::string_view api = setting != nullptr ? setting : "";
  if (!api.empty() && api != "8" && api != "10") {
    fail("QUENCH_TENSORRT_API is \"{}\", but must be 8 (for 7.x and 8.x scripts) or 10", api);
  }
  return api == "8";
}

std::string_view version() { return acts_as_8() ? "8.6.1" : "10.13.3.9"; }

std::string introduction() {
  return fmt::format("Quench {} is in use, with the interface of TensorRT {}", quench::version(),
                     version());
}

DType binding_type(DType dtype) {
  switch (dtype) {
    case DType::f16:
    case DType::bf16:
    case DType::f8e4m3fn:
    case DType::f8e8m0:
    case DType::boolean:
    case DType::u8:
    case DType::i8:
      return dtype;
    // An engine takes these a byte each, whereas TensorRT's INT4 is packed.
    case DType::u4:
    case DType::i4:
      return DType::i8;
    case DType::u32:
    case DType::u64:
    case DType::i64:
      return acts_as_8() ? DType::i32 : DType::i64;
    default:
      return is_float(dtype) ? DType::f32 : DType::i32;
  }
}

bool was_built_detailed(const Engine& engine) {
  const Model model = engine.model();
  const auto found = model.metadata().find(verbosity_key);
  return found != model.metadata().end() && found->second == "DETAILED";
}

std::vector<std::string> layer_names(const std::vector<Step>& steps) {
  constexpr size_t most_nodes = 6;
  std::vector<std::string> names;
  std::set<std::string> taken;
  for (const Step& step : steps) {
    std::vector<std::string> parts = step.nodes;
    if (parts.empty()) parts = {step.kind};
    if (parts.size() > most_nodes) parts = {parts.front(), "...", parts.back()};
    const std::string stem = fmt::format("{}", fmt::join(parts, " + "));
    std::string name = stem;
    for (int copy = 2; !taken.insert(name).second; ++copy) name = fmt::format("{} #{}", stem, copy);
    names.push_back(std::move(name));
  }
  return names;
}

std::vector<Dims> typical_shapes(const Engine& engine, size_t profile) {
  Shapes shapes;
  if (!engine.profiles().empty()) {
    for (const auto& [name, range] : engine.profiles().at(profile)) shapes[name] = range.opt;
  }
  return engine.complete_shapes(shapes);
}

}  // namespace quench::tensorrt
