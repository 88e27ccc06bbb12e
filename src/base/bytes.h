#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

namespace quench {

/// A range of memory that keeps its owner (an allocation or a mapped file) alive. Copies share it.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<const void> owner, const void* data, size_t size)
      : owner_(std::move(owner)), data_(static_cast<const std::byte*>(data)), size_(size) {}

  /// Uninitialised and 64-byte aligned. Throws Error, with the size, when memory runs out.
  static Bytes allocate(size_t size);
  static Bytes copy_of(const void* data, size_t size);
  static Bytes copy_of(std::string_view text) { return copy_of(text.data(), text.size()); }

  const std::byte* data() const { return data_; }
  /// Only for filling what `allocate` has just returned.
  std::byte* mutable_data() const { return const_cast<std::byte*>(data_); }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_), size_}; }
  Bytes slice(size_t offset, size_t size) const { return {owner_, data_ + offset, size}; }

 private:
  std::shared_ptr<const void> owner_;
  const std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace quench
