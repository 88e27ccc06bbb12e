// The only file that includes cuDNN's front end, which is very slow to compile.
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define NV_CUDNN_FRONTEND_DISABLE_LOGGING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <mutex>

#include "base/error.h"
#include "cuda/libraries/library.h"

/// Where the front end looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace quench::cuda {
namespace {

namespace fe = cudnn_frontend;
using TensorPtr = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr size_t greatest_useful_alignment = 16;

struct CudnnApi {
  SharedLibrary library;
  QUENCH_FUNCTION(cudnnGetErrorString);
  QUENCH_FUNCTION(cudnnCreate);
  QUENCH_FUNCTION(cudnnDestroy);
  QUENCH_FUNCTION(cudnnSetStream);
};

/// The builds of cuDNN 9 for CUDA 12 and 13 have one name. Each opens the cuBLASLt of its own CUDA
/// when it first needs it, and aborts the process if that fails.
void require_its_cublaslt(const SharedLibrary& library) {
  QUENCH_FUNCTION(cudnnGetCudartVersion);
  const size_t major = cudnnGetCudartVersion() / 1000;
  const std::string soname = fmt::format("libcublasLt.so.{}", major);
  if (std::ranges::count(toolkit_sonames("libcublasLt"), soname) == 0) {
    fail("{} is for CUDA {}, which does not suit this driver", library.path(), major);
  }
  if (!SharedLibrary::open({soname})) {
    fail("{} is for CUDA {}, but {} was not found", library.path(), major, soname);
  }
}

SharedLibrary find_cudnn() {
  static const std::optional<SharedLibrary> library = []() -> std::optional<SharedLibrary> {
    // cuDNN and its front end open these by name, which finds a wheel's only once it is loaded.
    SharedLibrary::open(toolkit_sonames("libcublasLt"));
    if (!SharedLibrary::open(toolkit_sonames("libcudart"))) return std::nullopt;
    auto cudnn = SharedLibrary::open({"libcudnn.so.9"});
    if (cudnn) fe::cudnn_dlhandle = cudnn->handle();
    return cudnn;
  }();
  if (!library) fail("cuDNN 9 was not found");
  require_its_cublaslt(*library);
  return *library;
}

fe::DataType_t cudnn_type(DType dtype) {
  return dtype == DType::f16    ? fe::DataType_t::HALF
         : dtype == DType::bf16 ? fe::DataType_t::BFLOAT16
                                : fe::DataType_t::FLOAT;
}

/// From channels last to cuDNN's order: batch, channels, and two or three spatial axes.
Dims reordered(Dims values, int64_t for_new_axis) {
  std::rotate(values.begin() + 1, values.end() - 1, values.end());
  if (values.size() == 3) values.insert(values.begin() + 2, for_new_axis);
  return values;
}

Dims at_least_two_axes(Dims values, int64_t for_new_axis) {
  if (values.size() == 1) values.insert(values.begin(), for_new_axis);
  return values;
}

/// cuDNN tells the plan from the strides, so axes of size 1 get those of a dense tensor.
Dims strides_for_cudnn(const View& view) {
  Dims strides = view.strides;
  int64_t dense = 1;
  for (size_t axis = strides.size(); axis-- > 0; dense = strides[axis] * view.dims[axis]) {
    if (view.dims[axis] == 1) strides[axis] = dense;
  }
  return strides;
}

/// The zeros after each spatial axis, as many as before it where that gives the same size.
/// Nothing if the result is cropped.
std::optional<Dims> pads_after(const LibraryProblem& problem, const op::Conv& conv) {
  Dims pads;
  for (size_t i = 0; i < conv.strides.size(); ++i) {
    const int64_t before = conv.pads[i].constant();
    const int64_t reach = (problem.epilogue.result.dims[i + 1] - 1) * conv.strides[i] +
                          (problem.second.dims[i + 1] - 1) * conv.dilations[i] + 1;
    const int64_t least = reach - before - problem.first.dims[i + 1];
    const int64_t most = least + conv.strides[i] - 1;
    if (most < 0) return std::nullopt;
    pads.push_back(std::clamp(before, least, most));
  }
  return pads;
}

fe::graph::Pointwise_attributes pointwise(fe::PointwiseMode_t mode) {
  return fe::graph::Pointwise_attributes().set_mode(mode);
}

/// A problem as a graph of cuDNN's.
class CudnnGraph {
 public:
  CudnnGraph() {
    graph.set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void add_convolution(const LibraryProblem& problem, const op::Conv& conv,
                       const Dims& pads_after) {
    is_channels_last_ = true;
    const TensorPtr x = input(problem.first);
    const TensorPtr w = input(problem.second);
    TensorPtr value =
        graph.conv_fprop(x, w,
                         fe::graph::Conv_fprop_attributes()
                             .set_pre_padding(at_least_two_axes(evaluate(conv.pads, {}), 0))
                             .set_post_padding(at_least_two_axes(pads_after, 0))
                             .set_stride(at_least_two_axes(conv.strides, 1))
                             .set_dilation(at_least_two_axes(conv.dilations, 1)));
    // In this order, which is that of cuDNN's precompiled kernels.
    const Epilogue& epilogue = problem.epilogue;
    if (epilogue.residual) value = add(value, *epilogue.residual);
    if (epilogue.bias) {
      View bias = *epilogue.bias;
      std::fill(bias.dims.begin(), bias.dims.end() - 1, 1);
      value = add(value, bias);
    }
    if (epilogue.relu) value = graph.pointwise(value, pointwise(fe::PointwiseMode_t::RELU_FWD));
    describe(value->set_output(true), epilogue.result);
  }

  void add_attention(const LibraryProblem& problem, const LibraryAttention& attention) {
    graph.set_io_data_type(cudnn_type(problem.first.dtype));
    const TensorPtr q = input(problem.first);
    const TensorPtr k = input(problem.second);
    const TensorPtr v = input(attention.v);
    fe::graph::SDPA_attributes attributes;
    attributes.set_generate_stats(false).set_attn_scale(attention.scale);
    if (attention.is_causal) attributes.set_causal_mask(true);
    describe(graph.sdpa(q, k, v, attributes)[0]->set_output(true), problem.epilogue.result);
  }

  /// cuDNN has no broadcast operands but the bias.
  bool has_plain_tensors() const {
    return std::ranges::none_of(
        views_, [](const View& view) { return std::ranges::min(strides_for_cudnn(view)) <= 0; });
  }

  void enqueue(cudnnHandle_t handle, int64_t plan, const Addresses& at) const {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < views_.size(); ++i) pointers[i + 1] = pointer_to(views_[i], at);
    // cuDNN's execution plans are not safe to share between threads, even with a handle for each.
    const std::scoped_lock lock(executing_);
    auto status = graph.execute_plan_at_index(handle, pointers, pointer_at(at.scratch), plan);
    if (status.is_bad()) fail("cuDNN failed: {}", status.get_message());
  }

  fe::graph::Graph graph;

 private:
  TensorPtr add(const TensorPtr& value, const View& term) {
    return graph.pointwise(value, input(term), pointwise(fe::PointwiseMode_t::ADD));
  }

  TensorPtr input(const View& view) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, view);
    return graph.tensor(tensor);
  }

  void describe(fe::graph::Tensor_attributes& tensor, const View& view) {
    views_.push_back(view);
    const Dims strides = strides_for_cudnn(view);
    tensor.set_uid(std::ssize(views_))
        .set_data_type(cudnn_type(view.dtype))
        .set_dim(is_channels_last_ ? reordered(view.dims, 1) : view.dims)
        .set_stride(is_channels_last_ ? reordered(strides, strides[1] * view.dims[1]) : strides)
        .set_alignment(std::min(alignment_of(view), greatest_useful_alignment));
  }

  bool is_channels_last_ = false;
  std::vector<View> views_;  ///< By the tensor's id, less 1.
  mutable std::mutex executing_;
};

/// Null if cuDNN has no such operation.
std::shared_ptr<CudnnGraph> graph_of(const LibraryProblem& problem) {
  auto operation = std::make_shared<CudnnGraph>();
  if (problem.attention) {
    if (problem.epilogue.result.dtype != problem.first.dtype) return nullptr;
    operation->add_attention(problem, *problem.attention);
    return operation;
  }
  if (!problem.conv || problem.conv->strides.empty() || problem.conv->strides.size() > 3) {
    return nullptr;
  }
  const std::optional<Dims> pads = pads_after(problem, *problem.conv);
  if (!pads) return nullptr;
  operation->add_convolution(problem, *problem.conv, *pads);
  return operation;
}

/// Leaves the engines that are as exact as Quench's own kernels, repeatable, and quick to plan:
/// one that compiles at run time takes up to seconds, on every load. Attention has no others.
void narrow_engines(fe::graph::Graph& graph, const LibraryProblem& problem,
                    size_t workspace_limit) {
  using Note = fe::NumericalNote_t;
  graph.deselect_numeric_notes({Note::NONDETERMINISTIC, Note::REDUCED_PRECISION_REDUCTION,
                                Note::DOWN_CONVERT_INPUTS, Note::FFT, Note::WINOGRAD});
  if (problem.math == Math::f32) graph.deselect_numeric_notes({Note::TENSOR_CORE});
  if (!problem.attention) graph.deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});
  graph.deselect_workspace_greater_than(std::min<size_t>(workspace_limit, INT64_MAX));
}

class Cudnn final : public Library {
 public:
  explicit Cudnn(const Context& context) : context_(context), api_{find_cudnn()} {}

  std::vector<LibraryCall> plan(const LibraryProblem& problem,
                                const Selection& selection) const override {
    try {
      const std::shared_ptr<CudnnGraph> operation = graph_of(problem);
      return operation ? plan(operation, problem, selection) : std::vector<LibraryCall>();
    } catch (const std::runtime_error& error) {
      fail("cuDNN failed: {}", error.what());
    }
  }

 private:
  std::vector<LibraryCall> plan(const std::shared_ptr<CudnnGraph>& operation,
                                const LibraryProblem& problem, const Selection& selection) const {
    fe::graph::Graph& graph = operation->graph;
    const Owned<cudnnHandle_t> handle = borrow_handle();
    if (!operation->has_plain_tensors() || graph.validate().is_bad() ||
        graph.build_operation_graph(handle.get()).is_bad() ||
        graph.create_execution_plans({fe::HeurMode_t::A}).is_bad()) {
      return {};
    }
    narrow_engines(graph, problem, selection.workspace_limit);
    std::vector<LibraryCall> calls;
    const int most = selection.name.empty() && !problem.attention ? selection.effort + 1 : 1;
    for (int64_t i = 0; i < graph.get_execution_plan_count() && std::ssize(calls) < most; ++i) {
      std::string name;
      if (graph.get_plan_name_at_index(i, name).is_bad()) continue;
      name.insert(0, "cudnn ");
      if (!selection.includes(name) || graph.build_plan_at_index(i).is_bad()) continue;
      calls.push_back({name, static_cast<size_t>(graph.get_workspace_size_plan_at_index(i)),
                       [this, operation, i](const Addresses& at, CUstream stream) {
                         const Owned<cudnnHandle_t> borrowed = borrow_handle();
                         check(api_.cudnnSetStream(borrowed.get(), stream));
                         operation->enqueue(borrowed.get(), i, at);
                       }});
    }
    return calls;
  }

  void check(cudnnStatus_t status) const {
    if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN failed: {}", api_.cudnnGetErrorString(status));
  }

  /// A handle serves one thread at a time. The result's last copy gives it back, free of the
  /// stream that it was given.
  Owned<cudnnHandle_t> borrow_handle() const {
    const Owned<cudnnHandle_t> handle = take_handle();
    return {handle.get(), [this, handle](cudnnHandle_t borrowed) {
              api_.cudnnSetStream(borrowed, nullptr);
              const std::scoped_lock lock(mutex_);
              idle_handles_.push_back(handle);
            }};
  }

  Owned<cudnnHandle_t> take_handle() const {
    const std::scoped_lock lock(mutex_);
    if (idle_handles_.empty()) {
      cudnnHandle_t handle = nullptr;
      check(api_.cudnnCreate(&handle));
      return own(context_, handle, api_.cudnnDestroy);
    }
    Owned<cudnnHandle_t> handle = std::move(idle_handles_.back());
    idle_handles_.pop_back();
    return handle;
  }

  const Context& context_;
  CudnnApi api_;
  mutable std::mutex mutex_;
  mutable std::vector<Owned<cudnnHandle_t>> idle_handles_;
};

}  // namespace

std::unique_ptr<Library> open_cudnn(const Context& context) {
  return std::make_unique<Cudnn>(context);
}

}  // namespace quench::cuda
