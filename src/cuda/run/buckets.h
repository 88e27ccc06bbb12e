#pragma once

#include <span>
#include <vector>

#include "shape/expr.h"

/// Buckets of shapes: one arena plan and one graph serve all the shapes of a bucket.
namespace quench::cuda {

/// A value for each symbol.
using Point = std::vector<int64_t>;

/// The shapes whose symbols lie between two corners.
struct Bucket {
  Point low;
  Point high;

  static Bucket exactly(const Point& point) { return {point, point}; }
  bool operator==(const Bucket&) const = default;
};

/// No shape of the bucket gives the size a greater value. Never negative.
int64_t greatest_value(const Expr& size, const Bucket& bucket);

/// The sizes that share a bucket with this one. Ranges end at 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
Range size_class(int64_t size);

/// Gives each tuning point a bucket of its own, and groups other shapes by size class.
class Buckets {
 public:
  Buckets() = default;
  /// `used` lists the symbols that the kernels or buffers depend on; the others are ignored.
  Buckets(const std::vector<Expr>& symbols, std::vector<int> used, std::vector<Point> points);

  Bucket bucket_of(std::span<const int64_t> symbols) const;
  /// The index of the tuning point that is nearest by ratio.
  size_t nearest_point(const Bucket& bucket) const;
  /// Whether there is more than one bucket.
  bool vary() const { return !used_.empty(); }

 private:
  std::vector<Range> ranges_;
  std::vector<int> used_;
  std::vector<Point> points_;
};

}  // namespace quench::cuda
