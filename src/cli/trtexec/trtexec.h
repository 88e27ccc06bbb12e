#pragma once

#include <string>
#include <vector>

namespace quench::trtexec {

/// Runs `trtexec` with these arguments, which leave out the program's name. Gives the exit status.
int run(const std::vector<std::string>& arguments);

}  // namespace quench::trtexec
