#include "accuracy.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <quench/accuracy.h>

#include "base/error.h"
#include "base/log.h"
#include "cli/samples.h"
#include "conversions.h"

namespace quench::python {
namespace {

using namespace nb::literals;

std::optional<Precision> to_precision(const std::optional<std::string>& name) {
  return name ? std::optional(parse_precision(*name)) : std::nullopt;
}

void add_array(Sample& sample, const std::string& name, const std::string& dtype, const Dims& shape,
               const Buffer& bytes) {
  const auto copy =
      std::make_shared<std::vector<uint8_t>>(bytes.data(), bytes.data() + bytes.size());
  const Array& array = sample.feeds[name] = {dtype_named(dtype), shape, copy->data(), copy};
  ensure(size_in_bytes(array.dtype, shape) == copy->size(), "an array has its shape's size");
}

void bind_options(nb::class_<BuildOptions>& options) {
  options.def_rw("tolerance", &BuildOptions::tolerance)
      .def_rw("samples", &BuildOptions::samples)
      .def("set_calibration",
           [](BuildOptions& self, std::string_view name) {
             self.calibration = parse_calibration(name);
           })
      .def(
          "set_node_precision",
          [](BuildOptions& self, const nb::bytes& node,
             const std::optional<std::string>& arithmetic,
             const std::optional<std::string>& result) {
            self.node_precisions[from_bytes(node)] = {to_precision(arithmetic),
                                                      to_precision(result)};
          },
          "node"_a, "arithmetic"_a.none(), "result"_a.none());
}

}  // namespace

void bind_accuracy(nb::module_& module, nb::class_<BuildOptions>& options) {
  nb::class_<Sample>(module, "Sample").def(nb::init<>()).def("add", add_array);
  bind_options(options);
  module.def("read_samples", cli::read_samples, WithoutGil());
  module.def("model_of", [](const Engine& engine) { return engine.model(); });
  module.def(
      "check",
      [](const Engine& engine, const BuildOptions& options) {
        const CheckReport report = check(engine, {options, options.tolerance, options.samples});
        for (const std::string& warning : report.warnings) Log().write(Severity::warning, warning);
        return to_json(report);
      },
      WithoutGil());
}

}  // namespace quench::python
