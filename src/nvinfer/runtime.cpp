// Engines, their inspectors, and the runtime that opens their plans.

#include <mutex>

#include "nvinfer/objects.h"
#include "tensorrt/inspector.h"
#include "tensorrt/refitter.h"

namespace quench::nvinfer {
namespace {

using tensorrt::CudaEngine;

class HostMemory final : public nv::IHostMemory {
 public:
  explicit HostMemory(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}
  void* data() const noexcept override { return const_cast<std::byte*>(bytes_.data()); }
  size_t size() const noexcept override { return bytes_.size(); }

 private:
  std::vector<std::byte> bytes_;
};

class EngineInspector final : public Reporting<nv::IEngineInspector> {
 public:
  EngineInspector(const Reporter& reporter, const CudaEngine& engine)
      : Reporting(reporter), inspector_(engine, engine.metadata().verbosity) {}

  const char* getLayerInformation(int32_t layer,
                                  nv::LayerInformationFormat format) const noexcept override {
    return log_.make(
        [&] { return (text_ = inspector_.layer_information(layer, Format(format))).c_str(); });
  }
  const char* getEngineInformation(nv::LayerInformationFormat format) const noexcept override {
    return log_.make(
        [&] { return (text_ = inspector_.engine_information(Format(format))).c_str(); });
  }

 private:
  using Format = tensorrt::InformationFormat;
  tensorrt::Inspector inspector_;
  mutable std::string text_;
};

class EngineHandle final : public Reporting<nv::ICudaEngine> {
 public:
  EngineHandle(const Reporter& reporter, CudaEngine engine)
      : Reporting(reporter), engine_(std::move(engine)) {}

  const CudaEngine& engine() const { return engine_; }

  const char* getName() const noexcept override { return engine_.metadata().name.c_str(); }
  nv::IHostMemory* serialize() const noexcept override {
    return log_.make([&] { return new_host_memory(serialize_engine(engine_)); });
  }
  nv::ISerializationConfig* createSerializationConfig() noexcept override {
    return log_.make([&] {
      auto* const config = new nv::ISerializationConfig;
      if (engine_.refit_table().strips_plan)
        config->setFlag(nv::SerializationFlag::kEXCLUDE_WEIGHTS);
      return config;
    });
  }
  nv::IHostMemory* serializeWithConfig(nv::ISerializationConfig& config) const noexcept override {
    return log_.make([&] {
      const bool excludes =
          given(&config, "the config")->getFlag(nv::SerializationFlag::kEXCLUDE_WEIGHTS);
      return new_host_memory(serialize_engine(engine_, excludes));
    });
  }
  bool isRefittable() const noexcept override { return engine_.refit_table().is_refittable; }
  int32_t getNbLayers() const noexcept override {
    return log_.attempt(0, [&] {
      std::call_once(counted_,
                     [&] { layer_count_ = tensorrt::Inspector(engine_, {}).layer_count(); });
      return layer_count_;
    });
  }
  int32_t getNbOptimizationProfiles() const noexcept override { return engine_.profile_count(); }
  nv::ProfilingVerbosity getProfilingVerbosity() const noexcept override {
    return static_cast<nv::ProfilingVerbosity>(engine_.metadata().verbosity);
  }
  bool hasImplicitBatchDimension() const noexcept override {
    return engine_.metadata().max_batch_size.has_value();
  }
  int32_t getMaxBatchSize() const noexcept override {
    return engine_.metadata().max_batch_size.value_or(1);
  }

  nv::IEngineInspector* createEngineInspector() const noexcept override {
    return log_.make([&] { return new EngineInspector(log_.inherited(), engine_); });
  }
  nv::IExecutionContext* createExecutionContext(
      nv::ExecutionContextAllocationStrategy /*strategy*/) noexcept override {
    return log_.make([&] { return new_context(log_.inherited(), engine_); });
  }
  nv::IRuntimeConfig* createRuntimeConfig() noexcept override {
    return new (std::nothrow) nv::IRuntimeConfig;
  }

  size_t getDeviceMemorySize() const noexcept override {
    size_t most = 0;
    for (int32_t i = 0; i < getNbOptimizationProfiles(); ++i)
      most = std::max(most, getDeviceMemorySizeForProfile(i));
    return most;
  }
  size_t getDeviceMemorySizeForProfile(int32_t profile) const noexcept override {
    return log_.attempt(size_t{0}, [&] { return engine_.device_memory_size(profile); });
  }

  // Tensors

  int32_t getNbIOTensors() const noexcept override { return std::ssize(engine_.tensors()); }
  const char* getIOTensorName(int32_t index) const noexcept override {
    return log_.make([&] { return engine_.tensor(index).name.c_str(); });
  }
  nv::TensorIOMode getTensorIOMode(const char* name) const noexcept override {
    for (const tensorrt::IoTensor& tensor : engine_.tensors()) {
      if (name == nullptr || tensor.name != name) continue;
      return tensor.is_input ? nv::TensorIOMode::kINPUT : nv::TensorIOMode::kOUTPUT;
    }
    return nv::TensorIOMode::kNONE;
  }
  nv::DataType getTensorDataType(const char* name) const noexcept override {
    return log_.attempt(nv::DataType::kFLOAT, [&] { return to_nv(named(name).dtype); });
  }
  bool isShapeInferenceIO(const char* name) const noexcept override {
    return log_.attempt(false, [&] { return named(name).is_shape_tensor(); });
  }
  int32_t getTensorBytesPerComponent(const char* name,
                                     int32_t /*profile*/) const noexcept override {
    return log_.attempt(0, [&] { return size_in_bytes(named(name).dtype, {}); });
  }
  nv::Dims64 getTensorShape64(const char* name) const noexcept override {
    return log_.attempt(invalid_dims,
                        [&] { return to_nv(engine_.without_batch(named(name).shape)); });
  }
  nv::Dims64 getProfileShape64(const char* name, int32_t profile,
                               nv::OptProfileSelector corner) const noexcept override {
    return log_.attempt(invalid_dims, [&] {
      const auto [min, opt, max] =
          engine_.profile_shapes(engine_.index_of(given(name, "the name")), profile);
      using enum nv::OptProfileSelector;
      return to_nv(engine_.without_batch(corner == kMIN ? min : corner == kOPT ? opt : max));
    });
  }

  // Bindings

  int32_t getNbBindings() const noexcept override { return std::ssize(engine_.binding_names()); }
  int32_t getBindingIndex(const char* name) const noexcept override {
    const std::vector<std::string>& names = engine_.binding_names();
    const auto found = name != nullptr ? std::ranges::find(names, name) : names.end();
    return found != names.end() ? found - names.begin() : -1;
  }
  const char* getBindingName(int32_t binding) const noexcept override {
    return tensorOf(binding) != nullptr ? engine_.binding_names()[binding].c_str() : nullptr;
  }
  const char* tensorOf(int32_t binding) const noexcept override {
    return log_.make(
        [&] { return engine_.tensor(engine_.tensor_of_binding(binding)).name.c_str(); });
  }

 private:
  const tensorrt::IoTensor& named(const char* name) const {
    return engine_.tensor(engine_.index_of(given(name, "the tensor's name")));
  }

  CudaEngine engine_;
  mutable std::once_flag counted_;
  mutable int32_t layer_count_ = 0;
};

std::vector<std::byte> read_stream(const std::function<int64_t(void*, int64_t)>& read) {
  constexpr int64_t chunk = 1 << 20;
  std::vector<std::byte> bytes;
  for (int64_t count = chunk; count > 0;) {
    const size_t size = bytes.size();
    bytes.resize(size + chunk);
    count = std::clamp<int64_t>(read(&bytes[size], chunk), 0, chunk);
    bytes.resize(size + count);
  }
  return bytes;
}

class Runtime final : public Reporting<nv::IRuntime> {
 public:
  using Reporting::Reporting;

  nv::ICudaEngine* deserializeCudaEngine(const void* plan, size_t size) noexcept override {
    return log_.make([&] {
      return open({static_cast<const std::byte*>(given(plan, "the plan")), size});
    });
  }
  nv::ICudaEngine* deserializeCudaEngine(nv::IStreamReader& reader) noexcept override {
    return log_.make([&] {
      check_given(&reader, "the reader");
      return open(read_stream([&](void* to, int64_t size) { return reader.read(to, size); }));
    });
  }
  nv::ICudaEngine* deserializeCudaEngine(nv::IStreamReaderV2& reader) noexcept override {
    return log_.make([&] {
      check_given(&reader, "the reader");
      return open(
          read_stream([&](void* to, int64_t size) { return reader.read(to, size, nullptr); }));
    });
  }
  void setEngineHostCodeAllowed(bool allowed) noexcept override { trusts_code_ = allowed; }
  bool getEngineHostCodeAllowed() const noexcept override { return trusts_code_; }
  void setGpuAllocator(nv::IGpuAllocator* allocator) noexcept override { allocator_ = allocator; }
  nv::ILogger* getLogger() const noexcept override { return log_.logger(); }

 private:
  nv::ICudaEngine* open(std::span<const std::byte> plan) const {
    const Reporter log = log_.inherited();
    LoadOptions options = tensorrt::library_options(log.sink());
    if (trusts_code_) options.ignore_code = false;
    options.gpu_allocator = to_gpu_allocator(allocator_);
    return new_engine(log, CudaEngine::deserialize(plan, options));
  }

  PluginLogging plugin_logging_{log_};
  bool trusts_code_ = false;
  nv::IGpuAllocator* allocator_ = nullptr;
};

}  // namespace

GpuAllocator to_gpu_allocator(nv::IGpuAllocator* allocator) {
  if (allocator == nullptr) return {};
  return [allocator](size_t bytes, Stream stream) -> std::shared_ptr<void> {
    void* const memory = allocator->allocateAsync(bytes, tensorrt::memory_alignment, 0,
                                                  static_cast<cudaStream_t>(stream));
    if (memory == nullptr) return nullptr;
    return {memory, [allocator](void* unused) { allocator->deallocateAsync(unused, nullptr); }};
  };
}

nv::IRuntime* new_runtime(const Reporter& reporter) { return new Runtime(reporter); }

nv::ICudaEngine* new_engine(const Reporter& reporter, CudaEngine engine) {
  return new EngineHandle(reporter, std::move(engine));
}

const CudaEngine& engine_in(const nv::ICudaEngine& engine) {
  return static_cast<const EngineHandle&>(engine).engine();
}

nv::IHostMemory* new_host_memory(std::vector<std::byte> bytes) {
  return new HostMemory(std::move(bytes));
}

}  // namespace quench::nvinfer
