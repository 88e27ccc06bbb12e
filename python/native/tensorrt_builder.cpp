#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conversions.h"
#include "tensorrt.h"
#include "tensorrt/builder.h"
#include "tensorrt/calibration.h"
#include "tensorrt/progress.h"

namespace quench::python {
namespace {

using tensorrt::BuilderConfig;
using tensorrt::Network;
using tensorrt::OptimizationProfile;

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
      .def_rw("max_batch_size", &BuilderConfig::max_batch_size)
      .def_rw("profiles", &BuilderConfig::profiles)
      .def_rw("calibration_profile", &BuilderConfig::calibration_profile)
      .def_rw("timing_cache", &BuilderConfig::timing_cache)
      .def("set_verbosity", [](BuilderConfig& self, int verbosity) {
        self.verbosity = static_cast<tensorrt::ProfilingVerbosity>(verbosity);
      });
}

// The build calls these without the GIL, and works on a copy of the network, which no other thread
// can edit.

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
                                   nb::callable logger, nb::handle calibrator, nb::handle monitor,
                                   nb::handle allocator) {
  PythonCalibrator python_calibrator(calibrator);
  PythonMonitor python_monitor(monitor);
  if (!calibrator.is_none()) config.calibrator = &python_calibrator;
  if (!monitor.is_none()) config.progress_monitor = &python_monitor;
  const LoadOptions options = tensorrt_options(std::move(logger), allocator);
  return without_gil([&, copy = network] { return build_engine(copy, config, options); });
}

}  // namespace

void bind_tensorrt_builder(nb::module_& module) {
  bind_tensorrt_network(module);
  bind_tensorrt_plugins(module);
  bind_config(module);
  module.def("check_network", [](const Network& network) {
    without_gil([copy = network] { tensorrt::check_network(copy); });
  });
  module.def("build_network", build_network, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg().none());
}

}  // namespace quench::python
