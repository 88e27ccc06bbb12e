#include <quench/quench.h>

#include "base/expect_error.h"
#include "engine/models.h"

namespace quench {
namespace {

using testing::ElementsAre;

/// Appends the rows of x to a cache, and gives the sum of all that it holds.
Engine running_sum(const BuildOptions& options) {
  const onnx::Attribute first_axis = {
      .name = "axis", .type = onnx::Attribute::Type::integer, .integers = {0}};
  const onnx::Model model = model_of(
      {.inputs = {float_port("x", {{-1, "rows"}, {4}}), float_port("past", {{-1, "held"}, {4}})},
       .outputs = {{"present"}, {"sum"}},
       .nodes = {{.op_type = "Concat",
                  .inputs = {"past", "x"},
                  .outputs = {"present"},
                  .attributes = {first_axis}},
                 {.op_type = "ReduceSum", .inputs = {"present"}, .outputs = {"sum"}}}});
  return Engine::build(parsed(model), options);
}

TEST(SequenceTest, KeepsItsOwnStateAndOutlivesItsEngine) {
  BuildOptions options = on_cpu();
  options.state = {{"present", "past"}};
  options.profiles = {{{"rows", {{1}, {2}, {8}}}}};
  Sequence first = running_sum(options).sequence();
  Sequence second = Engine::deserialize(running_sum(options).serialize(), options).sequence();

  ASSERT_EQ(first.outputs().size(), 1);
  EXPECT_THAT(floats_of(first.run({{"x", counting(2)}})[0]), ElementsAre(28));
  EXPECT_THAT(floats_of(second.run({{"x", counting(1)}})[0]), ElementsAre(6));

  float sum = 0;
  first.enqueue(
      {{"x", counting(1)}}, [&](size_t, const Dims&) { return &sum; }, nullptr);
  EXPECT_EQ(sum, 34);
  EXPECT_THAT(floats_of(first.state().at("past")), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3));
}

TEST(SequenceTest, RefusesACallInTheMiddleOfAStep) {
  BuildOptions options = on_cpu();
  options.state = {{"present", "past"}};
  Sequence sequence = running_sum(options).sequence();
  const OutputAllocator meddle = [&](size_t, const Dims&) {
    sequence.reset();
    return nullptr;
  };
  EXPECT_ERROR(sequence.run({{"x", counting(1)}}, meddle), "in the middle of a call");
  EXPECT_THAT(floats_of(sequence.run({{"x", counting(1)}})[0]), ElementsAre(6));
}

}  // namespace
}  // namespace quench
