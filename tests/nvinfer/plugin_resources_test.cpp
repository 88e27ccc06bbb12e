#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "nvinfer/session.h"

// A pretend cuBLAS, which the plugin is thus linked with. There is no cuDNN.
struct cublasContext {};  // NOLINT(readability-identifier-naming)

namespace {
std::set<cublasContext*> live_handles;
}

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
extern "C" TENSORRTAPI int cublasCreate_v2(cublasContext** handle) {
  live_handles.insert(*handle = new cublasContext);
  return 0;
}

extern "C" TENSORRTAPI int cublasDestroy_v2(cublasContext* handle) {
  live_handles.erase(handle);
  delete handle;
  return 0;
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

namespace quench::testing {
namespace {

/// Copies six floats, by way of memory from its context's allocator.
class CopyPlugin final : public IPluginV2Ext {
 public:
  const char* getPluginType() const override { return "Copy"; }
  const char* getPluginVersion() const override { return "1"; }
  void setPluginNamespace(const char* /*space*/) override {}
  const char* getPluginNamespace() const override { return ""; }
  int32_t getNbOutputs() const override { return 1; }
  Dims getOutputDimensions(int32_t /*index*/, const Dims* inputs, int32_t /*count*/) override {
    return inputs[0];
  }
  DataType getOutputDataType(int32_t /*index*/, const DataType* types,
                             int32_t /*count*/) const override {
    return types[0];
  }
  bool supportsFormat(DataType /*type*/, PluginFormat /*format*/) const override { return true; }
  int32_t initialize() override { return 0; }
  void terminate() override {}
  size_t getWorkspaceSize(int32_t /*batch*/) const override { return 0; }
  size_t getSerializationSize() const override { return 0; }
  void serialize(void* /*buffer*/) const override {}
  void destroy() override { delete this; }
  IPluginV2Ext* clone() const override { return new CopyPlugin; }

  void attachToContext(cudnnContext* cudnn, cublasContext* cublas,
                       IGpuAllocator* allocator) override {
    constexpr size_t alignment = 4096;
    EXPECT_EQ(cudnn, nullptr);
    cublas_ = cublas;
    allocator_ = allocator;
    memory_ = allocator->allocate(bytes, alignment, 0);
    EXPECT_EQ(std::bit_cast<uintptr_t>(memory_) % alignment, 0);
  }
  void detachFromContext() override {
    EXPECT_TRUE(live_handles.contains(cublas_));
    EXPECT_TRUE(allocator_->deallocate(memory_));
  }

  using IPluginV2Ext::enqueue;
  int32_t enqueue(int32_t /*batch*/, const void* const* inputs, void* const* outputs,
                  void* /*workspace*/, cudaStream_t /*stream*/) override {
    std::memcpy(outputs[0], std::memcpy(memory_, inputs[0], bytes), bytes);
    return 0;
  }

 private:
  static constexpr size_t bytes = 6 * sizeof(float);
  cublasContext* cublas_ = nullptr;
  IGpuAllocator* allocator_ = nullptr;
  void* memory_ = nullptr;
};

class CopyCreator final : public IPluginCreator {
 public:
  const char* getPluginName() const override { return "Copy"; }
  const char* getPluginVersion() const override { return "1"; }
  void setPluginNamespace(const char* /*space*/) override {}
  const char* getPluginNamespace() const override { return ""; }
  const PluginFieldCollection* getFieldNames() override { return nullptr; }
  IPluginV2* createPlugin(const char* /*name*/, const PluginFieldCollection* /*fields*/) override {
    return new CopyPlugin;
  }
  IPluginV2* deserializePlugin(const char* /*name*/, const void* /*data*/,
                               size_t /*size*/) override {
    return new CopyPlugin;
  }
};

TEST_F(NvInfer, AContextsPluginsShareAHandleAndHaveAnAllocator) {
  const PluginRegistrar<CopyCreator> registered;
  CopyPlugin plugin;
  ITensor* const copy = network->addPluginV2(&x, 1, plugin)->getOutput(0);
  std::unique_ptr<ICudaEngine> engine = build(network->addPluginV2(&copy, 1, plugin));
  ASSERT_TRUE(engine) << logger.take();
  std::vector<std::unique_ptr<IExecutionContext>> contexts;
  for (const size_t count : {1, 2}) {
    std::array<float, 6> input = {1, 2, 3, 4, 5, 6};
    std::array<float, 6> output = {};
    const std::array<void*, 2> bindings = {input.data(), output.data()};
    EXPECT_TRUE(
        contexts.emplace_back(engine->createExecutionContext())->executeV2(bindings.data()));
    EXPECT_EQ(output, input);
    EXPECT_EQ(live_handles.size(), count);
  }
  engine.reset();
  contexts.clear();
  EXPECT_TRUE(live_handles.empty());
}

}  // namespace
}  // namespace quench::testing
