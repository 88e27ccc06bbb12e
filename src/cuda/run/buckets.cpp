#include "cuda/run/buckets.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace quench::cuda {
namespace {

// Interval arithmetic. Evaluating at the high corner would not do: a size such as s0 - s1 or
// s0 % 8 is not greatest there.

/// Far beyond any memory, yet a sum of two, or a size in bytes, cannot overflow.
constexpr int64_t huge = int64_t{1} << 56U;

int64_t saturated(int64_t value) { return std::clamp(value, -huge, huge); }

int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? huge : -huge;
  return saturated(product);
}

int64_t divided(int64_t a, int64_t b) { return b <= 0 ? 0 : a / b - (a % b < 0 ? 1 : 0); }

Range over_corners(int64_t (*operation)(int64_t, int64_t), Range a, Range b) {
  const auto [least, most] = std::minmax({operation(a.min, b.min), operation(a.min, b.max),
                                          operation(a.max, b.min), operation(a.max, b.max)});
  return {least, most};
}

Range quotient_bounds(Range a, Range b) {
  if (b.min > 0 || b.max <= 0) return over_corners(divided, a, b);
  const Range quotient = over_corners(divided, a, {1, b.max});
  return {std::min<int64_t>(quotient.min, 0), std::max<int64_t>(quotient.max, 0)};
}

Range remainder_bounds(Range a, Range b) {
  if (b.max <= 0) return {0, 0};
  const int64_t quotient = divided(a.min, b.min);
  if (b.min != b.max || quotient != divided(a.max, b.min)) return {0, b.max - 1};
  return {a.min - quotient * b.min, a.max - quotient * b.min};
}

Range bounds(const Expr& expr, const Bucket& bucket);

Range bounds(const Atom& atom, const Bucket& bucket) {
  if (atom.kind == Atom::Kind::symbol) return {bucket.low[atom.id], bucket.high[atom.id]};
  const Range a = bounds(atom.a, bucket);
  const Range b = bounds(atom.b, bucket);
  switch (atom.kind) {
    case Atom::Kind::floor_div:
      return quotient_bounds(a, b);
    case Atom::Kind::mod:
      return remainder_bounds(a, b);
    case Atom::Kind::min:
      return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Atom::Kind::max:
      return {std::max(a.min, b.min), std::max(a.max, b.max)};
    default:
      return atom.range;
  }
}

Range bounds(const Expr& expr, const Bucket& bucket) {
  Range sum = {saturated(expr.constant()), saturated(expr.constant())};
  for (const Term& term : expr.terms()) {
    Range product = {term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) {
      product = over_corners(times, product, bounds(*factor, bucket));
    }
    sum = {saturated(sum.min + product.min), saturated(sum.max + product.max)};
  }
  return sum;
}

}  // namespace

int64_t greatest_value(const Expr& size, const Bucket& bucket) {
  return std::max<int64_t>(bounds(size, bucket).max, 0);
}

Range size_class(int64_t size) {
  if (size <= 4 || size > huge) return {size, size};
  const auto step = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)) / 4);
  const int64_t last = (size + step - 1) / step * step;
  return {last - step + 1, last};
}

Buckets::Buckets(const std::vector<Expr>& symbols, std::vector<int> used, std::vector<Point> points)
    : used_(std::move(used)), points_(std::move(points)) {
  for (const Expr& symbol : symbols) ranges_.push_back(symbol.range());
}

Bucket Buckets::bucket_of(std::span<const int64_t> symbols) const {
  for (const Point& point : points_) {
    if (std::ranges::all_of(used_, [&](int id) { return point[id] == symbols[id]; })) {
      return Bucket::exactly(point);
    }
  }
  Bucket bucket = Bucket::exactly(points_.front());
  for (const int id : used_) {
    const Range sizes = size_class(symbols[id]);
    bucket.low[id] = std::max(sizes.min, ranges_[id].min);
    bucket.high[id] = std::min(sizes.max, ranges_[id].max);
  }
  return bucket;
}

size_t Buckets::nearest_point(const Bucket& bucket) const {
  const auto distance = [&](const Point& point) {
    double sum = 0;
    for (const int id : used_) {
      sum += std::abs(std::log1p(point[id]) - std::log1p(bucket.high[id]));
    }
    return sum;
  };
  return std::ranges::min_element(points_, {}, distance) - points_.begin();
}

}  // namespace quench::cuda
