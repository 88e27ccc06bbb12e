#include "tensorrt/plugins/resources.h"

#include <dlfcn.h>
#include <link.h>

#include <mutex>
#include <utility>

#include "engine/front_ends.h"

namespace quench::tensorrt {
namespace {

thread_local const std::shared_ptr<PluginResources>* on_offer = nullptr;

/// Memory from where the engine has its own. What a plugin does not give back goes with this.
class EngineAllocator final : public nv::IGpuAllocator {
 public:
  explicit EngineAllocator(Engine engine) : engine_(std::move(engine)) {}

  void* allocate(uint64_t size, uint64_t alignment, nv::AllocatorFlags /*flags*/) override try {
    if (size == 0 || size + alignment < size) return nullptr;
    size_t room = size + alignment;
    const std::shared_ptr<void> memory = allocate_beside(engine_, room);
    void* start = memory.get();
    if (alignment > 0) std::align(alignment, size, start, room);
    const std::scoped_lock lock(mutex_);
    return blocks_.emplace(start, memory).first->first;
  } catch (const std::exception&) {
    return nullptr;
  }

  bool deallocate(void* memory) override {
    const std::scoped_lock lock(mutex_);
    return memory == nullptr || blocks_.erase(memory) > 0;
  }
  void free(void* memory) override { deallocate(memory); }

 private:
  Engine engine_;
  std::mutex mutex_;
  std::map<void*, std::shared_ptr<void>> blocks_;
};

/// In the library or program that defines the plugin's class, or in one that this is linked with.
void* function_linked_with(const nv::IPluginV2& plugin, const char* name) {
  const void* const virtual_table = *reinterpret_cast<const void* const*>(&plugin);
  Dl_info info;
  void* map = nullptr;
  if (dladdr1(virtual_table, &info, &map, RTLD_DL_LINKMAP) == 0) return nullptr;
  const char* const file = static_cast<link_map*>(map)->l_name;  // The program has no name.
  const std::unique_ptr<void, int (*)(void*)> library(
      dlopen(*file != '\0' ? file : nullptr, RTLD_LAZY | RTLD_NOLOAD), dlclose);
  return library ? dlsym(library.get(), name) : nullptr;
}

}  // namespace

PluginResources::PluginResources(std::optional<Engine> engine)
    : allocator_(engine ? std::make_unique<EngineAllocator>(*std::move(engine)) : nullptr) {}

PluginResources::Offer::Offer(const std::shared_ptr<PluginResources>& resources)
    : former_(std::exchange(on_offer, &resources)) {}

PluginResources::Offer::~Offer() { on_offer = former_; }

std::shared_ptr<PluginResources> PluginResources::offered() {
  return on_offer != nullptr ? *on_offer : std::make_shared<PluginResources>();
}

cublasContext* PluginResources::cublas_for(const nv::IPluginV2& plugin) {
  return static_cast<cublasContext*>(handle_for(plugin, "cublasCreate_v2", "cublasDestroy_v2"));
}

cudnnContext* PluginResources::cudnn_for(const nv::IPluginV2& plugin) {
  return static_cast<cudnnContext*>(handle_for(plugin, "cudnnCreate", "cudnnDestroy"));
}

void* PluginResources::handle_for(const nv::IPluginV2& plugin, const char* create,
                                  const char* destroy) {
  void* const maker = function_linked_with(plugin, create);
  void* const destroyer = function_linked_with(plugin, destroy);
  if (maker == nullptr || destroyer == nullptr) return nullptr;
  std::shared_ptr<void>& handle = handles_[maker];
  if (!handle) {
    void* made = nullptr;
    const int status = reinterpret_cast<int (*)(void**)>(maker)(&made);
    if (status != 0) fail("{} failed for it, with the status {}", create, status);
    handle.reset(made, reinterpret_cast<int (*)(void*)>(destroyer));
  }
  return handle.get();
}

}  // namespace quench::tensorrt
