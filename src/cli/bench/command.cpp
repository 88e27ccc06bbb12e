#include "base/error.h"
#include "cli/bench/peer.h"
#include "cli/bench/sweep.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/printing.h"

namespace quench::cli {
namespace {

/// An engine, and the shapes to measure it at.
struct Subject {
  Engine engine;
  std::vector<Shapes> points;
};

/// The first of the points, or all of them in a sweep; and at least one.
std::vector<Shapes> choose(std::vector<Shapes> points, const Arguments& arguments) {
  if (points.empty() || !arguments.sweep) points.resize(1);
  return points;
}

/// A plan has its profiles, and is measured at whatever is asked.
Subject sweep_plan(const Arguments& arguments) {
  const Engine engine = open_engine(arguments);
  const std::vector<Profile> asked = profiles_for(engine.model(), arguments);
  std::vector<Shapes> points =
      choose(typical_shapes(engine, asked.empty() ? engine.profiles() : asked), arguments);
  if (arguments.batches.empty()) return {engine, points};

  Shapes declared;
  for (const TensorInfo& input : engine.inputs()) declared[input.name] = input.shape;
  for (Shapes& point : points) {
    const std::vector<Dims> whole = engine.complete_shapes(point);
    for (size_t i = 0; i < whole.size(); ++i) point[engine.inputs()[i].name] = whole[i];
  }
  return {engine, at_batch_sizes(points, declared, arguments.batches)};
}

/// A model is tuned for each point.
Subject sweep_model(const Arguments& arguments) {
  if (arguments.batches.empty()) return sweep_plan(arguments);

  const Model model = Model::read(arguments.file);
  std::vector<Shapes> points = choose(typical_shapes(profiles_for(model, arguments)), arguments);
  Shapes declared;
  for (const ModelPort& input : model.inputs()) {
    declared[input.name] = input.shape.value_or(Dims{-1, -1});
  }
  points = at_batch_sizes(points, declared, arguments.batches);
  std::vector<Profile> profiles;
  for (const Shapes& point : points) {
    Profile& profile = profiles.emplace_back();
    for (const auto& [name, dims] : point) profile[name] = {dims, dims, dims};
  }
  return {open_engine(arguments, {}, profiles), points};
}

Subject at_one_point(const Arguments& arguments, const NamedTensors& inputs) {
  const Engine engine = open_engine(arguments, inputs);
  return {engine, {shapes_to_use(engine, arguments, inputs)}};
}

Measurement measure(const Engine& engine, const Feeds& feeds, const Arguments& arguments) {
  Context context = engine.create_context();
  Timings timings = context.benchmark(
      feeds, {.warm_up_seconds = arguments.seconds / 5, .seconds = arguments.seconds});
  Measurement measurement = {context.inspect(), std::move(timings), context.memory_bytes()};
  if (!arguments.against.empty()) {
    measurement.peer = measure_onnxruntime(arguments.file, engine, feeds, arguments.seconds);
  }
  return measurement;
}

}  // namespace

void bench_command(const Arguments& arguments) {
  check_seconds(arguments);
  const bool is_plan = Engine::is_plan(arguments.file);
  if (is_plan && !arguments.against.empty()) {
    fail("\"{}\" is a plan, which {} cannot open. Give the ONNX model", arguments.file,
         arguments.against);
  }
  const bool sweeps = arguments.sweep || !arguments.batches.empty();
  if (sweeps && !arguments.inputs.empty()) {
    fail("a file has one shape, so --input cannot go with --sweep or --batch. Leave it out");
  }
  const NamedTensors inputs = read_inputs(arguments.inputs);
  const auto [engine, points] = !sweeps   ? at_one_point(arguments, inputs)
                                : is_plan ? sweep_plan(arguments)
                                          : sweep_model(arguments);

  std::vector<Measurement> measurements;
  for (const Shapes& point : points) {
    Feeds feeds = to_feeds(engine, inputs);
    add_generated_feeds(engine, engine.complete_shapes(point), feeds);
    measurements.push_back(measure(engine, feeds, arguments));
  }
  fmt::print("{}", sweeps ? (arguments.json ? sweep_json : sweep_text)(engine, measurements)
                          : (arguments.json ? measurement_json : measurement_text)(
                                engine, measurements.front()));
}

}  // namespace quench::cli
