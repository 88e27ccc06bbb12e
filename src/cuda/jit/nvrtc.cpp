#include "cuda/jit/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "cuda/driver/shared_library.h"

namespace quench::cuda {
namespace {

/// Orin and Thor, which has had two numbers. They share no machine code with other GPUs.
bool is_tegra(int architecture) {
  return architecture == 87 || architecture == 101 || architecture == 110;
}

struct Nvrtc {
  SharedLibrary library;
  QUENCH_FUNCTION(nvrtcVersion);
  QUENCH_FUNCTION(nvrtcGetErrorString);
  QUENCH_FUNCTION(nvrtcCreateProgram);
  QUENCH_FUNCTION(nvrtcDestroyProgram);
  QUENCH_FUNCTION(nvrtcCompileProgram);
  QUENCH_FUNCTION(nvrtcGetProgramLogSize);
  QUENCH_FUNCTION(nvrtcGetProgramLog);
  QUENCH_FUNCTION(nvrtcGetCUBINSize);
  QUENCH_FUNCTION(nvrtcGetCUBIN);
  QUENCH_FUNCTION(nvrtcGetPTXSize);
  QUENCH_FUNCTION(nvrtcGetPTX);
  QUENCH_FUNCTION(nvrtcGetNumSupportedArchs);
  QUENCH_FUNCTION(nvrtcGetSupportedArchs);

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail("NVRTC failed: {}", nvrtcGetErrorString(result));
  }

  int version() const {
    int major = 0;
    int minor = 0;
    check(nvrtcVersion(&major, &minor));
    return major * 1000 + minor * 10;
  }

  /// The newest that it knows whose code may run on such a GPU, or 0.
  int nearest_architecture(int wanted) const {
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    std::vector<int> known(count);
    check(nvrtcGetSupportedArchs(known.data()));
    int nearest = 0;
    for (const int other : known) {
      if (other == wanted || (other < wanted && !is_tegra(other)))
        nearest = std::max(nearest, other);
    }
    return nearest;
  }
};

/// Machine code runs on the later minor versions of its architecture.
bool is_binary_compatible(int code, int gpu) {
  return code == gpu || (code / 10 == gpu / 10 && !is_tegra(gpu));
}

std::optional<Toolchain> toolchain_of(const Nvrtc& api, const Gpu& gpu) {
  const int architecture = api.nearest_architecture(gpu.architecture);
  const bool gives_ptx = gpu.is_emulated || !is_binary_compatible(architecture, gpu.architecture);
  // A driver loads the machine code of later minor releases of CUDA, but not their PTX.
  const bool is_too_new = gives_ptx && driver_version() != 0 && api.version() > driver_version();
  if (architecture == 0 || is_too_new) return std::nullopt;
  return Toolchain{api.library.path(), api.version(), architecture, gives_ptx};
}

[[noreturn]] void fail_for_want_of_nvrtc(const Gpu& gpu) {
  const std::string driver = cuda_release(driver_version());
  if (const auto found = SharedLibrary::open(toolkit_sonames("libnvrtc"))) {
    fail(
        "NVRTC {} can give only PTX for sm_{}, and the driver, which is for CUDA {}, is too old to "
        "read that. Update the driver",
        cuda_release(Nvrtc{*found}.version()), gpu.architecture, driver);
  }
  const int major = toolkit_major();
  fail(
      "a GPU needs NVRTC, and none was found that suits this driver, which is for CUDA {}. Install "
      "a CUDA {} toolkit, or run: {}",
      driver, major, install_command(major));
}

struct Compiler {
  Nvrtc api;
  Toolchain toolchain;
};

Compiler choose_compiler(const Gpu& gpu) {
  // One that gives machine code is better, even if the process has loaded another.
  for (const bool allows_ptx : {gpu.is_emulated, true}) {
    std::optional<Toolchain> toolchain;
    const auto library =
        SharedLibrary::open(toolkit_sonames("libnvrtc"), [&](const SharedLibrary& candidate) {
          toolchain = toolchain_of({candidate}, gpu);
          return toolchain && (allows_ptx || !toolchain->gives_ptx);
        });
    if (!library || !toolchain) continue;
    // NVRTC opens this by name, and some wheels do not put their folder on its search path.
    const auto builtins =
        std::filesystem::path(library->path())
            .replace_filename("libnvrtc-builtins.so." + cuda_release(toolchain->version));
    dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
    return {{*library}, *toolchain};
  }
  fail_for_want_of_nvrtc(gpu);
}

const Compiler& compiler_for(const Gpu& gpu) {
  static std::mutex mutex;
  // Never destroyed: a thread may still be building when the process ends.
  static auto& chosen = *new std::map<std::pair<int, bool>, Compiler>;
  const std::scoped_lock lock(mutex);
  const std::pair key(gpu.architecture, gpu.is_emulated);
  if (!chosen.contains(key)) chosen.emplace(key, choose_compiler(gpu));
  return chosen.at(key);
}

std::vector<std::string> options_for(std::string_view source, const Gpu& gpu) {
  const Toolchain& toolchain = toolchain_for(gpu);
  std::vector<std::string> options = {
      fmt::format("--gpu-architecture={}_{}{}", toolchain.gives_ptx ? "compute" : "sm",
                  toolchain.architecture, gpu.has_hopper_kernels() ? "a" : ""),
      "--std=c++20", "--device-as-default-execution-space",
      "-DQUENCH_KERNEL=" + kernel_name(source)};
  if (gpu.launches_early()) options.emplace_back("-DQUENCH_EARLY_LAUNCH");
  // Leaves out the declarations for textures and device-side launches, which are slow to parse.
  if (toolchain.version >= 12040) options.emplace_back("--minimal");
  // NVRTC's own cache would repeat ours, and starts the driver.
  if (toolchain.version >= 12090) options.emplace_back("--no-cache");
  return options;
}

const std::string& headers_hash() {
  static const std::string hash = [] {
    std::string all;
    for (const Header& header : embedded_headers()) all.append(header.name).append(header.text);
    return digest_of(all).hex();
  }();
  return hash;
}

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  return pointers;
}

/// One source on its way through NVRTC.
class Compilation {
 public:
  Compilation(const std::string& source, const Gpu& gpu)
      : api_(compiler_for(gpu).api), options_(options_for(source, gpu)) {
    std::vector<std::string> names;
    std::vector<const char*> texts;
    for (const Header& header : embedded_headers()) {
      names.emplace_back(header.name);
      texts.push_back(header.text.data());
    }
    api_.check(api_.nvrtcCreateProgram(
        &program_, source.c_str(), (kernel_name(source) + ".cu").c_str(),
        static_cast<int>(texts.size()), texts.data(), c_strings(names).data()));
  }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() { api_.nvrtcDestroyProgram(&program_); }

  nvrtcResult run() {
    return api_.nvrtcCompileProgram(program_, static_cast<int>(options_.size()),
                                    c_strings(options_).data());
  }

  std::string messages() const {
    std::string text(result(api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog).text());
    text.erase(text.find_last_not_of(std::string_view("\n\0", 2)) + 1);
    return text;
  }
  /// Ends in a NUL.
  Bytes ptx() const { return result(api_.nvrtcGetPTXSize, api_.nvrtcGetPTX); }
  Bytes cubin() const { return result(api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN); }

 private:
  Bytes result(decltype(&nvrtcGetPTXSize) measure, decltype(&nvrtcGetPTX) copy) const {
    size_t size = 0;
    api_.check(measure(program_, &size));
    Bytes bytes = Bytes::allocate(size);
    api_.check(copy(program_, reinterpret_cast<char*>(bytes.mutable_data())));
    return bytes;
  }

  const Nvrtc& api_;
  std::vector<std::string> options_;
  nvrtcProgram program_ = nullptr;
};

/// NVRTC's first compilation replaces some signal handlers, and puts them back without their flags.
void compile_nothing_and_restore_signals(const Gpu& gpu) {
  constexpr std::array signals = {SIGINT, SIGTERM, SIGXFSZ};
  std::array<struct sigaction, signals.size()> actions = {};
  for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], nullptr, &actions[i]);
  Compilation("", gpu).run();
  for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], &actions[i], nullptr);
}

}  // namespace

bool nvrtc_available() { return SharedLibrary::open(toolkit_sonames("libnvrtc")).has_value(); }

const Toolchain& toolchain_for(const Gpu& gpu) { return compiler_for(gpu).toolchain; }

std::string nvrtc_upgrade_command() {
  return fmt::format("pip install --upgrade nvidia-cuda-nvrtc{}",
                     toolkit_major() == 12 ? "-cu12" : "");
}

std::string kernel_name(std::string_view source) {
  return "quench_" + digest_of(source).hex().substr(0, 12);
}

Digest kernel_key(std::string_view source, const Gpu& gpu) {
  std::string text =
      fmt::format("nvrtc {} headers {}", cuda_release(toolchain_for(gpu).version), headers_hash());
  for (const std::string& option : options_for(source, gpu)) text += ' ' + option;
  return digest_of(text.append("\n").append(source));
}

Bytes compile_kernel(const std::string& source, const Gpu& gpu, std::string* ptx) {
  const auto& [api, toolchain] = compiler_for(gpu);
  Compilation compilation(source, gpu);
  static std::once_flag first;
  std::call_once(first, compile_nothing_and_restore_signals, gpu);
  if (const nvrtcResult result = compilation.run(); result != NVRTC_SUCCESS) {
    fail("NVRTC {} cannot compile {} for sm_{} ({}):\n{}", cuda_release(toolchain.version),
         kernel_name(source), toolchain.architecture, api.nvrtcGetErrorString(result),
         compilation.messages());
  }
  if (ptx != nullptr) *ptx = compilation.ptx().text();
  return toolchain.gives_ptx ? compilation.ptx() : compilation.cubin();
}

}  // namespace quench::cuda
