#include "sequence.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "call.h"
#include "conversions.h"
#include "signals.h"

namespace quench::python {
namespace {

/// Inputs go by their positions, since names need not be UTF-8.
class BoundSequence {
 public:
  explicit BoundSequence(const Engine& engine) : engine_(engine), sequence_(engine.sequence()) {}

  /// With a stream, the arrays are on the engine's GPU. Their element types have been checked.
  void run(const std::vector<size_t>& inputs, const std::vector<InputArray>& arrays,
           const PendingCall::Allocate& allocate, std::optional<uintptr_t> stream) {
    Feeds feeds;
    for (size_t i = 0; i < arrays.size(); ++i) {
      const TensorInfo& input = engine_.inputs().at(inputs.at(i));
      const InputArray& array = arrays[i];
      check_location(array, input, engine_, !stream);
      const Dims shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
      ensure(array.nbytes() == size_in_bytes(input.dtype, shape), "an array has its input's type");
      feeds[input.name] = {input.dtype, shape, array.data()};
    }
    size_t host_bytes = 0;
    const OutputAllocator place = [&](size_t output, const Dims& shape) {
      if (!stream) host_bytes += size_in_bytes(sequence_.outputs()[output].dtype, shape);
      check_host_memory(host_bytes);
      return to_pointer(allocate(output, shape));
    };
    const nb::gil_scoped_release released;
    heeding_signals([&] {
      if (stream) return sequence_.enqueue(feeds, place, to_pointer(*stream));
      sequence_.run(feeds, place);
    });
  }

  /// The name, shape and bytes of each.
  nb::list state() {
    return list_of(without_gil([&] { return sequence_.state(); }), [](const auto& entry) {
      const auto& [name, array] = entry;
      return nb::make_tuple(to_text(name), array.shape,
                            nb::bytearray(array.data, size_in_bytes(array.dtype, array.shape)));
    });
  }

  void reset() { sequence_.reset(); }
  size_t memory_bytes() const { return sequence_.memory_bytes(); }

 private:
  Engine engine_;
  Sequence sequence_;
};

}  // namespace

void bind_sequence(nb::module_& module) {
  nb::class_<BoundSequence>(module, "BoundSequence")
      .def(nb::init<const Engine&>())
      .def("run", &BoundSequence::run, nb::arg(), nb::arg().noconvert(), nb::arg(),
           nb::arg().none())
      .def("state", &BoundSequence::state)
      .def("reset", &BoundSequence::reset)
      .def_prop_ro("memory_bytes", &BoundSequence::memory_bytes);
}

}  // namespace quench::python
