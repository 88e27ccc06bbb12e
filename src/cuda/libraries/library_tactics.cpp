#include "cuda/libraries/library_tactics.h"

#include <algorithm>

#include "cuda/libraries/attention.h"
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
Expr position_in(const Expr& elements) { return Expr::variable(column_variable, elements); }

Dims fixed(const Shape& shape) { return evaluate(shape, {}); }

/// Puts together the tactics of one form.
class Composer {
 public:
  /// The library's call is planned for the schedule, whose sizes are fixed. Generated kernels are
  /// written for `general`: its one region, or the same with symbols.
  Composer(Schedule schedule, const Region& general, const Point& point, const Gpu& gpu)
      : schedule_(std::move(schedule)),
        region_(schedule_.regions.front()),
        general_(general),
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

    for (const Region& leader : leaders_) append_kernels(leader);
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
      const auto& general = std::get<ConvTask>(general_.task);
      problem_ = {operand(conv->x, general.x, form), operand(conv->w, general.w, fused), conv->conv,
                  conv->math};
      dims_ = fixed(conv->result);
    } else if (const auto* product = std::get_if<MatMulTask>(&region_.task)) {
      const auto& general = std::get<MatMulTask>(general_.task);
      problem_ = {operand(product->a, general.a, form),
                  operand(product->b, general.b, form),
                  {},
                  product->math};
      dims_ = problem_.first.dims;
      dims_.back() = problem_.second.dims[dims_.size() - 2];
    } else {
      return describe_attention();
    }
    return element_count(problem_.first.dims) > 0 && element_count(dims_) > 0;
  }

  bool describe_attention() {
    const TacticRequest request = {schedule_, region_, gpu_, point_};
    const Attention attention(request);
    if (attention.batches * attention.queries * attention.keys == Expr(0)) return false;
    std::optional<LibraryAttention> rest = match_attention(attention);
    if (!rest) return false;
    const Heads heads = heads_of(attention);
    const auto view = [&](const Function& function) {
      if (const auto found = view_of_operand(attention, function, heads)) return *found;
      return computed(function, operand_type(attention.math, 0),
                      heads.dims(function.shape[1], function.shape[2].constant()));
    };
    rest->v = view(attention.v);
    problem_ = {view(attention.q), view(attention.k), {}, attention.math, {}, rest};
    dims_ = heads.dims(attention.queries, attention.value_columns);
    return true;
  }

  View operand(const Strided& strided, const Strided& general, const Form& form) {
    const Buffer& buffer = schedule_.buffers[strided.buffer];
    const Dims dims = fixed(strided.shape);
    if (element_count(dims) == 0 || !(form.copies_operands || belongs_to_caller(buffer))) {
      return {strided.buffer, buffer.dtype, strided.offset.constant(), dims,
              fixed(strided.strides)};
    }
    return computed({general.shape, {{.kind = Kind::load, .access = access_of(general)}}},
                    buffer.dtype, dims);
  }

  /// A dense temporary, which a generated kernel fills with the function's values.
  View computed(const Function& function, DType dtype, const Dims& dims) {
    View copy = add_temporary(dtype, dims);
    const Expr count = product(function.shape);
    const Index index = unflatten(position_in(count), function.shape);
    Body body = {.code = function.code};
    for_each_expr(body, [&](Expr& expr) { expr = join_digits(substitute(expr, index)); });
    body.columns = count;
    body.stores.push_back(
        {{copy.buffer, position_in(count)}, static_cast<int>(body.code.size()) - 1});
    leaders_.push_back(region_of(std::move(body)));
    return copy;
  }

  bool fuse_body() {
    const std::optional<Epilogue> match = match_epilogue(schedule_.buffers, region_.body, dims_);
    if (!match || !is_reachable(match->result)) return false;
    Epilogue& epilogue = problem_.epilogue = *match;
    if (problem_.attention) {
      const TacticRequest request = {schedule_, region_, gpu_, point_};
      return !epilogue.bias && !epilogue.residual && !epilogue.relu &&
             suits_attention(epilogue.result, Attention(request));
    }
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
    const auto is_arithmetic = [](const Instruction& instruction) {
      return instruction.kind == Kind::apply && instruction.scalar != ScalarOp::cast;
    };
    const bool may_round =
        conv != nullptr
            ? conv->may_round_result
            : problem_.attention && std::ranges::none_of(region_.body.code, is_arithmetic);
    return may_round && std::ranges::all_of(region_.writes, is_narrow) ? narrow : DType::f32;
  }

  bool follow_with_body() {
    Body body = general_.body;
    if (std::ranges::any_of(body.stores, &Store::per_row)) return false;
    const View& result = problem_.epilogue.result = add_temporary(temporary_type(), dims_);
    const Expr count = body.rows * body.columns;
    const Index row_and_column = unflatten(position_in(count), {body.rows, body.columns});
    for_each_expr(body, [&](Expr& expr) { expr = substitute(expr, row_and_column); });
    body.rows = 1;
    body.columns = count;
    const int moments = has_moments(body) ? moments_of_rows() : 0;
    const Expr position = position_in(count);
    for (Instruction& instruction : body.code) {
      const auto load = [&](int buffer, const Expr& offset) {
        instruction = {.kind = Kind::load, .access = {buffer, offset}};
      };
      if (instruction.kind == Kind::result) load(result.buffer, position);
      if (instruction.kind == Kind::partner) {
        load(result.buffer, position + 1 - 2 * mod(position, 2));
      }
      if (instruction.kind == Kind::moment) {
        const bool is_sum = instruction.number == Scalar(static_cast<int64_t>(Moment::elements));
        load(moments, row_and_column[row_variable] * 2 + (is_sum ? 0 : 1));
      }
    }
    follower_ = region_of(std::move(body));
    return true;
  }

  /// A temporary with the two moments of each row of a product's a, which a generated kernel sums.
  int moments_of_rows() {
    const Strided& a = std::get<MatMulTask>(general_.task).a;
    Body body = {general_.body.rows, a.shape.back()};
    const Expr row = Expr::variable(row_variable, body.rows);
    Index index = unflatten(row, {a.shape.begin(), a.shape.end() - 1});
    index.push_back(Expr::variable(column_variable, body.columns));
    const auto add = [&](const Instruction& instruction) {
      body.code.push_back(instruction);
      return static_cast<int>(body.code.size()) - 1;
    };
    const auto apply = [&](ScalarOp op, int x, int y) {
      return add({.kind = Kind::apply, .operands = {x, y}, .scalar = op});
    };
    int term = add({.kind = Kind::load,
                    .access = {a.buffer, join_digits(substitute(access_of(a).offset, index))}});
    const int sum = add({.kind = Kind::reduce, .operands = {term}});
    if (has_moment(general_.body.code, Moment::deviations)) {
      const int count = add({.number = static_cast<double>(problem_.first.dims.back())});
      term = apply(ScalarOp::sub, term, apply(ScalarOp::div, sum, count));
    }
    const int squares = add({.kind = Kind::reduce, .operands = {apply(ScalarOp::mul, term, term)}});
    const int buffer = add_temporary(DType::f32, {region_.body.rows.constant(), 2}).buffer;
    body.stores = {{{buffer, row * 2}, sum, true}, {{buffer, row * 2 + 1}, squares, true}};
    leaders_.push_back(region_of(std::move(body)));
    return buffer;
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
    region.wide_indices =
        region_.wide_indices || (body.rows * body.columns).range().max > INT32_MAX / 2;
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
  const Region& general_;
  Dims dims_;  ///< Of the task's result.
  const Point& point_;
  const Gpu& gpu_;
  LibraryProblem problem_;
  std::vector<Region> leaders_;  ///< What runs before the call.
  std::optional<Region> follower_;
  Tactic outline_;  ///< All but the library's call.
};

}  // namespace

std::vector<Tactic> library_tactics(const Library& library, const CanonicalRegion& canonical,
                                    const Point& point, const Gpu& gpu,
                                    const Selection& selection) {
  const Body& body = canonical.region().body;
  if (body.sums_buffer()) return {};
  // A kernel that follows can load the other column's result, but nothing made of that.
  const auto needs_neighbour = [&](const Instruction& step) {
    return step.kind == Kind::partner && body.code[step.operands[0]].kind != Kind::result;
  };
  if (std::ranges::any_of(body.code, needs_neighbour)) return {};
  // The further kernels that these need pay only against mma.sync.
  const bool is_dear = has_moments(body) || pairs_columns(body);
  if (canonical.region().is_chain() || (is_dear && gpu.has_hopper_kernels())) return {};
  // cuDNN's depthwise kernels are far slower than Quench's, so even timing them is dear.
  const auto* conv = std::get_if<ConvTask>(&canonical.region().task);
  if (conv != nullptr && is_plain_depthwise(conv->conv, conv->w.shape)) return {};
  const auto* matmul = std::get_if<MatMulTask>(&canonical.region().task);
  if (is_quantized(conv != nullptr ? conv->math : matmul != nullptr ? matmul->math : Math::f32))
    return {};
  const Schedule schedule = with_fixed_sizes(canonical, point);
  const auto compose = [&](const Form& form) {
    return Composer(schedule, schedule.regions.front(), point, gpu)
        .compose(library, form, selection);
  };
  std::vector<Tactic> tactics = compose(fused);
  // cuDNN has its fastest kernels for a bare convolution only.
  if (tactics.empty() || conv != nullptr) {
    std::ranges::move(compose(unfused), std::back_inserter(tactics));
  }
  return tactics.empty() && (conv != nullptr || matmul != nullptr) ? compose(repacked) : tactics;
}

bool fuses_body(const Tactic& tactic) { return tactic.name.ends_with(fused.suffix); }

std::shared_ptr<Tactic> padded_like(const Tactic& tactic, const Library& library,
                                    const CanonicalRegion& canonical, const Point& point,
                                    const Point& padded, const Gpu& gpu, Selection selection) {
  if (tactic.name.ends_with(repacked.suffix)) return nullptr;
  const Schedule schedule = with_fixed_sizes(canonical, padded);
  for (const std::string_view name : {std::string_view(tactic.name), std::string_view()}) {
    selection.name = name;
    if (name.empty()) selection.effort = 0;
    std::vector<Tactic> found =
        Composer(schedule, canonical.region(), point, gpu)
            .compose(library, fuses_body(tactic) ? fused : unfused, selection);
    if (found.empty() ||
        found.front().workspace_bytes(Bucket::exactly(padded)) > selection.workspace_limit) {
      continue;
    }
    found.front().name += " padded";
    return std::make_shared<Tactic>(std::move(found.front()));
  }
  return nullptr;
}

}  // namespace quench::cuda
