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
    // Every tile repeats this arithmetic after its last product, so it should be short. But a
    // mean stays a quotient, which for a row of equal elements is exact.
    std::optional<int> reciprocal;
    if (divides_by_count(step) && !is_mean(step)) {
      const double count = to_double(operand(step, 1).number);
      reciprocal = append({.number = static_cast<double>(static_cast<float>(1 / count))}, code);
      step.scalar = ScalarOp::mul;
      step.operands.pop_back();
    }
    for (int& operand : step.operands) {
      const std::optional<int> expressed = express(operand, code);
      if (!expressed) return std::nullopt;
      operand = *expressed;
    }
    if (reciprocal) step.operands.push_back(*reciprocal);
    return append(std::move(step), code);
  }

 private:
  static int append(Instruction step, std::vector<Instruction>& code) {
    const auto twin = std::ranges::find(code, step) - code.begin();
    if (twin == std::ssize(code)) code.push_back(std::move(step));
    return static_cast<int>(twin);
  }

  const Instruction& operand(const Instruction& step, size_t position) const {
    return body_.code[step.operands[position]];
  }
  static bool applies(const Instruction& step, ScalarOp op) {
    return step.kind == Kind::apply && step.scalar == op;
  }
  bool is_element(const Instruction& step) const {
    return step.kind == Kind::load && step.access == element_;
  }

  bool divides_by_count(const Instruction& step) const {
    if (!applies(step, ScalarOp::div) || step.dtype != DType::f32) return false;
    const Instruction& count = operand(step, 1);
    return count.kind == Kind::constant && body_.columns.is_constant() &&
           to_double(count.number) == static_cast<double>(body_.columns.constant());
  }

  bool is_mean(const Instruction& step) const {
    return divides_by_count(step) && moment_of(operand(step, 0)) == Moment::elements;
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

/// A product's body that computes another region's results in place.
struct Absorption {
  Body body;
  std::vector<Store> stores;  ///< The other region's, with values of that body.
};

std::optional<Absorption> with_statistics(const Body& body, const Strided& a, const Region& other) {
  const Body& source = other.body;
  if (other.task.index() != 0 || a.shape != Shape{source.rows, source.columns}) return std::nullopt;
  const auto per_row = [&](int buffer) {
    return Access{buffer, Expr::variable(row_variable, body.rows), {}};
  };

  Body result = {body.rows, body.columns, {}, body.stores};
  std::map<int, int> statistics;  // By buffer.
  std::vector<Store> stores;
  for (const Store& store : source.stores) {
    if (!store.per_row || store.access != per_row(store.access.buffer)) return std::nullopt;
    const std::optional<int> statistic = Statistics(source, a).express(store.value, result.code);
    if (!statistic) return std::nullopt;
    statistics[store.access.buffer] = *statistic;
    stores.push_back({store.access, *statistic, true});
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
  return Absorption{std::move(result), std::move(stores)};
}

bool is_small(const Body& body, const MatMulTask& task) {
  double multiplications = 1;
  for (const Expr& size : {body.rows, body.columns, task.a.shape[1]}) {
    multiplications *= static_cast<double>(size.hint());
  }
  return multiplications <= largest_product;
}

/// Whether some attention has as many queries as keys. A decoder with a cache has none such.
bool takes_whole_sequences(const Schedule& schedule) {
  return std::ranges::any_of(schedule.regions, [](const Region& region) {
    const auto* attention = std::get_if<AttentionTask>(&region.task);
    return attention != nullptr && attention->q.shape.rbegin()[1] == attention->k.shape.rbegin()[1];
  });
}

/// Below 8 rows a GEMV may be fastest, and its blocks have too few columns to sum rows. A model
/// that takes whole sequences hardly meets so few, even if its profile starts at one token.
bool gains_from_row_sums(const Strided& matrix, bool few_rows_are_rare) {
  const Expr& rows = matrix.shape[0];
  const Expr& columns = matrix.shape[1];
  return (rows.range().min >= 8 || few_rows_are_rare) && rows.hint() > 8 && columns.is_constant() &&
         columns.constant() % 8 == 0 && columns.constant() >= 128;
}

class Absorber {
 public:
  Absorber(Schedule& schedule, const std::function<bool(const Region&)>& can_sum_rows)
      : schedule_(schedule),
        regions_(schedule.regions),
        can_sum_rows_(can_sum_rows),
        few_rows_are_rare_(takes_whole_sequences(schedule)),
        writers_(schedule.buffers.size()),
        followers_(regions_.size()) {
    for (int i = 0; i < std::ssize(regions_); ++i) {
      for (const int buffer : regions_[i].writes) writers_[buffer].push_back(i);
    }
  }

  void run() {
    for (int i = 0; i < std::ssize(regions_); ++i) absorb_into(i);
    for (int i = 0; i < std::ssize(regions_); ++i) {
      for (const int earlier : regions_[i].after) followers_[earlier].push_back(i);
    }
    std::vector<bool> unwanted(regions_.size());
    for (const auto& [other, heir] : heirs_) unwanted[other] = hand_over(other, heir);
    remove_regions(schedule_, unwanted);
  }

 private:
  /// The first product that has absorbed a region, and the stores that it could make in its place.
  struct Heir {
    int region = 0;
    std::vector<Store> stores;
  };

  /// The earlier product that can give the row sums of the matrix.
  Region* producer_of(const Strided& matrix) {
    const std::vector<int>& writers = writers_[matrix.buffer];
    if (!can_sum_rows_ || writers.size() != 1 || !gains_from_row_sums(matrix, few_rows_are_rare_)) {
      return nullptr;
    }
    Region& producer = regions_[writers[0]];
    const Store* store = store_of_matrix(producer, matrix);
    const bool is_free =
        store != nullptr && (!producer.body.row_sums || producer.body.summed == store->value);
    return is_free && can_sum_rows_(producer) ? &producer : nullptr;
  }

  RowSums row_sums_from(Region& producer, const Strided& matrix) {
    Body& body = producer.body;
    if (body.row_sums) return *body.row_sums;
    // Enough for tiles of 64 columns.
    const auto slots = static_cast<int>(ceil_div(body.columns, 8 * 64).constant()) * 8;
    const RowSums sums = {static_cast<int>(schedule_.buffers.size()), slots};
    schedule_.buffers.push_back(
        {.size = body.rows * 2 * slots, .origin = schedule_.buffers[matrix.buffer].origin});
    body.row_sums = sums;
    body.summed = store_of_matrix(producer, matrix)->value;
    producer.writes.push_back(sums.buffer);
    return sums;
  }

  void absorb_into(int index) {
    Region& region = regions_[index];
    auto* task = std::get_if<MatMulTask>(&region.task);
    if (task == nullptr || task->a.shape.size() != 2) return;
    Region* producer = task->packed ? nullptr : producer_of(task->a);
    if (producer == nullptr && !is_small(region.body, *task)) return;
    for (const int earlier : region.after) {
      const Region& other = regions_[earlier];
      std::optional<Absorption> found = with_statistics(region.body, task->a, other);
      if (!found || contains(other.writes, task->b.buffer)) continue;
      region.body = std::move(found->body);
      std::erase_if(region.reads, [&](int buffer) { return contains(other.writes, buffer); });
      for (const OriginPtr& origin : other.origins) {
        if (!contains(region.origins, origin)) region.origins.push_back(origin);
      }
      if (producer != nullptr) {
        task->sums_of_a = row_sums_from(*producer, task->a);
        region.reads.push_back(task->sums_of_a->buffer);
      }
      heirs_.try_emplace(earlier, Heir{index, std::move(found->stores)});
      std::erase(region.after, int{earlier});
      return;
    }
  }

  /// Has the heir store what is still loaded. False if the absorbed region must stay.
  bool hand_over(int other, const Heir& heir) {
    const std::vector<int>& readers = followers_[other];
    const auto is_temporary = [&](int buffer) {
      return schedule_.buffers[buffer].kind == Buffer::Kind::temporary;
    };
    Region& product = regions_[heir.region];
    if (!std::ranges::all_of(regions_[other].writes, is_temporary) ||
        (!readers.empty() && (readers[0] < heir.region || product.body.columns.range().min < 1))) {
      return false;
    }
    for (const Store& store : heir.stores) {
      const int buffer = store.access.buffer;
      const auto reads_it = [&](int reader) { return contains(regions_[reader].reads, buffer); };
      if (std::ranges::none_of(readers, reads_it)) continue;
      product.body.stores.push_back(store);
      product.writes.push_back(buffer);
    }
    for (const int reader : readers) {
      std::vector<int>& after = regions_[reader].after;
      std::erase(after, other);
      if (!contains(after, heir.region)) after.push_back(heir.region);
      std::ranges::sort(after);
    }
    return true;
  }

  Schedule& schedule_;
  std::vector<Region>& regions_;
  const std::function<bool(const Region&)>& can_sum_rows_;
  bool few_rows_are_rare_;
  std::vector<std::vector<int>> writers_;    ///< Of each buffer.
  std::vector<std::vector<int>> followers_;  ///< Those that still wait for each region.
  std::map<int, Heir> heirs_;                ///< By the absorbed region.
};

}  // namespace

void absorb_moments(Schedule& schedule, const std::function<bool(const Region&)>& can_sum_rows) {
  Absorber(schedule, can_sum_rows).run();
}

std::vector<int> statistics_of(const Body& body) {
  std::vector<bool> is_statistic;
  std::vector<int> used;
  const auto use = [&](int index) {
    if (is_statistic[index] && !contains(used, index)) used.push_back(index);
  };
  for (const Instruction& step : body.code) {
    const auto has_moments = [&](int operand) -> bool { return is_statistic[operand]; };
    const auto fits = [&](int operand) {
      const Kind kind = body.code[operand].kind;
      return has_moments(operand) || kind == Kind::constant || kind == Kind::parameter;
    };
    is_statistic.push_back(step.kind == Kind::moment ||
                           (step.kind == Kind::apply && is_float(step.dtype) &&
                            step.dtype != DType::f64 && std::ranges::all_of(step.operands, fits) &&
                            std::ranges::any_of(step.operands, has_moments)));
    if (!is_statistic.back()) std::ranges::for_each(step.operands, use);
  }
  for (const Store& store : body.stores) use(store.value);
  return used;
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
