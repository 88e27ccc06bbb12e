#include <gmock/gmock.h>
#include <quench/accuracy.h>

#include <random>

#include "base/expect_error.h"
#include "engine/accuracy/histogram.h"
#include "engine/build/internals.h"
#include "engine/models.h"
#include "engine/pretend_gpu.h"

namespace quench {
namespace {

using ::testing::HasSubstr;

/// Its kernels take the lesser where they should take the greater.
class FaultyGpu : public PretendGpu {
 public:
  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    for (Region& region : schedule.regions) {
      for (Instruction& instruction : region.body.code) {
        if (instruction.scalar == ScalarOp::max) instruction.scalar = ScalarOp::min;
      }
    }
    return PretendGpu::compile(std::move(schedule), options);
  }
};

/// Its kernels are off in the last place of each number that they hold.
class ImpreciseGpu : public PretendGpu {
 public:
  std::unique_ptr<Program> compile(Schedule schedule, const CompileOptions& options) override {
    for (Region& region : schedule.regions) {
      for (Instruction& instruction : region.body.code) {
        instruction.number = to_double(instruction.number) * (1 + 0x1p-23);
      }
    }
    return PretendGpu::compile(std::move(schedule), options);
  }
};

onnx::Model three_layers() {
  onnx::Model model = reversal_model();
  model.graph.nodes = {
      {.name = "first", .op_type = "MatMul", .inputs = {"x", "w"}, .outputs = {"a"}},
      {.name = "second", .op_type = "MatMul", .inputs = {"a", "w"}, .outputs = {"b"}},
      {.name = "clip", .op_type = "Relu", .inputs = {"b"}, .outputs = {"c"}},
      {.name = "third", .op_type = "MatMul", .inputs = {"c", "w"}, .outputs = {"y"}}};
  return model;
}

CheckReport check_on(std::shared_ptr<Device> device) {
  const Plan plan = {three_layers(), {.precision = Precision::fp16}};
  return check(Internals::make_engine(plan, std::move(device), on_cpu()),
               {on_cpu(), {}, {{{{"x", counting(5)}}}}});
}

TEST(Check, TellsAWrongKernelFromLostPrecision) {
  EXPECT_FALSE(check_on(std::make_shared<PretendGpu>()).fault);
  const Fault fault = check_on(std::make_shared<FaultyGpu>()).fault.value_or(Fault());
  EXPECT_EQ(fault.kind, Fault::Kind::wrong);
  EXPECT_EQ(fault.node, "second");
  EXPECT_THAT(fault.explanation, HasSubstr("second, clip"));
  EXPECT_EQ(fault.high, 19);
}

TEST(Check, DoesNotBlameAKernelWhoseStepMagnifiesTheLastDigits) {
  onnx::Model model = reversal_model();
  model.graph.initializers = {{"large", Tensor::of_floats({}, {0x1p23F})}};
  model.graph.nodes = {{.op_type = "Sub", .inputs = {"x", "large"}, .outputs = {"y"}}};
  std::vector<float> x(20);
  std::iota(x.begin(), x.end(), 0x1p23F);
  const Engine engine = Internals::make_engine({model, {.precision = Precision::fp32}},
                                               std::make_shared<ImpreciseGpu>(), on_cpu());
  const CheckReport report =
      check(engine, {on_cpu(), {}, {{{{"x", Array{DType::f32, {5, 4}, x.data()}}}}}});
  EXPECT_GT(report.outputs[0].error, 0.05);
  EXPECT_THAT(report.fault.value_or(Fault()).explanation, HasSubstr("magnifies the last bits"));
}

TEST(Histogram, OnlyMinMaxFollowsAnOutlier) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  Histogram histogram;
  // Each batch is wider than the last, and so merges the bins.
  for (const float spread : {0.01F, 0.3F, 1.0F}) {
    std::vector<float> values(1 << 19);
    for (float& value : values) value = spread * normal(random);
    histogram.add(values);
  }
  histogram.add(std::vector<float>{-16, NAN, INFINITY, 0});
  EXPECT_EQ(histogram.threshold(Calibration::min_max), 16);
  EXPECT_NEAR(histogram.threshold(Calibration::entropy), 3.5, 1.5);
  EXPECT_LT(histogram.threshold(Calibration::least_error), 8);
  EXPECT_GT(histogram.threshold(Calibration::least_error), 3);
  EXPECT_EQ(Histogram().threshold(Calibration::entropy), 0);
}

TEST(CalibrationCache, KeepsThatItsInputsWereGenerated) {
  Scales scales = {{"x", 0.5F}};
  for (const bool generated : {false, true}) {
    scales.from_generated_inputs = generated;
    const std::string text = calibration_cache_text(scales, Calibration::entropy);
    EXPECT_EQ(parse_calibration_cache(text).from_generated_inputs, generated);
  }
}

TEST(CalibrationCache, HasTensorRtsFormat) {
  const Scales scales = {{"(Unnamed Layer* 3) [Shuffle]_output", 0.5F}, {"input:0", 0.00787593F}};
  const std::string text = calibration_cache_text(scales, Calibration::min_max);
  EXPECT_THAT(text,
              HasSubstr("-MinMaxCalibration\n(Unnamed Layer* 3) [Shuffle]_output: 3f000000\n"));
  EXPECT_EQ(parse_calibration_cache(text), scales);
  EXPECT_EQ(parse_calibration_cache(
                "\xEF\xBB\xBFTRT-8601-EntropyCalibration2\r\na:0: 3F800000 \r\n\r\nb: 0"),
            (Scales{{"a:0", 1.0F}}));
  EXPECT_ERROR(parse_calibration_cache("TRT-8601-EntropyCalibration2\na: 1.5"), "line 2");
}

}  // namespace
}  // namespace quench
