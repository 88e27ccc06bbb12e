#include "cuda/driver/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace quench::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int open_flags = RTLD_LAZY | RTLD_LOCAL;

/// Sorted; empty if the folder cannot be read.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> entries(fs::directory_iterator(folder, ignored), {});
  std::ranges::sort(entries);
  return entries;
}

fs::path program_file() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
}

/// The file that holds this code, then the program, then every other loaded object.
std::vector<fs::path> loaded_files() {
  std::vector<fs::path> files = {own_file(), program_file()};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* list) {
        static_cast<std::vector<fs::path>*>(list)->emplace_back(info->dlpi_name);
        return 0;
      },
      &files);
  return files;
}

/// The library folders of NVIDIA's wheels, in the Python environments that this process runs from.
std::vector<fs::path> wheel_folders() {
  std::vector<fs::path> sites;
  const auto add_site = [&](const fs::path& site) {
    if (std::ranges::find(sites, site) == sites.end()) sites.push_back(site);
  };
  for (const fs::path& file : loaded_files()) {
    std::error_code ignored;
    for (fs::path folder = file; folder.has_relative_path(); folder = folder.parent_path()) {
      const fs::path name = folder.filename();
      if (name == "site-packages" || name == "dist-packages") add_site(folder);
      if (name == "bin" && fs::exists(folder.parent_path() / "pyvenv.cfg", ignored)) {
        for (const fs::path& python : entries_of(folder.parent_path() / "lib")) {
          add_site(python / "site-packages");
        }
      }
    }
  }
  std::vector<fs::path> folders;
  for (const fs::path& site : sites) {
    for (const fs::path& wheel : entries_of(site / "nvidia")) folders.push_back(wheel / "lib");
  }
  return folders;
}

/// The empty path stands for the loader's own search. Toolkits are often not on it.
std::vector<fs::path> system_folders() {
  std::vector<fs::path> folders = {""};
  if (const char* home = std::getenv("CUDA_HOME")) folders.push_back(fs::path(home) / "lib64");
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

}  // namespace

fs::path own_file() {
  Dl_info info;
  void* map = nullptr;
  const bool found = dladdr1(reinterpret_cast<void*>(&own_file), &info, &map, RTLD_DL_LINKMAP) != 0;
  // The loader has no name for the program.
  const char* name = found ? static_cast<link_map*>(map)->l_name : "";
  return *name != '\0' ? name : program_file();
}

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) path_ = map->l_name;
}

std::optional<SharedLibrary> SharedLibrary::open(
    const std::vector<std::string>& sonames,
    const std::function<bool(const SharedLibrary&)>& suits) {
  const auto attempt = [&](const fs::path& file, int flags) -> std::optional<SharedLibrary> {
    void* handle = dlopen(file.c_str(), flags);
    if (handle == nullptr || (suits && !suits(SharedLibrary(handle)))) return std::nullopt;
    return SharedLibrary(handle);
  };
  for (const std::string& soname : sonames) {
    if (auto library = attempt(soname, open_flags | RTLD_NOLOAD)) return library;
  }
  for (const std::vector<fs::path>& folders : {wheel_folders(), system_folders()}) {
    for (const std::string& soname : sonames) {
      for (const fs::path& folder : folders) {
        if (auto library = attempt(folder / soname, open_flags)) return library;
      }
    }
  }
  return std::nullopt;
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_, name); }

void* SharedLibrary::require(const char* name) const {
  void* function = find(name);
  if (function == nullptr) fail("{} is too old: it has no {}. Update it", path_, name);
  return function;
}

const SharedLibrary* driver_library() {
  static const std::optional<SharedLibrary> library = SharedLibrary::open({"libcuda.so.1"});
  return library ? &*library : nullptr;
}

int driver_version() {
  int version = 0;
  if (const SharedLibrary* driver = driver_library()) {
    reinterpret_cast<int (*)(int*)>(driver->require("cuDriverGetVersion"))(&version);
  }
  return version;
}

std::string cuda_release(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int toolkit_major() { return driver_version() / 1000 == 12 ? 12 : 13; }

std::vector<std::string> toolkit_sonames(std::string_view stem) {
  std::vector<std::string> sonames;
  for (int major = toolkit_major(); major >= 12; --major) {
    sonames.push_back(fmt::format("{}.so.{}", stem, major));
  }
  return sonames;
}

std::string install_command(int major) {
  return fmt::format("pip install 'quenchrt[cuda{}]'", major);
}

}  // namespace quench::cuda
