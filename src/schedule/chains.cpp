#include "schedule/chains.h"

#include <algorithm>
#include <utility>

#include "schedule/moments.h"
#include "schedule/prologues.h"

namespace quench {
namespace {

class ChainFinder {
 public:
  explicit ChainFinder(const Schedule& schedule)
      : schedule_(schedule), reads_(schedule.buffers.size()) {
    for (const Region& region : schedule.regions) {
      for (const int buffer : region.reads) ++reads_[owner_of(buffer)];
    }
  }

  std::optional<Region> chain(const Region& first, const Region& second) const {
    if (first.task.index() != 0) return two_products(first, second);
    return is_operand_alone(first, second) ? with_prologue(schedule_, first, second) : std::nullopt;
  }

 private:
  int owner_of(int buffer) const { return schedule_.buffers[buffer].alias.value_or(buffer); }

  bool loads_from(const Region& writer, const Body& body) const {
    return std::ranges::any_of(body.code, [&](const Instruction& step) {
      return step.kind == Instruction::Kind::load &&
             std::ranges::count(writer.writes, owner_of(step.access.buffer)) > 0;
    });
  }

  /// Whether nothing but one operand of the product reads what the region writes.
  bool is_operand_alone(const Region& region, const Region& product) const {
    if (region.writes.size() != 1) return false;
    const int between = region.writes[0];
    const auto* matmul = std::get_if<MatMulTask>(&product.task);
    const auto* conv = std::get_if<ConvTask>(&product.task);
    const Strided* weights = matmul != nullptr ? &matmul->b : conv != nullptr ? &conv->w : nullptr;
    return weights != nullptr &&
           schedule_.buffers[weights->buffer].kind == Buffer::Kind::constant &&
           schedule_.buffers[between].kind == Buffer::Kind::temporary &&
           owner_of(between) == between && reads_[between] == 1 &&
           !loads_from(region, product.body) && !has_moments(product.body);
  }

  std::optional<Region> two_products(const Region& first, const Region& second) const {
    const auto* next = std::get_if<MatMulTask>(&second.task);
    const auto* matmul = std::get_if<MatMulTask>(&first.task);
    const bool is_product =
        matmul != nullptr ? !matmul->packed : std::holds_alternative<ConvTask>(first.task);
    if (!is_product || next == nullptr || next->packed || next->a.shape.size() != 2 ||
        schedule_.buffers[next->b.buffer].kind != Buffer::Kind::constant ||
        second.body.rows != first.body.rows || first.body.column_sums || second.body.column_sums) {
      return std::nullopt;
    }
    const auto feeding = std::ranges::find_if(
        first.body.stores, [&](const Store& store) { return feeds(store, first.body, next->a); });
    if (feeding == first.body.stores.end() || loads_from(first, second.body)) return std::nullopt;

    const int between = feeding->access.buffer;
    // A row with a large mean is read again from memory for its deviations.
    const bool is_kept = reads_[between] > 1 ||
                         schedule_.buffers[between].kind != Buffer::Kind::temporary ||
                         has_moment(second.body.code, Moment::deviations);
    Region both = first;
    both.next = {*next, second.body, static_cast<int>(feeding - first.body.stores.begin()),
                 is_kept};
    const auto is_written = [&](const Store& store) { return store.access.buffer == between; };
    if (!is_kept && std::ranges::count_if(first.body.stores, is_written) == 1) {
      std::erase(both.writes, between);
    }
    append_new(both.reads, second.reads);
    if (!std::ranges::count(first.reads, next->a.buffer)) std::erase(both.reads, next->a.buffer);
    append_new(both.writes, second.writes);
    // The second has whole rows in shared memory, and sums them there.
    if (const std::optional<RowSums> sums = std::exchange(both.next->task.sums_of_a, {})) {
      std::erase(both.reads, sums->buffer);
      if (reads_[sums->buffer] == 1) {
        both.body.row_sums.reset();
        std::erase(both.writes, sums->buffer);
      }
    }
    both.wide_indices |= second.wide_indices;
    return both;
  }

  static void append_new(std::vector<int>& list, const std::vector<int>& more) {
    for (const int buffer : more) {
      if (std::ranges::count(list, buffer) == 0) list.push_back(buffer);
    }
  }

  /// Whether the store writes all of the matrix, each row from the same row of the body.
  bool feeds(const Store& store, const Body& body, const Strided& matrix) const {
    if (store.access.buffer != owner_of(matrix.buffer) || store.per_row || store.combine)
      return false;
    const Expr row = Expr::variable(row_variable, body.rows);
    const Expr column = Expr::variable(column_variable, body.columns);
    const bool is_paired = pairs_columns(body) && matrix.shape[1] * 2 == body.columns;
    const Index at = {row, is_paired ? floor_div(column, 2) : column};
    return (is_paired || matrix.shape[1] == body.columns) &&
           store.access.guard == (is_paired ? Guard{-mod(column, 2)} : Guard{}) &&
           store.access.offset == substitute(access_of(matrix).offset, at);
  }

  const Schedule& schedule_;
  std::vector<int> reads_;  ///< Of each buffer and its aliases.
};

}  // namespace

std::vector<ChainedRegion> find_chains(const Schedule& schedule) {
  const ChainFinder finder(schedule);
  std::vector<ChainedRegion> chains;
  for (int first = 0; first + 1 < std::ssize(schedule.regions); ++first) {
    if (auto both = finder.chain(schedule.regions[first], schedule.regions[first + 1])) {
      chains.push_back({first, *std::move(both)});
    }
  }
  return chains;
}

}  // namespace quench
