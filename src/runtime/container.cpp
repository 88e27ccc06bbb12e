#include "runtime/container.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/host_memory.h"
#include "base/parallel.h"

namespace quench {
namespace {

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t section_count;
  uint64_t file_size;
  Digest table_checksum;
};

struct TableRow {
  uint32_t kind;
  uint32_t reserved;
  uint64_t offset;
  uint64_t size;
  Digest key;
  Digest checksum;
};

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Header) == 40 && sizeof(TableRow) == 56);

constexpr size_t alignment = 64;

size_t padding_after(size_t offset) { return (alignment - offset % alignment) % alignment; }

[[noreturn]] void fail_damaged(const ContainerFormat& format) {
  fail("the {} is damaged: a checksum does not match. Copy or make it again", format.name);
}

Header read_header(const ContainerFormat& format, const Bytes& file) {
  if (!format.magic.starts_with(file.text().substr(0, format.magic.size())))
    fail("this is not a Quench {}", format.name);
  Header header{};
  if (file.size() < sizeof(header)) fail("the {} is cut short, inside its header", format.name);
  std::memcpy(&header, file.data(), sizeof(header));
  if (header.version > format.version) {
    fail(
        "the {} has format version {}, from a later release of Quench; this one reads up to {}. "
        "Upgrade Quench, or make the file again",
        format.name, header.version, format.version);
  }
  if (header.file_size > file.size()) {
    fail("the {} is cut short: it has {} of {} bytes. Copy or make it again", format.name,
         file.size(), header.file_size);
  }
  return header;
}

}  // namespace

Container::Container(const ContainerFormat& format, const std::vector<Section>& sections) {
  static constexpr std::array<char, alignment> zeros{};
  std::vector<TableRow> rows;
  size_t end = sizeof(Header) + sections.size() * sizeof(TableRow);
  for (const Section& section : sections) {
    const size_t padding = padding_after(end);
    rows.push_back({section.kind, 0, end + padding, section.content.size(), section.key, {}});
    pieces_.emplace_back(nullptr, zeros.data(), padding);
    pieces_.push_back(section.content);
    end += padding + section.content.size();
  }
  parallel_for(std::ssize(rows),
               [&](int64_t i, int) { rows[i].checksum = digest_of(sections[i].content.text()); });

  const Bytes table = Bytes::copy_of(rows.data(), rows.size() * sizeof(TableRow));
  Header header{
      {}, format.version, static_cast<uint32_t>(rows.size()), end, digest_of(table.text())};
  format.magic.copy(header.magic.data(), header.magic.size());
  pieces_.insert(pieces_.begin(), {Bytes::copy_of(&header, sizeof(header)), table});
}

void Container::write(const std::filesystem::path& path, bool durable) const {
  std::vector<std::string_view> texts;
  for (const Bytes& piece : pieces_) texts.push_back(piece.text());
  write_file(path, texts, durable);
}

std::vector<std::byte> Container::join() const {
  size_t size = 0;
  for (const Bytes& piece : pieces_) size += piece.size();
  std::vector<std::byte> file;
  try {
    file.reserve(size);
  } catch (const std::bad_alloc&) {
    fail_out_of_host_memory(size);
  }
  for (const Bytes& piece : pieces_) {
    file.insert(file.end(), piece.data(), piece.data() + piece.size());
  }
  return file;
}

std::vector<Section> read_container(const ContainerFormat& format, const Bytes& file) {
  const auto part = [&](uint64_t offset, uint64_t size, const Digest& checksum) {
    if (offset > file.size() || size > file.size() - offset) fail_damaged(format);
    Bytes content = file.slice(offset, size);
    if (digest_of(content.text()) != checksum) fail_damaged(format);
    return content;
  };
  const Header header = read_header(format, file);
  const Bytes table =
      part(sizeof(header), header.section_count * sizeof(TableRow), header.table_checksum);

  // Sections that overlapped could have a small file checked, and copied, without end.
  std::vector<TableRow> rows(header.section_count);
  uint64_t end = sizeof(header) + table.size();
  for (size_t i = 0; i < rows.size(); ++i) {
    TableRow& row = rows[i];
    std::memcpy(&row, table.data() + i * sizeof(row), sizeof(row));
    if (row.offset < end || row.offset % alignment != 0 ||
        __builtin_add_overflow(row.offset, row.size, &end)) {
      fail("the {} is damaged: its sections overlap. Copy or make it again", format.name);
    }
  }

  std::vector<Section> sections(rows.size());
  parallel_for(std::ssize(rows), [&](int64_t i, int) {
    const TableRow& row = rows[i];
    sections[i] = {row.kind, row.key, part(row.offset, row.size, row.checksum)};
  });
  return sections;
}

}  // namespace quench
