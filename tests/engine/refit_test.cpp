#include <random>

#include "base/expect_error.h"
#include "cpu/cpu_device.h"
#include "engine/build/internals.h"
#include "engine/models.h"

namespace quench {
namespace {

/// The CPU, running the graphs that the passes make for a GPU.
class CpuWithGpuPasses : public Device {
 public:
  std::string name() const override { return "cpu"; }
  std::string description() const override { return "the CPU, with a GPU's passes"; }
  int cuda_ordinal() const override { return -1; }
  Target target() const override { return Target::gpu(); }
  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    return cpu_->compile(std::move(schedule), options);
  }
  std::shared_ptr<void> allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes, Stream stream) override {
    cpu_->copy(to, from, bytes, stream);
  }
  void synchronize(Stream /*stream*/) override {}
  std::shared_ptr<void> create_stream() override { return nullptr; }
  bool is_capturing(Stream /*stream*/) override { return false; }
  double time(Stream stream, const std::function<void()>& enqueue) override {
    return cpu_->time(stream, enqueue);
  }

 private:
  std::shared_ptr<Device> cpu_ = cpu::open_device();
};

Tensor normal_tensor(const Dims& dims, float scale, std::mt19937& random) {
  std::normal_distribution<float> normal(0, scale);
  std::vector<float> values(element_count(dims));
  for (float& value : values) value = normal(random);
  return Tensor::of_floats(dims, values);
}

/// With an unusual depthwise convolution, channels to pad, a norm to defer and products to merge.
onnx::Model model_with_weights(unsigned seed) {
  std::mt19937 random(seed);
  const auto normal = [&](const Dims& dims, float scale) {
    return normal_tensor(dims, scale, random);
  };
  const auto integers = [](std::string name, const Dims& values) {
    return onnx::Attribute{
        .name = std::move(name), .type = onnx::Attribute::Type::integers, .integers = values};
  };
  const onnx::Attribute groups = {
      .name = "group", .type = onnx::Attribute::Type::integer, .integers = {6}};
  return model_of(
      {.inputs = {float_port("x", {{2}, {6}, {12}, {12}})},
       .outputs = {{"y"}},
       .initializers = {{"each", normal({6, 1, 3, 2}, 0.4F)},
                        {"mix", normal({10, 6, 3, 3}, 0.15F)},
                        {"rows", Tensor::of_integers({2}, {20, -1})},
                        {"wide", normal({36, 256}, 0.2F)},
                        {"gain", normal({256}, 1)},
                        {"shift", normal({256}, 0.5F)},
                        {"left", normal({256, 300}, 0.06F)},
                        {"right", normal({256, 300}, 0.06F)}},
       .nodes = {
           {"", "Conv", "", "", {"x", "each"}, {"a"}, {groups, integers("dilations", {2, 4})}},
           {"", "Conv", "", "", {"a", "mix"}, {"c"}},
           {"", "Reshape", "", "", {"c", "rows"}, {"d"}},
           {"", "MatMul", "", "", {"d", "wide"}, {"e"}},
           {"", "LayerNormalization", "", "", {"e", "gain", "shift"}, {"f"}},
           {"", "MatMul", "", "", {"f", "left"}, {"g"}},
           {"", "MatMul", "", "", {"f", "right"}, {"h"}},
           {"", "Mul", "", "", {"g", "h"}, {"y"}}}});
}

TEST(Refit, RedoesWhatTheGpusPassesMadeOfTheWeights) {
  const auto build = [](unsigned seed, Precision precision) {
    return Internals::make_engine({model_with_weights(seed), {.precision = precision}},
                                  std::make_shared<CpuWithGpuPasses>(), on_cpu());
  };
  std::mt19937 random(9);
  const Tensor x = normal_tensor({2, 6, 12, 12}, 1, random);
  const Feeds feeds = {{"x", {DType::f32, x.dims, x.bytes.data()}}};
  const Engine reference =
      Internals::make_engine({model_with_weights(1), {.precision = Precision::fp32}},
                             cpu::open_device(), on_cpu(), {.optimises = false});
  const std::vector<float> expected = floats_of(reference.run(feeds)[0]);

  const Engine engine = build(0, Precision::fp16);
  const RefitReport report = engine.refit(Internals::make_model(model_with_weights(1)));
  EXPECT_FALSE(report.rebuilt) << report.reason;
  const std::vector<float> refitted = floats_of(engine.run(feeds)[0]);
  EXPECT_THAT(refitted, testing::Pointwise(testing::FloatNear(0.05F), expected));
  EXPECT_EQ(refitted, floats_of(build(1, Precision::fp16).run(feeds)[0]));
}

TEST(Refit, IsRefusedFromWithinARun) {
  const Engine engine = Engine::build(parsed(reversal_model()), on_cpu());
  const Array x = counting(4);
  Context context = engine.create_context();
  context.set_input_shape(0, x.shape);
  const OutputAllocator refits = [&](size_t /*output*/, const Dims& /*shape*/) -> void* {
    engine.refit({{"w", x}});
    return nullptr;
  };
  EXPECT_ERROR(context.run(std::vector{x.data}, refits), "within one of its runs");
  EXPECT_EQ(floats_of(engine.run({{"x", x}})[0]).front(), 3);
}

}  // namespace
}  // namespace quench
