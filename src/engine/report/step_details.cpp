#include "engine/report/step_details.h"

#include <algorithm>

#include "base/error.h"

namespace quench {
namespace {

bool is_in_loop(size_t part, const host::Statements& steps, bool within_loop = false) {
  return std::ranges::any_of(steps, [&](const host::Statement& step) {
    if (const auto* branch = std::get_if<host::Branch>(&step.what)) {
      return is_in_loop(part, branch->yes, within_loop) ||
             is_in_loop(part, branch->no, within_loop);
    }
    if (const auto* loop = std::get_if<host::Loop>(&step.what)) {
      return is_in_loop(part, loop->body, true);
    }
    const auto* run = std::get_if<host::Run>(&step.what);
    return within_loop && run != nullptr && run->part == part;
  });
}

/// The last step of each branch, among the first `count`.
std::vector<int> ends_of_branches(const std::vector<Step>& steps, size_t count) {
  std::map<int, int> last;
  for (int step = 0; step < count; ++step) last[steps[step].lane] = step;
  std::vector<int> ends;
  for (const auto& [lane, step] : last) ends.push_back(step);
  return ends;
}

/// When a loop has ended, its symbols may have values that no trip had, and that are impossible.
ProgramInfo info_of(const Program* program, std::span<const int64_t> symbols, bool is_looped) {
  try {
    return program != nullptr ? program->info(symbols) : ProgramInfo{.steps = {{}}};
  } catch (const Error&) {
    if (!is_looped) throw;
    return {};
  }
}

}  // namespace

void add_step_details(const Variant& variant, size_t part, std::span<const int64_t> symbols,
                      size_t first_step, Report& report) {
  const bool is_looped = is_in_loop(part, variant.signature.host_program.steps);
  const ProgramInfo info = info_of(variant.parts[part].program.get(), symbols, is_looped);
  const auto first = static_cast<int>(first_step);
  const std::vector<int> earlier_parts = ends_of_branches(report.steps, first_step);
  for (size_t i = 0; i < info.steps.size(); ++i) {
    const auto& [cost, branch, after] = info.steps[i];
    Step& step = report.steps.at(first_step + i);
    step.precision = cost.precision();
    step.lane = branch;
    if (after.empty()) step.after = earlier_parts;
    for (const int earlier : after) step.after.push_back(first + earlier);
    if (is_looped) continue;
    step.operations = cost.operations(symbols);
    step.bytes = cost.bytes(symbols);
  }
  for (const ProgramInfo::Block& block : info.arena) {
    report.arena.push_back({block.origin ? block.origin->tensor : "", block.offset, block.bytes,
                            first + block.first_step, first + block.last_step});
  }
}

}  // namespace quench
