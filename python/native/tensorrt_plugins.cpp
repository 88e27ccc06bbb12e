#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "tensorrt.h"
#include "tensorrt/network.h"
#include "tensorrt/plugins/registry.h"

namespace quench::python {
namespace {

namespace nv = nvinfer1;
using tensorrt::PluginKey;

/// The registry does not own a creator, so this holds its key, and looks it up for each use.
struct CreatorHandle {
  PluginKey key;
  nv::IPluginCreatorInterface& get() const { return tensorrt::creator_for(key); }
};

/// The plugin may point into the fields.
struct PluginHandle {
  std::shared_ptr<tensorrt::PluginFields> fields;
  std::shared_ptr<tensorrt::Plugin> plugin;
};

nb::tuple key_to_python(const PluginKey& key) {
  return nb::make_tuple(to_text(key.name), to_text(key.version), to_text(key.space));
}

nb::list describe_fields(const CreatorHandle& creator) {
  nb::list fields;
  const nv::PluginFieldCollection* all = tensorrt::field_names_of(creator.get());
  for (int32_t i = 0; all != nullptr && all->fields != nullptr && i < all->nbFields; ++i) {
    const nv::PluginField& field = all->fields[i];
    fields.append(
        nb::make_tuple(to_text(tensorrt::text_or_empty(field.name)), static_cast<int>(field.type)));
  }
  return fields;
}

PluginHandle create_from_python(const CreatorHandle& creator, const std::string& name,
                                nb::handle given) {
  const auto fields = std::make_shared<tensorrt::PluginFields>(fields_from_python(given));
  return {fields, tensorrt::create_plugin(creator.get(), name, *fields)};
}

size_t add_plugin_layer(tensorrt::Network& network,
                        const std::vector<std::optional<size_t>>& inputs, int64_t shape_inputs,
                        const PluginHandle& handle) {
  const auto own =
      std::make_shared<PluginHandle>(PluginHandle{handle.fields, handle.plugin->clone()});
  using enum tensorrt::LayerType;
  return network.add_layer(own->plugin->is_v3() ? plugin_v3 : plugin_v2, inputs,
                           {.count = shape_inputs, .plugin = {own, own->plugin.get()}});
}

std::vector<CreatorHandle> all_creators() {
  int32_t count = 0;
  nv::IPluginCreatorInterface* const* all = tensorrt::plugin_registry().getAllCreators(&count);
  std::vector<CreatorHandle> creators;
  for (int32_t i = 0; i < count; ++i) {
    PluginKey key = tensorrt::key_of(*all[i]);
    // REGISTER_TENSORRT_PLUGIN overrules the namespace that a V3 creator gives.
    if (tensorrt::find_creator(key) != all[i]) key.space.clear();
    if (tensorrt::find_creator(key) == all[i]) creators.push_back({std::move(key)});
  }
  return creators;
}

}  // namespace

tensorrt::PluginFields fields_from_python(nb::handle given) {
  tensorrt::PluginFields fields;
  for (const nb::handle field : given) {
    const auto label = nb::cast<std::string>(field[0]);
    const auto data = nb::cast<nb::bytes>(field[1]);
    const auto type = static_cast<nv::PluginFieldType>(nb::cast<int>(field[2]));
    const auto length = nb::cast<int32_t>(field[3]);
    if (tensorrt::size_in_bytes(type, length) > data.size()) {
      fail("field \"{}\" has {} bytes, too few for {} values of its type", label, data.size(),
           length);
    }
    fields.add({label.c_str(), data.data(), type, length});
  }
  return fields;
}

void bind_tensorrt_plugins(nb::module_& module) {
  tensorrt::plugin_registry();  // From now on models may use plugins, however they are built.

  nb::class_<PluginHandle>(module, "Plugin")
      .def("key", [](const PluginHandle& self) { return key_to_python(self.plugin->key()); })
      .def("output_count", [](const PluginHandle& self) { return self.plugin->output_count(); });
  nb::class_<CreatorHandle>(module, "PluginCreator")
      .def("key", [](const CreatorHandle& self) { return key_to_python(self.key); })
      .def("is_v2",
           [](const CreatorHandle& self) { return tensorrt::as_v2_creator(self.get()) != nullptr; })
      .def("fields", describe_fields)
      .def("create", create_from_python);
  bind_tensorrt_python_plugins(module);
  module.def("plugin_creators", all_creators);
  module.def("add_plugin_layer", add_plugin_layer);
  module.def("load_plugin_library", [](const nb::bytes& path) {
    return to_address(tensorrt::load_plugin_library(from_bytes(path)));
  });
}

}  // namespace quench::python
