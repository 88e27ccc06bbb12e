#include "cuda/libraries/library_tactics.h"

#include <gmock/gmock.h>

#include "cuda/layers.h"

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

}  // namespace
}  // namespace quench::cuda
