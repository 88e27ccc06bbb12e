// Builds a network around the plugin, opens its plan, and runs it. Nothing here is Quench's own.

#include <NvInfer.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <memory>
#include <vector>

using namespace nvinfer1;

class Logger : public ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

constexpr int count = 8;

/// y = -swish(tanh(x))
std::unique_ptr<IHostMemory> build_plan(Logger& logger) {
  const std::unique_ptr<IBuilder> builder(createInferBuilder(logger));
  const std::unique_ptr<IBuilderConfig> config(builder->createBuilderConfig());
  const std::unique_ptr<INetworkDefinition> network(
      builder->createNetworkV2(NV_TENSORRT_MAJOR < 10 ? 1 : 0));

  const float beta = 2;
  const PluginField field("beta", &beta, PluginFieldType::kFLOAT32, 1);
  const PluginFieldCollection fields = {1, &field};
  IPluginV2* plugin =
      getPluginRegistry()->getPluginCreator("Swish_Example", "1")->createPlugin("swish", &fields);

  ITensor* x = network->addInput("x", DataType::kFLOAT, Dims2{1, count});
  x = network->addActivation(*x, ActivationType::kTANH)->getOutput(0);
  x = network->addPluginV2(&x, 1, *plugin)->getOutput(0);
  x = network->addUnary(*x, UnaryOperation::kNEG)->getOutput(0);
  x->setName("y");
  network->markOutput(*x);
  std::unique_ptr<IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
  plugin->destroy();
  return plan;
}

int main() {
  Logger logger;
  const std::unique_ptr<IHostMemory> plan = build_plan(logger);
  if (!plan) return 1;
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  const std::unique_ptr<ICudaEngine> engine(
      runtime->deserializeCudaEngine(plan->data(), plan->size()));
  if (!engine) return 1;
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());

  const std::vector<float> x = {-3, -2, -1, -0.5, 0.5, 1, 2, 3};
  std::vector<float> y(count);
  constexpr size_t bytes = count * sizeof(float);
  void* input = nullptr;
  void* output = nullptr;
  if (cudaMalloc(&input, bytes) != cudaSuccess || cudaMalloc(&output, bytes) != cudaSuccess) {
    std::fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError()));
    return 1;
  }
  cudaMemcpy(input, x.data(), bytes, cudaMemcpyHostToDevice);
  context->setTensorAddress("x", input);
  context->setTensorAddress("y", output);
  if (!context->enqueueV3(nullptr)) return 1;
  cudaMemcpy(y.data(), output, bytes, cudaMemcpyDeviceToHost);
  for (int i = 0; i < count; ++i) std::printf("%g -> %g\n", x[i], y[i]);
  cudaFree(input);
  cudaFree(output);
}
