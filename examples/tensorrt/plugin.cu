// A plugin for y = x * sigmoid(beta * x).

#include <NvInfer.h>

#include <cstring>
#include <string>

using namespace nvinfer1;

namespace {

__global__ void swish(const float* x, float* y, int64_t count, float beta) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] = x[i] / (1 + expf(-beta * x[i]));
}

class Swish : public IPluginV2DynamicExt {
 public:
  explicit Swish(float beta) : beta_(beta) {}

  const char* getPluginType() const noexcept override { return "Swish_Example"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return space_.c_str(); }
  void setPluginNamespace(const char* space) noexcept override { space_ = space; }

  int getNbOutputs() const noexcept override { return 1; }
  DataType getOutputDataType(int, const DataType* types, int) const noexcept override {
    return types[0];
  }
  DimsExprs getOutputDimensions(int, const DimsExprs* inputs, int,
                                IExprBuilder&) noexcept override {
    return inputs[0];
  }
  bool supportsFormatCombination(int i, const PluginTensorDesc* all, int, int) noexcept override {
    return all[i].type == DataType::kFLOAT && all[i].format == TensorFormat::kLINEAR;
  }
  void configurePlugin(const DynamicPluginTensorDesc*, int, const DynamicPluginTensorDesc*,
                       int) noexcept override {}
  size_t getWorkspaceSize(const PluginTensorDesc*, int, const PluginTensorDesc*,
                          int) const noexcept override {
    return 0;
  }

  int enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs,
              void* const* outputs, void*, cudaStream_t stream) noexcept override {
    int64_t count = 1;
    for (int axis = 0; axis < in->dims.nbDims; ++axis) count *= in->dims.d[axis];
    swish<<<count / 256 + 1, 256, 0, stream>>>(static_cast<const float*>(inputs[0]),
                                               static_cast<float*>(outputs[0]), count, beta_);
    return cudaGetLastError();
  }

  int initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  size_t getSerializationSize() const noexcept override { return sizeof beta_; }
  void serialize(void* buffer) const noexcept override {
    std::memcpy(buffer, &beta_, sizeof beta_);
  }
  IPluginV2DynamicExt* clone() const noexcept override { return new Swish(*this); }
  void destroy() noexcept override { delete this; }

 private:
  float beta_;
  std::string space_;
};

class SwishCreator : public IPluginCreator {
 public:
  const char* getPluginName() const noexcept override { return "Swish_Example"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return space_.c_str(); }
  void setPluginNamespace(const char* space) noexcept override { space_ = space; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }

  IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) noexcept override {
    return new Swish(given->nbFields > 0 ? *static_cast<const float*>(given->fields->data) : 1);
  }
  IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
    float beta = 0;
    if (size != sizeof beta) return nullptr;
    std::memcpy(&beta, data, size);
    return new Swish(beta);
  }

 private:
  PluginField beta_{"beta", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection fields_{1, &beta_};
  std::string space_;
};

REGISTER_TENSORRT_PLUGIN(SwishCreator);

}  // namespace
