#include "engine/accuracy/samples.h"

#include <fmt/format.h>
#include <quench/accuracy.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/log.h"
#include "engine/settings/names.h"

namespace quench {
namespace {

std::string declared_shape_text(const std::vector<onnx::Dimension>& axes) {
  std::vector<std::string> sizes;
  for (const auto& [size, name] : axes) {
    sizes.push_back(size >= 0 ? std::to_string(size) : name.empty() ? "?" : name);
  }
  return fmt::format("[{}]", fmt::join(sizes, ","));
}

/// Gives the number of the model's batches that the tensor holds.
int64_t fit_shape(Tensor& tensor, const onnx::ValueInfo& input) {
  if (!input.shape) return 1;
  const std::vector<onnx::Dimension>& axes = *input.shape;
  Dims dims = tensor.dims;
  if (dims.size() + 1 == axes.size()) dims.insert(dims.begin(), 1);
  const bool is_stack = !dims.empty() && !axes.empty() && axes[0].size > 0 && dims[0] > 0 &&
                        dims[0] % axes[0].size == 0;
  bool fits = dims.size() == axes.size();
  for (size_t axis = is_stack ? 1 : 0; fits && axis < dims.size(); ++axis) {
    fits = axes[axis].size < 0 || axes[axis].size == dims[axis];
  }
  if (!fits) {
    fail("input \"{}\" has the shape {}, but the model takes {}", input.name,
         shape_text(tensor.dims), declared_shape_text(axes));
  }
  tensor.dims = dims;
  return is_stack ? dims[0] / axes[0].size : 1;
}

Tensor part_of(Tensor whole, int64_t part, int64_t parts) {
  if (parts == 1) return whole;
  const size_t bytes = whole.bytes.size() / parts;
  whole.dims[0] /= parts;
  return {whole.dtype, whole.dims, whole.bytes.slice(part * bytes, bytes)};
}

/// What the model has no input for, such as labels, is dropped.
std::vector<Feeds> fit_feeds(const onnx::Graph& graph, const Feeds& feeds) {
  std::vector<Feeds> batches;
  for (const onnx::ValueInfo& input : graph.inputs) {
    auto feed = feeds.find(input.name);
    // As numpy.savez names the arrays that it is given in order.
    if (feed == feeds.end()) feed = feeds.find(fmt::format("arr_{}", &input - graph.inputs.data()));
    if (graph.inputs.size() == 1 && feeds.size() == 1) feed = feeds.begin();
    if (feed == feeds.end()) {
      std::vector<std::string> names;
      for (const auto& [name, array] : feeds) names.push_back(name);
      fail("input \"{}\" is missing. It has [{}]", input.name, fmt::join(names, ", "));
    }
    Tensor tensor = to_tensor(feed->second);
    if (onnx::is_known(input.dtype) && is_native(input.dtype)) {
      tensor = to_width(tensor, input.dtype, input.name);
      if (tensor.dtype != input.dtype) {
        fail("input \"{}\" is {}, but the model takes {}. Convert it", input.name,
             to_string(tensor.dtype), to_string(input.dtype));
      }
    }
    const int64_t count = fit_shape(tensor, input);
    if (batches.empty()) batches.resize(count);
    if (count != std::ssize(batches)) {
      fail("input \"{}\" holds {} of the model's batches, but the inputs before it hold {}",
           input.name, count, batches.size());
    }
    for (int64_t i = 0; i < count; ++i) {
      Array& part = batches[i][input.name] = to_array(part_of(tensor, i, count));
      part.is_generated = feed->second.is_generated;
    }
  }
  if (batches.empty()) batches.emplace_back();
  return batches;
}

}  // namespace

Array to_array(const Tensor& tensor) {
  return {tensor.dtype, tensor.dims, tensor.bytes.data(), std::make_shared<Bytes>(tensor.bytes)};
}

Tensor to_tensor(const Array& array) {
  return {array.dtype, array.shape,
          Bytes(array.owner, array.data, size_in_bytes(array.dtype, array.shape))};
}

Tensor to_width(const Tensor& tensor, DType dtype, std::string_view input) {
  const bool floats = is_float(tensor.dtype) && is_float(dtype);
  const bool integers = is_integer(tensor.dtype) && is_integer(dtype);
  if (tensor.dtype == dtype || (!floats && !integers)) return tensor;

  Tensor converted = convert(tensor, dtype);
  const bool sign_differs = is_signed(tensor.dtype) != is_signed(dtype);
  for (int64_t i = 0, count = integers ? tensor.size() : 0; i < count; ++i) {
    const int64_t value = to_integer(tensor.get(i));
    if (value != to_integer(converted.get(i)) || (sign_differs && value < 0)) {
      fail("element {} of input \"{}\" does not fit the model's {}", i, input, to_string(dtype));
    }
  }
  return converted;
}

void with_sample(const Sample& sample, const std::function<void(const Feeds&)>& use) {
  try {
    use(sample.feeds);
  } catch (const Error& error) {
    fail("{} does not fit: {}", sample.name, error.what());
  }
}

std::vector<Sample> fit_samples(const onnx::Model& model, std::span<const Sample> samples) {
  std::vector<Sample> fitted;
  for (size_t i = 0; i < samples.size(); ++i) {
    Sample sample = samples[i];
    sample.name = sample.name.empty() ? fmt::format("sample {}", i)
                                      : fmt::format("the sample \"{}\"", sample.name);
    with_sample(sample, [&](const Feeds& feeds) {
      for (Feeds& batch : fit_feeds(model.graph, feeds))
        fitted.push_back({std::move(batch), sample.name});
    });
  }
  return fitted;
}

bool are_generated(const Feeds& feeds) {
  return !feeds.empty() &&
         std::ranges::all_of(feeds, [](const auto& feed) { return feed.second.is_generated; });
}

Profile profile_for(std::span<const Sample> samples) {
  Profile profile;
  for (const Sample& sample : samples) {
    for (const auto& [name, array] : sample.feeds) {
      const Dims& shape = array.shape;
      ShapeRange& range = profile.emplace(name, ShapeRange{shape, shape, shape}).first->second;
      for (size_t axis = 0; axis < std::min(shape.size(), range.opt.size()); ++axis) {
        range.min[axis] = std::min(range.min[axis], shape[axis]);
        range.max[axis] = std::max(range.max[axis], shape[axis]);
      }
    }
  }
  return profile;
}

LoadOptions quiet(const LoadOptions& options) {
  LoadOptions own = options;
  own.timing_cache.reset();
  own.dump_folder.clear();
  own.log = [log = Log(options.log)](Severity severity, std::string_view message) {
    if (severity <= Severity::warning) log.write(severity, message);
  };
  return own;
}

Feeds generate_feeds(const Engine& engine, const Shapes& shapes) {
  std::mt19937 random(0);
  std::uniform_real_distribution<double> uniform(-1, 1);
  Feeds feeds;
  size_t position = 0;
  for (const Dims& shape : engine.complete_shapes(shapes)) {
    const TensorInfo& input = engine.inputs()[position++];
    // Integers are mostly indices and masks, for which 1 is a valid value.
    const Tensor tensor = Tensor::filled(input.dtype, shape, int64_t{1});
    for (int64_t i = 0, count = is_float(input.dtype) ? tensor.size() : 0; i < count; ++i) {
      tensor.set(i, uniform(random));
    }
    feeds[input.name] = to_array(tensor);
    feeds[input.name].is_generated = true;
  }
  return feeds;
}

}  // namespace quench
