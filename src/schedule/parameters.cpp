#include "schedule/parameters.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "schedule/canonical_region.h"

namespace quench {
namespace {

/// Constants that only multiply or divide. Code generators depend on the values of the others,
/// such as a clamp's bounds.
void add_factors(std::vector<Instruction>& code, std::vector<Instruction*>& factors) {
  std::vector<bool> only_scales(code.size(), true);
  for (const Instruction& user : code) {
    const bool scales = user.kind == Instruction::Kind::apply &&
                        (user.scalar == ScalarOp::mul || user.scalar == ScalarOp::div);
    for (const int operand : user.operands) only_scales[operand] = only_scales[operand] && scales;
  }
  for (size_t i = 0; i < code.size(); ++i) {
    if (only_scales[i] && code[i].kind == Instruction::Kind::constant &&
        code[i].dtype == DType::f32 &&
        std::isnormal(static_cast<float>(to_double(code[i].number)))) {
      factors.push_back(&code[i]);
    }
  }
}

std::vector<Instruction*> factors_of(Region& region) {
  std::vector<Instruction*> factors;
  add_factors(region.body.code, factors);
  auto* attention = std::get_if<AttentionTask>(&region.task);
  if (attention != nullptr) add_factors(attention->scale.code, factors);
  return factors;
}

std::string text_without_factors(const Schedule& schedule, Region region) {
  for (Instruction* factor : factors_of(region)) factor->number = 1.0;
  return canonicalise(schedule, region).text;
}

/// For each factor of the regions, which have equally many, whether it is not the same in all.
std::vector<bool> differing_factors(const std::vector<Region*>& regions) {
  const std::vector<Instruction*> first = factors_of(*regions.front());
  std::vector<bool> differs(first.size());
  for (Region* region : regions) {
    const std::vector<Instruction*> own = factors_of(*region);
    for (size_t i = 0; i < own.size(); ++i) {
      differs[i] = differs[i] || own[i]->number != first[i]->number;
    }
  }
  return differs;
}

void parameterise(const std::vector<Region*>& like_regions, std::vector<float>& parameters) {
  const std::vector<bool> differs = differing_factors(like_regions);
  for (Region* region : like_regions) {
    const std::vector<Instruction*> factors = factors_of(*region);
    for (size_t i = 0; i < factors.size(); ++i) {
      if (!differs[i]) continue;
      parameters.push_back(static_cast<float>(to_double(factors[i]->number)));
      *factors[i] = {.kind = Instruction::Kind::parameter,
                     .number = int64_t{std::ssize(parameters) - 1}};
    }
  }
}

}  // namespace

void parameterise_factors(Schedule& schedule) {
  // Texts are dear, and in most models this outline shows that none is needed.
  std::map<std::tuple<std::string, size_t, size_t>, std::vector<Region*>> by_outline;
  for (Region& region : schedule.regions) {
    by_outline[{region.kind, region.body.code.size(), factors_of(region).size()}].push_back(
        &region);
  }
  for (const auto& [outline, regions] : by_outline) {
    if (std::ranges::count(differing_factors(regions), true) == 0) continue;
    std::map<std::string, std::vector<Region*>> by_text;
    for (Region* region : regions) {
      by_text[text_without_factors(schedule, *region)].push_back(region);
    }
    for (const auto& [text, like_regions] : by_text) {
      parameterise(like_regions, schedule.parameters);
    }
  }
}

}  // namespace quench
