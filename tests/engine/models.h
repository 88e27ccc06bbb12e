#pragma once

#include <quench/quench.h>

#include <numeric>
#include <vector>

#include "onnx/model.h"

/// Tiny models whose answers are easy to state.
namespace quench {

inline onnx::ValueInfo float_port(std::string name, std::vector<onnx::Dimension> shape) {
  return {std::move(name), onnx::ValueInfo::Kind::tensor, DType::f32, std::move(shape)};
}

inline onnx::Model model_of(onnx::Graph graph) {
  return {.ir_version = 8, .opsets = {{"", 17}}, .graph = std::move(graph)};
}

/// y[n,4] = a[n,4] + b[n,4], where either n may also be 1.
inline onnx::Model sum_model() {
  return model_of(
      {.inputs = {float_port("a", {{-1, "n"}, {4}}), float_port("b", {{-1, "m"}, {4}})},
       .outputs = {{"y"}},
       .nodes = {{.name = "sum", .op_type = "Add", .inputs = {"a", "b"}, .outputs = {"y"}}}});
}

/// y[n,4] is x[n,4] with each row reversed, as a product with a weight.
inline onnx::Model reversal_model() {
  const Tensor w = Tensor::of_floats({4, 4}, {0, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0});
  return model_of(
      {.inputs = {float_port("x", {{-1, "n"}, {4}})},
       .outputs = {{"y"}},
       .initializers = {{"w", w}},
       .nodes = {
           {.name = "reverse", .op_type = "MatMul", .inputs = {"x", "w"}, .outputs = {"y"}}}});
}

inline Model parsed(const onnx::Model& model) {
  const Bytes file = onnx::write_model(model);
  return Model::parse({file.data(), file.size()});
}

inline BuildOptions on_cpu() {
  BuildOptions options;
  options.device = "cpu";
  options.cache_folder = "";
  return options;
}

/// [rows,4], holding 0, 1, 2, ...
inline Array counting(int64_t rows) {
  const auto values = std::make_shared<std::vector<float>>(rows * 4);
  std::iota(values->begin(), values->end(), 0);
  return {DType::f32, {rows, 4}, values->data(), values};
}

inline std::vector<float> floats_of(const Array& array) {
  const auto* first = static_cast<const float*>(array.data);
  return {first, first + element_count(array.shape)};
}

}  // namespace quench
