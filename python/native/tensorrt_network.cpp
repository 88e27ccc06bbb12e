#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "conversions.h"
#include "engine/front_ends.h"
#include "tensorrt.h"
#include "tensorrt/network.h"
#include "tensorrt/parser.h"

namespace quench::python {
namespace {

using tensorrt::from_data_type;
using tensorrt::Layer;
using tensorrt::LayerSettings;
using tensorrt::Network;
using tensorrt::NetworkTensor;
using tensorrt::Parser;
using tensorrt::to_data_type;
using tensorrt::Weights;

// Layers' settings

/// Weights are their type, address and count.
template <typename T>
T setting_from(nb::handle value) {
  if constexpr (std::is_same_v<T, Weights>) {
    return {from_data_type(nb::cast<int>(value[0])), to_pointer(nb::cast<uintptr_t>(value[1])),
            nb::cast<int64_t>(value[2])};
  } else if constexpr (std::is_same_v<T, std::optional<DType>>) {
    return from_data_type(nb::cast<int>(value));
  } else if constexpr (std::is_same_v<T, std::optional<Scalar>>) {
    return nb::isinstance<nb::int_>(value) ? Scalar(nb::cast<int64_t>(value))
                                           : Scalar(nb::cast<double>(value));
  } else {
    return nb::cast<T>(value);
  }
}

template <typename T>
nb::object setting_to_python(const T& value) {
  if constexpr (std::is_same_v<T, Weights>) {
    return nb::make_tuple(to_data_type(value.dtype), to_address(value.values), value.count);
  } else if constexpr (std::is_same_v<T, std::optional<DType>>) {
    return value ? nb::cast(to_data_type(*value)) : nb::none();
  } else if constexpr (std::is_same_v<T, std::optional<Scalar>>) {
    return std::visit([](auto number) { return nb::cast(number); }, value.value_or(0.0));
  } else {
    return nb::cast(value);
  }
}

nb::object get_setting(const Network& network, size_t layer, std::string_view name) {
  const LayerSettings settings = network.settings_of(layer);
  return std::visit([&](auto field) { return setting_to_python(settings.*field); },
                    tensorrt::setting_named(name));
}

void set_setting(Network& network, size_t layer, std::string_view name, nb::handle value) {
  std::visit([&]<typename T>(
                 T LayerSettings::*field) { network.set(layer, field, setting_from<T>(value)); },
             tensorrt::setting_named(name));
}

size_t add_layer(Network& network, int type, std::vector<std::optional<size_t>> inputs,
                 const nb::dict& given, std::optional<size_t> construct) {
  LayerSettings settings;
  for (const auto& entry : given) {
    std::visit([&]<typename T>(
                   T LayerSettings::*field) { settings.*field = setting_from<T>(entry.second); },
               tensorrt::setting_named(nb::cast<std::string_view>(entry.first)));
  }
  return network.add_layer(static_cast<tensorrt::LayerType>(type), std::move(inputs),
                           std::move(settings), construct);
}

// Networks

template <typename Named>
nb::class_<Named> bind_named(nb::module_& module, const char* name) {
  return nb::class_<Named>(module, name)
      .def_prop_rw(
          "name", [](const Named& self) { return to_text(self.name); },
          [](Named& self, const std::string& text) { self.name = text; });
}

void bind_network_parts(nb::module_& module) {
  bind_named<NetworkTensor>(module, "NetworkTensor")
      .def_rw("allowed_formats", &NetworkTensor::allowed_formats)
      .def_rw("axis_names", &NetworkTensor::axis_names)
      .def_rw("dynamic_range", &NetworkTensor::dynamic_range, nb::for_setter(nb::arg().none()))
      .def("set_dynamic_range", &NetworkTensor::set_dynamic_range)
      .def("largest_magnitude", &NetworkTensor::largest_magnitude);

  bind_named<Layer>(module, "Layer")
      .def_rw("metadata", &Layer::metadata)
      .def_ro("inputs", &Layer::inputs)
      .def_ro("outputs", &Layer::outputs)
      .def_ro("construct", &Layer::construct)
      .def("is_parsed", &Layer::is_parsed)
      .def("type", [](const Layer& self) { return static_cast<int>(self.type); })
      .def("precision", [](const Layer& self) { return setting_to_python(self.precision); })
      .def("output_type",
           [](const Layer& self, int64_t output) {
             const auto found = self.output_types.find(output);
             return found == self.output_types.end() ? nb::none()
                                                     : nb::cast(to_data_type(found->second));
           })
      .def("reset_precision", [](Layer& self) { self.precision.reset(); });

  bind_named<tensorrt::Construct>(module, "Construct");
}

void bind_network(nb::module_& module) {
  bind_named<Network>(module, "Network")
      .def(nb::init<uint64_t>())
      .def("flags", &Network::flags)
      .def("has_implicit_batch", &Network::has_implicit_batch)
      .def("tensor", &Network::tensor, nb::rv_policy::reference_internal)
      .def("layer", &Network::layer, nb::rv_policy::reference_internal)
      .def("construct", &Network::construct, nb::rv_policy::reference_internal)
      .def("tensor_count", [](const Network& self) { return self.tensors().size(); })
      .def("layer_count", [](const Network& self) { return self.layers().size(); })
      .def("inputs", &Network::inputs)
      .def("outputs", &Network::outputs)
      .def("input_at", &Network::input_at)
      .def("output_at", &Network::output_at)
      .def("layer_at", &Network::layer_at)
      .def("is_input", &Network::is_input)
      .def("is_output", &Network::is_output)
      .def("is_shape_tensor", &Network::is_shape_tensor)
      .def("dtype_of",
           [](const Network& self, size_t id) { return to_data_type(self.dtype_of(id)); })
      .def("shape_of", &Network::shape_of)
      .def("add_input",
           [](Network& self, const std::string& name, int type, const Dims& shape) {
             return self.add_input(name, from_data_type(type), shape);
           })
      .def("remove_tensor", &Network::remove_tensor)
      .def("set_shape", &Network::set_shape)
      .def("set_dtype",
           [](Network& self, size_t id, int type) { self.set_dtype(id, from_data_type(type)); })
      .def("mark_output", &Network::mark_output)
      .def("unmark_output", &Network::unmark_output)
      .def("mark_shape_output", &Network::mark_shape_output)
      .def("add_layer", add_layer, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("add_construct", &Network::add_construct)
      .def("set_input", &Network::set_input)
      .def("get", get_setting)
      .def("set", set_setting)
      .def("set_precision",
           [](Network& self, size_t id, int type) { self.set_precision(id, from_data_type(type)); })
      .def("set_output_type",
           [](Network& self, size_t id, int64_t output, int type) {
             self.set_output_type(id, output, from_data_type(type));
           })
      .def("reset_output_type", &Network::reset_output_type)
      .def("node_output", tensorrt::node_output);
}

// The parser

/// Without the GIL, and so on a copy, which no other thread can use.
template <typename Step>
nb::list take_step(Parser& parser, const Step& step) {
  Parser copy = parser;
  const std::vector<tensorrt::ParserError> errors = without_gil([&] { return step(copy); });
  parser = std::move(copy);
  return list_of(errors, [](const tensorrt::ParserError& error) {
    return nb::make_tuple(static_cast<int>(error.code), to_text(error.description), error.node,
                          to_text(error.node_name), to_text(error.node_operator),
                          to_text(error_text(error)));
  });
}

void bind_parser(nb::module_& module) {
  using Path = std::filesystem::path;
  nb::class_<Parser>(module, "Parser")
      .def(nb::init<>())
      .def("load",
           [](Parser& self, const Buffer& model, const Path& path) {
             return take_step(self, [&](Parser& copy) { return copy.load(bytes_of(model), path); });
           })
      .def("load_file",
           [](Parser& self, const Path& path) {
             return take_step(self, [&](Parser& copy) { return copy.load_file(path); });
           })
      .def("replace_initializer",
           [](Parser& self, const std::string& name, uintptr_t address, size_t size) {
             self.replace_initializer(name, {static_cast<std::byte*>(to_pointer(address)), size});
           })
      .def("parse",
           [](Parser& self, Network& network) {
             Network filled = network;
             nb::list errors = take_step(self, [&](Parser& copy) { return copy.parse(filled); });
             if (errors.empty()) network = std::move(filled);
             return errors;
           })
      .def("subgraphs", &Parser::subgraphs);
  module.def("supports_operator", supports_operator);
}

}  // namespace

void bind_tensorrt_network(nb::module_& module) {
  bind_network_parts(module);
  bind_network(module);
  bind_parser(module);
}

}  // namespace quench::python
