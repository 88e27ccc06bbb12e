#include "cli/feeds.h"

#include <quench/accuracy.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "cli/flags.h"
#include "cli/npy.h"

namespace quench::cli {
namespace {

Tensor to_width_of(const TensorInfo& input, const Tensor& tensor) {
  Tensor converted = to_width(tensor, input.dtype, input.name);
  if (converted.dtype != tensor.dtype) {
    Log()(Severity::info, "converted input \"{}\" from {} to {}", input.name,
          to_string(tensor.dtype), to_string(input.dtype));
  }
  return converted;
}

}  // namespace

NamedTensors read_inputs(const std::vector<std::string>& flags) {
  NamedTensors tensors;
  for (const std::string& flag : flags) {
    const auto [name, file] = parse_input(flag);
    if (!tensors.emplace(name, read_npy(file)).second) fail("input \"{}\" is given twice", name);
  }
  return tensors;
}

Feeds to_feeds(const Engine& engine, const NamedTensors& tensors) {
  Feeds feeds;
  for (const auto& [name, tensor] : tensors) {
    const auto input = std::ranges::find(engine.inputs(), name, &TensorInfo::name);
    feeds[name] = to_array(input == engine.inputs().end() ? tensor : to_width_of(*input, tensor));
  }
  return feeds;
}

void add_generated_feeds(const Engine& engine, const std::vector<Dims>& shapes, Feeds& feeds) {
  Shapes named;
  for (size_t i = 0; i < shapes.size(); ++i) named[engine.inputs()[i].name] = shapes[i];
  feeds.merge(generate_feeds(engine, named));
}

std::vector<std::filesystem::path> output_paths(const Model& model,
                                                const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::set<std::string> taken;
  for (const ModelPort& output : model.outputs()) {
    const std::string stem = safe_file_name(output.name);
    std::string name = stem;
    for (int copy = 2; !taken.insert(name).second; ++copy) name = fmt::format("{}-{}", stem, copy);
    paths.push_back(folder / (name + ".npy"));
  }
  return paths;
}

std::vector<std::filesystem::path> write_outputs(const Engine& engine,
                                                 const std::vector<Array>& outputs,
                                                 const std::filesystem::path& folder) {
  make_folder(folder);
  std::vector<std::filesystem::path> paths = output_paths(engine.model(), folder);
  for (size_t i = 0; i < outputs.size(); ++i) write_npy(paths.at(i), to_tensor(outputs[i]));
  return paths;
}

}  // namespace quench::cli
