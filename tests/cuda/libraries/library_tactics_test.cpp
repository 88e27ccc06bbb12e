#include "cuda/libraries/library_tactics.h"

#include <gmock/gmock.h>

#include "cuda/layers.h"
#include "cuda/libraries/padding.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

using ::testing::ElementsAre;
using testing::Layers;

/// Takes any problem, and remembers the first.
class AnyLibrary final : public Library {
 public:
  std::vector<LibraryCall> plan(const LibraryProblem& problem,
                                const Selection& selection) const override {
    if (!first) first = problem;
    if (!selection.includes("any")) return {};
    return {{"any", 1000, {}}};
  }

  mutable std::optional<LibraryProblem> first;
};

class LibraryTactics : public ::testing::Test {
 protected:
  /// For product number `layer` of three. The second has `finish(product, its input)` as its body.
  std::vector<Tactic> tactics(const std::function<Value(Value, Value)>& finish, int layer = 1,
                              Precision precision = Precision::fp16, std::string_view name = {}) {
    const Schedule schedule = testing::gpu_schedule(
        [&](Layers& net) {
          const Value x = Layers::relu(net.linear(net.input({net.size({1, 99}, 8), 32}), 32));
          return net.linear(finish(net.linear(x, 32), x), 16);
        },
        precision);
    std::vector<Region> products = schedule.regions;
    std::erase_if(products, [](const Region& region) { return region.kind != "matmul"; });
    return library_tactics(library_, canonicalise(schedule, products.at(layer)), {7}, {},
                           {.name = name});
  }

  const Epilogue& epilogue() const { return library_.first.value().epilogue; }

  /// For each call, whether it is the library's.
  static std::vector<bool> library_calls(const Tactic& tactic) {
    std::vector<bool> calls;
    for (const auto& call : tactic.calls)
      calls.push_back(std::holds_alternative<LibraryCall>(call));
    return calls;
  }

  static Value residual_and_relu(Value y, Value x) { return Layers::relu(ir::add(x, y)); }

  AnyLibrary library_;
};

TEST_F(LibraryTactics, BiasResidualAndReluAreFused) {
  const std::vector<Tactic> found = tactics(residual_and_relu);
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].name, "any fused");
  EXPECT_THAT(library_calls(found[0]), ElementsAre(true));
  EXPECT_EQ(found[0].scratch_bytes, Expr(1000));
  EXPECT_TRUE(epilogue().relu);
  EXPECT_THAT(epilogue().result.dims, ElementsAre(7, 32));
  EXPECT_THAT(epilogue().residual.value().strides, ElementsAre(32, 1));
  EXPECT_THAT(epilogue().bias.value().strides, ElementsAre(0, 1));
  EXPECT_EQ(epilogue().bias.value().dtype, DType::f16);
}

TEST_F(LibraryTactics, AnyOtherBodyFollowsAsAKernelThatSeesFloat32) {
  for (const auto& finish : std::vector<std::function<Value(Value, Value)>>{
           [](Value y, Value /*x*/) { return ir::apply(ScalarOp::erf, y); },
           [](Value y, Value /*x*/) { return ir::maximum(y, 0.5); },
           [](Value y, Value x) { return ir::add(Layers::relu(y), x); },
           [](Value y, Value x) { return ir::sub(y, x); }}) {
    library_.first.reset();
    const std::vector<Tactic> found = tactics(finish);
    ASSERT_EQ(found.size(), 1);
    EXPECT_THAT(library_calls(found[0]), ElementsAre(true, false));
    EXPECT_FALSE(epilogue().bias || epilogue().residual || epilogue().relu);
    EXPECT_EQ(epilogue().result.dtype, DType::f32);
  }
}

TEST_F(LibraryTactics, TheCallersBuffersAreLeftToGeneratedKernels) {
  EXPECT_THAT(library_calls(tactics(residual_and_relu, 0, Precision::fp32).at(0)),
              ElementsAre(false, true));
  EXPECT_THAT(library_calls(tactics(residual_and_relu, 2, Precision::fp32).at(0)),
              ElementsAre(true, false));
}

TEST_F(LibraryTactics, ANameSelectsOneTactic) {
  EXPECT_EQ(tactics(residual_and_relu, 1, Precision::fp16, "any unfused").at(0).name,
            "any unfused");
  EXPECT_TRUE(tactics(residual_and_relu, 1, Precision::fp16, "other fused").empty());
}

/// The last region of that kind but for `skipped`.
CanonicalRegion region_in(const Layers::Model& model, std::string_view kind, size_t skipped = 0) {
  const Schedule schedule = testing::gpu_schedule(model, Precision::fp16);
  std::vector<Region> regions = schedule.regions;
  std::erase_if(regions, [&](const Region& region) { return region.kind != kind; });
  return canonicalise(schedule, regions.at(regions.size() - 1 - skipped));
}

TEST_F(LibraryTactics, AKernelBeforeTheCallSumsTheMomentsOfANorm) {
  Schedule schedule = testing::gpu_schedule(testing::normed_gate, Precision::fp16);
  absorb_moments(schedule);
  const Region& gate = schedule.regions.at(schedule.regions.size() - 2);
  ASSERT_TRUE(has_moments(gate.body) && pairs_columns(gate.body)) << to_string(schedule);
  const auto found = library_tactics(library_, canonicalise(schedule, gate), {37}, {100}, {});
  EXPECT_THAT(library_calls(found.at(0)), ElementsAre(false, true, false));
}

class Padding : public ::testing::Test {
 protected:
  Tactic tuned_at(const Point& point, const CanonicalRegion& canonical, int lead) const {
    const Selection selection = {.workspace_limit = SIZE_MAX};
    Tactic tactic = library_tactics(library_, canonical, point, {}, selection).at(0);
    tactic.lead = lead;
    add_padded_tactics(tactic, library_, canonical, {&point, 1}, 0, {}, selection);
    return tactic;
  }

  static Value tokens(Layers& net) {
    const Expr batch = net.size({1, 8}, 4);
    const Value x = net.linear(net.input({batch, net.size({1, 500}, 50), 32}), 32);
    return net.linear(Layers::relu(ir::add(x, net.linear(Layers::relu(x), 32))), 16);
  }

  AnyLibrary library_;
};

TEST_F(Padding, ALibraryServesTheBucketsInWhichItsLeadOutweighsTheWaste) {
  const CanonicalRegion product = region_in(tokens, "matmul", 1);
  const Bucket narrow = {{3, 49}, {3, 64}};
  const Bucket wide = {{5, 65}, {6, 96}};
  EXPECT_EQ(tuned_at({4, 50}, product, 5).padded_for(narrow), nullptr);
  const Tactic ahead = tuned_at({4, 50}, product, 20);
  ASSERT_NE(ahead.padded_for(narrow), nullptr);
  EXPECT_EQ(ahead.padded_for(narrow)->name, "any fused padded");
  EXPECT_EQ(ahead.padded_for(wide), nullptr);
  EXPECT_NE(tuned_at({4, 50}, product, 100).padded_for(wide), nullptr);
}

TEST_F(Padding, AllBucketsShareTheKernelThatWritesTheCallersBuffer) {
  const Tactic tactic = tuned_at({4, 50}, region_in(tokens, "matmul"), 100);
  const Tactic* small = tactic.padded_for({{2, 33}, {2, 48}});
  const Tactic* large = tactic.padded_for({{7, 65}, {8, 96}});
  ASSERT_TRUE(small != nullptr && large != nullptr);
  EXPECT_EQ(large->buffers.back().size, 8 * 96 * 16);
  EXPECT_EQ(*small->sources().at(0), *large->sources().at(0));
}

TEST_F(Padding, NothingIsWrittenOverWhatFollowsTheRows) {
  const Layers::Model stacked = [](Layers& net) {
    const Value x = Layers::relu(net.linear(net.input({net.size({1, 99}, 8), 32}), 32));
    return net.linear(ir::concat({net.linear(x, 32), x}, 0), 16);
  };
  const Tactic tactic = tuned_at({8}, region_in(stacked, "matmul", 1), 100);
  EXPECT_TRUE(fuses_body(tactic));
  EXPECT_TRUE(tactic.padded.empty());
}

TEST_F(Padding, ConvolutionsArePaddedWithImagesAlone) {
  for (const size_t axis : {0, 1}) {
    const Layers::Model model = [&](Layers& net) {
      Shape shape = {4, 12, 12, 16};
      shape[axis] = net.size({3, 40}, 10);
      return net.conv(Layers::relu(net.conv(Layers::relu(net.conv(net.input(shape), 32)), 32)), 8);
    };
    EXPECT_EQ(tuned_at({10}, region_in(model, "conv", 1), 100).padded.empty(), axis == 1);
  }
}

/// What a library is asked for two by four heads of 300 tokens, if anything.
std::optional<LibraryProblem> attention_with(const std::function<Value(Value scores)>& mask) {
  const CanonicalRegion region = region_in(
      [&](Layers& net) { return testing::attention_layer(net, 2, 300, mask); }, "attention");
  const AnyLibrary library;
  library_tactics(library, region, {}, {}, {});
  return library.first;
}

TEST(LibraryAttention, ReadsAndWritesTheHeadsWhereTheyLie) {
  const LibraryProblem problem = attention_with(std::identity()).value();
  EXPECT_THAT(problem.first.dims, ElementsAre(2, 4, 300, 64));
  EXPECT_THAT(problem.epilogue.result.strides, ElementsAre(300 * 256, 64, 256, 1));
  EXPECT_FALSE(problem.attention.value().is_causal);
}

TEST(LibraryAttention, TakesACausalMaskAndNoOther) {
  const auto band = [](int64_t nearest, int64_t farthest) {
    return attention_with([=](Value scores) { return testing::banded(scores, nearest, farthest); });
  };
  EXPECT_TRUE(band(0, 1000).value().attention.value().is_causal);
  EXPECT_FALSE(band(-1, 1000));
  EXPECT_FALSE(band(0, 298));
}

}  // namespace
}  // namespace quench::cuda
