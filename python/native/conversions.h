#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <quench/quench.h>

#include <cstddef>
#include <cstdint>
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

inline nb::bytes to_bytes(const std::string& name) { return nb::bytes(name.data(), name.size()); }

inline std::string from_bytes(const nb::bytes& name) { return {name.c_str(), name.size()}; }

/// By NumPy's name.
inline DType dtype_named(const std::string& name) {
  for (int number = 1; number <= static_cast<int>(DType::f8e8m0); ++number) {
    if (to_string(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  throw Error("\"" + name + "\" is not an element type that Quench has");
}

inline std::span<const std::byte> bytes_of(const Buffer& buffer) {
  return std::as_bytes(std::span(buffer.data(), buffer.size()));
}

inline void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

inline uintptr_t to_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <typename Items, typename Convert>
nb::list list_of(const Items& items, Convert convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

template <typename T>
nb::bytes serialize(const T& object) {
  const std::vector<std::byte> bytes = without_gil([&] { return object.serialize(); });
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace quench::python
