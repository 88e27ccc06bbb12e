#include "tensorrt/plugins/registry.h"

#include <dlfcn.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "base/log.h"
#include "tensorrt/plugins/nodes.h"

// The Python module and the programs each have their own copy of this code, and a plugin's library
// brings libquench's. The loader gives a unique symbol one address in the whole process, even
// across RTLD_LOCAL, so they all use the registry that was made first. They reach it only through
// its virtual functions, which pass no C++ library's types.
asm(R"(
  .pushsection .bss
  .balign 8
  .globl quench_plugin_registry_1
  .type quench_plugin_registry_1, %gnu_unique_object
  .size quench_plugin_registry_1, 8
quench_plugin_registry_1:
  .zero 8
  .popsection
)");
extern "C" TENSORRTAPI std::atomic<nvinfer1::IPluginRegistry*> quench_plugin_registry_1;

namespace quench::tensorrt {
namespace {

using Creator = nv::IPluginCreatorInterface;

std::span<Creator* const> creators_in(void* library) {
  using List = Creator* const* (*)(int32_t & count);
  for (const char* name : {"getCreators", "getPluginCreators"}) {
    const auto list = reinterpret_cast<List>(dlsym(library, name));
    if (list == nullptr) continue;
    int32_t count = 0;
    Creator* const* creators = list(count);
    if (creators != nullptr && count > 0) return {creators, static_cast<size_t>(count)};
  }
  return {};
}

/// It does not ask for the creator's namespace, which may be unset until it is registered.
PluginKey key_in(const std::string& space, Creator& creator) {
  const auto read = [&](const auto& any) -> PluginKey {
    return {text_or_empty(any.getPluginName()), text_or_empty(any.getPluginVersion()), space};
  };
  const nv::IPluginCreator* v2 = as_v2_creator(creator);
  return v2 != nullptr ? read(*v2) : read(as_v3_creator(creator));
}

class StandardErrorLogger final : public nv::ILogger {
 public:
  void log(Severity severity, const char* message) override {
    const int level = std::clamp(static_cast<int>(severity), 1, 4) - 1;
    Log().write(static_cast<quench::Severity>(level), text_or_empty(message));
  }
};

/// Lists that it has given out stay valid, since callers do not lock.
class Registry final : public nv::IPluginRegistry {
 public:
  bool registerCreator(Creator& creator, const char* space) noexcept override try {
    const std::scoped_lock lock(mutex_);
    const PluginKey key = key_in(text_or_empty(space), creator);
    if (!creators_.emplace(key, &creator).second) return false;
    if (nv::IPluginCreator* v2 = as_v2_creator(creator)) {
      v2->setPluginNamespace(spaces_.insert(key.space).first->c_str());  // It may keep the pointer.
    }
    return true;
  } catch (const std::exception& error) {
    getLogger()->log(nv::ILogger::Severity::kERROR, error.what());
    return false;
  }

  bool deregisterCreator(const Creator& creator) noexcept override {
    const std::scoped_lock lock(mutex_);
    return std::erase_if(creators_, [&](const auto& entry) { return entry.second == &creator; }) >
           0;
  }

  Creator* getCreator(const char* name, const char* version, const char* space) noexcept override {
    const std::scoped_lock lock(mutex_);
    const auto found =
        creators_.find({text_or_empty(name), text_or_empty(version), text_or_empty(space)});
    return found != creators_.end() ? found->second : nullptr;
  }

  nv::IPluginCreator* getPluginCreator(const char* name, const char* version,
                                       const char* space) noexcept override {
    Creator* creator = getCreator(name, version, space);
    return creator != nullptr ? as_v2_creator(*creator) : nullptr;
  }

  Creator* const* getAllCreators(int32_t* count) const noexcept override {
    const std::scoped_lock lock(mutex_);
    std::vector<Creator*> all;
    for (const auto& entry : creators_) all.push_back(entry.second);
    return publish(std::move(all), all_lists_, count);
  }

  nv::IPluginCreator* const* getPluginCreatorList(int32_t* count) const noexcept override {
    const std::scoped_lock lock(mutex_);
    std::vector<nv::IPluginCreator*> all;
    for (const auto& entry : creators_) {
      if (nv::IPluginCreator* v2 = as_v2_creator(*entry.second)) all.push_back(v2);
    }
    return publish(std::move(all), v2_lists_, count);
  }

  void* loadLibrary(const char* path) noexcept override try {
    return load_plugin_library(text_or_empty(path));
  } catch (const std::exception& error) {
    getLogger()->log(nv::ILogger::Severity::kERROR, error.what());
    return nullptr;
  }

  void deregisterLibrary(void* library) noexcept override {
    if (library == nullptr) return;
    for (const Creator* creator : creators_in(library)) {
      if (creator != nullptr) deregisterCreator(*creator);
    }
  }

  void setLogger(nv::ILogger* logger) noexcept override { logger_ = logger; }
  void forgetLogger(nv::ILogger* logger) noexcept override {
    logger_.compare_exchange_strong(logger, nullptr);
  }
  nv::ILogger* getLogger() noexcept override {
    nv::ILogger* const logger = logger_;
    return logger != nullptr ? logger : &standard_error_;
  }

  nv::IPluginResource* acquirePluginResource(const char* key,
                                             nv::IPluginResource* resource) noexcept override try {
    if (key == nullptr || resource == nullptr) fail("a plugin resource or its key is null");
    const std::scoped_lock lock(mutex_);
    auto found = resources_.find(key);
    if (found == resources_.end()) {
      std::unique_ptr<nv::IPluginResource> clone(resource->clone());
      if (clone == nullptr) fail("the clone of the plugin resource \"{}\" is null", key);
      found = resources_.emplace(key, SharedResource{std::move(clone)}).first;
    }
    ++found->second.holders;
    return found->second.resource.get();
  } catch (const std::exception& error) {
    getLogger()->log(nv::ILogger::Severity::kERROR, error.what());
    return nullptr;
  }

  int32_t releasePluginResource(const char* key) noexcept override try {
    if (key == nullptr) fail("the key of a plugin resource is null");
    const std::scoped_lock lock(mutex_);
    const auto found = resources_.find(key);
    if (found == resources_.end()) fail("nothing holds the plugin resource \"{}\"", key);
    if (--found->second.holders > 0) return 0;
    return resources_.extract(found).mapped().resource->release();
  } catch (const std::exception& error) {
    getLogger()->log(nv::ILogger::Severity::kERROR, error.what());
    return -1;
  }

 private:
  struct SharedResource {
    std::unique_ptr<nv::IPluginResource> resource;
    int holders = 0;
  };

  template <typename T>
  static T* const* publish(std::vector<T*> list, std::list<std::vector<T*>>& lists,
                           int32_t* count) {
    if (count != nullptr) *count = static_cast<int32_t>(list.size());
    if (lists.empty() || lists.back() != list) lists.push_back(std::move(list));
    return lists.back().data();
  }

  mutable std::recursive_mutex mutex_;  ///< A creator may call the registry.
  std::map<PluginKey, Creator*> creators_;
  std::set<std::string> spaces_;
  std::map<std::string, SharedResource> resources_;
  mutable std::list<std::vector<Creator*>> all_lists_;
  mutable std::list<std::vector<nv::IPluginCreator*>> v2_lists_;
  std::atomic<nv::ILogger*> logger_ = nullptr;
  StandardErrorLogger standard_error_;
};

class LoggerFinder final : public nv::ILoggerFinder {
 public:
  nv::ILogger* findLogger() override { return plugin_registry().getLogger(); }
};

/// It is never destroyed, as plugins leave it while the process exits.
nv::IPluginRegistry* join_registry() {
  onnx::set_custom_operators(plugin_operators());
  nv::IPluginRegistry* shared = quench_plugin_registry_1;
  if (shared != nullptr) return shared;
  auto own = std::make_unique<Registry>();
  for (nv::IPluginCreator* creator : standard_creators()) own->registerCreator(*creator, "");
  return quench_plugin_registry_1.compare_exchange_strong(shared, own.get()) ? own.release()
                                                                             : shared;
}

}  // namespace

nv::IPluginRegistry& plugin_registry() {
  static nv::IPluginRegistry* const registry = join_registry();
  return *registry;
}

void* load_plugin_library(const std::string& path) {
  if (path.empty()) fail("the path of a plugin library is empty");
  nv::IPluginRegistry& registry = plugin_registry();
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load the plugin library \"{}\": {}", path, dlerror());
  if (void* const set_finder = dlsym(library, "setLoggerFinder")) {
    static auto* const finder = new LoggerFinder;
    reinterpret_cast<void (*)(nv::ILoggerFinder*)>(set_finder)(finder);
  }
  for (Creator* creator : creators_in(library)) {
    if (creator != nullptr) registry.registerCreator(*creator, key_of(*creator).space.c_str());
  }
  return library;
}

nv::IPluginCreatorInterface* find_creator(const PluginKey& key) {
  return plugin_registry().getCreator(key.name.c_str(), key.version.c_str(), key.space.c_str());
}

nv::IPluginCreatorInterface& creator_for(const PluginKey& key) {
  if (Creator* creator = find_creator(key)) return *creator;
  fail("its creator is not in the registry. Load its library first, or register it");
}

nv::IPluginCreator* as_v2_creator(nv::IPluginCreatorInterface& creator) {
  const bool is_v2 = text_or_empty(creator.getInterfaceInfo().kind) == "PLUGIN CREATOR_V1";
  return is_v2 ? static_cast<nv::IPluginCreator*>(&creator) : nullptr;
}

nv::IPluginCreatorV3One& as_v3_creator(nv::IPluginCreatorInterface& creator) {
  const std::string kind = text_or_empty(creator.getInterfaceInfo().kind);
  if (kind != "PLUGIN CREATOR_V3ONE")
    fail("a plugin creator of the kind \"{}\" is not supported", kind);
  return static_cast<nv::IPluginCreatorV3One&>(creator);
}

PluginKey key_of(nv::IPluginCreatorInterface& creator) {
  const nv::IPluginCreator* v2 = as_v2_creator(creator);
  return key_in(text_or_empty(v2 != nullptr ? v2->getPluginNamespace()
                                            : as_v3_creator(creator).getPluginNamespace()),
                creator);
}

const nv::PluginFieldCollection* field_names_of(nv::IPluginCreatorInterface& creator) {
  nv::IPluginCreator* v2 = as_v2_creator(creator);
  return v2 != nullptr ? v2->getFieldNames() : as_v3_creator(creator).getFieldNames();
}

std::shared_ptr<Plugin> create_plugin(nv::IPluginCreatorInterface& creator, const std::string& name,
                                      PluginFields& fields) {
  if (nv::IPluginCreator* v2 = as_v2_creator(creator)) {
    return adopt_plugin(
        check_made(v2->createPlugin(name.c_str(), fields.collection()), "createPlugin"));
  }
  return adopt_plugin(check_made(as_v3_creator(creator).createPlugin(
                                     name.c_str(), fields.collection(), nv::TensorRTPhase::kBUILD),
                                 "createPlugin"));
}

}  // namespace quench::tensorrt
