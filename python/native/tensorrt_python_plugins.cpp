// Plugins that are written in Python. Each is an IPluginV3 here, over an adapter of
// quenchrt.tensorrt._plugin_adapters. Any thread may call or drop these, with or without the GIL.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "tensorrt.h"
#include "tensorrt/network.h"
#include "tensorrt/plugins/registry.h"

namespace quench::python {
namespace {

namespace nv = nvinfer1;
using tensorrt::PluginDesc;
using tensorrt::PluginFields;
using tensorrt::PluginRange;

/// Takes the GIL, and makes an Error of what Python raises.
template <typename Work>
auto in_python(const Work& work) {
  const nb::gil_scoped_acquire held;
  try {
    return work();
  } catch (const nb::python_error& error) {
    throw Error(error.what());
  }
}

tensorrt::PluginKey key_from(nb::handle adapter) {
  const auto parts = nb::cast<std::vector<std::string>>(adapter.attr("key")());
  return {parts.at(0), parts.at(1), parts.at(2)};
}

nb::tuple describe(const PluginDesc& desc) {
  return nb::make_tuple(tensorrt::from_nv(desc.dims), static_cast<int>(desc.type));
}

nb::tuple describe(const PluginRange& range) {
  using tensorrt::from_nv;
  return nb::make_tuple(describe(range.desc), from_nv(range.min), from_nv(range.opt),
                        from_nv(range.max));
}

template <typename Desc>
nb::list describe_all(const Desc* list, int32_t count) {
  return list_of(std::span(list, count), [](const Desc& each) { return describe(each); });
}

class PythonPlugin final : public nv::IPluginV3,
                           nv::IPluginV3OneCore,
                           nv::IPluginV3OneBuild,
                           nv::IPluginV3OneRuntime {
 public:
  /// Call it with the GIL.
  explicit PythonPlugin(nb::object adapter)
      : key_(key_from(adapter)), adapter_(adapter.release()) {}
  ~PythonPlugin() override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire held;
    adapter_.dec_ref();
  }

  nv::InterfaceInfo getInterfaceInfo() const override { return IPluginV3::getInterfaceInfo(); }
  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) override {
    if (type == nv::PluginCapabilityType::kCORE) return static_cast<IPluginV3OneCore*>(this);
    if (type == nv::PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    return static_cast<IPluginV3OneRuntime*>(this);
  }
  IPluginV3* clone() override {
    return in_python([&] { return new PythonPlugin(adapter_.attr("clone")()); });
  }
  const char* getPluginName() const override { return key_.name.c_str(); }
  const char* getPluginVersion() const override { return key_.version.c_str(); }
  const char* getPluginNamespace() const override { return key_.space.c_str(); }

  // Building

  int32_t getNbOutputs() const override {
    return in_python([&] { return nb::cast<int32_t>(adapter_.attr("output_count")()); });
  }

  int32_t getOutputDataTypes(nv::DataType* outputs, int32_t output_count,
                             const nv::DataType* inputs, int32_t input_count) const override {
    return in_python([&] {
      const nb::list given = list_of(std::span(inputs, input_count),
                                     [](nv::DataType type) { return static_cast<int>(type); });
      const nb::object types = adapter_.attr("output_types")(given);
      for (int32_t i = 0; i < output_count; ++i)
        outputs[i] = static_cast<nv::DataType>(nb::cast<int>(types[i]));
      return 0;
    });
  }

  /// The adapter writes down what the plugin asks for, and this asks the builder for the same.
  int32_t getOutputShapes(const nv::DimsExprs* inputs, int32_t input_count,
                          const nv::DimsExprs* shape_inputs, int32_t shape_input_count,
                          nv::DimsExprs* outputs, int32_t output_count,
                          nv::IExprBuilder& builder) override {
    std::vector<const nv::IDimensionExpr*> terms;
    std::vector<Dims> shapes(input_count + shape_input_count);
    for (int32_t i = 0; i < std::ssize(shapes); ++i) {
      const nv::DimsExprs& sizes = i < input_count ? inputs[i] : shape_inputs[i - input_count];
      for (const nv::IDimensionExpr* size : std::span(sizes.d, sizes.nbDims)) {
        terms.push_back(size);
        shapes[i].push_back(size->isConstant() ? size->getConstantValue() : -1);
      }
    }
    return in_python([&] {
      const nb::object answer = adapter_.attr("output_shapes")(shapes, input_count);
      for (const Dims& step : nb::cast<std::vector<Dims>>(answer[0])) {
        if (step.size() == 1) {
          terms.push_back(builder.constant(step[0]));
        } else if (step.size() == 2) {
          terms.push_back(
              builder.declareSizeTensor(step[0], *terms.at(step[1]), *terms.at(step[1])));
        } else {
          terms.push_back(builder.operation(static_cast<nv::DimensionOperation>(step.at(0)),
                                            *terms.at(step[1]), *terms.at(step[2])));
        }
      }
      for (int32_t i = 0; i < output_count; ++i) {
        const nv::Dims64 axes = tensorrt::to_nv(nb::cast<Dims>(answer[1][i]));
        outputs[i].nbDims = axes.nbDims;
        for (int32_t axis = 0; axis < axes.nbDims; ++axis)
          outputs[i].d[axis] = terms.at(axes.d[axis]);
      }
      return 0;
    });
  }

  bool supportsFormatCombination(int32_t position, const PluginRange* all, int32_t inputs,
                                 int32_t outputs) override {
    return in_python([&] {
      return nb::cast<bool>(
          adapter_.attr("supports")(position, describe_all(all, inputs + outputs), inputs));
    });
  }
  int32_t configurePlugin(const PluginRange* in, int32_t inputs, const PluginRange* out,
                          int32_t outputs) override {
    return in_python([&] {
      return adapter_.attr("configure")(describe_all(in, inputs), describe_all(out, outputs)), 0;
    });
  }
  size_t getWorkspaceSize(const PluginRange* in, int32_t inputs, const PluginRange* out,
                          int32_t outputs) const override {
    return in_python([&] {
      return nb::cast<size_t>(
          adapter_.attr("workspace")(describe_all(in, inputs), describe_all(out, outputs)));
    });
  }
  int32_t getNbTactics() override { return 1; }
  int32_t getValidTactics(int32_t* tactics, int32_t /*count*/) override {
    return in_python(
        [&] { return *tactics = nb::cast<int32_t>(adapter_.attr("first_tactic")()), 0; });
  }
  const nv::PluginFieldCollection* getFieldsToSerialize() override {
    saved_ = in_python([&] { return fields_from_python(adapter_.attr("fields")()); });
    return saved_.collection();
  }

  // Running

  IPluginV3* attachToContext(nv::IPluginResourceContext* /*context*/) override {
    return in_python([&] { return new PythonPlugin(adapter_.attr("attach")()); });
  }
  int32_t setTactic(int32_t tactic) override {
    return in_python([&] { return adapter_.attr("set_tactic")(tactic), 0; });
  }
  int32_t onShapeChange(const PluginDesc* in, int32_t inputs, const PluginDesc* out,
                        int32_t outputs) override {
    inputs_ = inputs;
    outputs_ = outputs;
    return in_python([&] {
      return adapter_.attr("set_shapes")(describe_all(in, inputs), describe_all(out, outputs)), 0;
    });
  }
  int32_t enqueue(const PluginDesc* /*in*/, const PluginDesc* /*out*/, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) override {
    return in_python([&] {
      adapter_.attr("enqueue")(list_of(std::span(inputs, inputs_), to_address),
                               list_of(std::span(outputs, outputs_), to_address),
                               to_address(workspace), to_address(stream));
      return 0;
    });
  }

 private:
  tensorrt::PluginKey key_;
  nb::handle adapter_;
  PluginFields saved_;
  size_t inputs_ = 0;
  size_t outputs_ = 0;
};

class PythonCreator final : public nv::IPluginCreatorV3One {
 public:
  explicit PythonCreator(nb::object adapter)
      : key_(key_from(adapter)),
        names_(fields_from_python(adapter.attr("field_names")())),
        adapter_(std::move(adapter)) {}

  const char* getPluginName() const override { return key_.name.c_str(); }
  const char* getPluginVersion() const override { return key_.version.c_str(); }
  const char* getPluginNamespace() const override { return key_.space.c_str(); }
  const nv::PluginFieldCollection* getFieldNames() override { return collection_; }
  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* given,
                              nv::TensorRTPhase phase) override {
    return in_python([&] {
      const nb::list fields =
          list_of(std::span(given->fields, given->nbFields), [](const nv::PluginField& field) {
            const nb::bytes data(field.data, tensorrt::size_in_bytes(field.type, field.length));
            return nb::make_tuple(to_text(field.name), data, static_cast<int>(field.type));
          });
      return new PythonPlugin(
          adapter_.attr("create")(to_text(name), fields, static_cast<int>(phase)));
    });
  }

 private:
  tensorrt::PluginKey key_;
  PluginFields names_;
  const nv::PluginFieldCollection* collection_ = names_.collection();
  nb::object adapter_;
};

}  // namespace

void bind_tensorrt_python_plugins(nb::module_& module) {
  // The registry keeps it for ever.
  module.def("register_creator", [](nb::object adapter) {
    auto creator = std::make_unique<PythonCreator>(std::move(adapter));
    return tensorrt::plugin_registry().registerCreator(*creator, creator->getPluginNamespace()) &&
           creator.release() != nullptr;
  });
  module.def("add_python_plugin_layer", [](tensorrt::Network& network, int type,
                                           const std::vector<size_t>& inputs, int64_t shape_inputs,
                                           nb::object adapter) {
    const auto plugin = tensorrt::adopt_plugin(new PythonPlugin(std::move(adapter)));
    return network.add_layer(static_cast<tensorrt::LayerType>(type), {inputs.begin(), inputs.end()},
                             {.count = shape_inputs, .plugin = plugin});
  });
}

}  // namespace quench::python
