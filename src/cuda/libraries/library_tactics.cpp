#include "cuda/libraries/library_tactics.h"

#include <algorithm>

#include "passes/depthwise.h"
#include "schedule/moments.h"

namespace quench::cuda {
namespace {

using Kind = Instruction::Kind;

/// How the work is shared between the library and generated kernels.
struct Form {
  std::string_view suffix;  ///< Of the tactic's name.
  bool fuses_body;
  bool copies_operands;
};
constexpr Form fused = {" fused", true, false};
constexpr Form unfused = {" unfused", false, false};
constexpr Form repacked = {" repacked", false, true};

/// The bodies that generated kernels run have no task, and so one row.
Expr position_in(int64_t elements) { return Expr::variable(column_variable, elements); }

Dims fixed(const Shape& shape) { return evaluate(shape, {}); }

Dims result_dims(const Task& task) {
  if (const auto* conv = std::get_if<ConvTask>(&task)) return fixed(conv->result);
  const auto& product = std::get<MatMulTask>(task);
  Dims dims = fixed(product.a.shape);
  dims.back() = fixed(product.b.shape)[dims.size() - 2];
  return dims;
}

/// Puts together the tactics of one form.
class Composer {
 public:
  Composer(Schedule schedule, const Point& point, const Gpu& gpu)
      : schedule_(std::move(schedule)),
        region_(schedule_.regions.front()),
        dims_(result_dims(region_.task)),
        point_(point),
        gpu_(gpu) {}

  std::vector<Tactic> compose(const Library& library, const Form& form, Selection selection) {
    if (!selection.name.empty()) {
      if (!selection.name.ends_with(form.suffix)) return {};
      selection.name.remove_suffix(form.suffix.size());
    }
    if (!describe_task(form) || !(form.fuses_body ? fuse_body() : follow_with_body())) return {};
    std::vector<LibraryCall> calls = library.plan(problem_, selection);
    if (calls.empty()) return {};

    for (const Region& copy : copies_) append_kernels(copy);
    const auto place = std::ssize(outline_.calls);
    if (follower_) append_kernels(*follower_);
    std::vector<Tactic> tactics;
    for (LibraryCall& call : calls) {
      Tactic& tactic = tactics.emplace_back(outline_);
      tactic.name = call.name + std::string(form.suffix);
      tactic.scratch_bytes = max(tactic.scratch_bytes, static_cast<int64_t>(call.workspace_bytes));
      tactic.calls.emplace(tactic.calls.begin() + place, std::move(call));
    }
    return tactics;
  }

 private:
  bool describe_task(const Form& form) {
    if (const auto* conv = std::get_if<ConvTask>(&region_.task)) {
      problem_ = {operand(conv->x, form), operand(conv->w, fused), conv->conv, conv->math};
    } else {
      const auto& product = std::get<MatMulTask>(region_.task);
      problem_ = {operand(product.a, form), operand(product.b, form), {}, product.math};
    }
    return element_count(problem_.first.dims) > 0 && element_count(dims_) > 0;
  }

  View operand(const Strided& strided, const Form& form) {
    const Buffer& buffer = schedule_.buffers[strided.buffer];
    const Dims dims = fixed(strided.shape);
    const int64_t count = element_count(dims);
    if (count == 0 || !(form.copies_operands || belongs_to_caller(buffer))) {
      return {strided.buffer, buffer.dtype, strided.offset.constant(), dims,
              fixed(strided.strides)};
    }
    View copy = add_temporary(buffer.dtype, dims);
    Access source = access_of(strided);
    source.offset = substitute(source.offset, unflatten(position_in(count), strided.shape));
    Body body;
    body.columns = count;
    body.code.push_back({.kind = Kind::load, .access = source});
    body.stores.push_back({{copy.buffer, position_in(count)}, 0});
    copies_.push_back(region_of(std::move(body)));
    return copy;
  }

  bool fuse_body() {
    const std::optional<Epilogue> match = match_epilogue(schedule_.buffers, region_.body, dims_);
    if (!match || !is_reachable(match->result)) return false;
    Epilogue& epilogue = problem_.epilogue = *match;
    if (epilogue.residual && !is_reachable(*epilogue.residual)) return false;
    if (!epilogue.bias) return true;
    View& bias = *epilogue.bias;
    // Libraries want the bias in the type of the result.
    const Buffer& buffer = schedule_.buffers[bias.buffer];
    if (bias.dtype != epilogue.result.dtype && buffer.kind == Buffer::Kind::constant) {
      bias.dtype = epilogue.result.dtype;
      bias.buffer = add_buffer({bias.dtype, buffer.size.constant(), bias.buffer});
    }
    return is_reachable(bias);
  }

  /// The body should see float32, but cuDNN's fast kernels write the type that they read. That will
  /// do only where the sums, and all that the body makes of them, are meant to fit that type.
  DType temporary_type() const {
    const auto* conv = std::get_if<ConvTask>(&region_.task);
    const DType narrow = problem_.first.dtype;
    const auto is_narrow = [&](int buffer) { return schedule_.buffers[buffer].dtype == narrow; };
    const bool may_round =
        conv != nullptr && conv->may_round_result && std::ranges::all_of(region_.writes, is_narrow);
    return may_round ? narrow : DType::f32;
  }

  bool follow_with_body() {
    Body body = region_.body;
    if (std::ranges::any_of(body.stores, &Store::per_row)) return false;
    const View& result = problem_.epilogue.result = add_temporary(temporary_type(), dims_);
    const int64_t count = element_count(dims_);
    const Index row_and_column = unflatten(position_in(count), {body.rows, body.columns});
    for_each_expr(body, [&](Expr& expr) { expr = substitute(expr, row_and_column); });
    body.rows = 1;
    body.columns = count;
    for (Instruction& instruction : body.code) {
      if (instruction.kind != Kind::result) continue;
      instruction = {.kind = Kind::load, .access = {result.buffer, position_in(count)}};
    }
    follower_ = region_of(std::move(body));
    return true;
  }

  bool is_reachable(const View& view) const {
    return !belongs_to_caller(schedule_.buffers[view.buffer]);
  }

  int add_buffer(const OwnBuffer& buffer) {
    outline_.buffers.push_back(buffer);
    schedule_.buffers.push_back({Buffer::Kind::temporary, buffer.dtype, buffer.size});
    return static_cast<int>(schedule_.buffers.size()) - 1;
  }

  View add_temporary(DType dtype, const Dims& dims) {
    return View::dense(add_buffer({dtype, element_count(dims)}), dtype, dims);
  }

  Region region_of(Body body) const {
    Region region;
    const auto add = [](std::vector<int>& list, int buffer) {
      if (std::ranges::find(list, buffer) == list.end()) list.push_back(buffer);
    };
    for (const Instruction& instruction : body.code) {
      if (instruction.kind == Kind::load) add(region.reads, instruction.access.buffer);
    }
    for (const Store& store : body.stores) add(region.writes, store.access.buffer);
    region.wide_indices = region_.wide_indices || body.columns.constant() > INT32_MAX / 2;
    region.kind = "pointwise";
    region.body = std::move(body);
    return region;
  }

  void append_kernels(const Region& region) {
    Tactic tactic = Tactic::of(loop_tactics({schedule_, region, gpu_, point_, 0}).front());
    std::ranges::move(tactic.calls, std::back_inserter(outline_.calls));
    outline_.scratch_bytes = max(outline_.scratch_bytes, tactic.scratch_bytes);
  }

  Schedule schedule_;
  const Region& region_;
  Dims dims_;
  const Point& point_;
  const Gpu& gpu_;
  LibraryProblem problem_;
  std::vector<Region> copies_;
  std::optional<Region> follower_;
  Tactic outline_;  ///< All but the library's call.
};

}  // namespace

std::vector<Tactic> library_tactics(const Library& library, const CanonicalRegion& canonical,
                                    const Point& point, const Gpu& gpu,
                                    const Selection& selection) {
  const Body& body = canonical.region().body;
  if (body.sums_buffer()) return {};
  if (has_moments(body) || pairs_columns(body) || canonical.region().next) return {};
  // cuDNN's depthwise kernels are far slower than Quench's, so even timing them is dear.
  const auto* conv = std::get_if<ConvTask>(&canonical.region().task);
  if (conv != nullptr && is_plain_depthwise(conv->conv, conv->w.shape)) return {};
  const auto* matmul = std::get_if<MatMulTask>(&canonical.region().task);
  if (is_quantized(conv != nullptr ? conv->math : matmul != nullptr ? matmul->math : Math::f32))
    return {};
  const Schedule schedule = with_fixed_sizes(canonical, point);
  const auto compose = [&](const Form& form) {
    return Composer(schedule, point, gpu).compose(library, form, selection);
  };
  std::vector<Tactic> tactics = compose(fused);
  // cuDNN has its fastest kernels for a bare convolution only.
  if (tactics.empty() || conv != nullptr) {
    std::ranges::move(compose(unfused), std::back_inserter(tactics));
  }
  return tactics.empty() ? compose(repacked) : tactics;
}

}  // namespace quench::cuda
