// A .npz file is a zip archive of .npy files.

#include "cli/npz.h"

#include <dlfcn.h>
#include <zlib.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "cli/npy.h"

namespace quench::cli {
namespace {

using Text = std::string_view;

Text part(Text text, uint64_t at, uint64_t length) {
  if (at > text.size() || length > text.size() - at) fail("it is cut short or damaged");
  return text.substr(at, length);
}

uint64_t number(Text text, uint64_t at, size_t bytes) {
  uint64_t value = 0;
  std::memcpy(&value, part(text, at, bytes).data(), bytes);
  return value;
}

/// zlib is opened rather than linked, as the Python module may need nothing but glibc.
template <typename Function>
Function* from_zlib(const char* name) {
  static void* const library = dlopen("libz.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) fail("zlib (libz.so.1) is not installed. Install it, or use .npy files");
  return reinterpret_cast<Function*>(function);
}

Bytes inflated(Text packed, uint64_t size) {
  constexpr uint64_t best_ratio = 1032;
  if (size > best_ratio * (packed.size() + 1)) fail("it is damaged");
  if (size > UINT_MAX || packed.size() > UINT_MAX) fail("an array is over 4 GiB. Split it up");
  Bytes result = Bytes::allocate(size);
  z_stream stream = {.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data())),
                     .avail_in = static_cast<uInt>(packed.size()),
                     .next_out = reinterpret_cast<Bytef*>(result.mutable_data()),
                     .avail_out = static_cast<uInt>(size)};
  from_zlib<decltype(inflateInit2_)>("inflateInit2_")(&stream, -MAX_WBITS, ZLIB_VERSION,
                                                      sizeof stream);
  const int status = from_zlib<decltype(inflate)>("inflate")(&stream, Z_FINISH);
  from_zlib<decltype(inflateEnd)>("inflateEnd")(&stream);
  if (status != Z_STREAM_END || stream.avail_out != 0) fail("it is damaged");
  return result;
}

struct Entry {
  Text name;
  uint64_t method = 0;
  uint64_t checksum = 0;
  uint64_t size = 0;
  uint64_t packed_size = 0;
  uint64_t header_at = 0;
};

/// Takes one from the front of the central directory.
Entry take_entry(Text& directory) {
  const auto field = [&](size_t at, size_t bytes) { return number(directory, at, bytes); };
  Entry entry = {part(directory, 46, field(28, 2)),
                 field(10, 2),
                 field(16, 4),
                 field(24, 4),
                 field(20, 4),
                 field(42, 4)};
  const Text extras = part(directory, 46 + entry.name.size(), field(30, 2));
  for (size_t at = 0; at + 4 <= extras.size(); at += 4 + number(extras, at + 2, 2)) {
    if (number(extras, at, 2) != 1) continue;
    // The fields that 32 bits could not hold.
    size_t next = at + 4;
    for (uint64_t* value : {&entry.size, &entry.packed_size, &entry.header_at}) {
      if (*value == UINT32_MAX) *value = number(extras, std::exchange(next, next + 8), 8);
    }
  }
  directory.remove_prefix(
      part(directory, 0, 46 + entry.name.size() + extras.size() + field(32, 2)).size());
  return entry;
}

/// From its start to the end of the file.
Text central_directory(Text file) {
  const size_t end = file.rfind("PK\5\6");
  if (end == Text::npos) fail("it is not a whole .npz file. Save it with numpy.savez");
  const bool is_large = end >= 20 && file.substr(end - 20).starts_with("PK\6\7");
  const uint64_t start = is_large ? number(part(file, number(file, end - 12, 8), 56), 48, 8)
                                  : number(file, end + 16, 4);
  return file.substr(part(file, 0, start).size());
}

Bytes content_of(const Entry& entry, const Bytes& file) {
  const Text header = part(file.text(), entry.header_at, 30);
  const uint64_t start = entry.header_at + 30 + number(header, 26, 2) + number(header, 28, 2);
  const Text packed = part(file.text(), start, entry.packed_size);
  if (entry.method != 0 && entry.method != Z_DEFLATED)
    fail("NumPy did not compress it. Save it again");
  // A copy, so that the elements are aligned.
  Bytes content = entry.method == 0 ? Bytes::copy_of(packed) : inflated(packed, entry.size);
  const auto* bytes = reinterpret_cast<const Bytef*>(content.data());
  if (from_zlib<decltype(crc32_z)>("crc32_z")(0, bytes, content.size()) != entry.checksum)
    fail("it is damaged");
  return content;
}

}  // namespace

std::map<std::string, Tensor> parse_npz(
    const Bytes& file, const std::function<bool(const std::string& name)>& is_wanted) {
  std::vector<Entry> entries;
  for (Text directory = central_directory(file.text()); directory.starts_with("PK\1\2");) {
    const Entry entry = take_entry(directory);
    if (entry.name.ends_with(".npy")) entries.push_back(entry);
  }
  std::map<std::string, Tensor> arrays;
  for (const Entry& entry : entries) {
    const std::string name(entry.name.substr(0, entry.name.size() - 4));
    const bool is_read = entries.size() == 1 || !is_wanted || is_wanted(name);
    try {
      arrays[name] = is_read ? parse_npy(content_of(entry, file)) : Tensor{DType::f32, {0}};
    } catch (const Error& error) {
      fail("in its array \"{}\": {}", name, error.what());
    }
  }
  return arrays;
}

}  // namespace quench::cli
