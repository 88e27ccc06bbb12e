#include "cuda/codegen/ptx_hazards.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <sstream>

namespace quench::testing {
namespace {

/// An opcode, without its predicate, and then the operands; or a label alone.
using Statement = std::vector<std::string>;

std::vector<Statement> parse(std::string_view ptx) {
  std::vector<Statement> statements;
  std::istringstream lines{std::string(ptx)};
  for (std::string line; std::getline(lines, line);) {
    std::ranges::replace_if(
        line, [](char c) { return std::string_view(",;:[]{}+").find(c) != std::string_view::npos; },
        ' ');
    std::istringstream words(line);
    Statement statement(std::istream_iterator<std::string>(words), {});
    if (!statement.empty() && statement.front().starts_with('@'))
      statement.erase(statement.begin());
    if (!statement.empty()) statements.push_back(std::move(statement));
  }
  return statements;
}

void find_in_loop(std::span<const Statement> before, std::span<const Statement> loop,
                  std::set<std::string>& found) {
  std::set<std::string> written;
  std::set<std::string> mentioned;
  for (const Statement& statement : loop) {
    mentioned.insert(statement.begin(), statement.end());
    const std::string& opcode = statement.front();
    const bool moves = opcode.starts_with("add.") || opcode.starts_with("mov.");
    if (moves && statement.size() > 1) written.insert(statement[1]);
  }
  for (const Statement& statement : before) {
    if (statement.front() != "add.s32" || statement.back().starts_with('%')) continue;
    if (written.contains(statement[2]) && mentioned.contains(statement[1]) &&
        !written.contains(statement[1]))
      found.insert(statement[1]);
  }
}

}  // namespace

std::vector<std::string> offsets_from_moving_bases(std::string_view ptx) {
  const std::vector<Statement> statements = parse(ptx);
  const std::span all(statements);
  std::map<std::string, size_t> labels;
  std::set<std::string> found;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].size() == 1) labels[all[i].front()] = i;
    const auto start = labels.find(all[i].back());
    if (all[i].front().starts_with("bra") && start != labels.end()) {
      find_in_loop(all.first(start->second), all.subspan(start->second, i - start->second), found);
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace quench::testing
