#include <gmock/gmock.h>

#include "cuda/codegen/samples.h"

namespace quench::testing {
namespace {

Sample logits(int64_t vocabulary, DType dtype) {
  return {fmt::format("{} logits", vocabulary),
          [=](Graph& graph) {
            const Value x = ir::apply(ScalarOp::tanh, input(graph, DType::f32, {2, 40, 64}));
            output(ir::cast(ir::matmul(x, weight(graph, {64, vocabulary})), dtype));
          },
          Precision::fp16, true};
}

TEST(OddVocabularies, AreStoredWithoutDivisions) {
  const Schedule schedule = schedule_of(logits(301, DType::f32));
  const Store& store = schedule.regions.back().body.stores.at(0);
  EXPECT_EQ(stride_of(store.access.offset, row_variable), Expr(301)) << to_string(schedule);
}

TEST(OddVocabularies, MatchTheReferenceWithEveryTactic) {
  const std::vector<Sample> samples = {logits(301, DType::f32), logits(302, DType::f32),
                                       logits(301, DType::f16)};
  expect_right_on_shim(samples, tiny_gpu);
  expect_right_on_shim({samples[0]}, turing);
}

}  // namespace
}  // namespace quench::testing
