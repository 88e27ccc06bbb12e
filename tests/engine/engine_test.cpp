#include <quench/quench.h>

#include <cstring>
#include <span>
#include <thread>

#include "base/expect_error.h"
#include "base/files.h"
#include "base/scratch_folder.h"
#include "engine/models.h"

namespace quench {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Profile rows_of(const std::string& input, int64_t min, int64_t opt, int64_t max) {
  return {{input, {{min, 4}, {opt, 4}, {max, 4}}}};
}

/// Builds with a log that tells when a generic variant is built.
class EngineTest : public testing::Test {
 protected:
  Engine build(const onnx::Model& model, std::vector<Profile> profiles = {}) {
    options.profiles = std::move(profiles);
    options.log = [this](Severity, std::string_view message) {
      generic_builds += message.find("not tuned for") != std::string_view::npos;
    };
    return Engine::build(parsed(model), options);
  }

  BuildOptions options = on_cpu();
  int generic_builds = 0;
};

TEST_F(EngineTest, ReportsTheModelsShapesWhateverTheProfile) {
  const Engine engine = build(reversal_model(), {rows_of("x", 2, 2, 2)});
  EXPECT_THAT(engine.inputs()[0].shape, ElementsAre(-1, 4));
  EXPECT_THAT(engine.outputs()[0].shape, ElementsAre(-1, 4));
  EXPECT_THAT(engine.outputs()[0].axis_names, ElementsAre("n", ""));
}

TEST_F(EngineTest, ShapesOutsideEveryProfileBuildOneGenericVariant) {
  const Engine engine = build(reversal_model(), {rows_of("x", 2, 2, 3), rows_of("x", 8, 9, 10)});
  for (const int rows : {2, 3, 8, 10})
    EXPECT_EQ(floats_of(engine.run({{"x", counting(rows)}})[0])[4], 7);
  EXPECT_EQ(generic_builds, 0);
  EXPECT_THAT(floats_of(engine.run({{"x", counting(1)}})[0]), ElementsAre(3, 2, 1, 0));
  EXPECT_EQ(floats_of(engine.run({{"x", counting(50)}})[0]).back(), 196);
  EXPECT_THAT(engine.run({{"x", counting(0)}})[0].shape, ElementsAre(0, 4));
  EXPECT_EQ(generic_builds, 1);
}

TEST_F(EngineTest, ShapesThatBreakAnAssumptionStillRun) {
  const Engine engine = build(sum_model());
  EXPECT_THAT(floats_of(engine.run({{"a", counting(2)}, {"b", counting(2)}})[0]),
              ElementsAre(0, 2, 4, 6, 8, 10, 12, 14));
  EXPECT_EQ(generic_builds, 0);
  EXPECT_THAT(floats_of(engine.run({{"a", counting(1)}, {"b", counting(2)}})[0]),
              ElementsAre(0, 2, 4, 6, 4, 6, 8, 10));
  EXPECT_EQ(generic_builds, 1);
}

TEST_F(EngineTest, WrongFeedsAreRefusedWithoutABuild) {
  const Engine engine = build(sum_model());
  const auto run_with = [&](const Array& b) { engine.run({{"a", counting(2)}, {"b", b}}); };
  const Array good = counting(4);
  EXPECT_ERROR(run_with(counting(3)), "a=[2,4], b=[3,4]: at Add \"sum\"");
  EXPECT_ERROR(run_with({DType::f32, {2, 5}, good.data}), "[2,5], but the model takes [m,4]");
  EXPECT_ERROR(run_with({DType::f32, {8}, good.data}), "[8], but the model takes [m,4]");
  EXPECT_ERROR(run_with({DType::f64, {2, 4}, good.data}), "float64, but the model takes float32");
  EXPECT_ERROR(run_with({DType::f32, {2, 4}, nullptr}), "input \"b\" is null");
  EXPECT_ERROR(engine.run({{"a", good}}), "\"b\" is missing");
  EXPECT_ERROR(engine.run({{"c", good}}), "no input \"c\". Its inputs are \"a\", \"b\"");
  EXPECT_EQ(generic_builds, 0);
}

TEST_F(EngineTest, WrongOptionsAreRefused) {
  EXPECT_ERROR(build(sum_model(), {rows_of("a", 4, 2, 8)}), "min <= opt <= max");
  EXPECT_ERROR(build(sum_model(), {rows_of("z", 1, 2, 8)}), "not an input");
  EXPECT_ERROR(build(sum_model(), {{{"a", {{1, 4}, {1, 4}, {1}}}}}), "differ in rank");
  options.precision = Precision::int8;
  EXPECT_ERROR(build(reversal_model()), "int8 needs typical inputs");
  options.precision = Precision::fp32;
  options.device = "cuda:x";
  EXPECT_ERROR(build(sum_model()), "not a device");
}

TEST_F(EngineTest, AContextGivesOutputShapesAndOutlivesItsEngine) {
  Context context = build(reversal_model()).create_context();
  EXPECT_ERROR(context.output_shape(0), "has not been set");
  EXPECT_ERROR(context.set_input_shape(1, {}), "no input 1");
  EXPECT_ERROR(context.prefer_profile(0), "no profile 0");
  context.set_input_shape(0, {7, 4});
  EXPECT_THAT(context.output_shape(0), ElementsAre(7, 4));
  EXPECT_ERROR(context.enqueue({}, std::span<void* const>(), nullptr), "1 inputs, but 0 pointers");
}

TEST_F(EngineTest, BuffersMayOverlapAndBeMisaligned) {
  constexpr int64_t rows = 300;
  constexpr size_t size = rows * 4 * sizeof(float);
  const Engine engine = build(reversal_model());
  const Array x = counting(rows);
  const std::vector<float> expected = floats_of(engine.run({{"x", x}})[0]);
  Context context = engine.create_context();
  context.set_input_shape(0, x.shape);

  const Bytes memory = Bytes::allocate(3 * size);
  for (const size_t from : {0, 1, 64}) {
    for (const size_t to : {size_t{0}, size_t{32}, size_t{128}, size + 67, 2 * size}) {
      void* input = std::memcpy(memory.mutable_data() + from, x.data, size);
      void* output = memory.mutable_data() + to;
      context.enqueue({&input, 1}, {&output, 1}, nullptr);
      EXPECT_EQ(std::memcmp(output, std::as_bytes(std::span(expected)).data(), size), 0)
          << from << " to " << to;
    }
  }
}

TEST_F(EngineTest, ManyThreadsRunOneEngine) {
  const Engine engine = build(reversal_model(), {rows_of("x", 1, 4, 8)});
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 6; ++thread) {
      threads.emplace_back([&engine, thread] {
        for (int call = 0; call < 100; ++call) {
          const int rows = 1 + (call * 7 + thread) % 12;
          ASSERT_EQ(floats_of(engine.run({{"x", counting(rows)}})[0]).back(), 4 * (rows - 1));
        }
      });
    }
  }
  EXPECT_EQ(generic_builds, 1);
}

TEST_F(EngineTest, OneShapeImpliesTheOthers) {
  const Engine engine = build(sum_model(), {rows_of("a", 1, 3, 9)});
  EXPECT_THAT(engine.complete_shapes()[0], ElementsAre(3, 4));
  EXPECT_THAT(build(sum_model()).complete_shapes({{"b", {6, 4}}}), testing::Each(Dims{6, 4}));
}

TEST_F(EngineTest, StepsNameTheirNodesAndAreTimed) {
  const Engine engine = build(reversal_model());
  const Report report = engine.create_context().profile({{"x", counting(5)}});
  ASSERT_EQ(report.steps.size(), 1);
  EXPECT_THAT(report.steps[0].nodes, ElementsAre("reverse"));
  EXPECT_TRUE(report.steps[0].milliseconds);
  EXPECT_GE(report.weight_bytes, 64);

  const Timings timings = engine.create_context().benchmark({{"x", counting(5)}}, {0, 0, 7});
  EXPECT_EQ(timings.latencies.size(), 7);
}

TEST_F(EngineTest, ProgressCancelsByThrowing) {
  struct Cancelled {};
  std::vector<std::string> phases;
  options.progress = [&](std::string_view phase, int, int) {
    if (phases.emplace_back(phase) == "scheduling") throw Cancelled();
  };
  EXPECT_THROW(build(sum_model()), Cancelled);
  EXPECT_THAT(phases, Contains("optimising"));
}

TEST_F(EngineTest, DumpsEachStage) {
  const ScratchFolder folder;
  options.dump_folder = folder.path();
  build(reversal_model());
  EXPECT_THAT(std::string(read_file(folder / "default/00-import.txt").text()),
              HasSubstr("reverse"));
  EXPECT_THAT(read_file(folder / "default/schedule.txt").text(), Not(IsEmpty()));
}

}  // namespace
}  // namespace quench
