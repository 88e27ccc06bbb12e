#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "cuda/codegen/samples.h"
#include "cuda/codegen/shim_runner.h"

namespace quench::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string likeliest_source(const Sample& sample) {
  return tactics_of(sample).at(0).kernels.at(0).source;
}

TEST(LoopTactics, PointwiseKernelsMatchTheReference) {
  expect_right_on_shim(pointwise_samples());
  expect_right_on_shim(pointwise_samples(), tiny_gpu);
}

TEST(LoopTactics, ReductionsMatchTheReference) {
  expect_right_on_shim(reduction_samples());
  expect_right_on_shim(reduction_samples(), tiny_gpu);
}

TEST(LoopTactics, ScalarOperationsMatchTheReferenceAtTheirExtremes) {
  expect_right_on_shim(scalar_samples());
}

/// Of x * (1 + curve(x)) / 2 in half, against the standard library's doubles.
void expect_gelu_digits(const std::function<Value(Value)>& curve, double (*exact_curve)(double)) {
  constexpr int64_t count = 2048;
  const auto build = [&](Graph& graph) {
    const Value x = float_input(graph, DType::f16, {count});
    output(ir::cast(ir::mul(ir::mul(x, 0.5), ir::add(curve(x), 1.0)), DType::f16));
  };
  const Sample sample = {"gelu", build};
  const Tensor x = Tensor::allocate(DType::f16, {count});
  for (int64_t i = 0; i < count; ++i) x.set(i, static_cast<double>(i) / 128 - 8);
  const cuda::KernelTactic tactic = tactics_of(sample).at(0);
  EXPECT_NE(tactic.kernels[0].source.find("gelu("), std::string::npos);
  const Tensor y = run_on_shim({{schedule_of(sample), {tactic}, {x}}})[0][0];
  for (int64_t i = 0; i < count; ++i) {
    const double at = to_double(x.get(i));
    const double exact = at * (1 + exact_curve(at)) / 2;
    EXPECT_NEAR(to_double(y.get(i)), exact, 6e-4 * std::abs(exact) + 6e-8) << "at " << at;
  }
}

TEST(LoopTactics, AGeluInHalfKeepsItsDigitsInTheTail) {
  expect_gelu_digits([](Value x) { return ir::apply(ScalarOp::erf, ir::mul(x, std::sqrt(0.5))); },
                     [](double x) { return std::erf(x * std::sqrt(0.5)); });
  expect_gelu_digits(
      [](Value x) {
        const Value cubic = ir::add(x, ir::mul(ir::mul(ir::mul(x, x), x), 0.044715));
        return ir::apply(ScalarOp::tanh, ir::mul(cubic, 0.7978845608));
      },
      [](double x) { return std::tanh(0.7978845608 * (x + 0.044715 * x * x * x)); });
}

TEST(LoopTactics, TheTanhOfASoftplusKeepsTheDigitsOfFloat32) {
  constexpr int64_t count = 2048;
  const auto build = [](Graph& graph) {
    using enum ScalarOp;
    const Value x = input(graph, DType::f32, {count});
    const Value tail = ir::apply(log1p, ir::apply(exp, ir::apply(neg, ir::apply(abs, x))));
    output(ir::apply(tanh, ir::add(ir::apply(max, {x, 0.0}), tail)));
  };
  const Sample sample = {"mish", build};
  const Tensor x = Tensor::allocate(DType::f32, {count});
  for (int64_t i = 0; i < count; ++i) x.set(i, static_cast<double>(i) / 64 - 16);
  x.set(0, -HUGE_VAL);
  x.set(1, 100.0);
  x.set(2, HUGE_VAL);
  const cuda::KernelTactic tactic = tactics_of(sample).at(0);
  ASSERT_THAT(tactic.kernels[0].source, HasSubstr("tanh_softplus("));
  const Tensor y = run_on_shim({{schedule_of(sample), {tactic}, {x}}})[0][0];
  for (int64_t i = 0; i < count; ++i) {
    const double at = to_double(x.get(i));
    const double exact = std::tanh(std::log1p(std::exp(at)));
    EXPECT_NEAR(to_double(y.get(i)), exact, 1.5e-6 * exact) << "at " << at;
  }
}

TEST(LoopTactics, AnExactDivisionByAWholeConstantHasTheBitsOfTheHostsDivision) {
  const std::vector<float> divisors = {2, 3, 6, 22, 41, 255, 1000, 4096, 1048574, 1048575};
  std::vector<float> values = {0, INFINITY, NAN, std::numeric_limits<float>::max()};
  // Quotients that are subnormal, among them ties, and then floats of every size.
  for (const float divisor : divisors) {
    for (int halves = 1; halves < 12; ++halves) values.push_back(divisor * halves / 2 * 0x1p-149F);
  }
  std::mt19937 random(1);
  while (values.size() < 2048) {
    const uint32_t bits = random();
    values.push_back(std::bit_cast<float>(bits >> (values.size() % 2 == 0 ? 1 : 5)));
  }
  const int64_t count = 2 * std::ssize(values);
  const Tensor x = Tensor::allocate(DType::f32, {count});
  for (int64_t i = 0; i < count; ++i) x.set(i, i % 2 == 0 ? values[i / 2] : -values[i / 2]);

  for (const float divisor : divisors) {
    const auto build = [&](Graph& graph) {
      const Value quotient = ir::div(input(graph, DType::f32, {count}), divisor);
      output(ir::apply(ScalarOp::select, {ir::apply(ScalarOp::less, {quotient, 1.0}), quotient,
                                          ir::apply(ScalarOp::neg, quotient)}));
    };
    const Sample sample = {"division", build};
    const cuda::KernelTactic tactic = tactics_of(sample).at(0);
    ASSERT_THAT(tactic.kernels[0].source, HasSubstr("div_by<"));
    const Tensor y = run_on_shim({{schedule_of(sample), {tactic}, {x}}})[0][0];
    for (int64_t i = 0; i < count; ++i) {
      const auto at = static_cast<float>(to_double(x.get(i)));
      const double quotient = at / divisor;
      const double wanted = quotient < 1 ? quotient : -quotient;
      const double got = to_double(y.get(i));
      ASSERT_TRUE(std::isnan(wanted) ? std::isnan(got)
                                     : got == wanted && std::signbit(got) == std::signbit(wanted))
          << at << " / " << divisor << " gave " << got;
    }
  }
}

TEST(LoopTactics, VastIndicesAreClampedBeforeTheyAreNarrowed) {
  const auto build = [](Graph& graph) {
    const Value table = input(graph, DType::f32, {9, 8});
    const Index index = {Expr::variable(2, 9), Expr::variable(1, 8)};
    const Value rows = ir::constant(
        graph, Tensor::of_integers({6, 1}, {INT64_MIN, 1 - (int64_t{1} << 32), INT32_MIN,
                                            int64_t{1} << 31, (int64_t{1} << 32) + 1, INT64_MAX}));
    output(ir::gather(table, {6, 8}, index, {rows}, {9}));
    output(ir::scatter(table, input(graph, DType::f32, {6, 8}), index, {rows}, {9}, ReduceOp::sum));
  };
  expect_right_on_shim({{"vast indices", build}});
}

TEST(LoopTactics, NamesFromTheModelStayOutOfTheSource) {
  const auto build = [](Graph& graph) {
    graph.origin = std::make_shared<Origin>(Origin{"stranger", "stranger", "stranger"});
    const Value x = graph.add_input("stranger", DType::f32, {64, 64});
    const Value product = ir::matmul(ir::softmax(x, 1), weight(graph, {64, 64}));
    graph.outputs.push_back({"stranger", ir::argsort(product, 1, false)});
  };
  const std::vector<cuda::KernelTactic> tactics = tactics_of({"named", build});
  ASSERT_GT(tactics.size(), 2);
  for (const cuda::KernelTactic& tactic : tactics) {
    for (const cuda::Kernel& kernel : tactic.kernels) {
      EXPECT_THAT(kernel.source, Not(HasSubstr("stranger")));
    }
  }
}

TEST(LoopTactics, LayerNormReadsEachElementOnceAndItsWeightsBeforeTheWait) {
  const std::string source = likeliest_source(layer_norm_sample(DType::f16, 128, 1024));
  EXPECT_EQ(occurrences(source, "Vector<f16, 8>"), 2);
  EXPECT_THAT(source, Not(HasSubstr("for (")));
  EXPECT_LT(source.rfind("Vector<float, 4>"), source.rfind("wait_for_inputs"));
  EXPECT_GT(source.find("Vector<f16, 8>"), source.rfind("wait_for_inputs"));
}

TEST(LoopTactics, TranspositionMovesVectorsBothWays) {
  const std::string source = likeliest_source(transpose_sample(64, 1 << 14));
  EXPECT_THAT(source, HasSubstr("load<4>"));
  EXPECT_THAT(source, HasSubstr("pack<f16, 8>"));
  EXPECT_THAT(source, Not(HasSubstr("load<1>")));
}

TEST(LoopTactics, NeighbouringWindowsShareTheirLoads) {
  // In one line of their windows, four neighbours have 7 + 3 inputs rather than 4 x 7.
  const std::string source = likeliest_source(pooling_sample(7, 128, 128));
  EXPECT_EQ(occurrences(source, "Vector<f16, 8>"), 10);
}

TEST(OrderingTactics, ScansAndSortsMatchTheReference) { expect_right_on_shim(ordering_samples()); }

}  // namespace
}  // namespace quench::testing
