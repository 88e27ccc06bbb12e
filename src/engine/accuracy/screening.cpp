#include "engine/accuracy/screening.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/accuracy/comparison.h"
#include "engine/accuracy/samples.h"

namespace quench {
namespace {

/// Of the mean work.
constexpr double trifle = 1.0 / 20;
/// Times the median error.
constexpr double far_worse = 4;
/// An error that no one would give up speed for.
constexpr double harmless = 2e-3;
constexpr double most_work_in_floats = 0.1;

double total_of(const Workloads& tensors) {
  double total = 0;
  for (const auto& [name, work] : tensors) total += work;
  return total;
}

/// For each scale in order, the worst error of any output when that tensor alone is rounded. One
/// engine serves them all, with an input for each that says whether to round it.
std::vector<double> errors_of_each(Plan plan, std::span<const Feeds> samples,
                                   const std::shared_ptr<Device>& device,
                                   const LoadOptions& options) {
  const auto count = std::ssize(plan.settings.scales);
  // No exporter's names have a NUL. With one input for all, no two layers could share a kernel.
  const auto gate = [](int i) { return fmt::format("{}gate {}", '\0', i); };
  for (int i = 0; i < count; ++i) {
    plan.model.graph.inputs.push_back(
        {gate(i), onnx::ValueInfo::Kind::tensor, DType::boolean, std::vector<onnx::Dimension>()});
  }
  const Array open = to_array(Tensor::filled(DType::boolean, {}, int64_t{1}));
  const Array shut = to_array(Tensor::filled(DType::boolean, {}, int64_t{0}));
  const Engine engine =
      Internals::make_engine(std::move(plan), device, quiet(options), {.gates_rounding = true});

  std::vector<double> errors(count);
  for (Feeds feeds : samples) {
    for (int i = 0; i < count; ++i) feeds[gate(i)] = shut;
    const std::vector<Array> exact = run_with_fixed_draws(engine, feeds);
    for (int i = 0; i < count; ++i) {
      if (options.progress) options.progress("trying each scale", i, static_cast<int>(count));
      feeds[gate(i)] = open;
      const std::vector<Array> outputs = run_with_fixed_draws(engine, feeds);
      feeds[gate(i)] = shut;
      for (size_t k = 0; k < outputs.size(); ++k) {
        errors[i] = std::max(errors[i], relative_error(to_tensor(outputs[k]), to_tensor(exact[k])));
      }
    }
  }
  return errors;
}

}  // namespace

Workloads without_trifles(Workloads tensors) {
  const double least =
      trifle * total_of(tensors) / static_cast<double>(std::max<size_t>(tensors.size(), 1));
  std::erase_if(tensors, [&](const auto& tensor) { return tensor.second < least; });
  return tensors;
}

void drop_harmful_scales(Plan plan, const Workloads& tensors, std::span<const Feeds> samples,
                         const std::shared_ptr<Device>& device, const LoadOptions& options,
                         Scales& scales) {
  if (scales.size() < 3) return;
  plan.settings.float_precision = Precision::tf32;
  plan.settings.scales = scales;
  const std::vector<double> errors = errors_of_each(std::move(plan), samples, device, options);
  std::vector<std::pair<double, std::string>> ranking;
  for (const auto& [name, scale] : scales) ranking.emplace_back(errors[ranking.size()], name);
  std::ranges::sort(ranking, std::greater());

  const double limit = std::max(far_worse * ranking[ranking.size() / 2].first, harmless);
  double room = most_work_in_floats * total_of(tensors);
  std::vector<std::string> dropped;
  for (const auto& [error, name] : ranking) {
    if (error <= limit || tensors.at(name) > room) continue;
    room -= tensors.at(name);
    scales.erase(name);
    dropped.push_back(fmt::format("\"{}\" ({:.1e})", name, error));
  }
  if (dropped.empty()) return;
  Log(options.log)(Severity::info,
                   "these tensors stay in floats, as each alone would cause the error shown: {}",
                   fmt::join(dropped, ", "));
}

}  // namespace quench
