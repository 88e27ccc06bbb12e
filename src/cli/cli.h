#pragma once

#include <string>
#include <vector>

namespace quench::cli {

/// Runs `quench` with these arguments, which leave out the program's name. Gives the exit status.
int run(std::vector<std::string> arguments);

}  // namespace quench::cli
