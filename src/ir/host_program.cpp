#include "ir/host_program.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "ir/symbols.h"

namespace quench::host {
namespace {

class Printer {
 public:
  explicit Printer(const HostProgram& host_program) : host_program_(host_program) {}

  std::string print() && {
    add(host_program_.steps);
    add(Run{host_program_.last_part()});
    return std::move(text_);
  }

 private:
  void line(const std::string& text) { text_ += std::string(depth_ * 2, ' ') + text + '\n'; }

  static std::string list(const std::vector<int>& slots) {
    return slots.empty() ? "()" : fmt::format("(slot{})", fmt::join(slots, ", slot"));
  }

  void add(const Statements& steps) {
    for (const Statement& step : steps) std::visit([&](const auto& what) { add(what); }, step.what);
  }

  void add_nested(const Statements& steps) {
    ++depth_;
    add(steps);
    --depth_;
  }

  void add(const Run& step) {
    const Part& part = host_program_.parts[step.part];
    line(fmt::format("{} = {}part-{}{}", list(part.outputs), part.is_call() ? "host " : "",
                     step.part, list(part.inputs)));
  }

  void add(const Measure& step) {
    line(fmt::format("{}s{} = {}", place_of(step.origin), step.symbol,
                     step.formula ? "a formula" : list({step.slot})));
  }

  void add(const Check& step) {
    const Requirement& checked = step.requirement;
    line(fmt::format("check {} {} 0: {}", checked.expr,
                     checked.kind == Requirement::Kind::zero ? "==" : ">=", checked.what));
  }

  void add(const Move& step) { line(fmt::format("{} = {}", list(step.to), list(step.from))); }

  void add(const Branch& step) {
    line(fmt::format("if {}:", step.condition));
    add_nested(step.yes);
    line("else:");
    add_nested(step.no);
  }

  void add(const Loop& step) {
    line(fmt::format("{}for s{} below {}, while {}, stacking {} in {}{}:",
                     step.enters ? fmt::format("if slot{}, ", *step.enters) : "", step.counter,
                     step.limit, step.goes_on, list(step.layers), list(step.stacks),
                     step.steady ? ", on the device" : ""));
    add_nested(step.body);
    add_nested({{step.carry}});
    if (step.append.to.empty()) return;
    line(fmt::format("  append {} to {}", list(step.append.from), list(step.append.to)));
  }

  const HostProgram& host_program_;
  std::string text_;
  size_t depth_ = 0;
};

}  // namespace

bool HostProgram::kernels_read(int slot) const {
  return std::ranges::any_of(
      parts, [&](const Part& part) { return std::ranges::count(part.inputs, slot) > 0; });
}

void HostProgram::set(int symbol, int64_t value, std::span<int64_t> values,
                      const OriginPtr& origin) const {
  const auto [least, most] = symbols[symbol].range();
  if (value < least || value > most) {
    fail(
        "the model cannot take these inputs: {}they give a size of {}, which must be from {} to {}",
        place_of(origin), value, least, most);
  }
  values[symbol] = value;
}

void HostProgram::measure(const Measure& step, std::span<int64_t> values,
                          const Fetch& fetch) const {
  const Value formula = step.formula ? step.formula->outputs[0].value : nullptr;
  int64_t value = 0;
  if (formula != nullptr && formula->is<op::Sizes>() && !step.reading) {
    value = formula->as<op::Sizes>()->elements[0].evaluate(values);
  } else {
    const Tensor tensor = formula ? evaluate_on_host(formula, values, fetch) : fetch(step.slot);
    try {
      value = read_integer(tensor, step.reading);
    } catch (const Error& error) {
      fail("the model cannot take these inputs: {}{}", place_of(step.origin), error.what());
    }
  }
  const auto [least, most] = symbols[step.symbol].range();
  set(step.symbol, step.saturates ? std::clamp(value, least, most) : value, values, step.origin);
}

void HostProgram::foresee(std::span<int64_t> values, const Fetch& fetch) const {
  for (const Statement& step : steps) {
    const auto* measurement = std::get_if<Measure>(&step.what);
    if (measurement != nullptr && foreseeable[measurement->symbol]) {
      measure(*measurement, values, fetch);
    }
    const auto* check = std::get_if<Check>(&step.what);
    if (check != nullptr && is_set_before_running(check->requirement.expr, true)) {
      check->requirement.enforce(values);
    }
  }
}

bool HostProgram::is_set_before_running(const Expr& size, bool foreseen) const {
  bool all = true;
  if (steps.empty()) return all;
  ir::for_each_symbol(
      size, [&](int id) { all = all && (id < input_symbols || (foreseen && foreseeable[id])); });
  return all;
}

std::optional<int64_t> HostProgram::upper_bound(const Expr& size, std::span<const int64_t> values,
                                                bool foreseen) const {
  // Stands for no bound. Whatever is computed from it is still beyond any size.
  constexpr int64_t vast = int64_t{1} << 56U;
  // A limit has only older symbols, so one pass narrows them all.
  std::vector<Expr> narrowed;
  const auto narrow = [&](const Expr& expr) {
    return replace(expr, [&](const Atom& atom) {
      return atom.kind == Atom::Kind::symbol ? std::optional(narrowed[atom.id]) : std::nullopt;
    });
  };
  for (int id = 0; id <= ir::newest_symbol(size); ++id) {
    Range range = symbols[id].range();
    if (range.max >= largest_size) range.max = vast;
    if (const auto limit = limits.find(id); limit != limits.end()) {
      range.max = std::clamp(narrow(limit->second).range().max, range.min, range.max);
    }
    const bool is_set = is_set_before_running(symbols[id], foreseen);
    narrowed.push_back(is_set ? Expr(values[id]) : Expr::symbol(id, range, range.min));
  }
  const Expr bound = narrow(size);
  const int64_t most = bound.range().max;
  return bound.is_constant() || most <= largest_size ? std::optional(most) : std::nullopt;
}

std::string to_string(const HostProgram& host_program) { return Printer(host_program).print(); }

}  // namespace quench::host
