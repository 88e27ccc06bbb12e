#pragma once

#include <quench/quench.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quench::cli {

std::string_view trim(std::string_view text, std::string_view letters = " \t");
std::string unquote(std::string_view name);
std::vector<std::string_view> split(std::string_view text, std::string_view separator);

/// From flags such as "x=1..8..32,3,224,224". A name that comes again starts another profile.
std::vector<Profile> parse_profiles(const std::vector<std::string>& flags);

/// The name and the file of "x=x.npy".
std::pair<std::string, std::string> parse_input(std::string_view flag);

}  // namespace quench::cli
