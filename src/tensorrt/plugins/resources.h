#pragma once

#include <quench/quench.h>

#include <map>
#include <memory>
#include <optional>

#include "tensorrt/plugins/interface.h"

namespace quench::tensorrt {

/// What the plugins of one context share, and are given by `attachToContext`.
class PluginResources final : public nv::IPluginResourceContext {
 public:
  /// Without an engine it has no allocator.
  explicit PluginResources(std::optional<Engine> engine = {});

  /// While it lives, plugins that this thread attaches get those resources. They are attached in
  /// the middle of their context's first run, by code that knows nothing of TensorRT.
  class Offer {
   public:
    explicit Offer(const std::shared_ptr<PluginResources>& resources);
    Offer(const Offer&) = delete;
    ~Offer();

   private:
    const std::shared_ptr<PluginResources>* former_;
  };
  /// Those on offer, or else new ones.
  static std::shared_ptr<PluginResources> offered();

  nv::IGpuAllocator* getGpuAllocator() const noexcept override { return allocator_.get(); }
  // Each is made by the very library that the plugin's code is linked with, so its version suits.
  // Null if there is none, and the plugin can thus make no use of one. These throw Error.
  cublasContext* cublas_for(const nv::IPluginV2& plugin);
  cudnnContext* cudnn_for(const nv::IPluginV2& plugin);

 private:
  void* handle_for(const nv::IPluginV2& plugin, const char* create, const char* destroy);

  std::unique_ptr<nv::IGpuAllocator> allocator_;
  std::map<void*, std::shared_ptr<void>> handles_;  ///< By the function that made each.
};

}  // namespace quench::tensorrt
