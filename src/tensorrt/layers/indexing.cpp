// Layers that read or write elements by their positions.

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

/// One axis of a slice layer.
class AxisSlice {
 public:
  AxisSlice(LayerWriter& layer, int64_t axis, Integer start, Integer size, Integer stride)
      : layer_(layer),
        mode_(static_cast<SampleMode>(checked_member(*layer.settings().mode, 5, "SampleMode"))),
        axis_(axis),
        extent_(layer.shape(0)[axis]),
        start_(std::move(start)),
        size_(std::move(size)),
        stride_(std::move(stride)) {
    constexpr int64_t most = std::numeric_limits<int32_t>::max();
    const int64_t count = size_.known.value_or(0);
    if (count < 0 || count > most) fail("it cannot have a size of {}", count);
    if (size_.known && count <= 1) stride_ = {1};
    if (size_.known == 0) start_ = {0};
    for (const int64_t offset : {start_.known.value_or(0), stride_.known.value_or(0)}) {
      if (offset < -most || offset > most) fail("it cannot have a start or stride of {}", offset);
    }
  }

  /// A view wherever ONNX has one, and else a gather.
  Name of(const Name& x) {
    const std::optional<bool> inside = is_inside();
    if (inside == false && mode_ == SampleMode::strict_bounds) {
      fail("on axis {}, the slice leaves the input, whose size is {}. Use a mode such as FILL",
           axis_ - layer_.hidden_axes(), extent_);
    }
    if (inside == true && size_.known == extent_ && stride_.known == 1) return x;
    if (inside == true) mode_ = SampleMode::strict_bounds;
    if (mode_ == SampleMode::strict_bounds && stride_.known == 0) return repeated(x);
    if (mode_ == SampleMode::strict_bounds && stride_.known) return sliced(x, inside.has_value());
    if (mode_ == SampleMode::fill && stride_.known == 1) return padded(x);
    return gathered(x);
  }

 private:
  /// Absent if only a run can tell.
  std::optional<bool> is_inside() const {
    if (size_.known == 0) return true;
    if (!start_.known || !size_.known || !stride_.known) return std::nullopt;
    const int64_t last = *start_.known + (*size_.known - 1) * *stride_.known;
    if (std::min(*start_.known, last) < 0) return false;
    return extent_ < 0 ? std::nullopt : std::optional(std::max(*start_.known, last) < extent_);
  }

  Name one(int64_t value) { return layer_.list(Dims{value}); }
  Name apply(std::string_view op, const Name& a, const Name& b) { return layer_.node(op, {a, b}); }
  Name extent(const Name& x) { return layer_.sizes(x, axis_, axis_ + 1); }

  Name result_sizes(const Name& x) {
    return layer_.join({layer_.sizes(x, 0, axis_), layer_.list(size_),
                        layer_.sizes(x, axis_ + 1, layer_.rank(0))});
  }

  Name take(const Name& x, const Name& positions) {
    return layer_.node("Gather", {x, positions}, {attribute("axis", axis_)});
  }

  Name fill_value() {
    if (!layer_.has_input(4)) return layer_.number(0.0, layer_.dtype(0));
    return layer_.reshape(layer_.input_as(4, layer_.dtype(0)), layer_.list(Dims()));
  }

  Name repeated(const Name& x) {
    return apply("Expand", take(x, layer_.list(start_)), result_sizes(x));
  }

  Name sliced(const Name& x, bool is_checked) {
    const Name start = layer_.list(start_);
    const Name stride = layer_.list(stride_);
    Name end = apply("Add", start, apply("Mul", layer_.list(size_), stride));
    // ONNX counts a negative end from the back, so before the front is -1 less the extent.
    if (*stride_.known < 0) end = apply("Sub", apply("Max", end, one(-1)), extent(x));
    const Name y = layer_.node("Slice", {x, start, end, one(axis_), stride});
    // ONNX would shorten a slice that leaves the input. This refuses it.
    return is_checked ? y : layer_.reshape(y, result_sizes(x));
  }

  Name padded(const Name& x) {
    const Name start = layer_.list(start_);
    const Name after = apply("Sub", apply("Add", start, layer_.list(size_)), extent(x));
    const Name pads = layer_.join({apply("Sub", one(0), start), after});
    return layer_.node("Pad", {x, pads, fill_value(), one(axis_)});
  }

  Name gathered(const Name& x) {
    const Name count = layer_.reshape(layer_.list(size_), layer_.list(Dims()));
    const Name steps = layer_.node("Range", {layer_.number(int64_t{0}, DType::i64), count,
                                             layer_.number(int64_t{1}, DType::i64)});
    const Name wanted =
        apply("Add", layer_.list(start_), apply("Mul", steps, layer_.list(stride_)));
    if (mode_ == SampleMode::strict_bounds) return take(x, wanted);
    const Name last = apply("Sub", extent(x), one(1));
    Name position = wanted;
    if (mode_ == SampleMode::wrap) position = apply("Mod", wanted, extent(x));
    if (mode_ == SampleMode::reflect) {
      const Name period = apply("Max", apply("Add", last, last), one(1));
      const Name phase = apply("Mod", wanted, period);
      position = apply("Min", phase, apply("Sub", period, phase));
    }
    // In every mode, since the importer then sees that the positions need no check.
    const Name nearest = apply("Min", apply("Max", position, one(0)), last);
    if (mode_ != SampleMode::fill) return take(x, nearest);
    Dims column(layer_.rank(0) - axis_, 1);
    column[0] = -1;
    const Name is_valid = layer_.reshape(apply("Equal", wanted, nearest), layer_.list(column));
    return layer_.node("Where", {is_valid, take(x, nearest), fill_value()});
  }

  LayerWriter& layer_;
  SampleMode mode_;
  int64_t axis_;
  int64_t extent_;
  Integer start_;
  Integer size_;
  Integer stride_;
};

Results slice_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const int64_t rank = layer.rank(0);
  Dims all(rank - layer.hidden_axes());
  std::iota(all.begin(), all.end(), 0);
  const std::vector<Integer> axes = layer.integers_or(5, settings.slice_axes.value_or(all));
  const std::vector<Integer> starts = layer.integers_or(1, settings.start);
  const std::vector<Integer> sizes = layer.integers_or(2, settings.shape.value_or(Dims()));
  const std::vector<Integer> strides = layer.integers_or(3, settings.strides);
  if (starts.size() != axes.size() || sizes.size() != axes.size() ||
      strides.size() != axes.size()) {
    fail("its start, shape and stride have {}, {} and {} values, but each needs {}", starts.size(),
         sizes.size(), strides.size(), axes.size());
  }
  Name y = layer.input(0);
  Dims done;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!axes[i].known) fail("its axes must be constants");
    const int64_t axis = layer.axis(*axes[i].known, rank);
    if (std::ranges::count(done, axis) > 0) fail("axis {} is listed twice", *axes[i].known);
    done.push_back(axis);
    y = AxisSlice(layer, axis, starts[i], sizes[i], strides[i]).of(y);
  }
  return y;
}

/// The first axes of the data and of the indices go together, and may broadcast.
Name gather_by_item(LayerWriter& layer, int64_t axis) {
  const int64_t rank = layer.rank(0);
  const int64_t index_rank = layer.rank(1);
  if (axis == 0 || index_rank == 0) fail("it gathers along the axis that is elementwise");
  if (layer.shape(1)[0] == 1) {
    const Name shared = layer.node("Squeeze", {layer.input(1), layer.list(Dims{0})});
    return layer.node("Gather", {layer.input(0), shared}, {attribute("axis", axis)});
  }
  Name data = layer.move_axis(layer.input(0), rank, axis, 1);
  if (layer.shape(0)[0] == 1) {
    const Name sizes = layer.join({layer.sizes(layer.input(1), 0, 1), layer.sizes(data, 1, rank)});
    data = layer.node("Expand", {data, sizes});
  }
  const Name tuples =
      layer.node("Unsqueeze", {layer.input_as(1, DType::i64), layer.list(Dims{-1})});
  const Name y = layer.node("GatherND", {data, tuples}, {attribute("batch_dims", 1)});
  // The indices' axes have come first, and go back behind those that were before `axis`.
  Dims order(rank + index_rank - 2);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + index_rank, order.begin() + index_rank + axis - 1);
  return layer.transpose(y, order);
}

Results gather_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const std::string_view op =
      by_member(*settings.mode, "GatherMode", {"Gather", "GatherElements", "GatherND"});
  if (op != "Gather" && layer.hidden_axes() > 0) {
    fail("that mode needs a network with the flag EXPLICIT_BATCH");
  }
  const int64_t shared = settings.elementwise_axes + layer.hidden_axes();
  if (op == "GatherND") {
    return layer.node(op, {layer.input(0), layer.input_as(1, DType::i64)},
                      {attribute("batch_dims", shared)});
  }
  const int64_t axis = layer.axis(*settings.axis, layer.rank(0));
  if (op == "Gather" && shared == 1) return gather_by_item(layer, axis);
  if (shared != 0) fail("it cannot have {} elementwise axes", settings.elementwise_axes);
  return layer.node(op, {layer.input(0), layer.input(1)}, {attribute("axis", axis)});
}

Results scatter_layer(LayerWriter& layer) {
  const DType type = promoted(layer.dtype(0), layer.dtype(2));
  const std::vector<Name> inputs = {layer.input_as(0, type), layer.input_as(1, DType::i64),
                                    layer.input_as(2, type)};
  if (checked_member(*layer.settings().mode, 2, "ScatterMode") == 1) {
    return layer.node("ScatterND", inputs);
  }
  return layer.node("ScatterElements", inputs, {attribute("axis", *layer.settings().axis)});
}

Results one_hot_layer(LayerWriter& layer) {
  return layer.node("OneHot", {layer.input(0), layer.input(2), layer.input(1)},
                    {attribute("axis", *layer.settings().axis)});
}

Results non_zero_layer(LayerWriter& layer) {
  return layer.cast(layer.node("NonZero", {layer.input(0)}), *layer.settings().to_type);
}

Results grid_sample_layer(LayerWriter& layer) {
  const LayerSettings& settings = layer.settings();
  const std::string_view padding =
      by_member(*settings.mode, "SampleMode", {"", "", "border", "zeros", "reflection"});
  if (padding.empty()) fail("its sample mode must be CLAMP, FILL or REFLECT");
  const DType type = layer.common_type();
  return layer.node("GridSample", {layer.input_as(0, type), layer.input_as(1, type)},
                    {attribute("mode", by_member(*settings.interpolation, "InterpolationMode",
                                                 {"nearest", "linear", "cubic"})),
                     attribute("padding_mode", padding),
                     attribute("align_corners", settings.aligns_corners ? 1 : 0)});
}

}  // namespace

std::vector<LayerKind> indexing_layers() {
  using enum LayerType;
  return {
      {gather, "Gather", gather_layer, 2, 2},
      {grid_sample, "GridSample", grid_sample_layer, 2, 2, Batch::explicit_only},
      {non_zero, "NonZero", non_zero_layer, 1, 1, Batch::explicit_only},
      {one_hot, "OneHot", one_hot_layer, 3, 3, Batch::explicit_only},
      {scatter, "Scatter", scatter_layer, 3, 3, Batch::explicit_only},
      {slice, "Slice", slice_layer, 1, 6},
  };
}

}  // namespace quench::tensorrt
