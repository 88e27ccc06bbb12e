#include "engine/accuracy/means.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "engine/accuracy/calibration.h"
#include "engine/accuracy/samples.h"
#include "engine/build/internals.h"
#include "import/operators.h"

namespace quench {
namespace {

/// Of its first input, from the end if negative. None if the node is no product.
std::optional<int> channel_axis(const onnx::Node& node) {
  if (node.op_type == "Conv" || node.op_type == "ConvTranspose") return 1;
  if (node.op_type == "MatMul") return -1;
  if (node.op_type != "Gemm") return std::nullopt;
  const auto flag = std::ranges::find(node.attributes, "transA", &onnx::Attribute::name);
  return flag == node.attributes.end() || flag->integers == std::vector<int64_t>{0} ? 1 : 0;
}

class ChannelSums {
 public:
  void add(const Array& tensor, int axis) {
    const auto rank = std::ssize(tensor.shape);
    const int64_t count = element_count(tensor.shape);
    if (rank < 2 || count == 0) return;
    const auto place = tensor.shape.begin() + (axis + rank) % rank;
    const int64_t run = element_count(Dims(place + 1, tensor.shape.end()));
    sums_.resize(*place);
    const auto* values = static_cast<const float*>(tensor.data);
    for (const float* end = values + count; values != end;) {
      for (double& sum : sums_) {
        sum += std::accumulate(values, values + run, 0.0);
        values += run;
      }
    }
    terms_ += count / *place;
  }

  std::vector<float> means() const {
    std::vector<float> means;
    for (const double sum : sums_) {
      const auto mean = static_cast<float>(sum / static_cast<double>(terms_));
      means.push_back(std::isfinite(mean) ? mean : 0);
    }
    return means;
  }

 private:
  std::vector<double> sums_;
  int64_t terms_ = 0;
};

struct Product {
  const onnx::Node* node;
  int axis;
  size_t tensor;  ///< Among those observed.
  ChannelSums sums;
};

}  // namespace

InputMeans measure_input_means(const Plan& plan, std::span<const Sample> samples,
                               const LoadOptions& options) {
  std::vector<std::string> tensors;
  std::vector<Product> products;
  for (const onnx::Node& node : plan.model.graph.nodes) {
    const std::optional<int> axis = node.inputs.empty() ? std::nullopt : channel_axis(node);
    if (!axis || !plan.settings.scales.contains(node.inputs[0])) continue;
    const size_t tensor = std::ranges::find(tensors, node.inputs[0]) - tensors.begin();
    if (tensor == tensors.size()) tensors.push_back(node.inputs[0]);
    products.push_back({&node, *axis, tensor});
  }
  if (samples.empty() || products.empty()) return {};

  const Engine observer = make_observer(plan, tensors, options);
  for (size_t done = 0; done < samples.size(); ++done) {
    if (options.progress) {
      options.progress("correcting biases", static_cast<int>(done),
                       static_cast<int>(samples.size()));
    }
    with_sample(samples[done], [&](const Feeds& feeds) {
      const std::vector<Array> values = run_with_fixed_draws(observer, feeds);
      parallel_for(std::ssize(products), [&](int64_t i, int /*worker*/) {
        products[i].sums.add(values[products[i].tensor], products[i].axis);
      });
    });
  }
  InputMeans means;
  for (const Product& product : products) {
    means[importer::first_output(*product.node)] = product.sums.means();
  }
  return means;
}

}  // namespace quench
