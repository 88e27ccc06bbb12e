#include "schedule/moments.h"

#include <algorithm>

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
    if (step.kind == Kind::reduce) {
      const int power = power_of(step.operands[0]);
      if (step.combine != ReduceOp::sum || step.dtype != DType::f32 || power == 0) return {};
      step = {.kind = Kind::moment, .number = int64_t{power}};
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
  /// 1 for the matrix's element, 2 for its square, and otherwise 0.
  int power_of(int index) const {
    const Instruction& step = body_.code[index];
    if (step.kind == Kind::load) return step.access == element_ ? 1 : 0;
    const bool is_square = step.kind == Kind::apply && step.scalar == ScalarOp::mul &&
                           power_of(step.operands[0]) == 1 && power_of(step.operands[1]) == 1;
    return is_square ? 2 : 0;
  }

  const Body& body_;
  Access element_;
};

/// The product's body with the other region's one result computed in place, if that can be.
std::optional<Body> with_statistic(const Body& body, const Strided& a, const Region& other) {
  const Body& source = other.body;
  if (other.task.index() != 0 || source.stores.size() != 1 ||
      a.shape != Shape{source.rows, source.columns}) {
    return std::nullopt;
  }
  const Store& store = source.stores[0];
  const Access per_row = {store.access.buffer, Expr::variable(row_variable, body.rows), {}};
  if (!store.per_row || store.access != per_row) return std::nullopt;

  Body result = {body.rows, body.columns, {}, body.stores};
  const std::optional<int> statistic = Statistics(source, a).express(store.value, result.code);
  if (!statistic) return std::nullopt;
  std::vector<int> renumbered;
  for (Instruction step : body.code) {
    if (step.kind == Kind::load && step.access.buffer == per_row.buffer) {
      if (step.access != per_row) return std::nullopt;
      renumbered.push_back(*statistic);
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
    std::optional<Body> body = with_statistic(region.body, task->a, other);
    if (!body || other.writes[0] == task->b.buffer) continue;
    region.body = std::move(*body);
    std::erase(region.reads, other.writes[0]);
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
      const int written = schedule.regions[*absorbed].writes[0];
      unwanted[*absorbed] = schedule.buffers[written].kind == Buffer::Kind::temporary;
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

bool has_moments(const Body& body) {
  return std::ranges::find(body.code, Kind::moment, &Instruction::kind) != body.code.end();
}

}  // namespace quench
