#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.h"

/// Every failure here is an Error that names the file and the system's reason.
namespace quench {

/// The file's content, mapped where that is possible and else read (a pipe). A mapping follows
/// later changes to the file, so copy whatever must last.
Bytes map_file(const std::filesystem::path& path);

/// The file's content, in memory of its own.
Bytes read_file(const std::filesystem::path& path);

/// Writes the pieces one after another. A reader, even after a crash, sees the old file or the
/// whole new one. With `durable` that holds after a power cut too. A killed write leaves nothing
/// behind; where the file system has no unnamed files, the next write there removes what it left.
void write_file(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                bool durable = false);
inline void write_file(const std::filesystem::path& path, std::string_view content) {
  write_file(path, {&content, 1});
}

/// The absolute path of what a write to `path` reaches, whether or not that exists yet.
std::filesystem::path follow_links(const std::filesystem::path& path);

/// Whether this is the temporary file of a write_file that is under way, or was killed.
bool is_unfinished_write(const std::filesystem::path& path);

/// Creates the folder and its parents, where they are missing.
void make_folder(const std::filesystem::path& path);

/// One harmless path component, for text of any kind: all but letters, digits and "-_." become
/// "_". Different texts may give the same name.
std::string safe_file_name(std::string_view text);

}  // namespace quench
