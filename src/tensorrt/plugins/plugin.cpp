#include "tensorrt/plugins/plugin.h"

namespace quench::tensorrt {

std::string PluginKey::text() const {
  return fmt::format("plugin \"{}\" (version \"{}\"{})", name, version,
                     space.empty() ? "" : fmt::format(", namespace \"{}\"", space));
}

bool update_shapes(std::vector<PluginDesc>& descs, std::span<const Dims> shapes) {
  bool has_changed = false;
  for (size_t i = 0; i < descs.size(); ++i) {
    nv::Dims64& dims = descs[i].dims;
    if (dims.nbDims == std::ssize(shapes[i]) &&
        std::equal(dims.d, dims.d + dims.nbDims, shapes[i].begin()))
      continue;
    dims = to_nv(shapes[i]);
    has_changed = true;
  }
  return has_changed;
}

std::vector<PluginDesc> descs_of(std::span<const DType> types) {
  std::vector<PluginDesc> descs;
  for (const DType type : types)
    descs.push_back({{-1, {}}, to_nv(type), nv::TensorFormat::kLINEAR, 1});
  return descs;
}

int checked_output_count(int32_t count) {
  constexpr int most = 1 << 16;
  if (count < 1 || count > most) fail("a plugin cannot have {} outputs", count);
  return count;
}

}  // namespace quench::tensorrt
