#include "cuda/jit/kernel_store.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/error.h"
#include "base/parallel.h"
#include "cuda/jit/nvrtc.h"

namespace quench::cuda {

Module::Module(const Context& context, const Bytes& cubin) {
  // The driver reads the ELF structures in place, and a cache's entry may be misaligned.
  const Bytes aligned = Bytes::copy_of(cubin.text());
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, aligned.data()), "load a kernel");
  handle_ = own(context, module, driver().cuModuleUnload);
}

CUfunction Module::function(const Gpu& gpu, const std::string& name) const {
  const Driver& api = driver();
  CUfunction function = nullptr;
  check(api.cuModuleGetFunction(&function, handle_.get(), name.c_str()), "find a kernel");
  const auto set = [&](CUfunction_attribute attribute, int value) {
    check(api.cuFuncSetAttribute(function, attribute, value), "configure a kernel");
  };
  int static_bytes = 0;
  check(api.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        "query a kernel");
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes - static_bytes);
  if (gpu.has_hopper_kernels()) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  // A kernel can start early beside another only if both split the L1 cache in the same way.
  if (gpu.launches_early()) set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100);
  return function;
}

void for_each_in_parallel(const Context& context, const CompileOptions& options,
                          std::string_view phase, size_t count,
                          const std::function<void(size_t item)>& work) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> done = 0;
  parallel_for(static_cast<int64_t>(count), [&](int64_t item, int /*worker*/) {
    const ContextScope scope(context);
    work(item);
    ++done;
    if (options.progress && std::this_thread::get_id() == caller) {
      options.progress(phase, done, static_cast<int>(count));
    }
  });
}

size_t KernelStore::load(const std::vector<const std::string*>& sources) {
  std::vector<decltype(entries_)::iterator> added;
  for (const std::string* source : sources) {
    if (const auto [entry, is_new] = entries_.try_emplace(*source); is_new) added.push_back(entry);
  }
  for_each_in_parallel(context_, options_, "compile", added.size(),
                       [&](size_t i) { load(added[i]->first, added[i]->second); });
  return added.size();
}

void KernelStore::load(const std::string& source, Entry& entry) {
  Cache* cache = options_.cache;
  const Digest key = kernel_key(source, context_.gpu);
  try {
    if (const auto found =
            cache != nullptr ? cache->find(Cache::Kind::kernel, key) : std::nullopt) {
      entry.cubin = *found;
    } else {
      entry.cubin = compilers_.compile(source, context_.gpu);
      if (cache != nullptr) cache->store(Cache::Kind::kernel, key, entry.cubin, /*keep=*/false);
    }
    entry.kernel.module = Module(context_, entry.cubin);
    entry.kernel.function = entry.kernel.module.function(context_.gpu, kernel_name(source));
  } catch (const Error& error) {
    entry.error = error.what();
  }
}

const LoadedKernel& KernelStore::at(const std::string& source) const {
  const Entry& entry = entries_.at(source);
  if (entry.kernel.function == nullptr) throw Error(entry.error);
  return entry.kernel;
}

void KernelStore::keep(const std::string& source) {
  Entry& entry = entries_.at(source);
  if (std::exchange(entry.kept, true)) return;
  if (options_.cache != nullptr) {
    // To memory alone: what was compiled here went to the folder then.
    const Cache::Key key = {Cache::Kind::kernel, kernel_key(source, context_.gpu)};
    options_.cache->preload({{key, entry.cubin}});
  }
  if (options_.dump) options_.dump(kernel_name(source) + ".cu", source);
}

}  // namespace quench::cuda
