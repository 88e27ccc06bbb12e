#include "cli/doctor/trials.h"

#include <fmt/core.h>

#include <random>

#include "engine/accuracy/samples.h"
#include "engine/build/internals.h"
#include "tensorrt/layers/writer.h"

namespace quench::cli {
namespace {

using tensorrt::attribute;
using tensorrt::real_attribute;

/// Writes a trial's model, node by node. Tensors go by their names.
class TrialWriter {
 public:
  std::string input(const Dims& shape) {
    onnx::ValueInfo port = {new_name(), onnx::ValueInfo::Kind::tensor, DType::f32};
    port.shape.emplace();
    for (const int64_t size : shape) port.shape->push_back({size});
    feeds_[port.name] = to_array(random_tensor(shape));
    return graph_.inputs.emplace_back(std::move(port)).name;
  }

  std::string constant(Tensor tensor) {
    graph_.initializers.push_back({new_name(), std::move(tensor)});
    return graph_.initializers.back().name;
  }
  std::string weights(const Dims& shape) { return constant(random_tensor(shape)); }

  /// Gives its first output.
  std::string node(std::string op_type, std::vector<std::string> inputs,
                   std::vector<onnx::Attribute> attributes = {}, int outputs = 1) {
    onnx::Node& node = graph_.nodes.emplace_back();
    node = {.op_type = std::move(op_type),
            .inputs = std::move(inputs),
            .attributes = std::move(attributes)};
    while (std::ssize(node.outputs) < outputs) node.outputs.push_back(new_name());
    return node.outputs.front();
  }

  /// The last node gives the outputs.
  KernelTrial finish(std::string family, Precision precision, std::string library = {}) {
    for (const std::string& name : graph_.nodes.back().outputs) graph_.outputs.push_back({name});
    const onnx::Model model = {.ir_version = 8, .opsets = {{"", 18}}, .graph = graph_};
    return {std::move(family), precision, Internals::make_model(model), feeds_, std::move(library)};
  }

 private:
  std::string new_name() { return fmt::format("t{}", names_++); }

  Tensor random_tensor(const Dims& shape) {
    std::vector<float> values(element_count(shape));
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return Tensor::of_floats(shape, values);
  }

  onnx::Graph graph_;
  Feeds feeds_;
  int names_ = 0;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): reports must be comparable.
};

TrialWriter pointwise() {
  TrialWriter w;
  w.node("Tanh", {w.node("Mul", {w.node("Erf", {w.input({37, 250})}), w.weights({250})})});
  return w;
}

TrialWriter reduction() {
  TrialWriter w;
  w.node("Softmax", {w.node("LayerNormalization", {w.input({37, 1000}), w.weights({1000})})});
  return w;
}

// An operand comes from a Relu, since TMA and the libraries do not read a model's inputs.

TrialWriter matmul(int64_t rows) {
  TrialWriter w;
  const std::string x = w.node("Relu", {w.input({rows, 512})});
  w.node("Add", {w.node("MatMul", {x, w.weights({512, 192})}), w.weights({192})});
  return w;
}

TrialWriter convolution(int64_t groups) {
  TrialWriter w;
  const std::string x = w.node("Relu", {w.input({8, 64, 29, 31})});
  w.node("Conv", {x, w.weights({64, 64 / groups, 3, 3})},
         {attribute("pads", Dims{1, 1, 1, 1}), attribute("group", groups)});
  return w;
}

TrialWriter attention(int64_t queries) {
  TrialWriter w;
  const std::string keys =
      w.node("Transpose", {w.input({1, 4, 300, 64})}, {attribute("perm", Dims{0, 1, 3, 2})});
  const std::string scores = w.node("MatMul", {w.input({1, 4, queries, 64}), keys});
  w.node("MatMul", {w.node("Softmax", {scores}), w.input({1, 4, 300, 64})});
  return w;
}

TrialWriter scan() {
  TrialWriter w;
  w.node("CumSum", {w.input({5, 3000}), w.constant(Tensor::of_integers({}, {1}))});
  return w;
}

TrialWriter top_k(int64_t k) {
  TrialWriter w;
  w.node("TopK", {w.input({3, 5000}), w.constant(Tensor::of_integers({1}, {k}))}, {}, 2);
  return w;
}

TrialWriter nms() {
  TrialWriter w;
  w.node("EfficientNMS_TRT", {w.input({2, 300, 4}), w.input({2, 300, 3})},
         {real_attribute("score_threshold", 0.25), real_attribute("iou_threshold", 0.5),
          attribute("max_output_boxes", int64_t{40})},
         4);
  return w;
}

}  // namespace

std::vector<KernelTrial> kernel_trials() {
  using enum Precision;
  return {pointwise().finish("pointwise", fp32),
          reduction().finish("reduction", fp32),
          matmul(2000).finish("matmul", fp32),
          matmul(2000).finish("matmul", tf32),
          matmul(2000).finish("matmul", fp16),
          matmul(2000).finish("matmul", bf16),
          matmul(2000).finish("matmul", int8),
          matmul(2000).finish("matmul", fp8),
          matmul(1).finish("gemv", fp16),
          convolution(1).finish("convolution", fp16),
          convolution(1).finish("convolution", int8),
          convolution(64).finish("depthwise", fp16),
          attention(200).finish("attention", fp32),
          attention(200).finish("attention", fp16),
          attention(1).finish("decoding", fp16),
          scan().finish("scan", fp32),
          top_k(3000).finish("sort", fp32),
          top_k(20).finish("select", fp32),
          nms().finish("nms", fp32),
          matmul(2000).finish("cuBLASLt", fp16, "cublaslt"),
          convolution(1).finish("cuDNN", fp16, "cudnn")};
}

}  // namespace quench::cli
