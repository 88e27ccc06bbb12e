#include "schedule/column_sums.h"

#include <algorithm>
#include <map>

namespace quench {
namespace {

using Kind = Instruction::Kind;

/// Below this the sums are no small part of the tensor.
constexpr int64_t least_pixels_per_slot = 32;

/// An instruction of some code, for matching patterns. One that did not match is empty.
struct Operation {
  const std::vector<Instruction>* code = nullptr;
  int index = 0;

  bool operator==(const Operation&) const = default;
  const Instruction* operator->() const { return &(*code)[index]; }
  bool is(Kind kind) const { return code != nullptr && (*this)->kind == kind && !(*this)->exact; }
  bool is_number(int64_t number) const {
    return is(Kind::constant) && to_double((*this)->number) == static_cast<double>(number);
  }

  Operation operand(ScalarOp op, int position) const {
    const bool matches = is(Kind::apply) && (*this)->scalar == op;
    return matches ? Operation{code, (*this)->operands[position]} : Operation();
  }
  Operation summand() const {
    const bool sums = is(Kind::reduce) && (*this)->combine == ReduceOp::sum;
    return sums ? Operation{code, (*this)->operands[0]} : Operation();
  }
  Operation root() const {
    const Operation first = operand(ScalarOp::mul, 0);
    return first == operand(ScalarOp::mul, 1) ? first : Operation();
  }
  /// x, if this is x / count.
  Operation dividend(int64_t count) const {
    return operand(ScalarOp::div, 1).is_number(count) ? operand(ScalarOp::div, 0) : Operation();
  }
};

/// The first stage: for each chunk of pixels and each channel, the sum and the squared deviations.
struct Chunks {
  int tensor = 0;
  int64_t channels = 0;
  int64_t pixels = 0;  ///< Of a chunk.
  int sums = 0;        ///< The buffers that it writes.
  int deviations = 0;
};

std::optional<Chunks> chunks_of(const Region& region) {
  const Body& body = region.body;
  const Expr row = Expr::variable(row_variable, body.rows);
  const auto is_per_row = [&](const Store& store) {
    return store.per_row && store.access == Access{store.access.buffer, row, {}};
  };
  if (region.task.index() != 0 || body.stores.size() != 2 || !body.columns.is_constant() ||
      !std::ranges::all_of(body.stores, is_per_row)) {
    return std::nullopt;
  }
  const int64_t pixels = body.columns.constant();
  const Operation sum = {&body.code, body.stores[0].value};
  const Operation x = sum.summand();
  const Operation deviation = Operation{&body.code, body.stores[1].value}.summand().root();
  if (!x.is(Kind::load) || !x->access.guard.empty() || deviation.operand(ScalarOp::sub, 0) != x ||
      deviation.operand(ScalarOp::sub, 1).dividend(pixels) != sum) {
    return std::nullopt;
  }
  const Expr channels = stride_of(x->access.offset, column_variable).value_or(0);
  if (!channels.is_constant() || channels.constant() < 1) return std::nullopt;
  const Expr pixel = floor_div(row, channels) * pixels + Expr::variable(column_variable, pixels);
  if (join_digits(x->access.offset - pixel * channels - mod(row, channels)) != 0) return {};
  return Chunks{x->access.buffer, channels.constant(), pixels, body.stores[0].access.buffer,
                body.stores[1].access.buffer};
}

/// Where the second stage finds a part's value for a channel, in [image, part, channel]. Its rows
/// are the images' groups of channels, and its columns their parts and channels.
Expr place_of_part(const Expr& rows, int64_t parts, int64_t channels, int64_t group) {
  const Expr row = Expr::variable(row_variable, rows);
  const Expr column = Expr::variable(column_variable, parts * group);
  const Expr part = floor_div(row, channels / group) * parts + floor_div(column, group);
  return join_digits(part * channels + mod(row, channels / group) * group + mod(column, group));
}

/// The second stage, which merges the chunks as in Chan's parallel variance.
struct Merge {
  int total = 0;  ///< Instructions of its body.
  int mean = 0;
  int deviations = 0;
  int64_t group = 0;   ///< The channels that share their statistics.
  int64_t pixels = 0;  ///< Of an image.
};

std::optional<Merge> merge_of(const Region& region, const Chunks& chunks) {
  const Body& body = region.body;
  std::vector<Operation> reductions;
  for (int i = 0; i < std::ssize(body.code); ++i) {
    if (body.code[i].kind == Kind::bind) return std::nullopt;
    if (body.code[i].kind == Kind::reduce) reductions.push_back({&body.code, i});
  }
  if (reductions.size() != 2 || !body.columns.is_constant() ||
      !std::ranges::all_of(body.stores, &Store::per_row)) {
    return std::nullopt;
  }
  const Operation sums = reductions[0].summand();
  const Operation within = reductions[1].summand().operand(ScalarOp::add, 0);
  const Operation between = reductions[1].summand().operand(ScalarOp::add, 1);
  const Operation shift = between.operand(ScalarOp::mul, 1).root();
  const Operation mean = shift.operand(ScalarOp::sub, 1);
  if (!sums.is(Kind::load) || !within.is(Kind::load) ||
      !between.operand(ScalarOp::mul, 0).is_number(chunks.pixels) ||
      shift.operand(ScalarOp::sub, 0).dividend(chunks.pixels) != sums ||
      mean.operand(ScalarOp::div, 0) != reductions[0] ||
      !mean.operand(ScalarOp::div, 1).is(Kind::constant) ||
      sums->access != Access{chunks.sums, within->access.offset, {}} ||
      within->access != Access{chunks.deviations, sums->access.offset, {}}) {
    return std::nullopt;
  }
  const auto reads_chunks = [&](const Instruction& step) {
    return step.kind == Kind::load &&
           (step.access.buffer == chunks.sums || step.access.buffer == chunks.deviations);
  };
  if (std::ranges::count_if(body.code, reads_chunks) != 2) return std::nullopt;
  for (int64_t group = 1; group <= chunks.channels; ++group) {
    const int64_t parts = body.columns.constant() / group;
    if (chunks.channels % group == 0 && body.columns == parts * group &&
        join_digits(sums->access.offset -
                    place_of_part(body.rows, parts, chunks.channels, group)) == 0) {
      return Merge{reductions[0].index, mean.index, reductions[1].index, group,
                   parts * chunks.pixels};
    }
  }
  return std::nullopt;
}

/// The second stage's body, with its two reductions taken over the column sums.
class MergeOfSums {
 public:
  MergeOfSums(const Body& old, const Merge& merge, const ColumnSums& sums, int64_t channels)
      : old_(old), body_{old.rows, sums.slots * merge.group, {}, old.stores} {
    const Expr pair = 2 * place_of_part(old.rows, sums.slots, channels, merge.group);
    const auto total_at = [&](const Expr& offset) {
      const int load = emit({.kind = Kind::load, .access = {sums.buffer, offset}});
      return emit({.kind = Kind::reduce, .operands = {load}});
    };
    const int total = copies_[merge.total] = total_at(pair);
    const int squares = total_at(pair + 1);
    // The sum of (x - m)^2 is that of x^2, less m (2 total - count m).
    const int mean = copy(merge.mean);
    const int count = emit({.number = static_cast<double>(merge.pixels * merge.group)});
    const int factor =
        apply(ScalarOp::sub, apply(ScalarOp::add, total, total), apply(ScalarOp::mul, count, mean));
    const int deviations = apply(ScalarOp::sub, squares, apply(ScalarOp::mul, mean, factor));
    copies_[merge.deviations] = apply(ScalarOp::max, deviations, emit({}));
    for (Store& store : body_.stores) store.value = copy(store.value);
  }

  Body take() { return std::move(body_); }

 private:
  int emit(Instruction step) {
    body_.code.push_back(std::move(step));
    return static_cast<int>(body_.code.size()) - 1;
  }
  int apply(ScalarOp op, int a, int b) {
    return emit({.kind = Kind::apply, .operands = {a, b}, .scalar = op});
  }
  int copy(int index) {
    if (const auto known = copies_.find(index); known != copies_.end()) return known->second;
    Instruction step = old_.code[index];
    for (int& operand : step.operands) operand = copy(operand);
    return copies_[index] = emit(std::move(step));
  }

  const Body& old_;
  Body body_;
  std::map<int, int> copies_;
};

class ColumnSummer {
 public:
  ColumnSummer(Schedule& schedule, int slots, const std::function<bool(const Region&)>& has_kernel)
      : schedule_(schedule),
        slots_(slots),
        has_kernel_(has_kernel),
        writers_(schedule.buffers.size()),
        readers_(schedule.buffers.size()) {
    for (int i = 0; i < std::ssize(schedule.regions); ++i) {
      for (const int buffer : schedule.regions[i].writes) writers_[buffer].push_back(i);
      for (const int buffer : schedule.regions[i].reads) readers_[buffer].push_back(i);
    }
  }

  /// Whether the region is a first stage that is no longer needed.
  bool replace(int first) {
    std::vector<Region>& regions = schedule_.regions;
    const std::optional<Chunks> chunks = chunks_of(regions[first]);
    if (!chunks || !has_one_reader(chunks->sums) || !has_one_reader(chunks->deviations) ||
        !is_half(schedule_.buffers[chunks->tensor].dtype) || writers_[chunks->tensor].size() != 1) {
      return false;
    }
    const int writer = writers_[chunks->tensor][0];
    Region& second = regions[readers_[chunks->sums][0]];
    const std::optional<Merge> merge = merge_of(second, *chunks);
    if (!merge || merge->pixels < least_pixels_per_slot * slots_) return false;
    std::optional<Region> product = summing(regions[writer], *chunks, *merge);
    if (!product) return false;

    const ColumnSums sums = *product->body.column_sums;
    const Expr images = floor_div(product->body.rows, merge->pixels);
    schedule_.buffers.push_back({.size = images * slots_ * chunks->channels * 2,
                                 .origin = schedule_.buffers[chunks->sums].origin});
    regions[writer] = *std::move(product);
    second.body = MergeOfSums(second.body, *merge, sums, chunks->channels).take();
    second.wide_indices |= regions[writer].wide_indices;
    std::erase(second.reads, chunks->deviations);
    std::ranges::replace(second.reads, chunks->sums, sums.buffer);
    std::erase(second.after, writer);
    std::ranges::replace(second.after, first, writer);
    std::ranges::sort(second.after);
    return true;
  }

 private:
  bool has_one_reader(int buffer) const {
    return schedule_.buffers[buffer].kind == Buffer::Kind::temporary &&
           readers_[buffer].size() == 1 && writers_[buffer].size() == 1;
  }

  std::optional<Region> summing(Region product, const Chunks& chunks, const Merge& merge) const {
    Body& body = product.body;
    const Strided matrix = {chunks.tensor, 0, {body.rows, chunks.channels}, {chunks.channels, 1}};
    const Store* store = store_of_matrix(product, matrix);
    if (store == nullptr || body.row_sums || body.column_sums ||
        !exact_div(body.rows, merge.pixels)) {
      return std::nullopt;
    }
    body.code.push_back({.kind = Kind::apply,
                         .dtype = schedule_.buffers[chunks.tensor].dtype,
                         .operands = {store->value}});
    body.summed = static_cast<int>(body.code.size()) - 1;
    body.column_sums = {static_cast<int>(schedule_.buffers.size()), slots_, merge.pixels};
    product.writes.push_back(body.column_sums->buffer);
    return has_kernel_(product) ? std::optional(std::move(product)) : std::nullopt;
  }

  Schedule& schedule_;
  int slots_;
  const std::function<bool(const Region&)>& has_kernel_;
  std::vector<std::vector<int>> writers_;  ///< The regions, for each buffer.
  std::vector<std::vector<int>> readers_;
};

}  // namespace

void sum_columns_in_products(Schedule& schedule, int slots,
                             const std::function<bool(const Region&)>& has_kernel) {
  ColumnSummer summer(schedule, slots, has_kernel);
  std::vector<bool> unwanted(schedule.regions.size());
  for (size_t i = 0; i < unwanted.size(); ++i) unwanted[i] = summer.replace(static_cast<int>(i));
  remove_regions(schedule, unwanted);
}

}  // namespace quench
