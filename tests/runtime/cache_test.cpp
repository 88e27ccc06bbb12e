#include "runtime/cache.h"

#include <gmock/gmock.h>

#include <chrono>
#include <thread>

#include "base/files.h"
#include "base/scratch_folder.h"

namespace quench {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr Cache::Kind kernel = Cache::Kind::kernel;

class CacheTest : public testing::Test {
 protected:
  static std::string found(Cache&& cache, uint64_t key, Cache::Kind kind = kernel) {
    const std::optional<Bytes> value = cache.find(kind, {key});
    return value ? std::string(value->text()) : "nothing";
  }

  ScratchFolder folder;
  std::vector<std::string> warnings;
  Log log{[this](Severity, std::string_view message) { warnings.emplace_back(message); }};
};

TEST_F(CacheTest, TheFolderServesOtherCaches) {
  Cache(folder / "new").store(kernel, {1}, Bytes::copy_of("code"));
  EXPECT_EQ(found(Cache(folder / "new"), 1), "code");
  EXPECT_EQ(found(Cache(folder / "new"), 2), "nothing");
  EXPECT_EQ(found(Cache(folder / "new"), 1, Cache::Kind::tactic), "nothing");
  EXPECT_EQ(found(Cache(), 1), "nothing");
}

TEST_F(CacheTest, OnlyWhatIsKeptGoesIntoAPlan) {
  Cache cache(folder.path());
  cache.store(kernel, {1}, Bytes::copy_of("winner"));
  cache.store(kernel, {2}, Bytes::copy_of("loser"), false);
  EXPECT_TRUE(cache.find(kernel, {2}));
  EXPECT_THAT(cache.entries(), ElementsAre(testing::Key(Cache::Key{kernel, {1}})));
}

TEST_F(CacheTest, APlansEntriesWinAndStayOutOfTheFolder) {
  Cache(folder.path()).store(kernel, {1}, Bytes::copy_of("local"));
  Cache cache(folder.path());
  cache.preload({{{kernel, {1}}, Bytes::copy_of("planned")}});
  cache.store(kernel, {1}, Bytes::copy_of("planned"));
  EXPECT_EQ(found(std::move(cache), 1), "planned");
  EXPECT_EQ(found(Cache(folder.path()), 1), "local");
}

TEST_F(CacheTest, DamageIsAWarningAndAMiss) {
  Cache(folder.path()).store(kernel, {1}, Bytes::copy_of("code"));
  const fs::path file = fs::directory_iterator(folder.path())->path();
  std::string content(read_file(file).text());
  content.back() = '?';
  write_file(file, content);

  EXPECT_EQ(found(Cache(folder.path(), log), 1), "nothing");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("damaged")));
  EXPECT_EQ(folder.file_count(), 0);
}

TEST_F(CacheTest, AnUnusableFolderIsOneWarning) {
  write_file(folder / "file", "");
  Cache cache(folder / "file/cache", log);
  cache.store(kernel, {1}, Bytes::copy_of("one"));
  cache.store(kernel, {2}, Bytes::copy_of("two"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("QUENCH_CACHE")));
  EXPECT_EQ(found(std::move(cache), 2), "two");
}

TEST_F(CacheTest, ManyCachesShareOneFolderWhileItIsTrimmed) {
  const auto use = [&] {
    // They share nothing but the folder, as processes would.
    Cache cache(folder.path(), Log([](Severity, std::string_view text) { ADD_FAILURE() << text; }),
                50'000);
    for (uint64_t turn = 0; turn < 400; ++turn) {
      const uint64_t key = turn % 20;
      const std::string value(3000, static_cast<char>(key));
      const std::optional<Bytes> known = cache.find(kernel, {key});
      EXPECT_TRUE(!known || known->text() == value);
      cache.store(kernel, {key}, Bytes::copy_of(value), false);
    }
  };
  std::vector<std::jthread> users;
  for (int i = 0; i < 4; ++i) users.emplace_back(use);
}

TEST_F(CacheTest, TheLongestUnusedEntriesGoAndOtherFilesStay) {
  constexpr size_t limit = 200'000;
  const Bytes value = Bytes::copy_of(std::string(10'000, 'x'));
  write_file(folder / "notes.txt", "mine");
  Cache cache(folder.path(), log, limit);
  for (uint64_t key = 0; key < 40; ++key) {
    for (const auto& file : fs::directory_iterator(folder.path())) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::minutes(1));
    }
    cache.store(kernel, {key}, value, false);
    ASSERT_TRUE(cache.find(kernel, {0}));
    ASSERT_LE((folder.file_count() - 1) * value.size(), limit);
  }
  EXPECT_FALSE(cache.find(kernel, {1}));
  EXPECT_TRUE(cache.find(kernel, {39}));
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

}  // namespace
}  // namespace quench
