#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>

namespace quench {

/// A view of the caller's elements, as std::span is, which C++17 lacks. It is the same type under
/// every standard, so one library serves them all.
template <typename T>
class Span {
  /// The elements may gain const, but not become a base class, whose size may differ.
  template <typename Element>
  using IfViewable = std::enable_if_t<std::is_convertible_v<Element (*)[], T (*)[]>>;

 public:
  Span() = default;
  Span(T* data, size_t size) : data_(data), size_(size) {}
  /// From an array, a vector, a std::span or the like.
  template <
      typename Range,
      typename = IfViewable<std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>>>
  Span(Range&& range)  // NOLINT(google-explicit-constructor)
      : data_(std::data(range)), size_(std::size(range)) {}

  T* data() const { return data_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t position) const { return data_[position]; }

 private:
  T* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace quench
