// Models that the host takes part in running, on a device whose memory the host cannot read.

#include <gmock/gmock.h>

#include <array>

#include "base/expect_error.h"
#include "engine/models.h"
#include "engine/pretend_gpu.h"
#include "engine/run/runner.h"

namespace quench {
namespace {

using testing::ElementsAre;

onnx::ValueInfo integer_port(std::string name, std::vector<onnx::Dimension> shape) {
  return {std::move(name), onnx::ValueInfo::Kind::tensor, DType::i64, std::move(shape)};
}

onnx::Node node(std::string output, std::string op_type, std::vector<std::string> inputs) {
  return {
      .op_type = std::move(op_type), .inputs = std::move(inputs), .outputs = {std::move(output)}};
}

/// y is the positive elements of x[n], negated.
onnx::Model selection_model() {
  return model_of({.inputs = {float_port("x", {{-1, "n"}})},
                   .outputs = {{"y"}},
                   .initializers = {{"zero", Tensor::of_floats({}, {0})}},
                   .nodes = {node("keep", "Greater", {"x", "zero"}),
                             node("kept", "Compress", {"x", "keep"}), node("y", "Neg", {"kept"})}});
}

onnx::Model unique_model() {
  return model_of({.inputs = {float_port("x", {{-1, "n"}})},
                   .outputs = {{"y"}},
                   .nodes = {node("y", "Unique", {"x"})}});
}

/// y is x[n] in the shape that the second input gives.
onnx::Model reshape_model() {
  return model_of({.inputs = {float_port("x", {{-1, "n"}}), integer_port("shape", {{2}})},
                   .outputs = {{"y"}},
                   .nodes = {node("y", "Reshape", {"x", "shape"})}});
}

/// y is the running sum of x[n], by a loop.
onnx::Model scan_model() {
  using Type = onnx::Attribute::Type;
  const onnx::Graph body = {.inputs = {{"sum"}, {"item"}},
                            .outputs = {{"next"}, {"next"}},
                            .nodes = {node("next", "Add", {"sum", "item"})}};
  return model_of(
      {.inputs = {float_port("x", {{-1, "n"}})},
       .outputs = {{"y"}},
       .initializers = {{"zero", Tensor::of_floats({}, {0})}},
       .nodes = {
           {.op_type = "Scan",
            .inputs = {"zero", "x"},
            .outputs = {"total", "y"},
            .attributes = {{.name = "num_scan_inputs", .type = Type::integer, .integers = {1}},
                           {.name = "body", .type = Type::graph, .graphs = {body}}}}}});
}

class Segments : public testing::Test {
 protected:
  void build(onnx::Model source) {
    model = std::make_unique<CompiledModel>(Plan{std::move(source)}, gpu, on_cpu());
    runner = std::make_unique<Runner>(*model);
  }

  /// Gives y, and leaves only the run in the journal. A shape input's pointer is `shape`.
  std::vector<float> run(const std::vector<float>& x, Stream on = stream(1),
                         const void* shape = nullptr) {
    const size_t bytes = x.size() * sizeof(float);
    const std::shared_ptr<void> input = gpu->allocate(bytes);
    const std::shared_ptr<void> output = gpu->allocate(bytes);
    gpu->copy(input.get(), x.data(), bytes, nullptr);
    const std::array<const void*, 2> inputs = {input.get(), shape};
    const OutputAllocator allocate = [&](size_t /*output*/, const Dims& dims) {
      y_shape = dims;
      return output.get();
    };
    gpu->journal.clear();
    runner->set_input_shape(0, {std::ssize(x)});
    runner->submit(
        {.inputs = std::span(inputs).first(model->ports().inputs.size()), .allocate = &allocate},
        on);
    std::vector<float> y(element_count(y_shape));
    gpu->copy(y.data(), output.get(), y.size() * sizeof(float), nullptr);
    gpu->journal.pop_back();
    return y;
  }

  std::shared_ptr<PretendGpu> gpu = std::make_shared<PretendGpu>();
  std::unique_ptr<CompiledModel> model;
  std::unique_ptr<Runner> runner;
  Dims y_shape;
};

TEST_F(Segments, TheHostWaitsOnceForASize) {
  build(selection_model());
  EXPECT_TRUE(model->ports().outputs[0].depends_on_data);
  EXPECT_THAT(run({1, -2, 3}), ElementsAre(-1, -3));
  EXPECT_THAT(gpu->journal, ElementsAre("run 1", "copy 1", "synchronize 1", "run 1", "record 1"));
  EXPECT_THAT(runner->output_shapes()[0], ElementsAre(-1));
  EXPECT_THAT(runner->largest_output_shape(0), ElementsAre(3));
  EXPECT_THAT(run({-1}), ElementsAre());
  EXPECT_ERROR(run({1}, PretendGpu::capturing()), "cannot be captured");
}

TEST_F(Segments, AnOutputOfUnknownSizeNeedsAnAllocator) {
  build(selection_model());
  float x = 1;
  void* const pointer = &x;
  runner->set_input_shape(0, {1});
  EXPECT_ERROR(runner->submit({{&pointer, 1}, {&pointer, 1}}, nullptr), "Give an allocator");
}

TEST_F(Segments, AFunctionOnTheHostGetsCopies) {
  build(unique_model());
  EXPECT_THAT(run({3, 1, 3, 2}), ElementsAre(1, 2, 3));
}

TEST_F(Segments, ALoopOverASizeNeverWaitsAndCanBeCaptured) {
  build(scan_model());
  EXPECT_FALSE(model->ports().outputs[0].depends_on_data);
  EXPECT_THAT(run({1, 2, 3}), ElementsAre(1, 3, 6));
  EXPECT_THAT(gpu->journal, testing::Not(testing::Contains("synchronize 1")));
  EXPECT_THAT(run({2, 2, 2}, PretendGpu::capturing()), ElementsAre(2, 4, 6));
  EXPECT_THAT(run({}), ElementsAre());
}

TEST_F(Segments, AShapeInputIsReadFromTheDeviceUnlessItsValuesAreSet) {
  build(reshape_model());
  EXPECT_TRUE(model->ports().inputs[1].is_shape_input);
  EXPECT_FALSE(model->ports().outputs[0].depends_on_data);
  const Dims wanted = {3, -1};
  const std::shared_ptr<void> shape = gpu->allocate(2 * sizeof(int64_t));
  gpu->copy(shape.get(), wanted.data(), 2 * sizeof(int64_t), nullptr);
  run({1, 2, 3, 4, 5, 6}, stream(1), shape.get());
  EXPECT_THAT(y_shape, ElementsAre(3, 2));
  EXPECT_THAT(runner->output_shapes()[0], ElementsAre(-1, -1));

  runner->set_input_values(1, {-1, 3});
  EXPECT_THAT(runner->output_shapes()[0], ElementsAre(2, 3));
  EXPECT_THAT(run({1, 2, 3}), ElementsAre(1, 2, 3));
  EXPECT_THAT(gpu->journal, ElementsAre("run 1", "record 1"));

  runner->set_input_values(1, {2, 2});
  EXPECT_ERROR(runner->output_shapes(), "number of elements");
  EXPECT_ERROR(runner->set_input_values(1, {4}), "is given 1 values");
  EXPECT_ERROR(runner->set_input_values(0, {4}), "not a shape input");
}

TEST(Timing, ModelsWithSegmentsCanBeTimedAndInspected) {
  const Engine engine = Engine::build(parsed(selection_model()), on_cpu());
  Array x = counting(2);
  x.shape = {8};
  const BenchmarkOptions brief = {.warm_up_seconds = 0, .seconds = 0, .least_runs = 2};
  EXPECT_EQ(engine.create_context().benchmark({{"x", x}}, brief).latencies.size(), 2);
  EXPECT_EQ(engine.trace({{"x", x}}, {brief}).size(), 2);
  EXPECT_EQ(engine.create_context().profile({{"x", x}}).kernels, engine.inspect().kernels);
}

}  // namespace
}  // namespace quench
