#include "cuda/libraries/padding.h"

#include <algorithm>
#include <map>

#include "cuda/libraries/library_tactics.h"

namespace quench::cuda {
namespace {

/// A race says nothing of sizes that differ from its own by more than this factor.
constexpr int64_t reach = 8;
constexpr size_t most_symbols = 3;

bool has_symbols(const Expr& expr) {
  std::vector<int> symbols;
  add_symbols(symbols, expr);
  return !symbols.empty();
}

bool are_fixed(std::span<const Expr> sizes) { return std::ranges::none_of(sizes, has_symbols); }

/// The axes up to the last one whose size is dynamic.
size_t leading_axes(const Shape& shape) {
  size_t count = shape.size();
  while (count > 0 && shape[count - 1].is_constant()) --count;
  return count;
}

/// Whether its leading axes count through the whole buffer, in steps of a fixed size.
bool grows_at_the_end(const Strided& operand, const Buffer& buffer) {
  const size_t leading = leading_axes(operand.shape);
  if (has_symbols(operand.offset) || !are_fixed(std::span(operand.strides).subspan(leading - 1))) {
    return false;
  }
  Expr stride = operand.strides[leading - 1];
  for (size_t axis = leading; axis-- > 0; stride = stride * operand.shape[axis]) {
    if (operand.shape[axis] != Expr(1) && operand.strides[axis] != stride) return false;
  }
  return buffer.size == stride;
}

/// The same for an access of the body. The rows have `items` for each of the leading axes' places.
bool grows_at_the_end(const Access& access, const Buffer& buffer, const Expr& places,
                      const Expr& items) {
  constexpr int place = column_variable + 1;
  if (has_symbols(access.offset)) return false;
  if (!access.offset.uses(row_variable)) return true;
  const Expr row = Expr::variable(place, places) * items + Expr::variable(place + 1, items);
  const std::optional<Expr> stride = stride_of(substitute(access.offset, row_variable, row), place);
  return stride && stride->is_constant() && buffer.size == places * *stride;
}

/// The operand with the rows, if nothing else of the task changes with the sizes.
const Strided* rows_operand(const Task& task, const std::vector<Buffer>& buffers) {
  if (const auto* conv = std::get_if<ConvTask>(&task)) {
    const bool is_batched = leading_axes(conv->x.shape) == 1 && leading_axes(conv->result) == 1 &&
                            are_fixed(conv->conv.pads) && are_fixed(conv->w.shape) &&
                            !has_symbols(conv->w.offset);
    return is_batched ? &conv->x : nullptr;
  }
  const auto* product = std::get_if<MatMulTask>(&task);
  if (product == nullptr) return nullptr;
  const Strided& b = product->b;
  const auto is_broadcast = [](const Expr& stride) { return stride == Expr(0); };
  const bool is_one_matrix = std::all_of(b.strides.begin(), b.strides.end() - 2, is_broadcast) &&
                             are_fixed(std::span(b.shape).last(2)) && are_fixed(b.strides) &&
                             !has_symbols(b.offset) && !belongs_to_caller(buffers[b.buffer]);
  return is_one_matrix && leading_axes(product->a.shape) > 0 ? &product->a : nullptr;
}

bool can_pad(const CanonicalRegion& canonical, bool fuses_body) {
  const std::vector<Buffer>& buffers = canonical.schedule.buffers;
  const Strided* operand = rows_operand(canonical.region().task, buffers);
  if (operand == nullptr) return false;
  const Buffer& source = buffers[operand->buffer];
  // A caller's operand is copied to a dense one.
  if (!belongs_to_caller(source) && !grows_at_the_end(*operand, source)) return false;
  if (!fuses_body) return true;
  const Body& body = canonical.region().body;
  const Expr places = product(std::span(operand->shape).first(leading_axes(operand->shape)));
  const std::optional<Expr> items = exact_div(body.rows, places);
  const auto has_room = [&](const Access& access) {
    return items && access.guard.empty() &&
           grows_at_the_end(access, buffers[access.buffer], places, *items);
  };
  return std::ranges::all_of(body.stores, has_room, &Store::access) &&
         std::ranges::all_of(body.code, [&](const Instruction& instruction) {
           return instruction.kind != Instruction::Kind::load || has_room(instruction.access);
         });
}

/// Those within reach of the point along each of the symbols.
std::vector<Bucket> buckets_around(const Point& point, const std::vector<int>& ids,
                                   const std::vector<Expr>& symbols) {
  std::vector<Bucket> buckets = {Bucket::exactly(point)};
  for (const int id : ids) {
    const Range range = symbols[id].range();
    const int64_t last = std::min(range.max, reach * std::min<int64_t>(point[id], INT32_MAX));
    std::vector<Bucket> finer;
    for (int64_t size = std::max({range.min, point[id] / reach, int64_t{1}}); size <= last;
         size = size_class(size).max + 1) {
      for (Bucket bucket : buckets) {
        bucket.low[id] = std::max(size_class(size).min, range.min);
        bucket.high[id] = std::min(size_class(size).max, range.max);
        finer.push_back(std::move(bucket));
      }
    }
    buckets = std::move(finer);
  }
  return buckets;
}

}  // namespace

void add_padded_tactics(Tactic& tactic, const Library& library, const CanonicalRegion& canonical,
                        std::span<const Point> points, size_t tuned, const Gpu& gpu,
                        const Selection& selection) {
  const Expr& rows = canonical.region().body.rows;
  std::vector<int> ids;
  add_symbols(ids, rows);
  if (ids.size() > most_symbols || !can_pad(canonical, fuses_body(tactic))) return;
  tactic.rows = rows;
  const Point& point = points[tuned];
  const Buckets buckets(canonical.schedule.symbols, ids, {points.begin(), points.end()});
  const int64_t tuned_rows = rows.evaluate(point);
  std::map<int64_t, std::shared_ptr<Tactic>> by_rows;
  for (const Bucket& bucket : buckets_around(point, ids, canonical.schedule.symbols)) {
    const int64_t fewest = rows.evaluate(bucket.low);
    const int64_t most = rows.evaluate(bucket.high);
    const bool is_near = most >= tuned_rows / reach && most / reach <= tuned_rows &&
                         rows.evaluate(points[buckets.nearest_point(bucket)]) == tuned_rows;
    // A generated kernel does only the rows that there are, which on average are these.
    const double average = static_cast<double>(fewest + most) / 2;
    if (!is_near || static_cast<double>(most) > average * (1 + tactic.lead / 100.0)) continue;
    const auto [known, is_new] = by_rows.try_emplace(most);
    if (is_new) {
      known->second = padded_like(tactic, library, canonical, point, bucket.high, gpu, selection);
    }
    if (known->second) tactic.padded[{fewest, most}] = known->second;
  }
}

}  // namespace quench::cuda
