// A .npz file is a ZIP archive of .npy files.

#include "cli/npz.h"

#include <minizip/unzip.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "base/error.h"
#include "cli/npy.h"

namespace quench::cli {
namespace {

/// An archive in memory, as minizip reads it.
struct MemoryFile {
  std::string_view bytes;
  uint64_t position = 0;

  static MemoryFile& of(void* stream) { return *static_cast<MemoryFile*>(stream); }

  zlib_filefunc64_def functions() {
    return {.zopen64_file = [](void* self, const void*, int) { return self; },
            .zread_file = [](void*, void* stream, void* to, uLong size) -> uLong {
              MemoryFile& file = of(stream);
              const size_t count = file.bytes.copy(static_cast<char*>(to), size, file.position);
              file.position += count;
              return count;
            },
            .ztell64_file = [](void*, void* stream) -> ZPOS64_T { return of(stream).position; },
            .zseek64_file = [](void*, void* stream, ZPOS64_T offset, int origin) -> long {
              MemoryFile& file = of(stream);
              const uint64_t start = origin == ZLIB_FILEFUNC_SEEK_SET   ? 0
                                     : origin == ZLIB_FILEFUNC_SEEK_CUR ? file.position
                                                                        : file.bytes.size();
              if (offset > file.bytes.size() - start) return -1;
              file.position = start + offset;
              return 0;
            },
            .zclose_file = [](void*, void*) { return 0; },
            .zerror_file = [](void*, void*) { return 0; },
            .opaque = this};
  }
};

struct ArchiveEntry {
  std::string name;
  unz_file_info64 info = {};
  unz64_file_pos position = {};
};

void expect_whole(bool condition) {
  if (!condition) fail("it is cut short or damaged");
}

std::vector<ArchiveEntry> list_arrays(unzFile archive) {
  std::vector<ArchiveEntry> entries;
  unz_global_info64 all = {};
  expect_whole(unzGetGlobalInfo64(archive, &all) == UNZ_OK);
  for (uint64_t i = 0; i < all.number_entry; ++i) {
    ArchiveEntry entry;
    const auto describe = [&] {
      return unzGetCurrentFileInfo64(archive, &entry.info, entry.name.data(), entry.name.size(),
                                     nullptr, 0, nullptr, 0);
    };
    expect_whole((i == 0 || unzGoToNextFile(archive) == UNZ_OK) && describe() == UNZ_OK);
    entry.name.resize(entry.info.size_filename);
    expect_whole(describe() == UNZ_OK && unzGetFilePos64(archive, &entry.position) == UNZ_OK);
    if (entry.name.ends_with(".npy")) entries.push_back(std::move(entry));
  }
  return entries;
}

Bytes extract(unzFile archive, const ArchiveEntry& entry, size_t archive_size) {
  // Deflate's best, so that a small file cannot ask for much memory.
  constexpr uint64_t best_ratio = 1032;
  constexpr uint64_t largest_read = 1 << 30;
  const unz_file_info64& info = entry.info;
  if (info.compression_method != 0 && info.compression_method != Z_DEFLATED)
    fail("NumPy did not compress it. Save it again");
  expect_whole(info.compressed_size <= archive_size &&
               info.uncompressed_size <= best_ratio * (info.compressed_size + 1));
  expect_whole(unzGoToFilePos64(archive, &entry.position) == UNZ_OK &&
               unzOpenCurrentFile(archive) == UNZ_OK);
  Bytes content = Bytes::allocate(info.uncompressed_size);
  for (uint64_t done = 0; done < content.size();) {
    const int count = unzReadCurrentFile(archive, content.mutable_data() + done,
                                         std::min(content.size() - done, largest_read));
    expect_whole(count > 0);
    done += count;
  }
  expect_whole(unzCloseCurrentFile(archive) == UNZ_OK);  // This checks the CRC.
  return content;
}

}  // namespace

std::map<std::string, Tensor> parse_npz(
    const Bytes& file, const std::function<bool(const std::string& name)>& is_wanted) {
  MemoryFile source = {file.text()};
  zlib_filefunc64_def functions = source.functions();
  const std::unique_ptr<void, int (*)(unzFile)> archive(unzOpen2_64("", &functions), unzClose);
  if (!archive) fail("it is not a whole .npz file. Save it with numpy.savez");
  const std::vector<ArchiveEntry> entries = list_arrays(archive.get());
  std::map<std::string, Tensor> arrays;
  for (const ArchiveEntry& entry : entries) {
    const std::string name(entry.name.substr(0, entry.name.size() - 4));
    const bool is_read = entries.size() == 1 || !is_wanted || is_wanted(name);
    try {
      arrays[name] =
          is_read ? parse_npy(extract(archive.get(), entry, file.size())) : Tensor{DType::f32, {0}};
    } catch (const Error& error) {
      fail("in its array \"{}\": {}", name, error.what());
    }
  }
  return arrays;
}

}  // namespace quench::cli
