#include "tensorrt.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <mutex>

#include "base/error.h"
#include "base/fork.h"
#include "cli/tensorrt.h"
#include "cli/tensorrt_json.h"
#include "conversions.h"
#include "signals.h"

namespace quench::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;
using Addresses = std::vector<uintptr_t>;

// Models. Their names cross as bytes, so that those which are not UTF-8 come back the same.

using Port = std::tuple<nb::bytes, nb::bytes, std::optional<std::string>, std::optional<Dims>>;

template <typename Items, typename Convert>
nb::list list_of(const Items& items, Convert convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

std::optional<DType> optional_dtype(const std::optional<std::string>& name) {
  return name ? std::optional(dtype_named(*name)) : std::nullopt;
}

nb::object binding_type_name(std::optional<DType> dtype) {
  return dtype ? nb::cast(to_string(tensorrt::binding_type(*dtype))) : nb::none();
}

nb::tuple describe_port(const ModelPort& port) {
  return nb::make_tuple(to_bytes(port.tensor), binding_type_name(port.dtype), port.shape);
}

nb::tuple describe_node(const ModelNode& node) {
  return nb::make_tuple(to_text(node.name), to_text(node.op_type), list_of(node.inputs, to_bytes),
                        list_of(node.outputs, to_bytes));
}

std::vector<ModelPort> to_ports(const std::vector<Port>& given) {
  std::vector<ModelPort> ports;
  for (const auto& [tensor, name, dtype, shape] : given) {
    ports.push_back({from_bytes(tensor), from_bytes(name), optional_dtype(dtype), shape});
  }
  return ports;
}

nb::tuple survey_model(const Model& model) {
  const Survey survey = [&] {
    const nb::gil_scoped_release released;
    return model.survey();
  }();
  nb::dict types;
  for (const auto& [name, type] : survey.tensors) {
    types[to_bytes(name)] =
        nb::make_tuple(binding_type_name(type.dtype), type.shape, type.is_shape_input);
  }
  const auto describe = [](const Survey::Problem& problem) {
    return nb::make_tuple(problem.node, problem.unsupported, to_text(problem.message));
  };
  return nb::make_tuple(list_of(survey.problems, describe), types);
}

void bind_model(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static("read", &Model::read, WithoutGil())
      .def_static(
          "parse",
          [](const Buffer& bytes, const std::optional<Path>& folder) {
            return Model::parse(bytes_of(bytes), folder);
          },
          nb::arg(), nb::arg().none(), WithoutGil())
      .def("own_weights", &Model::own_weights, WithoutGil())
      .def("copy", [](const Model& self) { return self; })
      .def("inputs", [](const Model& self) { return list_of(self.inputs(), describe_port); })
      .def("outputs", [](const Model& self) { return list_of(self.outputs(), describe_port); })
      .def("nodes", [](const Model& self) { return list_of(self.nodes(), describe_node); })
      .def("survey", survey_model)
      .def("set_metadata", &Model::set_metadata)
      .def("rename_node", &Model::rename_node)
      .def(
          "add_cast",
          [](Model& self, const std::string& name, const nb::bytes& input, const nb::bytes& output,
             const std::optional<std::string>& dtype) {
            self.add_cast(name, from_bytes(input), from_bytes(output), optional_dtype(dtype));
          },
          "name"_a, "input"_a, "output"_a, "dtype"_a.none())
      .def("set_ports",
           [](Model& self, const std::vector<Port>& inputs, const std::vector<Port>& outputs) {
             self.set_ports(to_ports(inputs), to_ports(outputs));
           });
  module.def("build_model", &Engine::build, WithoutGil());
}

// Options

/// Any thread may call, copy or drop the result.
template <typename Call>
auto from_any_thread(nb::callable function, Call call) {
  const std::shared_ptr<nb::callable> shared(new nb::callable(std::move(function)),
                                             [](nb::callable* dying) {
                                               const nb::gil_scoped_acquire held;
                                               delete dying;
                                             });
  return [shared, call](auto... arguments) {
    const nb::gil_scoped_acquire held;
    call(*shared, arguments...);
  };
}

void bind_options(nb::module_& module, nb::class_<BuildOptions>& options) {
  nb::class_<TimingCache>(module, "TimingCache")
      .def(nb::init<>())
      .def_static("deserialize",
                  [](const Buffer& bytes) { return TimingCache::deserialize(bytes_of(bytes)); })
      .def("serialize", serialize<TimingCache>)
      .def("merge", &TimingCache::merge)
      .def("size", &TimingCache::size);

  options.def_rw("timing_cache", &BuildOptions::timing_cache)
      .def("forgo_cache_folder", [](BuildOptions& self) { self.cache_folder = ""; })
      .def("set_log",
           [](BuildOptions& self, nb::callable log) {
             self.log = from_any_thread(
                 std::move(log), [](auto& function, Severity severity, std::string_view message) {
                   function(static_cast<int>(severity), to_text(message));
                 });
           })
      .def("set_progress", [](BuildOptions& self, nb::callable progress) {
        self.progress = from_any_thread(
            std::move(progress), [](auto& function, auto... arguments) { function(arguments...); });
      });
}

// Engines

nb::tuple describe_binding(const TensorInfo& info) {
  return nb::make_tuple(to_text(info.name), to_string(info.dtype), info.shape, info.is_shape_input,
                        info.depends_on_data);
}

nb::tuple describe_engine(const Engine& engine) {
  const auto describe_profile = [&](const Profile& profile) {
    return list_of(engine.inputs(), [&](const TensorInfo& input) -> nb::object {
      if (!profile.contains(input.name)) return nb::none();
      const auto& [min, opt, max] = profile.at(input.name);
      return nb::make_tuple(min, opt, max);
    });
  };
  const auto& outputs =
      engine.profiles().empty() ? engine.outputs() : engine.outputs_within_profiles();
  const Model model = engine.model();
  nb::dict metadata;
  for (const auto& [key, value] : model.metadata()) metadata[to_text(key)] = to_text(value);
  return nb::make_tuple(list_of(engine.inputs(), describe_binding),
                        list_of(outputs, describe_binding),
                        list_of(engine.profiles(), describe_profile), metadata);
}

/// A Context whose methods run without the GIL. Threads that share one take turns, so that a
/// script's race spoils no more than its own results.
class SharedContext {
 public:
  using Allocate = std::function<uintptr_t(size_t output, const Dims& shape)>;

  /// As in TensorRT, a bad index does not fail the run.
  SharedContext(const Engine& engine, nb::callable log_error)
      : context_(engine.create_context()),
        inputs_(engine.inputs().size()),
        outputs_(engine.outputs().size()) {
    context_.on_bad_index(from_any_thread(
        std::move(log_error),
        [](auto& function, std::string_view message) { function(to_text(message)); }));
  }

  /// Gives the outputs' shapes.
  std::vector<Dims> set_shapes(std::optional<size_t> profile, const std::vector<Dims>& shapes,
                               const std::map<size_t, Dims>& values) {
    const std::unique_lock turn = take_turn();
    context_.prefer_profile(profile);
    for (size_t i = 0; i < shapes.size(); ++i) context_.set_input_shape(i, shapes[i]);
    for (const auto& [input, elements] : values) context_.set_input_values(input, elements);
    std::vector<Dims> output_shapes;
    heeding_signals([&] {
      for (size_t i = 0; i < outputs_; ++i) output_shapes.push_back(context_.output_shape(i));
    });
    return output_shapes;
  }

  Dims largest_output_shape(size_t output) {
    const std::unique_lock turn = take_turn();
    return context_.largest_output_shape(output);
  }

  size_t arena_bytes() {
    const std::unique_lock turn = take_turn();
    return context_.inspect().arena_bytes;
  }

  void lend_memory(uintptr_t address, size_t bytes) {
    const std::unique_lock turn = take_turn();
    context_.lend_memory(to_pointer(address), bytes);
  }

  /// The inputs' addresses come first. With `allocate`, the outputs' are not used.
  void enqueue(const Addresses& addresses, const Allocate& allocate, uintptr_t stream, bool wait) {
    const std::unique_lock turn = take_turn();
    const std::span<void* const> pointers = to_pointers(addresses);
    heeding_signals([&] {
      if (allocate) {
        context_.enqueue(pointers.first(inputs_), to_allocator(allocate), to_pointer(stream));
      } else {
        context_.enqueue(pointers.first(inputs_), pointers.subspan(inputs_), to_pointer(stream));
      }
    });
    if (wait) context_.synchronize(to_pointer(stream));
  }

  std::vector<Step> profile(const Addresses& addresses, const Allocate& allocate,
                            uintptr_t stream) {
    const std::unique_lock turn = take_turn();
    const std::span<void* const> inputs = to_pointers(addresses).first(inputs_);
    Report report;
    heeding_signals(
        [&] { report = context_.profile(inputs, to_allocator(allocate), to_pointer(stream)); });
    return report.steps;
  }

 private:
  std::unique_lock<std::recursive_mutex> take_turn() {
    std::unique_lock turn(mutex_, std::try_to_lock);
    if (!turn && generation_ != process_generation()) {
      fail("another thread was using this context when the process forked. Create a new context");
    }
    if (!turn) turn.lock();
    generation_ = process_generation();
    return turn;
  }

  static void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

  static OutputAllocator to_allocator(const Allocate& allocate) {
    return [&](size_t output, const Dims& shape) { return to_pointer(allocate(output, shape)); };
  }

  std::span<void* const> to_pointers(const Addresses& addresses) {
    ensure(addresses.size() == inputs_ + outputs_, "every tensor has an address");
    pointers_.clear();
    for (const uintptr_t address : addresses) pointers_.push_back(to_pointer(address));
    return pointers_;
  }

  std::recursive_mutex mutex_;  ///< An allocator may ask the context about shapes.
  std::atomic<int> generation_ = process_generation();  ///< Of the process that last had a turn.
  Context context_;
  size_t inputs_;
  size_t outputs_;
  std::vector<void*> pointers_;
};

nb::list time_layers(SharedContext& context, const Addresses& addresses,
                     const SharedContext::Allocate& allocate, uintptr_t stream) {
  const std::vector<Step> steps = [&] {
    const nb::gil_scoped_release released;
    return context.profile(addresses, allocate, stream);
  }();
  size_t position = 0;
  return list_of(tensorrt::layer_names(steps), [&](const std::string& name) {
    return nb::make_tuple(to_text(name), steps[position++].milliseconds);
  });
}

void bind_context(nb::module_& module) {
  nb::class_<SharedContext>(module, "Context")
      .def(nb::init<const Engine&, nb::callable>())
      .def("set_shapes", &SharedContext::set_shapes, "profile"_a.none(), "shapes"_a, "values"_a,
           WithoutGil())
      .def("largest_output_shape", &SharedContext::largest_output_shape, WithoutGil())
      .def("arena_bytes", &SharedContext::arena_bytes, WithoutGil())
      .def("lend_memory", &SharedContext::lend_memory, WithoutGil())
      .def("enqueue", &SharedContext::enqueue, "addresses"_a, "allocate"_a.none(), "stream"_a,
           "wait"_a, WithoutGil())
      .def("time_layers", time_layers);
}

}  // namespace

void bind_for_tensorrt(nb::module_& module, nb::class_<BuildOptions>& options) {
  bind_model(module);
  bind_options(module, options);
  bind_context(module);
  module.def("tensorrt_version", tensorrt::version);
  module.def("tensorrt_introduction", tensorrt::introduction);
  module.attr("verbosity_key") = tensorrt::verbosity_key;
  module.def("describe_engine", describe_engine);
  module.def("typical_shapes", tensorrt::typical_shapes);
  module.def("layers_json", tensorrt::layers_json, WithoutGil());
}

}  // namespace quench::python
