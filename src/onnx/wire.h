#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "onnx/fields.h"

namespace quench::onnx {

/// Steps through the fields of a protobuf message. A field that is not asked for is skipped, and
/// one whose encoding is not the one asked for throws protozero::exception.
class Message {
 public:
  explicit Message(std::string_view bytes) : reader_(bytes.data(), bytes.size()) {}

  bool next() {
    if (unread_) reader_.skip();
    unread_ = reader_.next();
    return unread_;
  }
  uint32_t field() const { return reader_.tag(); }

  int64_t integer() { return take(Wire::varint).get_int64(); }
  float real() { return take(Wire::fixed32).get_float(); }
  std::string_view bytes() {
    const protozero::data_view view = take(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }
  std::string text() { return std::string(bytes()); }
  Message message() { return Message(bytes()); }

  // Repeated numbers may be packed or not.
  /// One byte can give an integer, so this stops once the list has more than `most`.
  void append_to(std::vector<int64_t>& list, size_t most = SIZE_MAX) {
    if (!is_packed()) return list.push_back(integer());
    for (const int64_t value : take(Wire::length_delimited).get_packed_int64()) {
      if (list.size() > most) break;
      list.push_back(value);
    }
  }
  void append_to(std::vector<float>& list) {
    if (!is_packed()) return list.push_back(real());
    for (const float value : take(Wire::length_delimited).get_packed_float()) list.push_back(value);
  }
  void append_to(std::vector<double>& list) {
    if (!is_packed()) return list.push_back(take(Wire::fixed64).get_double());
    for (const double value : take(Wire::length_delimited).get_packed_double())
      list.push_back(value);
  }

  /// A key and its value.
  std::pair<std::string, std::string> entry() {
    std::pair<std::string, std::string> pair;
    for (Message in = message(); in.next();) {
      if (in.field() == field::entry::key) pair.first = in.text();
      if (in.field() == field::entry::value) pair.second = in.text();
    }
    return pair;
  }

 private:
  using Wire = protozero::pbf_wire_type;

  bool is_packed() const { return reader_.wire_type() == Wire::length_delimited; }

  protozero::pbf_reader& take(Wire encoding) {
    if (reader_.wire_type() != encoding) throw protozero::unknown_pbf_wire_type_exception();
    unread_ = false;
    return reader_;
  }

  protozero::pbf_reader reader_;
  bool unread_ = false;
};

}  // namespace quench::onnx
