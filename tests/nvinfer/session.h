#pragma once

#define QUENCH_WITHOUT_CUDA_HEADERS
#include <NvOnnxParser.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

namespace quench::testing {

using namespace nvinfer1;  // NOLINT(google-build-using-namespace): as programs do.
using ::testing::HasSubstr;

struct Journal : ILogger {
  void log(Severity severity, const char* message) override {
    if (severity <= Severity::kERROR) errors += message + std::string("\n");
  }
  std::string take() { return std::exchange(errors, ""); }

  std::string errors;
};

/// A network on the CPU, with the input x of [2, 3].
class NvInfer : public ::testing::Test {
 public:
  static void SetUpTestSuite() {
    setenv("QUENCH_DEVICE", "cpu", 1);
    setenv("QUENCH_CACHE", "", 1);
  }

  /// With the layer's result as the output y.
  std::unique_ptr<ICudaEngine> build(ILayer* last) {
    last->getOutput(0)->setName("y");
    network->markOutput(*last->getOutput(0));
    return std::unique_ptr<ICudaEngine>(builder->buildEngineWithConfig(*network, *config));
  }

  Journal logger;
  std::unique_ptr<IBuilder> builder{createInferBuilder(logger)};
  std::unique_ptr<IBuilderConfig> config{builder->createBuilderConfig()};
  std::unique_ptr<INetworkDefinition> network{builder->createNetworkV2(0)};
  ITensor* x = network->addInput("x", DataType::kFLOAT, Dims2{2, 3});
};

}  // namespace quench::testing
