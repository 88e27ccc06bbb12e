#include "cli/flags.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace quench::cli {
namespace {

constexpr size_t nowhere = std::string_view::npos;

[[noreturn]] void refuse_shape(std::string_view flag, std::string_view reason) {
  fail("cannot read --shape \"{}\": {}. Write it as x=8,3,224,224 or x=1..8..32,3,224,224", flag,
       reason);
}

int64_t parse_size(std::string_view text, std::string_view flag) {
  int64_t size = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, size).ptr != end || size < 0) {
    refuse_shape(flag, fmt::format("\"{}\" is not a size", text));
  }
  return size;
}

ShapeRange parse_range(std::string_view text, std::string_view flag) {
  std::string sizes(trim(text, " \t\r\n[](),'\""));
  std::ranges::replace_if(
      sizes, [](char letter) { return letter == 'x' || letter == 'X'; }, ',');
  ShapeRange range;
  if (sizes.empty()) return range;
  for (const std::string_view axis : split(sizes, ",")) {
    Dims values;
    for (const std::string_view part : split(axis, "..")) {
      values.push_back(parse_size(trim(part), flag));
    }
    if (values.size() != 1 && values.size() != 3) refuse_shape(flag, "a range is min..opt..max");
    range.min.push_back(values.front());
    range.opt.push_back(values[values.size() / 2]);
    range.max.push_back(values.back());
  }
  return range;
}

}  // namespace

std::string_view trim(std::string_view text, std::string_view letters) {
  const size_t first = text.find_first_not_of(letters);
  if (first == nowhere) return {};
  return text.substr(first, text.find_last_not_of(letters) - first + 1);
}

std::string unquote(std::string_view name) {
  return std::string(trim(trim(name, " \t\r\n"), "'\""));
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (size_t end = text.find(separator); end != nowhere; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  parts.push_back(text);
  return parts;
}

std::vector<Profile> parse_profiles(const std::vector<std::string>& flags) {
  std::vector<Profile> profiles;
  for (const std::string_view flag : flags) {
    const size_t equals = flag.rfind('=');
    if (equals == nowhere) refuse_shape(flag, "it names no input");
    const std::string name = unquote(flag.substr(0, equals));
    if (profiles.empty() || profiles.back().contains(name)) profiles.emplace_back();
    profiles.back()[name] = parse_range(flag.substr(equals + 1), flag);
  }
  return profiles;
}

std::pair<std::string, std::string> parse_input(std::string_view flag) {
  const size_t equals = flag.find('=');
  if (equals == nowhere) fail("cannot read --input \"{}\". Write it as x=x.npy", flag);
  return {unquote(flag.substr(0, equals)), std::string(flag.substr(equals + 1))};
}

}  // namespace quench::cli
