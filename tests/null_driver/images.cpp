#include <elf.h>

#include <cstring>
#include <regex>
#include <string>

#include "null_driver.h"

namespace null_driver {
namespace {

bool is_tegra(int gpu) { return gpu == 87 || gpu == 101 || gpu == 110; }

CUresult check_cubin(const Elf64_Ehdr& header) {
  const bool is_new_format = header.e_ident[EI_ABIVERSION] >= 8;
  const int code = static_cast<int>(header.e_flags >> (is_new_format ? 8U : 0U) & 0xFFU);
  if (is_new_format && code < 100 && version() < 13000) return refuse("a cubin of CUDA 13");
  const int gpu = architecture();
  const bool is_earlier_minor =
      code / 10 == gpu / 10 && code < gpu && !is_tegra(code) && !is_tegra(gpu);
  return code == gpu || is_earlier_minor ? CUDA_SUCCESS : refuse("a cubin for another GPU");
}

CUresult check_ptx(const char* text) {
  std::cmatch release;
  std::cmatch target;
  if (!std::regex_search(text, release, std::regex(R"(, release (\d+)\.(\d+))")) ||
      !std::regex_search(text, target, std::regex(R"(\.target sm_(\d+))"))) {
    return refuse("neither a cubin nor PTX");
  }
  const int major = std::stoi(release[1]);
  const int minor = std::stoi(release[2]);
  const int code = std::stoi(target[1]);
  if (major * 1000 + minor * 10 > version()) return refuse("PTX of a later CUDA");
  return code <= architecture() ? CUDA_SUCCESS : refuse("PTX for a later GPU");
}

}  // namespace

CUresult check_image(const void* image) {
  return std::memcmp(image, ELFMAG, SELFMAG) == 0
             ? check_cubin(*static_cast<const Elf64_Ehdr*>(image))
             : check_ptx(static_cast<const char*>(image));
}

}  // namespace null_driver
