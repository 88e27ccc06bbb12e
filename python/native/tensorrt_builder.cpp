#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "tensorrt.h"
#include "tensorrt/builder.h"
#include "tensorrt/calibration.h"
#include "tensorrt/layer_type.h"
#include "tensorrt/parser.h"
#include "tensorrt/progress.h"

namespace quench::python {
namespace {

using tensorrt::BuilderConfig;
using tensorrt::from_data_type;
using tensorrt::Layer;
using tensorrt::Network;
using tensorrt::NetworkTensor;
using tensorrt::OptimizationProfile;
using tensorrt::to_data_type;

// Networks. Work without the GIL is done on a copy, which no other thread can edit.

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
      .def_rw("dynamic_range", &NetworkTensor::dynamic_range, nb::for_setter(nb::arg().none()))
      .def("set_dynamic_range", &NetworkTensor::set_dynamic_range)
      .def("largest_magnitude", &NetworkTensor::largest_magnitude)
      .def("set_dtype", [](NetworkTensor& self, int type) { self.dtype = from_data_type(type); });

  bind_named<Layer>(module, "Layer")
      .def_ro("inputs", &Layer::inputs)
      .def_ro("outputs", &Layer::outputs)
      .def("op_type", [](const Layer& self) { return to_text(self.op_type); })
      .def("type",
           [](const Layer& self) { return static_cast<int>(tensorrt::layer_type(self.op_type)); })
      .def("precision",
           [](const Layer& self) {
             return self.precision ? nb::cast(to_data_type(*self.precision)) : nb::none();
           })
      .def("output_type",
           [](const Layer& self, int64_t output) {
             const auto found = self.output_types.find(output);
             return found == self.output_types.end() ? nb::none()
                                                     : nb::cast(to_data_type(found->second));
           })
      .def("reset_precision", [](Layer& self) { self.precision.reset(); })
      .def("reset_output_type",
           [](Layer& self, int64_t output) { self.output_types.erase(output); });
}

template <typename Parse>
nb::list parse_into(Network& network, Parse parse) {
  Network filled = network;
  const auto errors = without_gil([&] { return parse(filled); });
  if (errors.empty()) network = std::move(filled);
  return list_of(errors, [](const tensorrt::ParserError& error) {
    return nb::make_tuple(static_cast<int>(error.code), to_text(error.description), error.node,
                          to_text(error.node_name), to_text(error.node_operator),
                          to_text(error_text(error)));
  });
}

void bind_network(nb::module_& module) {
  using Path = std::filesystem::path;
  bind_named<Network>(module, "Network")
      .def(nb::init<uint64_t>())
      .def("flags", &Network::flags)
      .def("tensor", &Network::tensor, nb::rv_policy::reference_internal)
      .def("layer", &Network::layer, nb::rv_policy::reference_internal)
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
      .def("set_shape", &Network::set_shape)
      .def("mark_output", &Network::mark_output)
      .def("unmark_output", &Network::unmark_output)
      .def("set_precision",
           [](Network& self, size_t id, int type) { self.set_precision(id, from_data_type(type)); })
      .def("set_output_type",
           [](Network& self, size_t id, int64_t output, int type) {
             self.set_output_type(id, output, from_data_type(type));
           })
      .def("add_identity", [](Network& self, size_t id) { return self.add_cast(id, std::nullopt); })
      .def("add_cast", [](Network& self, size_t id,
                          int type) { return self.add_cast(id, from_data_type(type)); })
      .def("parse",
           [](Network& self, const Buffer& model, const Path& path) {
             return parse_into(
                 self, [&](Network& copy) { return parse_onnx(copy, bytes_of(model), path); });
           })
      .def("parse_file", [](Network& self, const Path& path) {
        return parse_into(self, [&](Network& copy) { return parse_onnx_file(copy, path); });
      });
}

// Configs

nb::list corners_for(const Profile& profile, const std::string& input) {
  return profile.contains(input) ? corners_of(profile.at(input)) : nb::list();
}

void bind_config(nb::module_& module) {
  nb::class_<TimingCache>(module, "TimingCache")
      .def(nb::init<>())
      .def("serialize", serialize<TimingCache>)
      .def("merge", &TimingCache::merge);
  module.def("create_timing_cache", [](const Buffer& bytes, nb::callable logger) {
    return tensorrt::create_timing_cache(bytes_of(bytes), Log(to_log_sink(std::move(logger))));
  });

  nb::class_<OptimizationProfile>(module, "OptimizationProfile")
      .def(nb::init<>())
      .def("set_shape", &OptimizationProfile::set_shape)
      .def("set_values", &OptimizationProfile::set_values)
      .def("shapes", [](const OptimizationProfile& self,
                        const std::string& input) { return corners_for(self.shapes(), input); })
      .def("values", [](const OptimizationProfile& self, const std::string& input) {
        return corners_for(self.values(), input);
      });

  nb::class_<BuilderConfig>(module, "BuilderConfig")
      .def(nb::init<>())
      .def_rw("flags", &BuilderConfig::flags)
      .def_rw("optimization_level", &BuilderConfig::optimization_level)
      .def_rw("workspace_limit", &BuilderConfig::workspace_limit)
      .def_rw("prefers_dla", &BuilderConfig::prefers_dla)
      .def_rw("profiles", &BuilderConfig::profiles)
      .def_rw("calibration_profile", &BuilderConfig::calibration_profile)
      .def_rw("timing_cache", &BuilderConfig::timing_cache)
      .def("set_verbosity", [](BuilderConfig& self, int verbosity) {
        self.verbosity = static_cast<tensorrt::ProfilingVerbosity>(verbosity);
      });
}

// The build, which calls these without the GIL.

/// Over a quenchrt.tensorrt._callbacks.CalibratorAdapter.
class PythonCalibrator : public tensorrt::Int8Calibrator {
 public:
  explicit PythonCalibrator(nb::handle adapter) : adapter_(adapter) {}

  tensorrt::CalibrationAlgorithm algorithm() override {
    const nb::gil_scoped_acquire held;
    return static_cast<tensorrt::CalibrationAlgorithm>(nb::cast<int>(adapter_.attr("algorithm")()));
  }

  int64_t batch_size() override {
    const nb::gil_scoped_acquire held;
    return nb::cast<int64_t>(adapter_.attr("batch_size")());
  }

  std::vector<const void*> next_batch(const std::vector<std::string>& inputs) override {
    const nb::gil_scoped_acquire held;
    std::vector<const void*> batch;
    const nb::object addresses = adapter_.attr("next_batch")(list_of(inputs, to_text));
    for (const nb::handle each : addresses) batch.push_back(to_pointer(nb::cast<uintptr_t>(each)));
    return batch;
  }

  std::string read_cache() override {
    const nb::gil_scoped_acquire held;
    return from_bytes(nb::cast<nb::bytes>(adapter_.attr("read_cache")()));
  }

  void write_cache(const std::string& cache) override {
    const nb::gil_scoped_acquire held;
    adapter_.attr("write_cache")(to_bytes(cache));
  }

 private:
  nb::handle adapter_;
};

/// Over an IProgressMonitor.
class PythonMonitor : public tensorrt::ProgressMonitor {
 public:
  explicit PythonMonitor(nb::handle monitor) : monitor_(monitor) {}

  void phase_start(const std::string& phase, const std::optional<std::string>& parent,
                   int steps) override {
    const nb::gil_scoped_acquire held;
    monitor_.attr("phase_start")(phase, parent, steps);
  }

  bool step_complete(const std::string& phase, int step) override {
    const nb::gil_scoped_acquire held;
    return !monitor_.attr("step_complete")(phase, step).is(nb::bool_(false));
  }

  void phase_finish(const std::string& phase) override {
    const nb::gil_scoped_acquire held;
    monitor_.attr("phase_finish")(phase);
  }

 private:
  nb::handle monitor_;
};

tensorrt::CudaEngine build_network(const Network& network, BuilderConfig config,
                                   nb::callable logger, nb::handle calibrator, nb::handle monitor) {
  PythonCalibrator python_calibrator(calibrator);
  PythonMonitor python_monitor(monitor);
  if (!calibrator.is_none()) config.calibrator = &python_calibrator;
  if (!monitor.is_none()) config.progress_monitor = &python_monitor;
  const LoadOptions options = tensorrt_options(std::move(logger));
  return without_gil([&, copy = network] { return build_engine(copy, config, options); });
}

}  // namespace

void bind_tensorrt_builder(nb::module_& module) {
  bind_network_parts(module);
  bind_network(module);
  bind_config(module);
  module.def("build_network", build_network, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
}

}  // namespace quench::python
