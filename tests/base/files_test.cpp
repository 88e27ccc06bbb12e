#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <csignal>

#include "base/expect_error.h"
#include "base/log.h"
#include "base/scratch_folder.h"

namespace quench {
namespace {

TEST(Files, WhatIsWrittenIsReadAndMapped) {
  const ScratchFolder folder;
  for (const std::string_view content : {"some text", ""}) {
    write_file(folder / "file", content);
    EXPECT_EQ(read_file(folder / "file").text(), content);
    EXPECT_EQ(map_file(folder / "file").text(), content);
  }
  EXPECT_EQ(folder.file_count(), 1);
}

TEST(Files, ALargeFileIsReadWholeAndInOrder) {
  const ScratchFolder folder;
  std::string content;
  for (int line = 0; content.size() < 40'000'000; ++line) content += std::to_string(line);
  write_file(folder / "file", content);
  EXPECT_TRUE(read_file(folder / "file").text() == content);
}

TEST(Files, ErrorsNameTheFileAndTheReason) {
  const ScratchFolder folder;
  EXPECT_ERROR(map_file(folder / "absent"), "absent\": No such file");
  EXPECT_ERROR(map_file(folder.path()), "Is a directory");
  EXPECT_ERROR(write_file(folder / "absent/file", "text"), "absent/file\": No such file");
}

TEST(Files, AWriteThatFailsHalfWayLeavesTheOldFile) {
  const ScratchFolder folder;
  write_file(folder / "file", "old");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight = {1 << 20, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  EXPECT_ERROR(write_file(folder / "file", std::string(2 << 20, 'x')), "File too large");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_EQ(read_file(folder / "file").text(), "old");
  EXPECT_EQ(folder.file_count(), 1);
}

TEST(FilesDeathTest, AKillHalfWayLeavesTheOldFile) {
  const ScratchFolder folder;
  write_file(folder / "file", "old");
  const auto write_until_killed = [&] {
    const rlimit tight = {1 << 20, 1 << 20};
    std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    setrlimit(RLIMIT_FSIZE, &tight);
    write_file(folder / "file", std::string(2 << 20, 'x'));
  };
  EXPECT_EXIT(write_until_killed(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(read_file(folder / "file").text(), "old");
  // Where the file system has no unnamed files, the next save clears up.
  write_file(folder / "file", std::span<const std::string_view>(), /*durable=*/true);
  EXPECT_EQ(folder.file_count(), 1);
}

TEST(Files, ASaveRemovesOnlyAbandonedTemporaryFiles) {
  const ScratchFolder folder;
  const auto long_ago = std::filesystem::file_time_type::clock::now() - std::chrono::hours(2);
  for (const char* name : {".old.quench-part", ".locked.quench-part", ".other"}) {
    write_file(folder / name, "part");
    std::filesystem::last_write_time(folder / name, long_ago);
  }
  write_file(folder / ".another-host.quench-part", "part");
  const int locked = open((folder / ".locked.quench-part").c_str(), O_WRONLY);
  flock(locked, LOCK_EX);
  write_file(folder / "file", std::span<const std::string_view>(), /*durable=*/true);
  close(locked);
  EXPECT_FALSE(std::filesystem::exists(folder / ".old.quench-part"));
  EXPECT_EQ(folder.file_count(), 4);
}

TEST(Files, APrivateFileStaysPrivate) {
  const ScratchFolder folder;
  constexpr auto owner_only = std::filesystem::perms{0600};
  write_file(folder / "file", "old");
  std::filesystem::permissions(folder / "file", owner_only);
  write_file(folder / "file", "new");
  EXPECT_EQ(std::filesystem::status(folder / "file").permissions(), owner_only);
}

TEST(Files, WritingGoesThroughALink) {
  const ScratchFolder folder;
  write_file(folder / "file", "old");
  std::filesystem::create_symlink("file", folder / "link");
  write_file(folder / "link", "new");
  EXPECT_EQ(read_file(folder / "file").text(), "new");
  std::filesystem::create_symlink("absent", folder / "dangling");
  write_file(folder / "dangling", "first");
  EXPECT_EQ(read_file(folder / "absent").text(), "first");
}

TEST(UsersText, BecomesNeitherAPathNorATerminalCommand) {
  EXPECT_EQ(safe_file_name("present.0.key"), "present.0.key");
  EXPECT_EQ(safe_file_name("../up:0"), "_._up_0");
  EXPECT_EQ(safe_file_name(""), "_");
  EXPECT_EQ(printable("a\x1b[2J"), "a\\x1b[2J");
  EXPECT_EQ(printable("\u009bK \u00e9\u011b"), "\\u009bK \u00e9\u011b");
}

}  // namespace
}  // namespace quench
