// quenchrt._native: the C++ API, for the quenchrt package alone. See _native.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <quench/errors.h>
#include <quench/quench.h>

#include "accuracy.h"
#include "call.h"
#include "cli/cli.h"
#include "cli/trtexec/trtexec.h"
#include "conversions.h"
#include "model.h"
#include "sequence.h"
#include "signals.h"
#include "snapshot.h"
#include "tensorrt.h"
#include "weights.h"

namespace quench::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// Lets Ctrl-C stop a build.
void on_progress(std::string_view /*phase*/, int /*done*/, int /*total*/) { check_signals(); }

nb::list describe(const std::vector<TensorInfo>& ports) {
  nb::list list;
  for (const TensorInfo& port : ports) {
    nb::list shape;
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      const int64_t size = port.shape[axis];
      shape.append(size >= 0 ? nb::cast(size) : to_text(port.axis_names[axis]));
    }
    list.append(nb::make_tuple(to_text(port.name), to_string(port.dtype), nb::tuple(shape)));
  }
  return list;
}

const char* kind_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::null_pointer:
      return "null_pointer";
    case ErrorKind::needs_constant_input:
      return "needs_constant_input";
    default:
      return "other";
  }
}

void set_details(nb::handle error, const ErrorDetails& details) {
  error.attr("kind") = kind_name(details.kind);
  error.attr("node") = details.node;
  error.attr("tensors") = nb::tuple(list_of(details.tensors, to_text));
}

void bind_error(nb::module_& module) {
  PyObject* type = PyErr_NewExceptionWithDoc(
      "quenchrt.Error", "A refusal or failure. The message names the cause.", nullptr, nullptr);
  module.attr("Error") = nb::handle(type);
  set_details(type, {});
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* error_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          const nb::handle raised = static_cast<PyObject*>(error_type);
          const nb::object instance = raised(to_text(error.what()));
          set_details(instance, details_of(error));
          PyErr_SetObject(raised.ptr(), instance.ptr());
        }
      },
      type);
}

nb::class_<BuildOptions> bind_options(nb::module_& module) {
  nb::class_<ShapeRange>(module, "ShapeRange").def(nb::init<Dims, Dims, Dims>());

  return nb::class_<BuildOptions>(module, "Options")
      .def("__init__",
           [](BuildOptions* self) { (new (self) BuildOptions)->progress = on_progress; })
      .def_rw("device", &BuildOptions::device)
      .def_rw("dump_folder", &BuildOptions::dump_folder)
      .def_rw("ignore_code", &BuildOptions::ignore_code)
      .def_rw("seed", &BuildOptions::seed)
      .def_rw("profiles", &BuildOptions::profiles)
      .def_rw("state", &BuildOptions::state)
      .def_rw("compact", &BuildOptions::compact)
      .def_rw("effort", &BuildOptions::effort)
      .def_rw("workspace_limit", &BuildOptions::workspace_limit)
      .def_prop_rw(
          "precision", [](const BuildOptions& self) { return to_string(self.precision); },
          [](BuildOptions& self, std::string_view name) {
            self.precision = parse_precision(name);
          });
}

/// Each takes a path, or the content of a file.
void bind_sources(nb::module_& module) {
  module.def(
      "load",
      [](const Buffer& plan, const BuildOptions& options) {
        return Engine::deserialize(bytes_of(plan), options);
      },
      WithoutGil());
  module.def(
      "load",
      [](const Path& plan, const BuildOptions& options) { return Engine::load(plan, options); },
      WithoutGil());
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def_prop_ro("inputs", [](const Engine& self) { return describe(self.inputs()); })
      .def_prop_ro("outputs", [](const Engine& self) { return describe(self.outputs()); })
      .def_prop_ro("precision", [](const Engine& self) { return to_string(self.precision()); })
      .def_prop_ro("device", &Engine::device)
      .def_prop_ro("cuda_ordinal", &Engine::cuda_ordinal)
      .def_prop_ro("optional_inputs",
                   [](const Engine& self) {
                     nb::list names;
                     for (const std::string& name : self.optional_inputs())
                       names.append(to_text(name));
                     return names;
                   })
      .def(
          "with_inputs",
          [](const Engine& self, const std::vector<std::string>& names) {
            Engine wider = self;
            heeding_signals([&] { wider = self.with_inputs(names); });
            return wider;
          },
          WithoutGil())
      .def_prop_ro("state",
                   [](const Engine& self) {
                     nb::dict names;
                     for (const auto& [output, input] : self.state())
                       names[to_text(output)] = to_text(input);
                     return names;
                   })
      .def("save", &Engine::save, WithoutGil())
      .def("serialize", serialize<Engine>)
      .def(
          "inspect",
          [](const Engine& self, const Shapes& shapes) {
            Report report;
            heeding_signals([&] { report = self.inspect(shapes); });
            return to_json(self, report);
          },
          WithoutGil());

  module.def(
      "address_of",
      [](const InputArray& array) { return reinterpret_cast<uintptr_t>(array.data()); },
      nb::arg().noconvert());
  nb::class_<PendingCall>(module, "PendingCall")
      .def(nb::init<const Engine&, std::vector<InputArray>, std::optional<uintptr_t>>(), "engine"_a,
           "inputs"_a.noconvert(), "stream"_a.none())
      .def_prop_ro("output_shapes", &PendingCall::output_shapes)
      .def("run", &PendingCall::run)
      .def("run_allocating", &PendingCall::run_allocating)
      .def("profile", &PendingCall::profile);
}

/// The arguments come as bytes, since file names need not be UTF-8.
std::vector<std::string> decode(const std::vector<nb::bytes>& encoded) {
  std::vector<std::string> arguments;
  for (const nb::bytes& argument : encoded) arguments.emplace_back(argument.c_str());
  return arguments;
}

}  // namespace

NB_MODULE(_native, module) {
  // An engine that a daemon thread still holds at exit is not worth a warning.
  nb::set_leak_warnings(false);
  module.attr("version") = version();
  using Arguments = const std::vector<nb::bytes>&;
  module.def("run_cli", [](Arguments arguments) { return cli::run(decode(arguments)); });
  module.def("is_plan", &Engine::is_plan);
  module.def("run_trtexec", [](Arguments arguments) { return trtexec::run(decode(arguments)); });
  bind_error(module);
  nb::class_<BuildOptions> options = bind_options(module);
  bind_engine(module);
  bind_sequence(module);
  bind_snapshot(module);
  bind_sources(module);
  bind_model(module);
  bind_weights(module);
  bind_tensorrt_runtime(module);
  bind_tensorrt_builder(module);
  bind_tensorrt_refitter(module);
  bind_accuracy(module, options);
}

}  // namespace quench::python
