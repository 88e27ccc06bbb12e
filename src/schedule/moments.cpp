#include "schedule/moments.h"

#include <algorithm>
#include <map>

namespace quench {
namespace {

using Kind = Instruction::Kind;

/// Each tile sums its rows afresh. Beyond this many multiplications that costs more than a kernel.
constexpr double largest_product = 2e9;

template <typename T>
bool contains(const std::vector<T>& list, const T& item) {
  return std::ranges::find(list, item) != list.end();
}

/// A region that reduces the rows of a matrix, seen from a product with that matrix.
class Statistics {
 public:
  Statistics(const Body& body, const Strided& matrix) : body_(body), element_(access_of(matrix)) {}

  /// Appends instructions that give the value of instruction `index`, if moments can.
  std::optional<int> express(int index, std::vector<Instruction>& code) const {
    Instruction step = body_.code[index];
    if (step.exact) return std::nullopt;  // Other readers would see other sums.
    if (step.kind == Kind::reduce) {
      const std::optional<Moment> moment = moment_of(step);
      if (!moment) return std::nullopt;
      step = {.kind = Kind::moment, .number = static_cast<int64_t>(*moment)};
    } else if (step.kind != Kind::constant && step.kind != Kind::apply) {
      return std::nullopt;
    }
    for (int& operand : step.operands) {
      const std::optional<int> expressed = express(operand, code);
      if (!expressed) return std::nullopt;
      operand = *expressed;
    }
    const auto twin = std::ranges::find(code, step) - code.begin();
    if (twin == std::ssize(code)) code.push_back(std::move(step));
    return static_cast<int>(twin);
  }

 private:
  const Instruction& operand(const Instruction& step, size_t position) const {
    return body_.code[step.operands[position]];
  }
  static bool applies(const Instruction& step, ScalarOp op) {
    return step.kind == Kind::apply && step.scalar == op;
  }
  bool is_element(const Instruction& step) const {
    return step.kind == Kind::load && step.access == element_;
  }

  bool is_mean(const Instruction& step) const {
    if (!applies(step, ScalarOp::div) || moment_of(operand(step, 0)) != Moment::elements)
      return false;
    const Instruction& count = operand(step, 1);
    return count.kind == Kind::constant && body_.columns == to_integer(count.number);
  }

  std::optional<Moment> moment_of(const Instruction& step) const {
    if (step.kind != Kind::reduce || step.combine != ReduceOp::sum || step.dtype != DType::f32)
      return std::nullopt;
    const Instruction& term = operand(step, 0);
    if (is_element(term)) return Moment::elements;
    if (!applies(term, ScalarOp::mul) || term.operands[0] != term.operands[1]) return std::nullopt;
    const Instruction& root = operand(term, 0);
    if (is_element(root)) return Moment::squares;
    const bool is_centred =
        applies(root, ScalarOp::sub) && is_element(operand(root, 0)) && is_mean(operand(root, 1));
    return is_centred ? std::optional(Moment::deviations) : std::nullopt;
  }

  const Body& body_;
  Access element_;
};

/// The product's body with the other region's results computed in place, if that can be.
std::optional<Body> with_statistics(const Body& body, const Strided& a, const Region& other) {
  const Body& source = other.body;
  if (other.task.index() != 0 || a.shape != Shape{source.rows, source.columns}) return std::nullopt;
  const auto per_row = [&](int buffer) {
    return Access{buffer, Expr::variable(row_variable, body.rows), {}};
  };

  Body result = {body.rows, body.columns, {}, body.stores};
  std::map<int, int> statistics;  // By buffer.
  for (const Store& store : source.stores) {
    if (!store.per_row || store.access != per_row(store.access.buffer)) return std::nullopt;
    const std::optional<int> statistic = Statistics(source, a).express(store.value, result.code);
    if (!statistic) return std::nullopt;
    statistics[store.access.buffer] = *statistic;
  }
  if (has_moment(result.code, Moment::squares) && has_moment(result.code, Moment::deviations))
    return std::nullopt;

  std::vector<int> renumbered;
  for (Instruction step : body.code) {
    if (step.kind == Kind::load && statistics.contains(step.access.buffer)) {
      if (step.access != per_row(step.access.buffer)) return std::nullopt;
      renumbered.push_back(statistics.at(step.access.buffer));
      continue;
    }
    for (int& operand : step.operands) operand = renumbered[operand];
    renumbered.push_back(static_cast<int>(result.code.size()));
    result.code.push_back(std::move(step));
  }
  for (Store& moved : result.stores) moved.value = renumbered[moved.value];
  return result;
}

/// Gives the region whose work the product has taken on, if any.
std::optional<int> absorb_into(Region& region, const Schedule& schedule) {
  const auto* task = std::get_if<MatMulTask>(&region.task);
  if (task == nullptr || task->a.shape.size() != 2) return std::nullopt;
  double multiplications = 1;
  for (const Expr& size : {region.body.rows, region.body.columns, task->a.shape[1]}) {
    multiplications *= static_cast<double>(size.hint());
  }
  if (multiplications > largest_product) return std::nullopt;
  for (const int earlier : region.after) {
    const Region& other = schedule.regions[earlier];
    std::optional<Body> body = with_statistics(region.body, task->a, other);
    if (!body || contains(other.writes, task->b.buffer)) continue;
    region.body = std::move(*body);
    std::erase_if(region.reads, [&](int buffer) { return contains(other.writes, buffer); });
    for (const OriginPtr& origin : other.origins) {
      if (!contains(region.origins, origin)) region.origins.push_back(origin);
    }
    const int absorbed = earlier;
    std::erase(region.after, absorbed);
    return absorbed;
  }
  return std::nullopt;
}

}  // namespace

void absorb_moments(Schedule& schedule) {
  std::vector<bool> unwanted(schedule.regions.size());
  for (Region& region : schedule.regions) {
    if (const auto absorbed = absorb_into(region, schedule)) {
      unwanted[*absorbed] = std::ranges::all_of(
          schedule.regions[*absorbed].writes,
          [&](int buffer) { return schedule.buffers[buffer].kind == Buffer::Kind::temporary; });
    }
  }
  for (const Region& region : schedule.regions) {
    for (const int earlier : region.after) unwanted[earlier] = false;
  }
  std::vector<Region> kept;
  std::vector<int> renumbered;
  for (size_t i = 0; i < unwanted.size(); ++i) {
    renumbered.push_back(static_cast<int>(kept.size()));
    if (unwanted[i]) continue;
    for (int& earlier : schedule.regions[i].after) earlier = renumbered[earlier];
    kept.push_back(std::move(schedule.regions[i]));
  }
  schedule.regions = std::move(kept);
}

bool has_moment(const std::vector<Instruction>& code, Moment moment) {
  return std::ranges::any_of(code, [&](const Instruction& step) {
    return step.kind == Kind::moment && to_integer(step.number) == static_cast<int64_t>(moment);
  });
}

bool has_moments(const Body& body) {
  return std::ranges::find(body.code, Kind::moment, &Instruction::kind) != body.code.end();
}

}  // namespace quench
