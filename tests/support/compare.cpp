#include "support/compare.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "cpu/cpu_device.h"
#include "ir/reference.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/pipeline.h"
#include "schedule/scheduler.h"
#include "support/dice.h"
#include "support/random_graph.h"

namespace quench::testing {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

/// As a float of any type this is NaN, and it is no valid bool.
constexpr char rubbish = '\xff';
constexpr size_t fence_bytes = 256;

/// Device memory that holds a tensor between two fences of rubbish.
class Fenced {
 public:
  Fenced(Device& device, const Tensor& tensor)
      : device_(device), tensor_(tensor), memory_(device.allocate(size())) {
    const std::string fence(fence_bytes, rubbish);
    const std::string content = fence + std::string(tensor.bytes.text()) + fence;
    device.copy(memory_.get(), content.data(), size(), nullptr);
    device.synchronize(nullptr);
  }

  void* data() const { return static_cast<char*>(memory_.get()) + fence_bytes; }

  void copy_back() const {
    std::string content(size(), '\0');
    device_.copy(content.data(), memory_.get(), size(), nullptr);
    device_.synchronize(nullptr);
    if (content.find_first_not_of(rubbish) < fence_bytes ||
        content.find_first_not_of(rubbish, size() - fence_bytes) != std::string::npos) {
      fail("a kernel wrote outside an output");
    }
    content.copy(reinterpret_cast<char*>(tensor_.bytes.mutable_data()), tensor_.bytes.size(),
                 fence_bytes);
  }

 private:
  size_t size() const { return tensor_.bytes.size() + 2 * fence_bytes; }

  Device& device_;
  Tensor tensor_;
  std::shared_ptr<void> memory_;
};

/// Members are destroyed last to first, as the device's interface demands.
struct Compiled {
  std::shared_ptr<Device> device;
  std::unique_ptr<Program> program;
  std::unique_ptr<Executor> executor;
};

struct Case {
  std::vector<int64_t> symbols;
  std::vector<Tensor> inputs;
  std::vector<Tensor> expected;
};

bool fits(const Graph& graph, std::span<const int64_t> symbols) {
  return std::ranges::all_of(graph.requirements,
                             [&](const Requirement& rule) { return rule.holds(symbols); });
}

std::vector<std::vector<int64_t>> default_sizes(const Graph& graph, Dice& dice) {
  constexpr int most_draws = 100;
  std::vector<std::vector<int64_t>> sizes;
  for (int draw = 0; draw < most_draws && sizes.size() < 3; ++draw) {
    std::vector<int64_t> symbols;
    for (const Expr& symbol : graph.symbols) {
      const auto [least, most] = symbol.range();
      const int64_t any = dice.between(least, std::min(most, 2 * symbol.hint() + 1));
      symbols.push_back(draw == 0 ? symbol.hint() : draw == 1 ? least : any);
    }
    if (fits(graph, symbols) && std::ranges::count(sizes, symbols) == 0) sizes.push_back(symbols);
  }
  return sizes;
}

std::vector<Case> make_cases(const Graph& graph, const Trial& trial) {
  Dice dice(trial.seed);
  std::optional<Schedule> plain;
  if (trial.scale == Scale::large) plain = make_schedule(graph, Target::cpu(), Precision::fp32);
  const Run run_plainly = plain ? cpu_runner()(*plain) : nullptr;
  std::vector<Case> cases;
  for (const auto& symbols : trial.sizes.empty() ? default_sizes(graph, dice) : trial.sizes) {
    Case& added = cases.emplace_back(Case{symbols});
    if (trial.inputs) added.inputs = trial.inputs(symbols);
    for (size_t i = added.inputs.size(); i < graph.inputs.size(); ++i) {
      const Value input = graph.inputs[i].value;
      added.inputs.push_back(dice.tensor(input->dtype, evaluate(input->shape, symbols)));
    }
    added.expected = plain ? run_schedule(*plain, run_plainly, symbols, added.inputs)
                           : evaluate_graph(graph, added.inputs);
  }
  ensure(!cases.empty(), "some sizes meet the graph's requirements");
  return cases;
}

/// Folds weights as an engine does.
std::vector<Tensor> evaluate_on_cpu(const Graph& graph) {
  const Schedule schedule = make_schedule(graph, Target::cpu(), Precision::fp32);
  return run_schedule(schedule, cpu_runner()(schedule), {}, {});
}

AssertionResult run_cases(const Schedule& schedule, const Runner& runner,
                          const std::vector<Case>& cases, double tolerance) {
  const Run run = runner(schedule);
  for (const auto& [symbols, inputs, expected] : cases) {
    bool is_for_another_variant = false;
    for (const Requirement& rule : schedule.requirements) {
      if (rule.holds(symbols)) continue;
      if (!rule.assumed) return AssertionFailure() << "a pass newly requires that " << rule.what;
      is_for_another_variant = true;
    }
    if (is_for_another_variant) continue;
    const std::vector<Tensor> outputs = run_schedule(schedule, run, symbols, inputs);
    for (size_t i = 0; i < expected.size(); ++i) {
      if (const auto close = is_close(outputs.at(i), expected[i], tolerance); !close) {
        return AssertionFailure() << "output " << i << " with the symbols at "
                                  << to_string(to_shape(symbols)) << ": " << close.message();
      }
    }
  }
  return AssertionSuccess();
}

}  // namespace

double default_tolerance(const Graph& graph, Precision precision) {
  const std::vector<Value> nodes = graph.live_nodes();
  const auto has = [&](DType dtype) { return std::ranges::count(nodes, dtype, &Node::dtype) != 0; };
  if (precision == Precision::bf16 || has(DType::bf16)) return 1e-1;
  if (precision != Precision::fp32 || has(DType::f16)) return 1.5e-2;
  return 2e-5;
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoll(text);
}

Runner runner_on(const std::shared_ptr<Device>& device, const CompileOptions& options) {
  return [device, options](const Schedule& schedule) -> Run {
    const auto compiled =
        std::make_shared<Compiled>(Compiled{device, device->compile(schedule, options)});
    compiled->executor = compiled->program->create_executor();
    return [compiled](std::span<const int64_t> symbols, const std::vector<Tensor>& inputs,
                      const std::vector<Tensor>& outputs) {
      std::vector<Fenced> memory;
      std::vector<void*> pointers;
      for (const auto* tensors : {&inputs, &outputs}) {
        for (const Tensor& tensor : *tensors) {
          pointers.push_back(memory.emplace_back(*compiled->device, tensor).data());
        }
      }
      compiled->executor->run(
          {symbols, {pointers.data(), inputs.size()}, std::span(pointers).subspan(inputs.size())});
      for (size_t i = inputs.size(); i < memory.size(); ++i) memory[i].copy_back();
    };
  };
}

Runner cpu_runner() { return runner_on(cpu::open_device()); }

std::vector<Tensor> run_schedule(const Schedule& schedule, const Run& run,
                                 std::span<const int64_t> symbols,
                                 const std::vector<Tensor>& inputs) {
  std::vector<Tensor> outputs;
  for (const PortInfo& port : schedule.outputs) {
    const Bytes& bytes =
        outputs.emplace_back(Tensor::allocate(port.dtype, evaluate(port.shape, symbols))).bytes;
    std::fill_n(reinterpret_cast<char*>(bytes.mutable_data()), bytes.size(), rubbish);
  }
  run(symbols, inputs, outputs);
  return outputs;
}

AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto type = [](const Tensor& tensor) {
    return std::string(dtype_name(tensor.dtype)) + to_string(to_shape(tensor.dims));
  };
  if (type(actual) != type(expected)) {
    return AssertionFailure() << "is " << type(actual) << ", not " << type(expected);
  }
  const bool is_inexact = is_float(expected.dtype);
  const double allowed = is_inexact ? tolerance * std::max(1.0, largest_magnitude(expected)) : 0;
  const size_t width = byte_size(expected.dtype);
  for (int64_t i = 0, count = expected.size(); i < count; ++i) {
    if (std::memcmp(actual.bytes.data() + i * width, expected.bytes.data() + i * width, width) ==
        0) {
      continue;
    }
    const double a = to_double(actual.get(i));
    const double b = to_double(expected.get(i));
    if (is_inexact && (std::abs(a - b) <= allowed || (std::isnan(a) && std::isnan(b)))) continue;
    return AssertionFailure() << fmt::format("element {} of {} is {}, not {} give or take {}", i,
                                             type(expected), a, b, allowed);
  }
  return AssertionSuccess();
}

AssertionResult matches_reference(Graph& graph, const Runner& runner, const Trial& trial) {
  const std::string original = to_string(graph);
  std::optional<Schedule> schedule;
  std::string problem;
  try {
    verify(graph);
    const std::vector<Case> cases = make_cases(graph, trial);
    const double tolerance = trial.tolerance.value_or(default_tolerance(graph, trial.precision));
    if (trial.optimize) {
      optimize(graph, {.target = trial.target,
                       .precision = trial.precision,
                       .evaluate = evaluate_on_cpu,
                       .observe = [](std::string_view, const Graph& now) { verify(now); }});
    }
    schedule = make_schedule(graph, trial.target, trial.precision);
    const AssertionResult result = run_cases(*schedule, runner, cases, tolerance);
    if (result) return result;
    problem = result.message();
  } catch (const std::exception& error) {
    problem = error.what();
  }
  return AssertionFailure() << problem << "\n\nThe graph:\n"
                            << original << "\nAfter the passes:\n"
                            << to_string(graph) << "\nThe schedule:\n"
                            << (schedule ? to_string(*schedule) : "none");
}

void check_random_graphs(const Runner& runner, Trial trial, int count) {
  constexpr int most_reports = 5;
  const int64_t first = setting("QUENCH_TEST_SEED", static_cast<int64_t>(trial.seed));
  const int64_t end = first + setting("QUENCH_TEST_GRAPHS", count);
  int failures = 0;
  for (trial.seed = first; trial.seed < end && failures < most_reports; ++trial.seed) {
    SCOPED_TRACE(fmt::format("QUENCH_TEST_SEED={} QUENCH_TEST_GRAPHS=1", trial.seed));
    Graph graph;
    AssertionResult result = AssertionSuccess();
    try {
      build_random_graph(graph, trial.seed, trial.scale);
      result = matches_reference(graph, runner, trial);
    } catch (const Error& error) {
      result = AssertionFailure() << "while building the graph: " << error.what();
    }
    if (result) continue;
    ADD_FAILURE() << result.message();
    ++failures;
  }
}

}  // namespace quench::testing
