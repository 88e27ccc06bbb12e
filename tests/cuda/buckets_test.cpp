#include "cuda/run/buckets.h"

#include <gtest/gtest.h>

#include <set>

namespace quench::cuda {
namespace {

const Expr batch = Expr::symbol(0, {1, 40}, 8);
const Expr length = Expr::symbol(1, {0, 7000}, 193);

TEST(SizeClass, CoversEachSizeOnceWithTwoClassesAnOctave) {
  std::set<int64_t> ends;
  for (int64_t size = 0; size <= 4096; ++size) {
    const Range range = size_class(size);
    ASSERT_TRUE(range.min <= size && size <= range.max) << size;
    EXPECT_LE(2 * range.max, 3 * size);
    EXPECT_EQ(size_class(range.min).max, range.max);
    if (size > 256) ends.insert(range.max);
  }
  EXPECT_EQ(ends, (std::set<int64_t>{384, 512, 768, 1024, 1536, 2048, 3072, 4096}));
}

TEST(Buckets, ATuningPointHasItsOwn) {
  const Buckets buckets({batch, length}, {0, 1}, {{8, 193}});
  EXPECT_EQ(buckets.bucket_of(Point{8, 193}), Bucket::exactly({8, 193}));
  EXPECT_EQ(buckets.bucket_of(Point{8, 194}), (Bucket{{7, 193}, {8, 256}}));
}

TEST(Buckets, StayWithinTheSymbolsRanges) {
  const Buckets buckets({batch, length}, {0, 1}, {{8, 193}});
  EXPECT_EQ(buckets.bucket_of(Point{33, 6800}), (Bucket{{33, 6145}, {40, 7000}}));
}

TEST(Buckets, IgnoreSymbolsThatNothingUses) {
  const Buckets buckets({batch, length}, {1}, {{8, 193}});
  EXPECT_EQ(buckets.bucket_of(Point{1, 193}), Bucket::exactly({8, 193}));
  EXPECT_EQ(buckets.bucket_of(Point{1, 50}), buckets.bucket_of(Point{40, 60}));
}

TEST(Buckets, TakeTheTuningPointThatIsNearestByRatio) {
  const Buckets buckets({batch, length}, {0, 1}, {{1, 10}, {1, 1000}});
  EXPECT_EQ(buckets.nearest_point(buckets.bucket_of(Point{1, 60})), 0);
  EXPECT_EQ(buckets.nearest_point(buckets.bucket_of(Point{1, 200})), 1);
}

TEST(GreatestValue, IsTheHighCornerForASizeThatGrows) {
  const Bucket bucket = {{7, 193}, {8, 256}};
  EXPECT_EQ(greatest_value(ceil_div(batch * length, 100) * 3, bucket), 63);
}

TEST(GreatestValue, BoundsSizesThatDoNotGrowAndIsExactAtAPoint) {
  const Bucket bucket = {{7, 5}, {12, 24}};
  for (const Expr& size : {length - batch, mod(length, 8) * batch, floor_div(length * 50, batch),
                           length + mod(-length, batch), max(30 - length, min(batch, 9))}) {
    for (int64_t b = bucket.low[0]; b <= bucket.high[0]; ++b) {
      for (int64_t n = bucket.low[1]; n <= bucket.high[1]; ++n) {
        const int64_t value = std::max<int64_t>(size.evaluate(Point{b, n}), 0);
        EXPECT_LE(value, greatest_value(size, bucket)) << to_string(size);
        EXPECT_EQ(value, greatest_value(size, Bucket::exactly({b, n}))) << to_string(size);
      }
    }
  }
}

}  // namespace
}  // namespace quench::cuda
