#include "cli/pictures.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "cli/embedded.h"
#include "cli/npy.h"
#include "cli/python.h"
#include "engine/accuracy/samples.h"
#include "engine/settings/names.h"

namespace quench::cli {
namespace {

/// What the model's input says of its pictures.
struct PictureInput {
  std::string name;
  DType dtype = DType::f32;
  std::optional<int64_t> batch;  ///< Absent if it has no such axis.
  bool channels_first = true;
  int64_t channels = 3;
  Dims size;  ///< -1 where it is dynamic.
};

PictureInput picture_input(const Model& model) {
  const std::vector<ModelPort> inputs = model.inputs();
  if (inputs.size() != 1) {
    fail("pictures are samples only of a model with one input, and this has {}. Use .npz files",
         inputs.size());
  }
  const Dims shape = inputs[0].shape.value_or(Dims());
  const auto counts_channels = [&](size_t i) {
    return shape.rbegin()[i] == 1 || shape.rbegin()[i] == 3;
  };
  if (shape.size() < 3 || shape.size() > 4 || !(counts_channels(2) || counts_channels(0))) {
    fail(
        "input \"{}\" has the shape {}, but pictures need [N,C,H,W] or [N,H,W,C] with 1 or 3 "
        "channels. Use .npy files",
        inputs[0].name, shape_text(shape));
  }
  PictureInput input = {inputs[0].name, inputs[0].dtype.value_or(DType::f32)};
  if (shape.size() == 4) input.batch = std::max<int64_t>(shape[0], 1);
  input.channels_first = counts_channels(2);
  input.channels = shape.rbegin()[input.channels_first ? 2 : 0];
  const auto end = shape.end() - (input.channels_first ? 0 : 1);
  input.size = {end - 2, end};
  return input;
}

std::vector<double> for_each_channel(std::vector<double> values, double otherwise,
                                     std::string_view flag, int64_t channels) {
  if (values.size() <= 1) values.assign(channels, values.empty() ? otherwise : values[0]);
  if (std::ssize(values) != channels) {
    fail("{} has {} values, but the model's pictures have {} channels", flag, values.size(),
         channels);
  }
  return values;
}

/// Empty if each picture keeps its own.
Dims picture_size(const PictureInput& input, const Dims& asked) {
  if (asked.empty()) {
    if (std::ranges::min(input.size) > 0) return input.size;
    if (std::ranges::max(input.size) < 0 && input.batch.value_or(1) == 1) return {};
    fail("input \"{}\" leaves the size of its pictures open. Add --picture-size H,W", input.name);
  }
  const auto fits = [](int64_t own, int64_t side) { return side > 0 && (own < 0 || own == side); };
  if (!std::ranges::equal(input.size, asked, fits)) {
    fail("--picture-size is {}, but input \"{}\" takes pictures of {}", shape_text(asked),
         input.name, shape_text(input.size));
  }
  return asked;
}

/// See pictures.py.
nlohmann::json picture_request(const PictureInput& input, const PictureOptions& options) {
  if (!is_float(input.dtype) && input.dtype != DType::u8) {
    fail("input \"{}\" is {}, but pictures give floats or uint8. Use .npy files", input.name,
         to_string(input.dtype));
  }
  const bool is_scaled = options.range || !options.means.empty() || !options.deviations.empty();
  if (input.dtype == DType::u8 && is_scaled) {
    fail("input \"{}\" takes the pixels as they are. Leave out the scaling flags", input.name);
  }
  const double range = options.range.value_or(is_float(input.dtype) ? 1 : 255);
  const auto means = for_each_channel(options.means, 0, "--picture-mean", input.channels);
  const auto deviations = for_each_channel(options.deviations, 1, "--picture-std", input.channels);
  for (size_t i = 0; i < means.size(); ++i) {
    if (range <= 0 || deviations[i] <= 0 || !std::isfinite(range + means[i] + deviations[i])) {
      fail("--picture-range and --picture-std must be positive, and all scaling finite");
    }
  }
  const std::string channels = input.channels == 1 ? "grey" : options.channels.value_or("rgb");
  Log()(Severity::info, "pictures become {} from 0 to {}, less [{}], divided by [{}]", channels,
        range, fmt::join(means, ", "), fmt::join(deviations, ", "));
  return {{"range", range},
          {"means", means},
          {"deviations", deviations},
          {"channels", channels},
          {"channels_first", input.channels_first},
          {"as_bytes", input.dtype == DType::u8},
          {"batch", input.batch.value_or(0)},
          {"size", picture_size(input, options.size)}};
}

}  // namespace

bool is_picture(const std::filesystem::path& file) {
  constexpr std::array extensions = {".jpg", ".jpeg", ".png", ".bmp", ".webp",
                                     ".tif", ".tiff", ".ppm", ".pgm"};
  return std::ranges::count(extensions, lower_case(file.extension().string())) > 0;
}

std::vector<Sample> read_pictures(const std::vector<std::filesystem::path>& files,
                                  const Model& model, const PictureOptions& options) {
  const PictureInput input = picture_input(model);
  const TemporaryFolder temporary;
  const std::filesystem::path& folder = temporary.path();
  write_file(folder / "request.json", picture_request(input, options).dump());
  std::string names;  // They need not be UTF-8, as JSON's strings must.
  for (const std::filesystem::path& file : files) names += file.string() + '\0';
  write_file(folder / "files", names);
  write_file(folder / "pictures.py", embedded::pictures_py);
  run_python({folder / "pictures.py", folder}, "Pillow");
  if (!std::filesystem::exists(folder / "fault")) fail("reading the pictures was cut short");
  if (const Bytes fault = read_file(folder / "fault"); !fault.empty()) fail("{}", fault.text());

  std::vector<Sample> samples;
  for (size_t first = 0; first < files.size(); first += input.batch.value_or(1)) {
    const Tensor batch = read_npy(folder / fmt::format("{}.npy", first));
    samples.push_back({{{input.name, to_array(batch)}}, files[first].string()});
  }
  return samples;
}

}  // namespace quench::cli
