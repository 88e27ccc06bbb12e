#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace quench::python {

namespace nb = nanobind;
using Buffer = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Names in a model, and so messages too, need not be UTF-8.
inline nb::object to_text(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

inline std::span<const std::byte> bytes_of(const Buffer& buffer) {
  return std::as_bytes(std::span(buffer.data(), buffer.size()));
}

template <typename T>
nb::bytes serialize(const T& object) {
  std::vector<std::byte> bytes;
  {
    const nb::gil_scoped_release released;
    bytes = object.serialize();
  }
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace quench::python
