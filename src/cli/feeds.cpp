#include "cli/feeds.h"

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "cli/flags.h"
#include "cli/npy.h"

namespace quench::cli {
namespace {

/// A tensor of another family is left as it is, for the engine to refuse.
Tensor to_width_of(const TensorInfo& input, const Tensor& tensor) {
  const bool floats = is_float(tensor.dtype) && is_float(input.dtype);
  const bool integers = is_integer(tensor.dtype) && is_integer(input.dtype);
  if (tensor.dtype == input.dtype || (!floats && !integers)) return tensor;

  Tensor converted = convert(tensor, input.dtype);
  const bool sign_differs = is_signed(tensor.dtype) != is_signed(input.dtype);
  for (int64_t i = 0, count = integers ? tensor.size() : 0; i < count; ++i) {
    const int64_t value = to_integer(tensor.get(i));
    if (value != to_integer(converted.get(i)) || (sign_differs && value < 0)) {
      fail("element {} of input \"{}\" does not fit the model's {}", i, input.name,
           to_string(input.dtype));
    }
  }
  Log()(Severity::info, "converted input \"{}\" from {} to {}", input.name, to_string(tensor.dtype),
        to_string(input.dtype));
  return converted;
}

}  // namespace

Array to_array(const Tensor& tensor) {
  return {tensor.dtype, tensor.dims, tensor.bytes.data(), std::make_shared<Bytes>(tensor.bytes)};
}

Tensor to_tensor(const Array& array) {
  return {array.dtype, array.shape,
          Bytes(array.owner, array.data, size_in_bytes(array.dtype, array.shape))};
}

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
  std::mt19937 random(0);
  std::uniform_real_distribution<double> uniform(-1, 1);
  for (size_t position = 0; position < shapes.size(); ++position) {
    const TensorInfo& input = engine.inputs()[position];
    if (feeds.contains(input.name)) continue;
    // Integers are mostly indices and masks, for which 1 is a valid value.
    const Tensor tensor = Tensor::filled(input.dtype, shapes[position], int64_t{1});
    for (int64_t i = 0, count = is_float(input.dtype) ? tensor.size() : 0; i < count; ++i) {
      tensor.set(i, uniform(random));
    }
    feeds[input.name] = to_array(tensor);
  }
}

std::vector<std::filesystem::path> write_outputs(const Engine& engine,
                                                 const std::vector<Array>& outputs,
                                                 const std::filesystem::path& folder) {
  make_folder(folder);
  std::vector<std::filesystem::path> paths;
  std::set<std::string> taken;
  for (const Array& output : outputs) {
    const std::string stem = safe_file_name(engine.outputs()[paths.size()].name);
    std::string name = stem;
    for (int copy = 2; !taken.insert(name).second; ++copy) name = fmt::format("{}-{}", stem, copy);
    paths.push_back(folder / (name + ".npy"));
    write_npy(paths.back(), to_tensor(output));
  }
  return paths;
}

}  // namespace quench::cli
