#pragma once

#include <quench/quench.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace quench::cli {

/// From flags such as "x=1..8..32,3,224,224". A name that comes again starts another profile.
std::vector<Profile> parse_profiles(const std::vector<std::string>& flags);

/// The name and the file of "x=x.npy".
std::pair<std::string, std::string> parse_input(std::string_view flag);

}  // namespace quench::cli
