// The shape flags of quench, and the command line of trtexec. Each line is one argument.

#include "cli/flags.h"

#include "cli/trtexec/options.h"
#include "fuzzing.h"

void quench::fuzzing::try_input(const Bytes& input) {
  const std::vector<std::string_view> lines = cli::split(input.text(), "\n");
  const std::vector<std::string> arguments(lines.begin(), lines.end());
  allowing_refusal([&] { cli::parse_profiles(arguments); });
  allowing_refusal([&] { cli::parse_input(input.text()); });
  allowing_refusal([&] { trtexec::parse_options(arguments); });
}
