#include "engine/plan/plan.h"

#include <fstream>

#include "base/expect_error.h"
#include "base/files.h"
#include "base/scratch_folder.h"
#include "engine/build/internals.h"
#include "engine/models.h"

namespace quench {
namespace {

using testing::ElementsAre;

/// Files of every released format. They are never regenerated: each release must open them all.
const std::filesystem::path golden = QUENCH_SOURCE_DIR "/tests/engine/golden";

std::span<const std::byte> span_of(std::string_view text) { return std::as_bytes(std::span(text)); }

Bytes joined(const Container& container) {
  const std::vector<std::byte> file = container.join();
  return Bytes::copy_of(file.data(), file.size());
}

TEST(Plan, VersionOneOpens) {
  // y[n,4] = x[n,128] @ w, where w[i,j] is j + 1.
  const Engine engine = Engine::load(golden / "version-1.plan", on_cpu());
  EXPECT_EQ(engine.precision(), Precision::fp16);
  EXPECT_THAT(engine.profiles().at(0).at("x").opt, ElementsAre(2, 128));
  const std::vector<float> ones(128, 1);
  EXPECT_THAT(floats_of(engine.run({{"x", {DType::f32, {1, 128}, ones.data()}}})[0]),
              ElementsAre(128, 256, 384, 512));
}

TEST(Plan, VersionOneKeepsItsPrecisionChoices) {
  // The same product in INT8, and then a Relu in float32.
  const Engine engine = Engine::load(golden / "version-1-int8.plan", on_cpu());
  EXPECT_EQ(engine.precision(), Precision::int8);
  EXPECT_EQ(engine.scales(), (Scales{{"x", 0.5F}}));
  EXPECT_EQ(engine.node_precisions().at("y").arithmetic, Precision::fp32);
  const std::vector<float> x(128, 1.1F);  // Which rounds to 1.
  EXPECT_THAT(floats_of(engine.run({{"x", {DType::f32, {1, 128}, x.data()}}})[0]),
              testing::Pointwise(testing::FloatNear(1e-3F), {128, 256, 384, 512}));
}

TEST(Plan, VersionTwoHasHalfAndAbsentWeights) {
  // y[1,16] = x[1,128] @ w + b, where w[i,j] is j + 1. It is compact, and stripped of b.
  const Engine engine = Engine::load(golden / "version-2.plan", on_cpu());
  EXPECT_THAT(engine.missing_weights(), ElementsAre("b"));
  const std::vector<float> ones(128, 1);
  const Feeds feeds = {{"x", {DType::f32, {1, 128}, ones.data()}}};
  EXPECT_ERROR(engine.run(feeds), "Refit it");
  engine.refit({{"b", {DType::f32, {16}, ones.data()}}});
  const std::vector<float> y = floats_of(engine.run(feeds)[0]);
  for (size_t j = 0; j < 16; ++j) EXPECT_EQ(y.at(j), static_cast<float>(128 * (j + 1) + 1));
}

TEST(Plan, AListOfWeightsThatDoesNotFitIsRefused) {
  const ContainerFormat format = {"QUENCHPL", "plan", 2};
  for (const char* list : {R"([{"position": 9, "form": "half"}])", R"([{"position": 1}])",
                           R"([{"position": 1, "form": "half"}])",
                           R"([{"position": 1, "form": "absent", "shape": [-1]}])", "["}) {
    std::vector<Section> sections = read_container(format, read_file(golden / "version-2.plan"));
    std::ranges::find(sections, 8, &Section::kind)->content = Bytes::copy_of(list);
    EXPECT_THROW(unpack_plan(joined({format, sections})), Error) << list;
  }
}

TEST(Plan, AnOptimisedGraphThatIsCutShortOrAbsentOnlyCostsTime) {
  const std::vector<std::byte> saved =
      Engine::load(golden / "version-1.plan", on_cpu()).serialize();
  Plan plan = unpack_plan(Bytes::copy_of(saved.data(), saved.size()));
  ASSERT_EQ(plan.graphs.size(), 1);
  const Bytes whole = plan.graphs.begin()->second;
  LoadOptions options = on_cpu();
  options.ignore_code = false;
  size_t warnings = 0;
  options.log = [&](Severity severity, auto) { warnings += severity == Severity::warning ? 1 : 0; };
  const std::vector<float> ones(128, 1);
  const auto expect_right = [&] {
    const Engine engine = Engine::deserialize(pack_plan(plan).join(), options);
    EXPECT_THAT(floats_of(engine.run({{"x", {DType::f32, {1, 128}, ones.data()}}})[0]),
                ElementsAre(128, 256, 384, 512));
  };
  for (size_t size = 0; size <= whole.size(); ++size) {
    plan.graphs.begin()->second = whole.slice(0, size);
    expect_right();
  }
  plan.graphs.clear();
  expect_right();
  EXPECT_EQ(warnings, whole.size());
}

TEST(Plan, KeepsTheSettingsAndWhatWasLearned) {
  const Profile profile = {{"b", {{1, 4}, {2, 4}, {3, 4}}}};
  const Cache::Key key = {Cache::Kind::kernel, {5, 6}};
  const Plan plan = unpack_plan(joined(pack_plan(
      {sum_model(), {Precision::fp16, {{}, profile}, 4, 99}, {{key, Bytes::copy_of("code")}}})));
  EXPECT_EQ(plan.settings.precision, Precision::fp16);
  EXPECT_EQ(plan.settings.effort, 4);
  EXPECT_EQ(plan.settings.workspace_limit, 99);
  EXPECT_TRUE(plan.settings.profiles.at(0).empty());
  EXPECT_THAT(plan.settings.profiles.at(1).at("b").max, ElementsAre(3, 4));
  EXPECT_EQ(plan.learned.at(key).text(), "code");
}

TEST(Plan, ItsCodeIsLeftUnreadUnlessTrusted) {
  const Cache::Key tactic = {Cache::Kind::tactic, {1}};
  const Cache::Key kernel = {Cache::Kind::kernel, {2}};
  const Bytes plan = joined(pack_plan(
      {sum_model(), {}, {{tactic, Bytes::copy_of("tactic")}, {kernel, Bytes::copy_of("code")}}}));
  LoadOptions options = on_cpu();
  for (const std::optional<bool> ignores : {std::optional<bool>(), {false}, {true}}) {
    options.ignore_code = ignores;
    const Engine engine = Engine::deserialize(span_of(plan.text()), options);
    const std::vector<std::byte> saved = engine.serialize();
    const Cache::Entries known = unpack_plan(Bytes::copy_of(saved.data(), saved.size())).learned;
    EXPECT_TRUE(known.contains(tactic));
    EXPECT_EQ(known.contains(kernel), !ignores.value_or(true));
  }
}

TEST(Plan, AnEngineDependsOnNoFile) {
  const ScratchFolder folder;
  const auto overwrite = [&](const std::string& name) { std::ofstream(folder / name) << "gone"; };
  write_file(folder / "model.onnx", onnx::write_model(reversal_model()).text());
  const Engine built = Engine::build(Model::read(folder / "model.onnx"), on_cpu());
  overwrite("model.onnx");
  built.save(folder / "plan");
  const Engine loaded = Engine::load(folder / "plan", on_cpu());
  overwrite("plan");

  EXPECT_EQ(loaded.serialize(), built.serialize());
  for (const Engine& engine : {built, loaded, Engine::deserialize(loaded.serialize(), on_cpu())}) {
    EXPECT_THAT(floats_of(engine.run({{"x", counting(1)}})[0]), ElementsAre(3, 2, 1, 0));
  }
}

TEST(Plan, OtherFilesAreNamedForWhatTheyAre) {
  EXPECT_ERROR(Engine::deserialize({}), "empty");
  EXPECT_ERROR(Engine::deserialize(span_of("QUEN")), "cut short");
  EXPECT_ERROR(Engine::deserialize(span_of("version https://git-lfs.github")), "git lfs pull");
  EXPECT_ERROR(Engine::deserialize(span_of("<!DOCTYPE html>")), "web page");
  EXPECT_ERROR(Engine::deserialize(span_of("PK\x03\x04 data.pkl")), "PyTorch checkpoint");
  EXPECT_ERROR(TimingCache::deserialize(span_of("version https://git-lfs")), "git lfs pull");
  EXPECT_ERROR(Engine::deserialize(span_of("ftrt....")), "NVIDIA's TensorRT. Delete it");
  EXPECT_ERROR(Engine::deserialize(span_of(onnx::write_model(sum_model()).text())), "ONNX model");
  EXPECT_ERROR(Model::read(golden / "version-1.plan"), "is a plan");
}

TEST(TimingCache, VersionOneOpens) {
  const Bytes file = read_file(golden / "version-1.timings");
  EXPECT_EQ(TimingCache::deserialize(span_of(file.text())).size(), 1);
}

TEST(TimingCache, TakesTheTacticsOfAnEngineButNotItsCode) {
  const Bytes plan = joined(pack_plan({sum_model(),
                                       {},
                                       {{{Cache::Kind::tactic, {1}}, Bytes::copy_of("tactic")},
                                        {{Cache::Kind::kernel, {2}}, Bytes::copy_of("code")}}}));
  const TimingCache cache;
  LoadOptions options = on_cpu();
  options.timing_cache = cache;
  Engine::deserialize(span_of(plan.text()), options);
  EXPECT_EQ(cache.size(), 1);

  TimingCache other;
  other.merge(TimingCache::deserialize(cache.serialize()));
  EXPECT_EQ(other.serialize(), cache.serialize());
  EXPECT_ERROR(TimingCache::deserialize(span_of(plan.text())), "not a Quench timing cache");
}

}  // namespace
}  // namespace quench
