// Null arguments, bad layers and any order of deleting. These are meant for the sanitizers.

#include <algorithm>
#include <array>
#include <functional>
#include <random>

#include "nvinfer/session.h"

namespace quench::testing {
namespace {

/// What a program passes when it does not look at the result of an earlier call.
template <typename T>
T& null() {
  T* volatile pointer = nullptr;
  return *pointer;  // NOLINT(clang-analyzer-core.uninitialized.UndefReturn)
}

#define EXPECT_REFUSED(call) \
  EXPECT_FALSE(call);        \
  EXPECT_THAT(logger.take(), HasSubstr("null")) << #call
#define EXPECT_LOGGED(call) EXPECT_REFUSED(((call), false))

TEST_F(NvInfer, BuildingRefusesNull) {
  EXPECT_REFUSED(network->addInput(nullptr, DataType::kFLOAT, Dims2{1, 1}));
  EXPECT_REFUSED(network->addElementWise(*x, null<ITensor>(), ElementWiseOperation::kSUM));
  EXPECT_REFUSED(network->addEinsum(&x, 1, nullptr));
  EXPECT_REFUSED(network->addAssertion(*x, nullptr));
  EXPECT_REFUSED(network->addConcatenation(nullptr, 2));
  EXPECT_REFUSED(network->addPluginV2(&x, 1, null<IPluginV2>()));
  EXPECT_REFUSED(network->addPluginV3(&x, 1, nullptr, 0, null<IPluginV3>()));
  EXPECT_REFUSED(network->addPluginV3(&x, 1, nullptr, 1, null<IPluginV3>()));
  EXPECT_REFUSED(network->addLoop()->addRecurrence(null<ITensor>()));
  EXPECT_REFUSED(network->markOutputForShapes(null<ITensor>()));
  EXPECT_LOGGED(network->markOutput(null<ITensor>()));
  EXPECT_LOGGED(network->removeTensor(null<ITensor>()));
  EXPECT_LOGGED(network->setName(nullptr));
  EXPECT_LOGGED(x->setName(nullptr));
  IResizeLayer* const layer = network->addResize(*x);
  EXPECT_LOGGED(layer->setName(nullptr));
  EXPECT_LOGGED(layer->setInput(0, null<ITensor>()));
  EXPECT_LOGGED(layer->setScales(nullptr, 2));

  IOptimizationProfile* const profile = builder->createOptimizationProfile();
  EXPECT_REFUSED(profile->setDimensions(nullptr, OptProfileSelector::kMIN, Dims2{1, 1}));
  EXPECT_REFUSED(profile->setShapeValues("x", OptProfileSelector::kMIN, nullptr, 1));
  EXPECT_REFUSED(config->setCalibrationProfile(nullptr));
  EXPECT_REFUSED(config->setTimingCache(null<ITimingCache>(), false));
  EXPECT_REFUSED(builder->buildSerializedNetwork(null<INetworkDefinition>(), *config));
  EXPECT_REFUSED(builder->buildSerializedNetwork(*network, null<IBuilderConfig>()));
  EXPECT_REFUSED(build(network->addConstant(Dims2{1, 1}, {DataType::kFLOAT, nullptr, 1})));

  EXPECT_REFUSED(nvonnxparser::createParser(null<INetworkDefinition>(), logger));
  const std::unique_ptr<nvonnxparser::IParser> parser(nvonnxparser::createParser(*network, logger));
  EXPECT_REFUSED(parser->parse(nullptr, 8));
  EXPECT_REFUSED(parser->parseFromFile(nullptr, 0));
  EXPECT_REFUSED(parser->loadInitializer(nullptr, nullptr, 4));
  EXPECT_REFUSED(parser->supportsOperator(nullptr));
  EXPECT_REFUSED(parser->getLayerOutputTensor(nullptr, 0));
}

TEST_F(NvInfer, RunningRefusesNullAndBadIndices) {
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  EXPECT_REFUSED(runtime->deserializeCudaEngine(nullptr, 8));
  EXPECT_REFUSED(runtime->deserializeCudaEngine(null<IStreamReader>()));
  const std::unique_ptr<ICudaEngine> engine = build(network->addIdentity(*x));
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  EXPECT_REFUSED(engine->getTensorShape(nullptr).nbDims >= 0);
  EXPECT_REFUSED(engine->getProfileShape(nullptr, 0, OptProfileSelector::kMIN).nbDims >= 0);
  EXPECT_REFUSED(context->setInputShape(nullptr, Dims2{2, 3}));
  EXPECT_REFUSED(context->setOutputAllocator(nullptr, nullptr));
  EXPECT_REFUSED(context->setInputShapeBinding(0, nullptr));
  EXPECT_REFUSED(context->getTensorAddress(nullptr));
  EXPECT_REFUSED(context->executeV2(nullptr));
  EXPECT_REFUSED(context->enqueueV3(nullptr));

  const std::unique_ptr<IEngineInspector> inspector(engine->createEngineInspector());
  for (const int32_t index : {-1, 2, INT32_MAX, INT32_MIN}) {
    EXPECT_FALSE(engine->getIOTensorName(index));
    EXPECT_FALSE(engine->getBindingName(index));
    EXPECT_EQ(engine->getProfileDimensions(0, index, OptProfileSelector::kMAX).nbDims, -1);
    EXPECT_EQ(context->getBindingDimensions(index).nbDims, -1);
    EXPECT_FALSE(context->setOptimizationProfile(index));
    EXPECT_FALSE(context->getShapeBinding(index, nullptr));
    EXPECT_FALSE(inspector->getLayerInformation(index, LayerInformationFormat::kJSON));
    EXPECT_FALSE(network->getLayer(index));
    EXPECT_FALSE(network->getLayer(0)->getOutput(index));
  }
}

/// Settings at random, of which most are wrong.
class Nonsense {
 public:
  explicit Nonsense(unsigned seed) : random_(seed) {}

  size_t below(size_t count) { return random_() % count; }

  quench_abi::Setting setting() {
    constexpr std::array numbers = {
        "axis",          "axis_mask", "count",     "elementwise_axes", "groups",
        "interpolation", "mode",      "operation", "second_operation", "to_type"};
    constexpr std::array lists = {"dilations",   "first_transpose", "post_padding",
                                  "pre_padding", "shape",           "slice_axes",
                                  "start",       "strides",         "window"};
    static const std::array<float, 16> values = {};
    if (below(8) == 0) {
      return {below(2) == 0 ? "kernel" : "bias",
              Weights{DataType::kFLOAT, values.data(), static_cast<int64_t>(below(9)) - 1}};
    }
    if (below(2) == 0) return {numbers[below(numbers.size())], number()};
    Dims dims = {static_cast<int32_t>(below(6)) - 1, {}};
    for (int64_t& size : dims.d) size = number();
    return {lists[below(lists.size())], dims};
  }

 private:
  int64_t number() {
    constexpr std::array<int64_t, 12> all = {0, 0, 1, 1, 1, 2, 2, 3, -1, -7, 77, INT32_MIN};
    return all[below(all.size())];
  }

  std::minstd_rand random_;
};

TEST_F(NvInfer, ALayerHasAShapeOrSaysWhyNot) {
  const std::array tensors = {x, network->addInput("image", DataType::kFLOAT, Dims4{1, 2, 4, 4}),
                              network->addInput("list", DataType::kINT32, Dims{1, {2}}),
                              network->addInput("flag", DataType::kBOOL, Dims{0, {}})};
  Nonsense nonsense(1);
  int valid = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    std::vector<ITensor*> inputs(nonsense.below(4));
    for (ITensor*& input : inputs) input = tensors[nonsense.below(tensors.size())];
    std::vector<quench_abi::Setting> settings;
    while (nonsense.below(4) > 0) settings.push_back(nonsense.setting());
    const ILayer* const layer =
        network->addLayer(static_cast<LayerType>(nonsense.below(56)), inputs.data(),
                          std::ssize(inputs), settings.data(), std::ssize(settings));
    if (layer != nullptr && layer->getNbOutputs() == 0) continue;
    const bool has_shape = layer != nullptr && layer->getOutput(0)->getDimensions().nbDims >= 0;
    ASSERT_EQ(logger.take().empty(), has_shape) << "trial " << trial;
    valid += has_shape;
  }
  EXPECT_GT(valid, 50);
}

TEST_F(NvInfer, ACycleFailsTheBuild) {
  ILayer* const first = network->addIdentity(*x);
  ILayer* const second = network->addSoftMax(*first->getOutput(0));
  first->setInput(0, *second->getOutput(0));
  EXPECT_FALSE(build(second));
  EXPECT_THAT(logger.take(), HasSubstr("depends on itself"));
}

TEST_F(NvInfer, WhatACallbackThrowsStaysInside) {
  struct Monitor : IProgressMonitor {
    void phaseStart(const char* /*phase*/, const char* /*parent*/, int32_t /*steps*/) override {
      throw 7;  // NOLINT(bugprone-std-exception-baseclass)
    }
    bool stepComplete(const char* /*phase*/, int32_t /*step*/) override { return true; }
    void phaseFinish(const char* /*phase*/) override {}
  } monitor;
  config->setProgressMonitor(&monitor);
  EXPECT_FALSE(build(network->addIdentity(*x)));
  EXPECT_THAT(logger.take(), HasSubstr("has thrown"));
}

TEST_F(NvInfer, AWriterMustTakeTheWholePlan) {
  struct Writer : IStreamWriter {
    int64_t write(const void* data, int64_t bytes) override {
      plan.assign(static_cast<const char*>(data), std::min(bytes, room));
      return std::ssize(plan);
    }
    int64_t room = 5;
    std::string plan;
  } writer;
  network->markOutput(*network->addIdentity(*x)->getOutput(0));
  EXPECT_REFUSED(builder->buildSerializedNetworkToStream(*network, *config, null<IStreamWriter>()));
  EXPECT_FALSE(builder->buildSerializedNetworkToStream(*network, *config, writer));
  EXPECT_THAT(logger.take(), HasSubstr("took 5 of"));
  writer.room = INT64_MAX;
  EXPECT_TRUE(builder->buildSerializedNetworkToStream(*network, *config, writer));
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  EXPECT_TRUE(std::unique_ptr<ICudaEngine>(
      runtime->deserializeCudaEngine(writer.plan.data(), writer.plan.size())));
}

/// An object, and a use of it that must work for as long as it lives.
struct Survivor {
  template <typename T, typename Use>
  Survivor(T* made, Use use) : object(made), works([made, use] { return use(*made); }) {}

  std::unique_ptr<quench_abi::Owned> object;
  std::function<bool()> works;
};

bool negates(IExecutionContext& context) {
  float input = 2;
  float output = 0;
  const std::array<void*, 2> bindings = {&input, &output};
  return context.executeV2(bindings.data()) && output == -2 &&
         context.getEngine().getNbIOTensors() == 2;
}

std::vector<Survivor> one_of_each(ILogger& logger) {
  IBuilder* const builder = createInferBuilder(logger);
  INetworkDefinition* const network = builder->createNetworkV2(0);
  nvonnxparser::IParser* const parser = nvonnxparser::createParser(*network, logger);
  ITensor* const x = network->addInput("x", DataType::kFLOAT, Dims{1, {1}});
  network->markOutput(*network->addUnary(*x, UnaryOperation::kNEG)->getOutput(0));
  IBuilderConfig* const config = builder->createBuilderConfig();
  config->addOptimizationProfile(builder->createOptimizationProfile());
  ITimingCache* const cache = config->createTimingCache(nullptr, 0);
  config->setTimingCache(*cache, false);
  IHostMemory* const plan = builder->buildSerializedNetwork(*network, *config);
  IRuntime* const runtime = createInferRuntime(logger);
  ICudaEngine* const engine = runtime->deserializeCudaEngine(plan->data(), plan->size());

  const auto serializes = [](auto& it) {
    return std::unique_ptr<IHostMemory>(it.serialize()) != nullptr;
  };
  std::vector<Survivor> all;
  all.emplace_back(builder, [](auto& it) { return it.createOptimizationProfile() != nullptr; });
  all.emplace_back(network, [](auto& it) { return it.getOutput(0)->getDimensions().d[0] == 1; });
  all.emplace_back(parser, [](auto& it) { return it.getLayerOutputTensor("none", 0) == nullptr; });
  all.emplace_back(config, [=](auto& it) { return serializes(*it.getTimingCache()); });
  all.emplace_back(cache, serializes);
  all.emplace_back(plan, [](auto& it) { return *static_cast<const char*>(it.data()) != 0; });
  all.emplace_back(runtime, [](auto& it) { return !it.deserializeCudaEngine("junk", 4); });
  all.emplace_back(engine, serializes);
  all.emplace_back(engine->createEngineInspector(), [](auto& it) {
    return it.getEngineInformation(LayerInformationFormat::kJSON) != nullptr;
  });
  all.emplace_back(engine->createExecutionContext(), negates);
  all.emplace_back(engine->createExecutionContext(), negates);
  return all;
}

TEST_F(NvInfer, ObjectsMayBeDeletedInAnyOrder) {
  std::minstd_rand random;
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<Survivor> all = one_of_each(logger);
    std::ranges::shuffle(all, random);
    for (; !all.empty(); all.pop_back()) {
      for (const Survivor& each : all) EXPECT_TRUE(each.works()) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace quench::testing
