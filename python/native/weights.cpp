#include "weights.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "signals.h"

namespace quench::python {
namespace {

/// A name, an element type, a shape and the address of the elements.
using GivenWeight = std::tuple<std::string, std::string, Dims, uintptr_t>;

template <typename... Arguments>
nb::object refit_heeding_signals(const Engine& engine, const Arguments&... arguments) {
  RefitReport report;
  without_gil([&] { heeding_signals([&] { report = engine.refit(arguments...); }); });
  return report.rebuilt ? to_text(report.reason) : nb::none();
}

nb::object refit_arrays(const Engine& engine, const std::vector<GivenWeight>& given,
                        std::optional<uintptr_t> stream) {
  NamedArrays arrays;
  for (const auto& [name, dtype, shape, address] : given) {
    arrays[name] = {dtype_named(dtype), shape, to_pointer(address)};
  }
  return refit_heeding_signals(engine, arrays,
                               stream ? std::optional(to_pointer(*stream)) : std::nullopt);
}

nb::tuple describe_weight(const WeightInfo& weight) {
  return nb::make_tuple(to_text(weight.name), to_string(weight.dtype),
                        nb::tuple(nb::cast(weight.shape)));
}

}  // namespace

void bind_weights(nb::module_& module) {
  module.def("weights_of",
             [](const Engine& engine) { return list_of(engine.weights(), describe_weight); });
  module.def("refit_arrays", refit_arrays, nb::arg(), nb::arg(), nb::arg().none());
  module.def("refit_model", refit_heeding_signals<Model>);
}

}  // namespace quench::python
