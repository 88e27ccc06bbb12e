// A TensorRT program in C++11, for any release, on the CPU back end. It prints "name: numbers" for
// test_tensorrt.py to judge, and exits with 1 if one of its own expectations fails.

#include <NvInferPlugin.h>
#include <NvOnnxParser.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;
using Floats = std::vector<float>;
template <typename T>
using Owned = std::unique_ptr<T>;

extern "C" int count_live_plugins();
extern "C" int count_initialized_plugins();

#define EXPECT(condition) \
  if (!(condition))       \
  std::printf("line %d: %s\n%s", __LINE__, #condition, logger.errors.c_str()), std::exit(1)

namespace {

struct Logger : ILogger {
  void log(Severity severity, char const* message) override {
    if (severity <= Severity::kERROR) errors += message + std::string("\n");
  }
  bool said(char const* text) {
    if (errors.find(text) == std::string::npos) return false;
    return errors.clear(), true;
  }
  std::string errors;
} logger;

uint32_t const explicit_batch = NV_TENSORRT_MAJOR < 10 ? 1 : 0;

Floats ramp(size_t count) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * 7 % 11) / 4 - 1;
  return values;
}

Weights weights(Floats const& values) {
  return {DataType::kFLOAT, values.data(), static_cast<int64_t>(values.size())};
}

void print(char const* name, Floats const& values) {
  std::printf("%s:", name);
  for (float value : values) std::printf(" %.7g", value);
  std::printf("\n");
}

struct Session {
  explicit Session(uint32_t flags = explicit_batch) : network(builder->createNetworkV2(flags)) {}

  void add_profile(char const* input, Dims min, Dims max) {
    IOptimizationProfile* profile = builder->createOptimizationProfile();
    profile->setDimensions(input, OptProfileSelector::kMIN, min);
    profile->setDimensions(input, OptProfileSelector::kOPT, max);
    profile->setDimensions(input, OptProfileSelector::kMAX, max);
    config->addOptimizationProfile(profile);
  }

  ITensor* add_plugin(char const* name, float factor, std::vector<ITensor*> inputs) {
    PluginField const field("factor", &factor, PluginFieldType::kFLOAT32, 1);
    PluginFieldCollection const fields = {1, &field};
    IPluginV2* plugin =
        getPluginRegistry()->getPluginCreator(name, "1")->createPlugin(name, &fields);
    ILayer* layer = network->addPluginV2(inputs.data(), static_cast<int>(inputs.size()), *plugin);
    plugin->destroy();
    return layer->getOutput(0);
  }

  /// By way of a plan. All else is deleted first, each maker before what it has made.
  Owned<IExecutionContext> finish(ITensor* output = nullptr) {
    if (output != nullptr) output->setName("y"), network->markOutput(*output);
    Owned<IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
    EXPECT(plan);
    builder.reset(), network.reset(), config.reset();
    IRuntime* runtime = createInferRuntime(logger);
    ICudaEngine* engine = runtime->deserializeCudaEngine(plan->data(), plan->size(), nullptr);
    EXPECT(engine);
    runtime->destroy(), plan.reset();
    Owned<IExecutionContext> context(engine->createExecutionContext());
    delete engine;
    return context;
  }

  Owned<IBuilder> builder{createInferBuilder(logger)};
  Owned<IBuilderConfig> config{builder->createBuilderConfig()};
  Owned<INetworkDefinition> network;
};

/// On a ramp.
Floats run(IExecutionContext& context, Dims shape) {
  auto const volume = [](Dims const& dims) {
    size_t count = 1;
    for (int i = 0; i < dims.nbDims; ++i) count *= dims.d[i];
    return count;
  };
  char const* input = context.getEngine().getIOTensorName(0);
  char const* output = context.getEngine().getIOTensorName(1);
  EXPECT(context.setInputShape(input, shape));
  Floats x = ramp(volume(shape)), y(volume(context.getTensorShape(output)));
  EXPECT(context.setTensorAddress(input, x.data()) && context.setTensorAddress(output, y.data()));
  EXPECT(context.enqueueV3(nullptr));
  return y;
}

void layers() {
  Session session;
  INetworkDefinition& network = *session.network;
  Floats const kernel = ramp(4 * 1 * 3 * 3), bias = ramp(4);
  ITensor* x = network.addInput("x", DataType::kFLOAT, Dims4{-1, 2, 8, 8});
  IConvolutionLayer* conv =
      network.addConvolutionNd(*x, 4, DimsHW{3, 3}, weights(kernel), weights(bias));
  conv->setNbGroups(2), conv->setPaddingNd(DimsHW{1, 1}), conv->setStride(DimsHW{2, 2});
  EXPECT(conv->getStride().h() == 2 && conv->getOutput(0)->getDimensions().d[3] == 4);
  EXPECT(dynamic_cast<IConvolutionLayer*>(network.getLayer(0)) == conv);
  IActivationLayer* leaky = network.addActivation(*conv->getOutput(0), ActivationType::kLEAKY_RELU);
  leaky->setAlpha(0.25F), leaky->setName("leaky");
  EXPECT(leaky->getAlpha() == 0.25F && leaky->getName() == std::string("leaky"));
  ITensor* pooled =
      network.addPoolingNd(*leaky->getOutput(0), PoolingType::kMAX, DimsHW{2, 2})->getOutput(0);
  IResizeLayer* resize = network.addResize(*pooled);
  float const scales[] = {1, 1, 1, 2};
  resize->setScales(scales, 4);
  IShuffleLayer* shuffle = network.addShuffle(*resize->getOutput(0));
  shuffle->setFirstTranspose(Permutation{{0, 2, 3, 1}}),
      shuffle->setReshapeDimensions(Dims2{0, -1});
  session.add_profile("x", Dims4{1, 2, 8, 8}, Dims4{4, 2, 8, 8});
  print("layers", run(*session.finish(shuffle->getOutput(0)), Dims4{3, 2, 8, 8}));
}

void parsed(char const* path) {
  Session session;
  Owned<nvonnxparser::IParser> parser(nvonnxparser::createParser(*session.network, logger));
  EXPECT(!parser->parse("junk", 4) && parser->getNbErrors() == 1 &&
         logger.said(parser->getError(0)->desc()));
  EXPECT(parser->parseFromFile(path, 0));
  session.add_profile("images", Dims4{1, 3, 32, 32}, Dims4{2, 3, 32, 32});
  print("parsed", run(*session.finish(), Dims4{2, 3, 32, 32}));
}

void plugins() {
  Session session;
  ITensor* x = session.network->addInput("x", DataType::kFLOAT, Dims2{-1, 3});
  Floats const offsets = ramp(3);
  ITensor* constant = session.network->addConstant(Dims2{1, 3}, weights(offsets))->getOutput(0);
  x = session.add_plugin("ScaleIOExt", 3, {session.add_plugin("ScaleV2", 2, {x}), constant});
  x = session.network->addActivation(*x, ActivationType::kRELU)->getOutput(0);
  x = session.add_plugin("Twice", -1, {x});
  EXPECT(x->getDimensions().d[0] == -1 && x->getDimensions().d[1] == 6);
  session.add_profile("x", Dims2{1, 3}, Dims2{5, 3});
  Owned<IExecutionContext> const context = session.finish(x);
  run(*context, Dims2{2, 3});
  print("plugins", run(*context, Dims2{5, 3}));
}

void implicit_batch() {
  Session session(0);
  session.builder->setMaxBatchSize(4);
  Floats const offsets = ramp(3);
  ITensor* x = session.network->addInput("x", DataType::kFLOAT, Dims{1, {3}});
  ITensor* constant = session.network->addConstant(Dims{1, {3}}, weights(offsets))->getOutput(0);
  Owned<IExecutionContext> const context =
      session.finish(session.add_plugin("ScaleExt", 2, {x, constant}));
  EXPECT(context->getEngine().getMaxBatchSize() == 4 &&
         context->getBindingDimensions(1).nbDims == 1);
  Floats input = ramp(9), y(9);
  void* bindings[] = {input.data(), y.data()};
  EXPECT(!context->execute(5, bindings) && logger.said("max_batch_size"));
  EXPECT(context->enqueue(3, bindings, nullptr, nullptr));
  print("implicit_batch", y);
}

struct Calibrator : IInt8MinMaxCalibrator {
  int getBatchSize() const override { return 1; }
  bool getBatch(void** bindings, char const**, int) override {
    return bindings[0] = batch.data(), cache.empty() && batches++ == 0;
  }
  void const* readCalibrationCache(size_t&) override { return nullptr; }
  void writeCalibrationCache(void const* text, size_t size) override {
    cache.assign(static_cast<char const*>(text), size);
  }

  Floats batch = ramp(4 * 32);
  int batches = 0;
  std::string cache;
};

struct Observer : IOutputAllocator, IProfiler {
  void* reallocateOutput(char const*, void*, uint64_t size, uint64_t) override {
    return output.resize(size / sizeof(float)), output.data();
  }
  void notifyShape(char const*, Dims const& dims) override { shape = dims; }
  void reportLayerTime(char const*, float) override { ++layers; }

  Floats output;
  Dims shape = {};
  int layers = 0;
};

struct Recorder : IErrorRecorder {
  int getNbErrors() const override { return errors; }
  ErrorCode getErrorCode(int) const override { return ErrorCode::kUNSPECIFIED_ERROR; }
  ErrorDesc getErrorDesc(int) const override { return ""; }
  bool hasOverflowed() const override { return false; }
  void clear() override { errors = 0; }
  bool reportError(ErrorCode, ErrorDesc) override { return ++errors, false; }
  RefCount incRefCount() override { return ++references; }
  RefCount decRefCount() override { return --references; }

  int errors = 0, references = 0;
};

void callbacks() {
  Calibrator calibrator;
  Observer observer;
  Recorder recorder;
  Session session;
  Floats const matrix = ramp(32 * 32);
  ITensor* x = session.network->addInput("x", DataType::kFLOAT, Dims2{4, 32});
  ITensor* w = session.network->addConstant(Dims2{32, 32}, weights(matrix))->getOutput(0);
  ILayer* product = session.network->addMatrixMultiply(*x, MatrixOperation::kNONE, *w,
                                                       MatrixOperation::kTRANSPOSE);
  Owned<ITimingCache> const cache(session.config->createTimingCache(nullptr, 0));
  EXPECT(session.config->setTimingCache(*cache, false));
#if NV_TENSORRT_MAJOR < 11
  session.config->setFlag(BuilderFlag::kINT8), session.config->setInt8Calibrator(&calibrator);
#endif
  Owned<IExecutionContext> context = session.finish(product->getOutput(0));
  EXPECT(calibrator.cache.empty() == (NV_TENSORRT_MAJOR >= 11));

  context->setProfiler(&observer), context->setErrorRecorder(&recorder);
  EXPECT(!context->setOutputAllocator("x", &observer) && recorder.errors == 1);
  EXPECT(context->setOutputAllocator("y", &observer) &&
         context->setTensorAddress("x", calibrator.batch.data()));
  auto const event = reinterpret_cast<cudaEvent_t>(&observer);  // The CPU has no use for it.
  EXPECT(context->setInputConsumedEvent(event) && context->getInputConsumedEvent() == event);
  EXPECT(context->enqueueV3(nullptr) && observer.layers > 0 && observer.shape.d[1] == 32);
  context.reset();
  EXPECT(recorder.references == 0);
  print("callbacks", observer.output);
}

void refitting() {
  Session session;
  Floats const before(16, 3), offsets = ramp(16), after = ramp(17);
  ITensor* x = session.network->addConstant(Dims2{1, 16}, weights(before))->getOutput(0);
  IConstantLayer* offset = session.network->addConstant(Dims2{1, 16}, weights(offsets));
  ITensor* y =
      session.network->addElementWise(*x, *offset->getOutput(0), ElementWiseOperation::kSUM)
          ->getOutput(0);
  EXPECT(session.network->setWeightsName(weights(offsets), "offsets"));
  session.config->setFlag(BuilderFlag::kSTRIP_PLAN);
  y->setName("y"), session.network->markOutput(*y);
  Owned<IHostMemory> const plan(
      session.builder->buildSerializedNetwork(*session.network, *session.config));
  Owned<IRuntime> const runtime(createInferRuntime(logger));
  Owned<ICudaEngine> const engine(runtime->deserializeCudaEngine(plan->data(), plan->size()));
  Owned<IExecutionContext> const context(engine->createExecutionContext());
  Owned<IRefitter> const refitter(createInferRefitter(*engine, logger));

  char const* missing = nullptr;
  EXPECT(engine->isRefittable() && refitter->getAllWeights(0, nullptr) == 2);
  EXPECT(refitter->getMissingWeights(1, &missing) == 1 && missing == std::string("offsets"));
  EXPECT(!refitter->refitCudaEngine() && logger.said("offsets"));
  EXPECT(!refitter->setNamedWeights(missing, weights(after)) && logger.said("16 values"));
  EXPECT(refitter->setNamedWeights(missing, {DataType::kFLOAT, &after[1], 16}));
  Owned<nvonnxparser::IParserRefitter> const parser(
      nvonnxparser::createParserRefitter(*refitter, logger));
  EXPECT(!parser->refitFromFile("absent.onnx") && parser->getNbErrors() == 1 &&
         logger.said("absent.onnx"));
  Floats output(16);
  void* bindings[] = {output.data()};
  EXPECT(refitter->refitCudaEngine() && context->executeV2(bindings));
  print("refitting", output);
}

#if NV_TENSORRT_MAJOR >= 10
struct Resource : IPluginResource {
  explicit Resource(std::string& log) : events(log) {}
  ~Resource() override { events += "delete "; }
  int32_t release() noexcept override { return events += "release ", 0; }
  IPluginResource* clone() noexcept override { return events += "clone ", new Resource(events); }
  std::string& events;
};

void resources() {
  Session const session;  // Its logger is the registry's.
  std::string events;
  Resource given(events);
  IPluginRegistry& registry = *getPluginRegistry();
  IPluginResource* const kept = registry.acquirePluginResource("table", &given);
  EXPECT(kept && kept != &given && registry.acquirePluginResource("table", &given) == kept);
  EXPECT(registry.releasePluginResource("table") == 0 && events == "clone ");
  EXPECT(registry.releasePluginResource("table") == 0 && events == "clone release delete ");
  EXPECT(registry.releasePluginResource("table") != 0 && logger.said("table"));
  EXPECT(!registry.acquirePluginResource("table", nullptr) && logger.said("null"));
}
#else
void resources() {}
#endif

void mistakes() {
  Session session, other;
  INetworkDefinition& network = *session.network;
  EXPECT(!network.addInput(nullptr, DataType::kFLOAT, Dims2{1, 2}) && logger.said("null"));
  EXPECT(!network.addInput("x", DataType::kFLOAT, Dims{9, {}}) && logger.said("nbDims"));
  EXPECT(!network.addConcatenation(nullptr, 2) && logger.said("null"));
  EXPECT(!network.getLayer(3) && logger.said("no layer 3"));
  EXPECT(session.config->addOptimizationProfile(nullptr) == -1 && logger.said("null"));
  EXPECT(!session.builder->buildSerializedNetwork(network, *session.config) &&
         logger.said("empty"));
  ITensor* x = network.addInput("x", DataType::kFLOAT, Dims2{1, 2});
  EXPECT(!other.network->addIdentity(*x) && logger.said("this network"));
  IShuffleLayer* bad = network.addShuffle(*x);
  bad->setName("bad"), bad->setReshapeDimensions(Dims2{3, 3});
  EXPECT(bad->getOutput(0)->getDimensions().nbDims == -1 && logger.said("bad"));

  Owned<IRuntime> const runtime(createInferRuntime(logger));
  EXPECT(!runtime->deserializeCudaEngine(nullptr, 4) && logger.said("null"));
  EXPECT(!runtime->deserializeCudaEngine("junk", 4) && logger.said("plan"));
  EXPECT(!runtime->getPluginRegistry().loadLibrary("absent.so") && logger.said("absent.so"));

  Owned<IExecutionContext> const context = session.finish(session.add_plugin("Twice", 0, {x}));
  Floats memory(6);
  void* bindings[] = {&memory[0], &memory[2]};
  EXPECT(!context->enqueueV3(nullptr) && logger.said("null"));
  EXPECT(!context->executeV2(nullptr) && !context->setTensorAddress(nullptr, nullptr) &&
         logger.said("null"));
  EXPECT(!context->executeV2(bindings) &&
         logger.said("\"Twice\" (version \"1\"): its enqueue failed"));
}

}  // namespace

int main(int, char** arguments) {
  EXPECT(initLibNvInferPlugins(&logger, ""));
  resources();
  print("version",
        {static_cast<float>(getInferLibVersion()), static_cast<float>(sizeof(Dims().d[0]))});
  layers(), parsed(arguments[1]), plugins(), callbacks(), refitting(), mistakes();
  if (NV_TENSORRT_MAJOR < 10) implicit_batch();
  EXPECT(logger.errors.empty() && count_live_plugins() == 0 && count_initialized_plugins() == 0);
}
