#include "base/disk_copy.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <string>

#include "base/parallel.h"
#include "base/work.h"

namespace quench {
namespace {

/// Writers to one file take turns, so there are many, mapped side by side.
size_t file_bytes_for(size_t size) {
  constexpr size_t least = size_t{4} << 20U;
  constexpr size_t most = size_t{64} << 20U;
  return std::min((size / (2 * least * thread_count()) + 1) * least, most);
}

int open_scratch_file() {
  const char* folder = std::getenv("TMPDIR");
  std::string name = folder != nullptr && *folder != '\0' ? folder : "/var/tmp";
  name += "/quench-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

bool write_at(int file, std::string_view content, size_t offset) {
  while (!content.empty()) {
    const ssize_t count = pwrite(file, content.data(), content.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    content.remove_prefix(count);
    offset += count;
  }
  return true;
}

/// Maps a file with what the copies hold from `first` to `end`, at its place among them.
bool fill_range(std::byte* start, size_t first, size_t end, std::span<const Bytes> pieces,
                std::span<const size_t> offsets) {
  const int file = open_scratch_file();
  if (file < 0) return false;
  bool worked = ftruncate(file, static_cast<off_t>(end - first)) == 0;
  for (size_t i = 0; worked && i < pieces.size(); ++i) {
    const size_t from = std::max(first, offsets[i]);
    const size_t to = std::min(end, offsets[i] + pieces[i].size());
    if (from >= to) continue;
    worked = write_at(file, pieces[i].text().substr(from - offsets[i], to - from), from - first);
  }
  worked = worked && mmap(start + first, end - first, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) !=
                         MAP_FAILED;
  close(file);
  return worked;
}

}  // namespace

std::optional<std::vector<Bytes>> copy_to_disk(std::span<const Bytes> pieces) {
  constexpr size_t alignment = 64;
  std::vector<size_t> offsets;
  size_t size = 0;
  for (const Bytes& piece : pieces) {
    offsets.push_back(size);
    size += (piece.size() + alignment - 1) / alignment * alignment;
  }
  void* const start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return std::nullopt;
  const Bytes all(std::shared_ptr<void>(start, [size](void* at) { munmap(at, size); }), start,
                  size);

  const size_t file_bytes = file_bytes_for(size);
  std::atomic<bool> worked = true;
  parallel_for(static_cast<int64_t>((size + file_bytes - 1) / file_bytes), [&](int64_t i, int) {
    allow_interruption();
    const size_t first = i * file_bytes;
    const size_t end = std::min(first + file_bytes, size);
    if (worked && !fill_range(all.mutable_data(), first, end, pieces, offsets)) worked = false;
  });
  if (!worked) return std::nullopt;
  std::vector<Bytes> copies;
  for (size_t i = 0; i < pieces.size(); ++i) {
    copies.push_back(all.slice(offsets[i], pieces[i].size()));
  }
  return copies;
}

void release_pages(const Bytes& on_disk) {
  const size_t before = reinterpret_cast<uintptr_t>(on_disk.data()) % sysconf(_SC_PAGESIZE);
  madvise(on_disk.mutable_data() - before, before + on_disk.size(), MADV_DONTNEED);
}

}  // namespace quench
