#include "runtime/container.h"

#include <algorithm>
#include <cstring>

#include "base/expect_error.h"

namespace quench {
namespace {

constexpr ContainerFormat format = {"TESTFILE", "sample", 2};

Bytes sample(const ContainerFormat& as = format) {
  const std::vector<std::byte> file =
      Container(
          as, {{7, {1, 2}, Bytes::copy_of("first")}, {8, {}, {}}, {9, {}, Bytes::copy_of("last")}})
          .join();
  return Bytes::copy_of(file.data(), file.size());
}

std::string summary(const std::vector<Section>& sections) {
  std::string text;
  for (const Section& section : sections) {
    text += std::to_string(section.kind) + ":" + std::to_string(section.key.high) + ":";
    text += std::string(section.content.text()) + " ";
  }
  return text;
}

TEST(Container, SectionsComeBackAligned) {
  const Bytes file = sample();
  const std::vector<Section> sections = read_container(format, file);
  EXPECT_EQ(summary(sections), "7:2:first 8:0: 9:0:last ");
  for (const Section& section : sections) EXPECT_EQ((section.content.data() - file.data()) % 64, 0);
}

TEST(Container, OlderVersionsOpenAndNewerOnesAreRefused) {
  EXPECT_EQ(read_container(format, sample({"TESTFILE", "sample", 1})).size(), 3);
  EXPECT_ERROR(read_container(format, sample({"TESTFILE", "sample", 3})), "a later release");
  EXPECT_ERROR(read_container(format, sample({"SOMEELSE", "other", 2})), "not a Quench sample");
}

TEST(Container, EveryTruncationIsRefused) {
  const Bytes file = sample();
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_ERROR(read_container(format, file.slice(0, size)), "cut short");
  }
}

TEST(Container, SectionsMayNotOverlap) {
  constexpr size_t table = 40;
  constexpr size_t row = 56;
  const Bytes file = sample();
  std::copy_n(file.data() + table, row, file.mutable_data() + table + row);
  const Digest checksum = digest_of(file.text().substr(table, 3 * row));
  std::memcpy(file.mutable_data() + table - sizeof(checksum), &checksum, sizeof(checksum));
  EXPECT_ERROR(read_container(format, file), "overlap");
}

TEST(Container, NoDamagedByteChangesWhatIsRead) {
  const std::string whole = summary(read_container(format, sample()));
  int refusals = 0;
  for (size_t at = 0; at < sample().size(); ++at) {
    const Bytes file = sample();
    file.mutable_data()[at] ^= std::byte{0x41};
    try {
      EXPECT_EQ(summary(read_container(format, file)), whole) << "byte " << at;
    } catch (const Error&) {
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 200);
}

}  // namespace
}  // namespace quench
