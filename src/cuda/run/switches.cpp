#include "cuda/run/switches.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>

#include "base/error.h"

namespace quench::cuda {
namespace {

constexpr int branch_limit = 16;

std::string_view variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

int parse_number(const char* name, std::string_view text, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < least || number > most) {
    fail("{} has \"{}\" where a number from {} to {} belongs", name, text, least, most);
  }
  return number;
}

int parse_architecture(std::string_view text) {
  for (const int architecture : {75, 80, 86, 89, 120}) {
    if (text == std::to_string(architecture)) return architecture;
  }
  fail("QUENCH_ARCH has \"{}\" where 75, 80, 86, 89 or 120 belongs", text);
}

}  // namespace

Switches Switches::from_environment() {
  Switches switches;
  if (const std::string_view text = variable("QUENCH_PORTABLE"); !text.empty()) {
    switches.portable = parse_number("QUENCH_PORTABLE", text, 0, 1) == 1;
  }
  if (const std::string_view text = variable("QUENCH_BRANCHES"); !text.empty()) {
    switches.most_branches = parse_number("QUENCH_BRANCHES", text, 1, branch_limit);
  }
  if (const std::string_view text = variable("QUENCH_ARCH"); !text.empty()) {
    switches.architecture = parse_architecture(text);
  }
  if (const std::string_view text = variable("QUENCH_HOST_LOOPS"); !text.empty()) {
    switches.host_loops = parse_number("QUENCH_HOST_LOOPS", text, 0, 1) == 1;
  }
  const std::string_view tactic = variable("QUENCH_TACTIC");
  const size_t mark = tactic.find('#');
  switches.tactic_prefix = tactic.substr(0, mark);
  if (mark != std::string_view::npos) {
    switches.tactic_turn = parse_number("QUENCH_TACTIC", tactic.substr(mark + 1), 0, INT32_MAX);
  }
  return switches;
}

Gpu Switches::applied_to(Gpu gpu) const {
  gpu.portable = portable;
  if (!architecture || architecture == gpu.architecture) return gpu;
  // Quench uses nothing of sm_120 that Hopper lacks.
  const int instructions = std::min(*architecture, 90);
  if (instructions > gpu.architecture) {
    fail("QUENCH_ARCH is {}, which this GPU, an sm_{}, is too old to run", *architecture,
         gpu.architecture);
  }
  const int shared_kibibytes = architecture == 75 ? 64 : architecture == 80 ? 163 : 99;
  gpu.architecture = instructions;
  gpu.shuns_wgmma = true;
  gpu.shared_bytes = std::min(gpu.shared_bytes, shared_kibibytes * 1024);
  gpu.is_emulated = true;
  return gpu;
}

}  // namespace quench::cuda
