#include "tensorrt/context.h"

#include <map>

#include "base/tensor.h"
#include "nvinfer/objects.h"

namespace quench::nvinfer {
namespace {

class ContextHandle final : public Reporting<nv::IExecutionContext> {
 public:
  ContextHandle(const Reporter& reporter, const tensorrt::CudaEngine& engine)
      : Reporting(reporter), context_(engine), engine_(new_engine(reporter, engine)) {}

  const nv::ICudaEngine& getEngine() const noexcept override { return *engine_; }
  void setName(const char* name) noexcept override {
    log_.succeeds([&] { name_ = given(name, "the name"); });
  }
  const char* getName() const noexcept override { return name_.c_str(); }
  bool setOptimizationProfile(int32_t profile) noexcept override {
    return log_.succeeds([&] { context_.set_profile(profile); });
  }
  int32_t getOptimizationProfile() const noexcept override { return context_.profile(); }

  // Shapes

  bool setInputShape64(const char* name, const nv::Dims64& dims) noexcept override {
    return log_.succeeds([&] { context_.set_input_shape(index_of(name), from_nv(dims)); });
  }
  nv::Dims64 getTensorShape64(const char* name) const noexcept override {
    return log_.attempt(invalid_dims, [&] { return to_nv(shape_of(name)); });
  }
  nv::Dims64 getTensorStrides64(const char* name) const noexcept override {
    return log_.attempt(invalid_dims, [&] {
      const std::optional<Dims> strides = tensorrt::strides_of(shape_of(name));
      return strides ? to_nv(*strides) : invalid_dims;
    });
  }
  bool setInputShapeBinding(int32_t binding, const int32_t* values) noexcept override {
    return log_.succeeds([&] {
      const size_t input = context_.engine().tensor_of_binding(binding);
      context_.set_shape_values(input, Dims(given(values, "the list of values"),
                                            values + element_count(context_.shape(input))));
    });
  }
  bool getShapeBinding(int32_t binding, int32_t* values) const noexcept override {
    return log_.succeeds([&] {
      std::ranges::copy(context_.shape_values(context_.engine().tensor_of_binding(binding)),
                        given(values, "the list of values"));
    });
  }
  bool allInputDimensionsSpecified() const noexcept override { return context_.has_all_shapes(); }
  bool allInputShapesSpecified() const noexcept override { return context_.has_all_shape_values(); }
  int32_t inferShapes(int32_t capacity, const char** names) noexcept override {
    return log_.attempt(-1, [&] {
      const std::vector<std::string> missing = context_.infer_shapes();
      for (int32_t i = 0; names != nullptr && i < capacity && i < std::ssize(missing); ++i) {
        names[i] = engine_->getIOTensorName(index_of(missing[i].c_str()));
      }
      return std::ssize(missing);
    });
  }
  int64_t getMaxOutputSize(const char* name) const noexcept override {
    return log_.attempt(int64_t{-1}, [&] { return context_.max_output_size(index_of(name)); });
  }

  // Memory

  bool setTensorAddress(const char* name, void* memory) noexcept override {
    return log_.succeeds([&] { context_.set_address(index_of(name), memory); });
  }
  const void* getTensorAddress(const char* name) const noexcept override {
    return log_.make([&] { return context_.address(index_of(name)); });
  }
  bool setOutputAllocator(const char* name, nv::IOutputAllocator* allocator) noexcept override {
    const auto allocate = [allocator](const tensorrt::OutputRequest& request) {
      const std::string tensor(request.tensor);
      void* const memory = allocator->reallocateOutputAsync(
          tensor.c_str(), request.memory, request.bytes, request.alignment,
          static_cast<cudaStream_t>(request.stream));
      allocator->notifyShape64(tensor.c_str(), to_nv(request.shape));
      return memory;
    };
    return log_.succeeds([&] {
      using Allocator = tensorrt::ExecutionContext::Allocator;
      context_.set_output_allocator(index_of(name),
                                    allocator != nullptr ? Allocator(allocate) : nullptr);
      allocators_[index_of(name)] = allocator;
    });
  }
  nv::IOutputAllocator* getOutputAllocator(const char* name) const noexcept override {
    return log_.make([&] { return allocators_[index_of(name)]; });
  }
  void setDeviceMemory(void* memory) noexcept override {
    log_.succeeds([&] { context_.set_device_memory(memory, std::nullopt); });
  }
  void setDeviceMemoryV2(void* memory, int64_t bytes) noexcept override {
    log_.succeeds([&] { context_.set_device_memory(memory, std::max<int64_t>(bytes, 0)); });
  }
  size_t updateDeviceMemorySizeForShapes() noexcept override {
    return log_.attempt(size_t{0}, [&] { return context_.update_device_memory_size_for_shapes(); });
  }

  // Running

  bool enqueueV3(cudaStream_t stream) noexcept override {
    return log_.succeeds([&] { context_.enqueue(stream); });
  }
  bool runBindings(const Bindings& run) noexcept override {
    return log_.succeeds([&] {
      if (run.batchSize != nullptr) context_.set_batch_size(*run.batchSize);
      const size_t sets = run.areByProfile ? context_.profile() + 1 : 1;
      context_.set_bindings({given(run.addresses, "the array of bindings"),
                             sets * context_.engine().tensors().size()});
      if (run.stream == nullptr) return context_.execute();
      context_.enqueue(*run.stream, run.inputConsumed != nullptr ? *run.inputConsumed : nullptr);
    });
  }
  bool setInputConsumedEvent(cudaEvent_t event) noexcept override {
    context_.input_consumed = event;
    return true;
  }
  cudaEvent_t getInputConsumedEvent() const noexcept override {
    return static_cast<cudaEvent_t>(context_.input_consumed);
  }

  void setProfiler(nv::IProfiler* profiler) noexcept override {
    profiler_ = profiler;
    context_.profiler = nullptr;
    if (profiler == nullptr) return;
    context_.profiler = [profiler](std::string_view layer, double milliseconds) {
      profiler->reportLayerTime(std::string(layer).c_str(), static_cast<float>(milliseconds));
    };
  }
  nv::IProfiler* getProfiler() const noexcept override { return profiler_; }
  void setEnqueueEmitsProfile(bool emits) noexcept override {
    context_.enqueue_emits_profile = emits;
  }
  bool getEnqueueEmitsProfile() const noexcept override { return context_.enqueue_emits_profile; }
  bool reportToProfiler() const noexcept override {
    return log_.succeeds([&] { context_.report_to_profiler(); });
  }
  void setDebugSync(bool waits) noexcept override { context_.debug_sync = waits; }
  bool getDebugSync() const noexcept override { return context_.debug_sync; }

 private:
  size_t index_of(const char* name) const {
    return context_.engine().index_of(given(name, "the tensor's name"));
  }
  Dims shape_of(const char* name) const {
    return context_.engine().without_batch(context_.shape(index_of(name)));
  }

  mutable tensorrt::ExecutionContext context_;
  std::unique_ptr<nv::ICudaEngine> engine_;  ///< Its own, since the program may delete the first.
  std::string name_;
  mutable std::map<size_t, nv::IOutputAllocator*> allocators_;
  nv::IProfiler* profiler_ = nullptr;
};

}  // namespace

nv::IExecutionContext* new_context(const Reporter& reporter, const tensorrt::CudaEngine& engine) {
  return new ContextHandle(reporter, engine);
}

}  // namespace quench::nvinfer
