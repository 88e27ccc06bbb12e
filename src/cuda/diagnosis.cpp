#include "cuda/diagnosis.h"

#include <filesystem>

#include "base/error.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/libraries/library.h"
#include "cuda/run/switches.h"

namespace quench::cuda {
namespace {

std::string driver_text() {
  if (const auto& problem = driver_problem()) throw Error(*problem);
  // The file behind the link is named for the driver's own version.
  std::error_code ignored;
  return fmt::format("for CUDA {}, {}", cuda_release(driver_version()),
                     std::filesystem::canonical(driver().library.path(), ignored).string());
}

std::string gpu_text(const Context& context) {
  const Gpu& gpu = context.gpu;
  return fmt::format(
      "cuda:{}, {}, sm_{}, {} multiprocessors{}, {} MiB{}", context.ordinal, context.name,
      gpu.architecture, gpu.multiprocessors, gpu.has_tensor_cores ? "" : " without tensor cores",
      context.memory_bytes >> 20U, context.is_integrated ? " shared with the host" : "");
}

std::string nvrtc_text(const Gpu& gpu) {
  const Toolchain& toolchain = toolchain_for(gpu);
  std::string text =
      fmt::format("{}, {}, giving {} for sm_{}", cuda_release(toolchain.version), toolchain.path,
                  toolchain.gives_ptx ? "PTX" : "machine code", toolchain.architecture);
  if (toolchain.gives_ptx && !gpu.is_emulated) {
    text +=
        ". The driver compiles that as plans load. To spare it, run: " + nvrtc_upgrade_command();
  }
  return text;
}

/// Both libraries give their version as 91400, for 9.14.0.
std::string library_text(const std::vector<std::string>& sonames, const char* version_function) {
  const std::optional<SharedLibrary> library = SharedLibrary::open(sonames);
  if (!library) fail("{} was not found", sonames.front());
  const size_t version = reinterpret_cast<size_t (*)()>(library->require(version_function))();
  return fmt::format("{}.{}.{}, {}", version / 10000, version / 100 % 100, version % 100,
                     library->path());
}

template <typename Describe>
Finding examine(const char* subject, const Describe& describe) try {
  return {subject, describe()};
} catch (const Error& error) {
  return {subject, error.what(), false};
}

std::vector<Finding> examine_libraries(const Context& context) {
  const ContextScope scope(context);
  std::vector<Finding> findings = {examine("cuBLASLt",
                                           [&] {
                                             open_cublaslt(context);
                                             return library_text(toolkit_sonames("libcublasLt"),
                                                                 "cublasLtGetVersion");
                                           }),
                                   examine("cuDNN", [&] {
                                     open_cudnn(context);
                                     return library_text({"libcudnn.so.9"}, "cudnnGetVersion");
                                   })};
  // The two CUDAs' wheels of cuDNN replace each other, so the advice keeps to the one in use.
  const std::string command = context.gpu.architecture == 87
                                  ? "sudo apt install nvidia-jetpack"
                                  : install_command(toolchain_for(context.gpu).version / 1000);
  for (Finding& finding : findings) {
    finding.is_required = false;
    if (!finding.works) finding.text += ". Quench works without it. To add it, run: " + command;
  }
  return findings;
}

}  // namespace

std::vector<Finding> diagnose(std::optional<int> ordinal) {
  std::vector<Finding> findings;
  const auto works = [&](const char* subject, const auto& describe) {
    return findings.emplace_back(examine(subject, describe)).works;
  };
  Context context;
  const auto start_gpu = [&] {
    context = bind_context(ordinal);
    std::string text = gpu_text(context);
    context.gpu = Switches::from_environment().applied_to(context.gpu);
    return text;
  };
  if (works("Driver", driver_text) && works("GPU", start_gpu) &&
      works("NVRTC", [&] { return nvrtc_text(context.gpu); })) {
    for (Finding& finding : examine_libraries(context)) findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace quench::cuda
