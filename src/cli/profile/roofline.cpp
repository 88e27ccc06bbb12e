#include "cli/profile/roofline.h"

#include <algorithm>

#include "cli/feeds.h"
#include "onnx/model.h"
#include "passes/requested_precision.h"

namespace quench::cli {
namespace {

/// y = op_type(x, weight), in float32.
Model one_node_model(const std::string& op_type, const Dims& shape, const Tensor& weight) {
  onnx::ValueInfo x = {.name = "x", .kind = onnx::ValueInfo::Kind::tensor, .dtype = DType::f32};
  std::vector<onnx::Dimension>& axes = x.shape.emplace();
  for (const int64_t size : shape) axes.push_back({size});
  const Bytes file = onnx::write_model(
      {.ir_version = 9,
       .opsets = {{"", 18}},
       .graph = {.inputs = {x},
                 .outputs = {{.name = "y"}},
                 .initializers = {{"w", weight}},
                 .nodes = {{.op_type = op_type, .inputs = {"x", "w"}, .outputs = {"y"}}}}});
  return Model::parse({file.data(), file.size()});
}

/// The greatest `work` per second of any step of the model, over a few runs.
double best_rate(const Model& model, const std::string& device, Precision precision,
                 double Step::*work) {
  constexpr int runs = 8;
  BuildOptions options;
  options.device = device;
  options.precision = precision;
  options.log = [](Severity /*severity*/, std::string_view /*message*/) {};
  const Engine engine = Engine::build(model, options);
  Feeds feeds;
  add_generated_feeds(engine, engine.complete_shapes(), feeds);
  Context context = engine.create_context();
  double rate = 0;
  for (int run = 0; run < runs; ++run) {
    for (const Step& step : context.profile(feeds).steps) {
      const double seconds = step.milliseconds.value_or(0) / 1000;
      if (seconds > 0) rate = std::max(rate, step.*work / seconds);
    }
  }
  return rate;
}

double milliseconds_for(double work, double per_second) {
  return per_second > 0 ? 1000 * work / per_second : 0;
}

}  // namespace

double Roofline::memory_milliseconds(const Step& step) const {
  return milliseconds_for(step.bytes, bytes_per_second);
}

double Roofline::compute_milliseconds(const Step& step) const {
  const auto rate = operations_per_second.find(step.precision);
  return rate == operations_per_second.end() ? 0 : milliseconds_for(step.operations, rate->second);
}

Roofline measure_roofline(const Engine& engine, const Report& report) {
  constexpr int64_t mib = 1 << 20;
  const bool is_gpu = engine.cuda_ordinal() >= 0;
  const auto footprint = static_cast<int64_t>(report.weight_bytes + report.arena_bytes);
  // Less would time the start of a step rather than its traffic.
  const int64_t bytes = std::clamp(footprint, is_gpu ? 32 * mib : mib, 256 * mib);
  const Model pass = one_node_model("Add", {bytes / 2 / static_cast<int64_t>(sizeof(float))},
                                    Tensor::of_floats({}, {1}));
  Roofline roofline = {best_rate(pass, engine.device(), Precision::fp32, &Step::bytes)};

  const int64_t side = is_gpu ? 4096 : 768;
  for (const Step& step : report.steps) {
    if (step.operations == 0 || roofline.operations_per_second.contains(step.precision)) continue;
    // The probe has no samples to calibrate with, so bytes are held to the rate of halves.
    const Precision wanted = parse_precision(step.precision);
    const Precision precision = is_quantized(wanted) ? Precision::fp16 : wanted;
    const Model product =
        one_node_model("MatMul", {side, side}, Tensor::filled(DType::f32, {side, side}, 1e-3));
    roofline.operations_per_second[step.precision] =
        best_rate(product, engine.device(), precision, &Step::operations);
  }
  return roofline;
}

}  // namespace quench::cli
