#include "onnx/model.h"

#include <quench/quench.h>

#include "base/error.h"
#include "engine/plan.h"

namespace quench {

Model::Model(onnx::Model model) : model_(std::make_shared<const onnx::Model>(std::move(model))) {}

Model Model::read(const std::filesystem::path& path) {
  if (starts_as_plan(path)) {
    fail("\"{}\" is a plan, not an ONNX model. Load it instead of building it", path.string());
  }
  return Model(onnx::read_model(path));
}

Model Model::parse(std::span<const std::byte> bytes,
                   const std::optional<std::filesystem::path>& folder) {
  return Model(onnx::read_model(Bytes::copy_of(bytes.data(), bytes.size()), folder));
}

}  // namespace quench
