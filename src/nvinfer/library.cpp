// The one function that the library exports for TensorRT's interface.

#include "nvinfer/objects.h"
#include "tensorrt/plugins/registry.h"

namespace quench::nvinfer {
namespace {

class Library final : public nv::quench_abi::Library {
 public:
  nv::IBuilder* createBuilder(nv::ILogger* logger, int32_t release) noexcept override {
    const Reporter log(logger);
    return log.make([&] { return new_builder(log, static_cast<tensorrt::Release>(release)); });
  }

  nv::IRuntime* createRuntime(nv::ILogger* logger) noexcept override {
    const Reporter log(logger);
    return log.make([&] { return new_runtime(log); });
  }

  nvonnxparser::IParser* createParser(nv::INetworkDefinition* network,
                                      nv::ILogger* logger) noexcept override {
    const Reporter log(logger);
    return log.make([&] { return new_parser(log, *given(network, "the network")); });
  }

  nv::IRefitter* createRefitter(nv::ICudaEngine* engine, nv::ILogger* logger) noexcept override {
    const Reporter log(logger);
    return log.make([&] { return new_refitter(log, engine_in(*given(engine, "the engine"))); });
  }

  nvonnxparser::IParserRefitter* createParserRefitter(nv::IRefitter* refitter,
                                                      nv::ILogger* logger) noexcept override {
    const Reporter log(logger);
    return log.make([&] { return new_parser_refitter(log, *given(refitter, "the refitter")); });
  }

  nv::IPluginRegistry* pluginRegistry() noexcept override { return &tensorrt::plugin_registry(); }
  nv::ILogger* logger() noexcept override { return pluginRegistry()->getLogger(); }
};

constinit Library library;

}  // namespace
}  // namespace quench::nvinfer

extern "C" TENSORRTAPI void* quench_nvinfer_library() {
  return static_cast<nvinfer1::quench_abi::Library*>(&quench::nvinfer::library);
}
