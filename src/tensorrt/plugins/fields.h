#pragma once

#include <string>
#include <vector>

#include "onnx/model.h"
#include "tensorrt/plugins/interface.h"

namespace quench::tensorrt {

using Attributes = std::vector<onnx::Attribute>;

/// One with no values, if there is none of that name.
const onnx::Attribute& attribute_named(const Attributes& attributes, std::string_view name);
onnx::Attribute bytes_attribute(std::string name, const Bytes& bytes);
// These throw Error if there is none.
int64_t integer_named(const Attributes& attributes, std::string_view name);
Bytes bytes_named(const Attributes& attributes, std::string_view name);

/// A PluginFieldCollection that owns its names and values.
class PluginFields {
 public:
  PluginFields() = default;
  /// Null gives none.
  explicit PluginFields(const nv::PluginFieldCollection* fields);
  /// Those attributes of an ONNX node that a creator lists.
  PluginFields(const Attributes& attributes, const nv::PluginFieldCollection* listed);

  void add(const nv::PluginField& field);
  /// Valid until the next `add`.
  const nv::PluginFieldCollection* collection();

  /// The numbers among them, as an ONNX operator takes them.
  Attributes as_attributes() const;
  // In a plan, exactly as they are.
  Attributes save() const;
  static PluginFields restore(const Attributes& saved);

 private:
  void add(const onnx::Attribute& attribute, nv::PluginFieldType wanted);

  std::vector<nv::PluginField> fields_;
  std::vector<Bytes> storage_;  ///< What those point into.
  nv::PluginFieldCollection collection_ = {};
};

/// Of the field's values.
size_t size_in_bytes(nv::PluginFieldType type, int64_t length);

}  // namespace quench::tensorrt
