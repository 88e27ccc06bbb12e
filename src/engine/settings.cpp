#include "engine/settings.h"

#include "base/error.h"
#include "engine/names.h"

namespace quench {
namespace {

void check_range(const ShapeRange& range, const TensorInfo& input, bool rank_is_known) {
  const auto refuse = [&](std::string_view reason) {
    fail("the shapes given for input \"{}\" (min {}, opt {}, max {}) {}", input.name,
         shape_text(range.min), shape_text(range.opt), shape_text(range.max), reason);
  };
  const size_t rank = range.opt.size();
  if (range.min.size() != rank || range.max.size() != rank) refuse("differ in rank");
  bool fits = !rank_is_known || rank == input.shape.size();
  for (size_t axis = 0; fits && axis < rank; ++axis) {
    const int64_t min = range.min[axis];
    const int64_t max = range.max[axis];
    if (min < 0 || min > range.opt[axis] || range.opt[axis] > max) {
      refuse(fmt::format("break 0 <= min <= opt <= max on axis {}", axis));
    }
    const int64_t fixed = rank_is_known ? input.shape[axis] : -1;
    fits = fixed < 0 || (min == fixed && max == fixed);
  }
  if (!fits) refuse("do not fit the model's " + shape_text(input));
}

}  // namespace

void check_settings(const Settings& settings, const onnx::Model& model) {
  if (settings.precision == Precision::int8) {
    fail("int8 precision is not supported in this release. Use fp16");
  }
  if (settings.effort < 0 || settings.effort > 5) {
    fail("the effort is {}, but must be from 0 to 5", settings.effort);
  }
  const std::vector<TensorInfo> inputs = declared_inputs(model);
  for (const Profile& profile : settings.profiles) {
    for (const auto& [name, range] : profile) {
      const size_t position = input_position(inputs, name);
      check_range(range, inputs[position], model.graph.inputs[position].shape.has_value());
    }
  }
}

std::vector<TensorInfo> declared_inputs(const onnx::Model& model) {
  std::vector<TensorInfo> inputs;
  for (const onnx::ValueInfo& declared : model.graph.inputs) {
    TensorInfo& input = inputs.emplace_back(TensorInfo{declared.name, declared.dtype});
    if (!declared.shape) continue;
    for (const onnx::Dimension& axis : *declared.shape) {
      const bool fixed = axis.size >= 0;
      input.shape.push_back(fixed ? axis.size : -1);
      input.axis_names.push_back(fixed ? "" : axis.name.empty() ? "?" : axis.name);
    }
  }
  return inputs;
}

}  // namespace quench
