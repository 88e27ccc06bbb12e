#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <optional>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/parallel.h"
#include "base/work.h"

namespace quench {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view unfinished_extension = ".quench-part";

int open_file(const fs::path& path, int flags) {
  return open(path.c_str(), flags | O_CLOEXEC, 0666);
}

/// An open file. `action` and `shown` make up its error messages.
class File {
 public:
  File(int descriptor, std::string_view action, const fs::path& shown)
      : action_(action), shown_(shown), descriptor_(descriptor) {
    check(descriptor_ >= 0);
  }
  explicit File(const fs::path& path) : File(open_file(path, O_RDONLY), "read", path) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  void check(bool succeeded) const {
    if (succeeded) return;
    const std::string reason = std::generic_category().message(errno);
    fail("cannot {} \"{}\": {}", action_, shown_.string(), reason);
  }

  /// 0 for anything but a regular file.
  size_t size() const {
    struct stat status {};
    check(fstat(descriptor_, &status) == 0);
    return S_ISREG(status.st_mode) ? status.st_size : 0;
  }

  /// Reads fewer than `size` bytes only at the end of the file. A pipe takes no `offset`.
  size_t read_into(void* data, size_t size, std::optional<off_t> offset = {}) const {
    size_t done = 0;
    while (done < size) {
      allow_interruption();
      char* const to = static_cast<char*>(data) + done;
      const ssize_t count =
          offset ? pread(descriptor_, to, size - done, *offset + static_cast<off_t>(done))
                 : read(descriptor_, to, size - done);
      if (count == 0) break;
      check(count > 0 || errno == EINTR);
      if (count > 0) done += count;
    }
    return done;
  }

  /// Most of the time goes into touching fresh memory, which threads can share.
  Bytes read_in_pieces(size_t size) const {
    constexpr size_t piece = size_t{16} << 20U;
    const Bytes content = Bytes::allocate(size);
    std::vector<size_t> ends((size + piece - 1) / piece, size);
    parallel_for(std::ssize(ends), [&](int64_t i, int /*worker*/) {
      const size_t start = i * piece;
      const size_t wanted = std::min(piece, size - start);
      const size_t count = read_into(content.mutable_data() + start, wanted, start);
      if (count < wanted) ends[i] = start + count;
    });
    return content.slice(0, std::ranges::min(ends));
  }

  Bytes read_all() const {
    if (const size_t known = size(); known > 0) return read_in_pieces(known);
    std::string content;
    std::array<char, 1 << 16> block{};
    while (const size_t count = read_into(block.data(), block.size())) {
      content.append(block.data(), count);
    }
    return Bytes::copy_of(content);
  }

  void write_all(std::span<const std::string_view> pieces) const {
    for (std::string_view rest : pieces) {
      while (!rest.empty()) {
        const ssize_t count = write(descriptor_, rest.data(), rest.size());
        check(count >= 0 || errno == EINTR);
        if (count > 0) rest.remove_prefix(count);
      }
    }
  }

 private:
  std::string_view action_;
  fs::path shown_;
  int descriptor_;
};

/// A file that was private stays so when it is replaced. Not every file system can do this.
void keep_permissions(const fs::path& old, const File& replacement) {
  struct stat status {};
  if (stat(old.c_str(), &status) == 0) fchmod(replacement.descriptor(), status.st_mode & 0777U);
}

/// How the names of this host's temporary files start.
std::string temporary_prefix() {
  std::array<char, 65> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format(".{}+", safe_file_name(host.data()));
}

/// A writer locks its temporary file before the first byte, and the lock dies with it. Another
/// host's locks may not show here, so its files get time.
bool is_abandoned(const fs::path& temporary) {
  const int descriptor = open_file(temporary, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return false;
  const File file(descriptor, "read", temporary);
  const bool was_locked_here =
      file.size() > 0 && temporary.filename().string().starts_with(temporary_prefix());
  std::error_code gone;
  const bool is_old = fs::last_write_time(temporary, gone) <
                      fs::file_time_type::clock::now() - std::chrono::hours(1);
  if (!is_old && !was_locked_here) return false;
  return flock(descriptor, LOCK_SH | LOCK_NB) == 0 || (is_old && errno != EWOULDBLOCK);
}

void remove_abandoned_writes(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator file(folder, error); file != end(file); file.increment(error)) {
    if (is_unfinished_write(*file) && is_abandoned(*file)) fs::remove(*file, error);
  }
}

/// A file in the folder that has no name, and so vanishes with its process; or -1.
int open_unnamed(const fs::path& folder) {
  const bool can_be_named = access("/proc/self/fd", X_OK) == 0;
  return can_be_named ? open_file(folder, O_WRONLY | O_TMPFILE) : -1;
}

bool give_name(const File& unnamed, const fs::path& name) {
  const std::string self = fmt::format("/proc/self/fd/{}", unnamed.descriptor());
  return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

/// Writes a temporary file and renames it. `unnamed` is from open_unnamed. Gives false, having
/// changed nothing, if the file system cannot give that one a name.
bool replace(const fs::path& target, int unnamed, const fs::path& shown,
             std::span<const std::string_view> pieces, bool durable) {
  std::random_device random;
  const fs::path temporary =
      target.parent_path() /
      fmt::format("{}{:08x}{:08x}{}", temporary_prefix(), random(), random(), unfinished_extension);
  const File file(unnamed >= 0 ? unnamed : open_file(temporary, O_WRONLY | O_CREAT | O_EXCL),
                  "write", shown);
  try {
    flock(file.descriptor(), LOCK_EX | LOCK_NB);
    keep_permissions(target, file);
    file.write_all(pieces);
    if (durable) file.check(fsync(file.descriptor()) == 0);
    if (unnamed >= 0 && !give_name(file, temporary)) return false;
    file.check(rename(temporary.c_str(), target.c_str()) == 0);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  return true;
}

}  // namespace

Bytes map_file(const fs::path& path) {
  const File file(path);
  const size_t size = file.size();
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) return file.read_all();
  return {std::shared_ptr<void>(data, [size](void* start) { munmap(start, size); }), data, size};
}

Bytes read_file(const fs::path& path) { return File(path).read_all(); }

void write_file(const fs::path& path, std::span<const std::string_view> pieces, bool durable) {
  // Renaming would replace a device, a pipe or a link, where the caller means what is behind it.
  std::error_code missing;
  if (fs::is_other(path, missing)) {
    return File(open_file(path, O_WRONLY), "write", path).write_all(pieces);
  }
  const fs::path target = follow_links(path);
  const fs::path folder = target.parent_path();
  // Listing the folder for each of many small files would take quadratic time.
  thread_local fs::path last_swept;
  const int unnamed = open_unnamed(folder);
  if (durable || (unnamed < 0 && std::exchange(last_swept, folder) != folder)) {
    remove_abandoned_writes(folder);
  }
  if (!replace(target, unnamed, path, pieces, durable)) replace(target, -1, path, pieces, durable);
}

fs::path follow_links(const fs::path& path) {
  constexpr int most_links = 40;
  std::error_code error;
  fs::path file = fs::absolute(path, error);
  for (int links = 0; links < most_links; ++links) {
    // This stops at what does not exist, and so at a link to a file that is yet to be written.
    if (fs::path known = fs::weakly_canonical(file, error); !error) file = std::move(known);
    const fs::path next = fs::read_symlink(file, error);
    if (error) break;
    file = file.parent_path() / next;
  }
  return file;
}

bool is_unfinished_write(const fs::path& path) { return path.extension() == unfinished_extension; }

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("cannot create the folder \"{}\": {}", path.string(), error.message());
}

std::string safe_file_name(std::string_view text) {
  constexpr size_t longest = 200;
  std::string name(text.empty() ? "_" : text.substr(0, longest));
  for (char& c : name) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    if (!plain && c != '-' && c != '.') c = '_';
  }
  if (name.front() == '.') name.front() = '_';
  return name;
}

}  // namespace quench
