#pragma once

#include <map>
#include <string>
#include <vector>

#include "cuda/driver/context.h"
#include "cuda/jit/compilers.h"
#include "runtime/device.h"

namespace quench::cuda {

/// Machine code on the GPU.
class Module {
 public:
  Module() = default;
  Module(const Context& context, const Bytes& cubin);

  /// Loads a kernel, and lets it have any amount of shared memory and any cluster.
  CUfunction function(const Gpu& gpu, const std::string& name) const;

 private:
  Owned<CUmodule> handle_;
};

struct LoadedKernel {
  Module module;
  CUfunction function = nullptr;
};

/// Calls `work` for each of `count` items on all cores, each within the context, and reports the
/// progress from the calling thread.
void for_each_in_parallel(const Context& context, const CompileOptions& options,
                          std::string_view phase, size_t count,
                          const std::function<void(size_t item)>& work);

/// The kernels of one build. Each source is compiled once, unless the cache has it.
class KernelStore {
 public:
  KernelStore(const Context& context, const CompileOptions& options)
      : context_(context), options_(options) {}

  /// Compiles and loads those that are new, on all cores, and gives their number.
  size_t load(const std::vector<const std::string*>& sources);
  bool has(const std::string& source) const { return entries_.contains(source); }
  /// A kernel that `load` was given. Throws Error if it did not compile or load.
  const LoadedKernel& at(const std::string& source) const;
  /// Marks a kernel as part of the program: it goes into the plan, and is dumped.
  void keep(const std::string& source);

 private:
  struct Entry {
    Bytes cubin;
    LoadedKernel kernel;
    std::string error;
    bool kept = false;
  };

  void load(const std::string& source, Entry& entry);

  const Context& context_;
  const CompileOptions& options_;
  Compilers compilers_;
  std::map<std::string, Entry> entries_;
};

}  // namespace quench::cuda
