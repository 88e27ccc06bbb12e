#include "cuda/jit/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "cuda/driver/shared_library.h"

namespace quench::cuda {
namespace {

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
  std::pair<int, int> version;
};

std::optional<Nvrtc> open_nvrtc() {
  const auto library = SharedLibrary::open(toolkit_sonames("libnvrtc"));
  if (!library) return std::nullopt;
  Nvrtc api{*library};
  auto& [major, minor] = api.version;
  api.nvrtcVersion(&major, &minor);
  // NVRTC opens this by name, and some wheels do not put their folder on its search path.
  const auto builtins =
      std::filesystem::path(library->path())
          .replace_filename(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
  return api;
}

const std::optional<Nvrtc>& find_nvrtc() {
  static const std::optional<Nvrtc> api = open_nvrtc();
  return api;
}

const Nvrtc& nvrtc() {
  const std::optional<Nvrtc>& api = find_nvrtc();
  if (!api) {
    fail(
        "NVRTC (libnvrtc.so.13 or .12, no newer than the driver) was not found, and a GPU needs "
        "it. Install the CUDA toolkit, or run: pip install 'quenchrt[cuda]'");
  }
  return *api;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC failed: {}", nvrtc().nvrtcGetErrorString(result));
}

std::vector<std::string> options_for(std::string_view source, const Gpu& gpu) {
  std::vector<std::string> options = {fmt::format("--gpu-architecture=sm_{}{}", gpu.architecture,
                                                  gpu.has_hopper_kernels() ? "a" : ""),
                                      "--std=c++20", "--device-as-default-execution-space",
                                      "-DQUENCH_KERNEL=" + kernel_name(source)};
  if (gpu.launches_early()) options.emplace_back("-DQUENCH_EARLY_LAUNCH");
  // Leaves out the declarations for textures and device-side launches, which are slow to parse.
  if (nvrtc().version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // NVRTC's own cache would repeat ours, and starts the driver.
  if (nvrtc().version >= std::pair(12, 9)) options.emplace_back("--no-cache");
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

struct DestroyProgram {
  void operator()(nvrtcProgram program) const { nvrtc().nvrtcDestroyProgram(&program); }
};
using ProgramHandle = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  return pointers;
}

ProgramHandle create_program(const std::string& source) {
  std::vector<std::string> names;
  std::vector<const char*> texts;
  for (const Header& header : embedded_headers()) {
    names.emplace_back(header.name);
    texts.push_back(header.text.data());
  }
  nvrtcProgram program = nullptr;
  check(nvrtc().nvrtcCreateProgram(&program, source.c_str(), (kernel_name(source) + ".cu").c_str(),
                                   static_cast<int>(texts.size()), texts.data(),
                                   c_strings(names).data()));
  return ProgramHandle(program);
}

std::string messages_of(nvrtcProgram program) {
  size_t size = 0;
  check(nvrtc().nvrtcGetProgramLogSize(program, &size));
  std::string text(size, '\0');
  check(nvrtc().nvrtcGetProgramLog(program, text.data()));
  text.erase(text.find_last_not_of(std::string_view("\n\0", 2)) + 1);
  return text;
}

nvrtcResult compile(nvrtcProgram program, const std::vector<std::string>& options) {
  return nvrtc().nvrtcCompileProgram(program, static_cast<int>(options.size()),
                                     c_strings(options).data());
}

/// NVRTC's first compilation replaces some signal handlers, and puts them back without their flags.
void compile_nothing_and_restore_signals(const Gpu& gpu) {
  constexpr std::array signals = {SIGINT, SIGTERM, SIGXFSZ};
  std::array<struct sigaction, signals.size()> actions = {};
  for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], nullptr, &actions[i]);
  compile(create_program("").get(), options_for("", gpu));
  for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], &actions[i], nullptr);
}

}  // namespace

bool nvrtc_available() { return find_nvrtc().has_value(); }

std::string nvrtc_path() { return nvrtc().library.path(); }

std::string kernel_name(std::string_view source) {
  return "quench_" + digest_of(source).hex().substr(0, 12);
}

Digest kernel_key(std::string_view source, const Gpu& gpu) {
  const auto [major, minor] = nvrtc().version;
  std::string text = fmt::format("nvrtc {}.{} headers {}", major, minor, headers_hash());
  for (const std::string& option : options_for(source, gpu)) text += ' ' + option;
  return digest_of(text.append("\n").append(source));
}

Bytes compile_kernel(const std::string& source, const Gpu& gpu, std::string* ptx) {
  const Nvrtc& api = nvrtc();
  const ProgramHandle program = create_program(source);
  static std::once_flag first;
  std::call_once(first, compile_nothing_and_restore_signals, gpu);
  const nvrtcResult result = compile(program.get(), options_for(source, gpu));
  if (result != NVRTC_SUCCESS) {
    fail("NVRTC {}.{} cannot compile {} for sm_{} ({}):\n{}", api.version.first, api.version.second,
         kernel_name(source), gpu.architecture, api.nvrtcGetErrorString(result),
         messages_of(program.get()));
  }
  size_t size = 0;
  if (ptx != nullptr) {
    check(api.nvrtcGetPTXSize(program.get(), &size));
    ptx->resize(size);
    check(api.nvrtcGetPTX(program.get(), ptx->data()));
  }
  check(api.nvrtcGetCUBINSize(program.get(), &size));
  Bytes cubin = Bytes::allocate(size);
  check(api.nvrtcGetCUBIN(program.get(), reinterpret_cast<char*>(cubin.mutable_data())));
  return cubin;
}

}  // namespace quench::cuda
