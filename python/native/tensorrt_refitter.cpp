#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "conversions.h"
#include "signals.h"
#include "tensorrt.h"
#include "tensorrt/network.h"
#include "tensorrt/refitter.h"

namespace quench::python {
namespace {

using tensorrt::Refitter;

nb::list describe_uses(const std::vector<const tensorrt::NamedWeight*>& uses) {
  return list_of(uses, [](const tensorrt::NamedWeight* use) {
    return nb::make_tuple(to_text(use->name), to_text(use->layer), static_cast<int>(use->role));
  });
}

/// Without the GIL, and so on a copy, which no other thread can change.
template <typename Work>
nb::list refit_on_copy(const Refitter& refitter, const Work& work) {
  std::vector<tensorrt::ParserError> errors;
  without_gil([&, copy = refitter] { heeding_signals([&] { errors = work(copy); }); });
  return list_of(errors, [](const tensorrt::ParserError& error) {
    return nb::make_tuple(static_cast<int>(error.code), to_text(error.description), error.node, "",
                          "", to_text(error.description));
  });
}

void bind_refitter(nb::module_& module) {
  using Self = const Refitter&;
  using Path = std::filesystem::path;
  nb::class_<Refitter>(module, "Refitter")
      .def(nb::init<tensorrt::CudaEngine>())
      .def("all_uses", [](Self self) { return describe_uses(self.all_uses()); })
      .def("missing_uses", [](Self self) { return describe_uses(self.missing_uses()); })
      .def("prototype",
           [](Self self, const std::string& name) {
             const tensorrt::Weights weights = self.prototype(name);
             return nb::make_tuple(tensorrt::to_data_type(weights.dtype), weights.count);
           })
      .def("name_of",
           [](Self self, const std::string& layer, int role) {
             return self.name_of(layer, static_cast<tensorrt::WeightsRole>(role));
           })
      .def("set",
           [](Refitter& self, const std::string& name, int type, uintptr_t address, int64_t count,
              bool on_device) {
             self.set(name,
                      {{tensorrt::from_data_type(type), to_pointer(address), count}, on_device});
           })
      .def("is_on_device",
           [](Self self, const std::string& name) { return self.get(name).on_device; })
      .def("unset", &Refitter::unset)
      .def(
          "refit",
          [](Self self, std::optional<uintptr_t> stream) {
            refit_on_copy(self, [&](Self copy) {
              copy.refit(stream ? std::optional(to_pointer(*stream)) : std::nullopt);
              return std::vector<tensorrt::ParserError>();
            });
          },
          nb::arg().none())
      .def("refit_from_bytes",
           [](Self self, const Buffer& model, const Path& path) {
             return refit_on_copy(
                 self, [&](Self copy) { return copy.refit_from_bytes(bytes_of(model), path); });
           })
      .def("refit_from_file", [](Self self, const Path& path) {
        return refit_on_copy(self, [&](Self copy) { return copy.refit_from_file(path); });
      });
}

}  // namespace

void bind_tensorrt_refitter(nb::module_& module) {
  using Engine = const tensorrt::CudaEngine&;
  using tensorrt::Network;
  bind_refitter(module);
  module.def(
      "serialize_engine",
      [](Engine engine, std::optional<bool> excludes_weights) {
        const std::vector<std::byte> plan =
            without_gil([&] { return tensorrt::serialize_engine(engine, excludes_weights); });
        return nb::bytes(plan.data(), plan.size());
      },
      nb::arg(), nb::arg().none());
  module.def("is_refittable", [](Engine engine) { return engine.refit_table().is_refittable; });
  module.def("strips_plan", [](Engine engine) { return engine.refit_table().strips_plan; });
  module.def("stripped_bytes", tensorrt::stripped_bytes);
  module.def("set_weights_name",
             [](Network& network, uintptr_t address, int64_t count, const std::string& name) {
               tensorrt::set_weights_name(network, to_pointer(address), count, name);
             });
  module.def("mark_refittable", tensorrt::mark_refittable);
  module.def("is_marked_refittable", [](const Network& network, const std::string& name) {
    return network.weight_labels.marked.contains(name);
  });
}

}  // namespace quench::python
