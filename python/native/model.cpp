#include "model.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "tensorrt/conventions.h"

namespace quench::python {
namespace {

/// The name crosses as bytes, so that one which is not UTF-8 comes back the same.
nb::tuple describe_port(const ModelPort& port) {
  const nb::object dtype =
      port.dtype ? nb::cast(to_string(tensorrt::binding_type(*port.dtype))) : nb::none();
  return nb::make_tuple(to_bytes(port.tensor), dtype, port.shape);
}

void set_outputs(Model& model, const std::vector<nb::bytes>& tensors) {
  std::vector<ModelPort> outputs;
  for (const nb::bytes& name : tensors) outputs.push_back({from_bytes(name), from_bytes(name)});
  model.set_ports(model.inputs(), outputs);
}

}  // namespace

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static("read", &Model::read, WithoutGil())
      .def_static(
          "parse",
          [](const Buffer& bytes, const std::optional<std::filesystem::path>& folder) {
            return Model::parse(bytes_of(bytes), folder);
          },
          nb::arg(), nb::arg().none(), WithoutGil())
      .def("inputs", [](const Model& self) { return list_of(self.inputs(), describe_port); })
      .def("outputs", [](const Model& self) { return list_of(self.outputs(), describe_port); })
      .def("set_outputs", set_outputs);
  module.def("build_model", &Engine::build, WithoutGil());
}

}  // namespace quench::python
