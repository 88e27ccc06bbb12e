#include "schedule/canonical_region.h"

#include <gmock/gmock.h>

#include "cuda/layers.h"

namespace quench::cuda {
namespace {

using testing::Layers;

std::vector<CanonicalRegion> products_of(const Schedule& schedule) {
  std::vector<CanonicalRegion> products;
  for (const Region& region : schedule.regions) {
    if (region.kind == "matmul") products.push_back(canonicalise(schedule, region));
  }
  return products;
}

Value five_layers(Layers& net) {
  Value x = net.input({net.size({1, 99}, 8), 32});
  for (const int width : {32, 32, 32, 64, 32}) x = Layers::relu(net.linear(x, width));
  return x;
}

TEST(CanonicalRegion, LikeLayersAreEqualAndKeepTheirOwnBuffers) {
  const std::vector<CanonicalRegion> products = products_of(testing::gpu_schedule(five_layers));
  ASSERT_EQ(products.size(), 5);
  EXPECT_EQ(products[1].text, products[2].text);
  EXPECT_NE(products[1].buffers, products[2].buffers);
  EXPECT_NE(products[2].text, products[3].text);
}

TEST(CanonicalRegion, WhereASliceStartsIsPartOfItsPointer) {
  const std::vector<CanonicalRegion> products = products_of(testing::gpu_schedule([](Layers& net) {
    const Value gains = net.linear(net.input({1, 8}), 4 * 32);
    Value x = net.input({8, 32});
    for (int layer = 0; layer < 4; ++layer) {
      x = Layers::relu(ir::mul(net.linear(x, 32), ir::slice(gains, 1, 32 * layer, 32)));
    }
    return x;
  }));
  ASSERT_EQ(products.size(), 5);
  EXPECT_EQ(products[2].text, products[3].text);
  EXPECT_GT(std::ranges::max(products[2].starts), 0);
  EXPECT_EQ(std::ranges::max(products[3].starts), 2 * std::ranges::max(products[2].starts));
}

TEST(CanonicalRegion, FixingTheSizesLeavesNoSymbol) {
  const CanonicalRegion canonical = products_of(testing::gpu_schedule(five_layers)).at(1);
  EXPECT_THAT(canonical.symbols, ::testing::ElementsAre(0));
  const Schedule fixed = with_fixed_sizes(canonical, std::vector<int64_t>{7});
  EXPECT_EQ(fixed.regions.front().body.rows, Expr(7));
  EXPECT_TRUE(canonicalise(fixed, fixed.regions.front()).symbols.empty());
}

}  // namespace
}  // namespace quench::cuda
