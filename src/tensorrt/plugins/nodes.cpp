#include "tensorrt/plugins/nodes.h"

#include <mutex>
#include <numeric>

#include "tensorrt/layers/writer.h"
#include "tensorrt/plugins/registry.h"

namespace quench::tensorrt {
namespace {

/// Whatever a plugin throws becomes an Error, and each Error names it.
template <typename Work>
auto blaming(const PluginKey& key, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail("{}: {}", key.text(), error.what());
  }
}

// What a plugin takes and gives

struct PluginSignature {
  std::vector<DType> types;  ///< As the plugin takes them, its inputs first.
  std::vector<DType> result_types;
  ShapeFormulas formulas;
  bool hides_batch = false;
  bool has_shape_inputs = false;  ///< They are not among the `types`.

  int input_count() const { return static_cast<int>(types.size() - result_types.size()); }
  /// How many of its tensors it takes to bound them all: the inputs, unless values give sizes.
  int bounded_count() const { return has_shape_inputs ? std::ssize(types) : input_count(); }
};

/// `inputs` ends with the values of any shape inputs. `ranges` are for none of the tensors, or for
/// at least the `bounded_count`.
std::vector<PluginRange> describe_ranges(const PluginSignature& signature,
                                         std::span<const Dims> inputs,
                                         std::span<const ShapeRange> ranges) {
  const auto with_outputs = [&](std::vector<Dims> shapes) {
    const std::vector<Dims> outputs = signature.formulas.evaluate(shapes);
    shapes.resize(signature.input_count());
    shapes.insert(shapes.end(), outputs.begin(), outputs.end());
    return shapes;
  };
  const auto at = [&](Dims ShapeRange::*corner) {
    std::vector<Dims> shapes(inputs.begin(), inputs.end());
    if (ranges.empty()) return with_outputs(std::move(shapes));
    for (int i = 0; i < signature.input_count(); ++i) shapes[i] = ranges[i].*corner;
    shapes = with_outputs(std::move(shapes));
    for (int i = signature.input_count(); i < signature.bounded_count(); ++i) {
      if (is_dynamic(shapes[i])) shapes[i] = ranges[i].*corner;
    }
    return shapes;
  };
  const std::vector<Dims> shapes = with_outputs({inputs.begin(), inputs.end()});
  const std::vector<Dims> min = at(&ShapeRange::min);
  const std::vector<Dims> max = at(&ShapeRange::max);
  const std::vector<Dims> opt = at(&ShapeRange::opt);
  std::vector<PluginRange> all;
  for (PluginDesc desc : descs_of(signature.types)) {
    const size_t i = all.size();
    desc.dims = to_nv(shapes[i]);
    all.push_back({desc, to_nv(min[i]), to_nv(max[i]), to_nv(opt[i])});
  }
  return all;
}

/// Asks position by position, each tensor's own type first, and goes back on a dead end.
bool choose_types(Plugin& plugin, std::vector<PluginRange>& all, int inputs, int position,
                  int& questions_left) {
  if (position == std::ssize(all)) return true;
  using enum nv::DataType;
  nv::DataType& type = all[position].desc.type;
  const nv::DataType own = type;
  std::vector<nv::DataType> choices = {own};
  if (is_float(from_nv(own)) && own != kFLOAT) choices.push_back(kFLOAT);
  if (own == kFLOAT) choices.push_back(kHALF);
  if (own == kINT64) choices.push_back(kINT32);
  if (own == kINT32) choices.push_back(kINT64);
  for (const nv::DataType choice : choices) {
    type = choice;
    if (--questions_left < 0) break;
    if (plugin.supports(position, all, inputs) &&
        choose_types(plugin, all, inputs, position + 1, questions_left))
      return true;
  }
  type = own;
  return false;
}

PluginSignature signature_of(Plugin& plugin, std::span<const DType> given,
                             std::span<const Dims> shapes) {
  const size_t shape_inputs = shapes.size() - given.size();
  PluginSignature signature = {.formulas = plugin.output_shapes(shapes, shape_inputs),
                               .hides_batch = plugin.hides_batch(),
                               .has_shape_inputs = shape_inputs > 0};
  // The V2 family is older than INT64.
  for (const DType type : given) {
    signature.types.push_back(binding_type(type, plugin.is_v3() ? Release::v10 : Release::v8));
  }
  signature.result_types = plugin.output_types(signature.types);
  for (const DType type : signature.result_types) {
    if (!can_be_bound(type)) fail("an output cannot be {}", data_type_name(type));
    signature.types.push_back(type);
  }
  std::vector<PluginRange> all = describe_ranges(signature, shapes, {});
  int questions_left = 1 << 12;
  if (!choose_types(plugin, all, std::ssize(given), 0, questions_left)) {
    fail("it supports no combination of types in the format LINEAR, which is the only one");
  }
  for (size_t i = 0; i < all.size(); ++i) signature.types[i] = from_nv(all[i].desc.type);
  return signature;
}

Dims numbers_of(const std::vector<DType>& types) {
  Dims numbers;
  for (const DType type : types) numbers.push_back(to_data_type(type));
  return numbers;
}

PluginSignature saved_signature(const Attributes& saved, size_t inputs) {
  const auto types_named = [&](std::string_view name) {
    std::vector<DType> types;
    for (const int64_t number : attribute_named(saved, name).integers) {
      types.push_back(binding_type(from_data_type(static_cast<int>(number)), Release::v10));
    }
    return types;
  };
  PluginSignature signature = {types_named("types"), types_named("result_types"),
                               ShapeFormulas::restore(saved),
                               integer_named(saved, "hides_batch") != 0};
  signature.has_shape_inputs =
      !attribute_named(saved, onnx::shape_inputs_attribute).integers.empty();
  const size_t outputs = signature.result_types.size();
  if (outputs == 0 || signature.types.size() != inputs + outputs ||
      signature.formulas.outputs.size() != outputs) {
    fail("it is saved with other numbers of inputs and outputs. Build the engine again");
  }
  return signature;
}

// Running

/// A plugin that is configured for some shapes.
struct ConfiguredPlugin {
  std::shared_ptr<LoadedPlugin> loaded;
  Dims largest;  ///< The sizes of the `bounded_count` tensors, one after another.

  ConfiguredPlugin(const PluginKey& key, const std::string& layer, const Attributes& saved)
      : largest(attribute_named(saved, "largest").integers) {
    nv::IPluginCreatorInterface& creator = creator_for(key);
    nv::IPluginCreator* v2 = as_v2_creator(creator);
    loaded = v2 != nullptr ? restore_v2(*v2, layer, saved)
                           : restore_v3(as_v3_creator(creator), layer, saved);
  }

  bool covers(std::span<const Dims> shapes) const {
    auto most = largest.begin();
    for (const Dims& shape : shapes) {
      for (const int64_t size : shape) {
        if (most == largest.end() || size > *most) return false;
        ++most;
      }
    }
    return true;
  }
};

Attributes configure_and_save(Plugin& plugin, const PluginSignature& signature,
                              std::span<const Dims> shapes, std::span<const ShapeRange> ranges) {
  const std::vector<PluginRange> all = describe_ranges(signature, shapes, ranges);
  Dims largest;
  for (int i = 0; i < signature.bounded_count(); ++i) {
    Dims most = from_nv(all[i].max);
    if (signature.hides_batch) most.at(0) = std::max(most.at(0), all.back().max.d[0]);
    if (is_dynamic(most)) {
      const int output = i - signature.input_count();
      fail("no optimization profile bounds its {} {}, which is {}", output < 0 ? "input" : "output",
           output < 0 ? i : output, tuple_text(most));
    }
    largest.insert(largest.end(), most.begin(), most.end());
  }
  Attributes saved = plugin.save(all, signature.input_count());
  saved.push_back(attribute("largest", largest));
  return saved;
}

/// What the contexts of one engine share.
struct PluginNode {
  PluginKey key;
  PluginSignature signature;
  /// Gives a plugin that covers those shapes, of the `bounded_count` tensors.
  std::function<ConfiguredPlugin(std::span<const Dims> shapes)> configure;
  std::mutex mutex;
  std::optional<ConfiguredPlugin> latest;
};

class PluginFunction final : public DeviceFunction {
 public:
  explicit PluginFunction(std::shared_ptr<PluginNode> node) : node_(std::move(node)) {}

  size_t set_shapes(std::span<const Dims> shapes) override {
    return blaming(node_->key, [&] {
      const auto bounded = shapes.first(node_->signature.bounded_count());
      if (!configured_ || !configured_->covers(bounded)) attach(bounded);
      return attached_.back()->set_shapes(shapes);
    });
  }

  void enqueue(std::span<const void* const> inputs, std::span<void* const> outputs, void* workspace,
               Stream stream) override {
    blaming(node_->key, [&] { attached_.back()->enqueue(inputs, outputs, workspace, stream); });
  }

 private:
  void attach(std::span<const Dims> bounded) {
    const std::scoped_lock lock(node_->mutex);
    std::optional<ConfiguredPlugin>& latest = node_->latest;
    if (!latest || !latest->covers(bounded)) latest = node_->configure(bounded);
    const PluginSignature& signature = node_->signature;
    attached_.push_back(latest->loaded->attach(signature.types, signature.input_count()));
    configured_ = latest;
  }

  std::shared_ptr<PluginNode> node_;
  std::optional<ConfiguredPlugin> configured_;
  /// The last is in use. Work in flight, or a captured graph, may still need the others' memory.
  std::vector<std::unique_ptr<DeviceFunction>> attached_;
};

// Importing

PluginKey key_of(const onnx::Node& node) {
  const auto text = [&](std::string_view name, const std::string& fallback) {
    const std::vector<std::string>& given = attribute_named(node.attributes, name).strings;
    return given.empty() ? fallback : given[0];
  };
  return {node.op_type == saved_plugin_operator ? text("plugin_name", "") : node.op_type,
          text("plugin_version", "1"), text("plugin_namespace", "")};
}

void bind_saved(PluginNode& bound, const onnx::Node& node, size_t inputs) {
  bound.signature = saved_signature(node.attributes, inputs);
  if (!attribute_named(node.attributes, "largest").name.empty()) {
    bound.latest.emplace(bound.key, node.name, node.attributes);
  }
  bound.configure = [](std::span<const Dims>) -> ConfiguredPlugin {
    fail("its tensors are larger than it was built for. Build the engine with a wider profile");
  };
}

/// Whether the profile bounds each size that it is made of.
bool is_bounded(const Expr& size) {
  bool bounded = true;
  for_each_atom(size, [&](const Atom& atom) { bounded &= atom.range.max < INT32_MAX; });
  return bounded;
}

/// `max` is 0 where only a run can say.
ShapeRange range_of_sizes(const Sizes& sizes) {
  ShapeRange range;
  for (const Expr& size : sizes) {
    range.min.push_back(is_bounded(size) ? std::max<int64_t>(size.range().min, 0) : INT32_MAX);
    range.opt.push_back(size.hint());
    range.max.push_back(is_bounded(size) ? size.range().max : 0);
  }
  return range;
}

/// The inputs' shapes, and then the shape inputs' values.
std::vector<Sizes> formula_operands(std::span<const onnx::CustomOperand> inputs,
                                    std::span<const Sizes> values) {
  std::vector<Sizes> operands;
  for (const onnx::CustomOperand& input : inputs) operands.push_back(input.shape);
  operands.insert(operands.end(), values.begin(), values.end());
  return operands;
}

void bind_parsed(PluginNode& bound, const onnx::Node& node,
                 std::span<const onnx::CustomOperand> inputs, std::span<const Sizes> values) {
  nv::IPluginCreatorInterface& creator = creator_for(bound.key);
  const auto fields = std::make_shared<PluginFields>(node.attributes, field_names_of(creator));
  const std::shared_ptr<Plugin> plugin = create_plugin(creator, node.name, *fields);

  std::vector<DType> types;
  std::vector<Dims> shapes;
  std::vector<ShapeRange> ranges;
  for (const auto& [dtype, sizes] : inputs) {
    types.push_back(dtype);
    ranges.push_back(range_of_sizes(sizes));
  }
  const std::vector<Sizes> operands = formula_operands(inputs, values);
  for (const Sizes& sizes : operands) {
    Dims& shape = shapes.emplace_back();
    for (const Expr& size : sizes) shape.push_back(size.is_constant() ? size.constant() : -1);
  }
  bound.signature = signature_of(*plugin, types, shapes);
  for (const Sizes& output : bound.signature.formulas.evaluate(operands, {})) {
    ranges.push_back(range_of_sizes(output));
  }
  // It keeps the fields, which the plugin may point into.
  bound.configure = [&bound, fields, plugin, shapes, ranges,
                     layer = node.name](std::span<const Dims> now) mutable {
    for (size_t i = 0; i < now.size(); ++i) {
      widen(ranges[i], {now[i], now[i], now[i]});
      if (!is_within(ranges[i].opt, ranges[i].min, ranges[i].max)) ranges[i].opt = now[i];
    }
    return ConfiguredPlugin(bound.key, layer,
                            configure_and_save(*plugin, bound.signature, shapes, ranges));
  };
}

onnx::CustomCall call_of(const std::shared_ptr<PluginNode>& bound,
                         std::span<const onnx::CustomOperand> inputs,
                         std::span<const Sizes> values) {
  const PluginSignature& signature = bound->signature;
  const std::vector<Sizes> shapes = formula_operands(inputs, values);
  onnx::CustomCall call = {.function = [bound] { return std::make_unique<PluginFunction>(bound); },
                           .result_types = signature.result_types};
  for (Sizes& shape : signature.formulas.evaluate(shapes, {})) {
    call.outputs.push_back(
        {signature.types[inputs.size() + call.outputs.size()], std::move(shape)});
  }
  const Sizes& first = call.outputs[0].shape;
  for (Sizes shape : std::span(shapes).first(inputs.size())) {
    // A constant serves the whole batch.
    if (signature.hides_batch && !shape.empty() && !first.empty() && shape[0] == 1)
      shape[0] = first[0];
    call.inputs.push_back({signature.types[call.inputs.size()], std::move(shape)});
  }
  call.result_shapes = [bound, shapes](const onnx::CustomCall::Measure& measure) {
    return bound->signature.formulas.evaluate(shapes, measure);
  };
  return call;
}

bool is_plugin_node(const onnx::Node& node) {
  return node.op_type == saved_plugin_operator || find_creator(key_of(node)) != nullptr;
}

onnx::CustomCall bind_plugin(const onnx::Node& node, std::span<const onnx::CustomOperand> inputs,
                             std::span<const Sizes> values) {
  const auto bound = std::make_shared<PluginNode>();
  bound->key = key_of(node);
  return blaming(bound->key, [&] {
    if (node.op_type == saved_plugin_operator) {
      bind_saved(*bound, node, inputs.size());
    } else {
      bind_parsed(*bound, node, inputs, values);
    }
    return call_of(bound, inputs, values);
  });
}

}  // namespace

Attributes saved_plugin_attributes(Plugin& plugin, std::span<const DType> types,
                                   std::span<const Dims> shapes,
                                   const std::vector<ShapeRange>* ranges) {
  const PluginKey key = plugin.key();
  return blaming(key, [&] {
    const PluginSignature signature = signature_of(plugin, types, shapes);
    Attributes saved =
        ranges != nullptr ? configure_and_save(plugin, signature, shapes, *ranges) : Attributes();
    std::ranges::move(signature.formulas.save(), std::back_inserter(saved));
    saved.push_back(attribute("plugin_name", key.name));
    saved.push_back(attribute("plugin_version", key.version));
    saved.push_back(attribute("plugin_namespace", key.space));
    saved.push_back(attribute("types", numbers_of(signature.types)));
    saved.push_back(attribute("result_types", numbers_of(signature.result_types)));
    saved.push_back(attribute("hides_batch", signature.hides_batch ? 1 : 0));
    Dims shape_inputs(shapes.size() - types.size());
    std::iota(shape_inputs.begin(), shape_inputs.end(), std::ssize(types));
    if (!shape_inputs.empty())
      saved.push_back(attribute(onnx::shape_inputs_attribute, shape_inputs));
    return saved;
  });
}

const onnx::CustomOperators& plugin_operators() {
  static constexpr onnx::CustomOperators operators = {is_plugin_node, bind_plugin};
  return operators;
}

}  // namespace quench::tensorrt
