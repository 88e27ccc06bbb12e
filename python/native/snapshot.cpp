// Tells in a few nanoseconds a tensor whether PyTorch's record of it has changed at all, without
// knowing the record's layout. See _torch/watch.py.

#include "snapshot.h"

#include <malloc.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "conversions.h"

namespace quench::python {
namespace {

/// The bytes of some Python objects, and of C++ objects that they own. It keeps none alive.
class Snapshot {
 public:
  /// Each block is from `new`, and an object or an earlier block holds a pointer that owns it. So
  /// while all before a block is unchanged, it still exists.
  Snapshot(const nb::sequence& objects, size_t object_bytes, const std::vector<uintptr_t>& blocks) {
    for (const nb::handle object : objects) {
      objects_.push_back(object.ptr());
      remember(object.ptr(), sizeof(PyObject), object_bytes);
    }
    for (const uintptr_t block : blocks) {
      remember(to_pointer(block), block_header, malloc_usable_size(to_pointer(block)));
    }
  }

  bool matches(const nb::sequence& objects) const {
    size_t count = 0;
    for (const nb::handle object : objects) {
      if (count == objects_.size() || object.ptr() != objects_[count]) return false;
      ++count;
    }
    if (count != objects_.size()) return false;
    const std::byte* copy = copies_.data();
    for (const std::span<const std::byte> place : places_) {
      if (std::memcmp(place.data(), copy, place.size()) != 0) return false;
      copy += place.size();
    }
    return true;
  }

 private:
  /// The pointer to the virtual functions, and the reference counts, which come and go.
  static constexpr size_t block_header = 16;

  void remember(const void* start, size_t first, size_t end) {
    const auto* const bytes = static_cast<const std::byte*>(start);
    places_.emplace_back(bytes + first, bytes + std::max(first, end));
    copies_.insert(copies_.end(), places_.back().begin(), places_.back().end());
  }

  std::vector<const PyObject*> objects_;
  std::vector<std::span<const std::byte>> places_;
  std::vector<std::byte> copies_;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<const nb::sequence&, size_t, const std::vector<uintptr_t>&>())
      .def("matches", &Snapshot::matches);
}

}  // namespace quench::python
