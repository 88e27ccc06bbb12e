#include "tensorrt/plugins/fields.h"

#include <cstring>
#include <span>

#include "tensorrt/layers/writer.h"

namespace quench::tensorrt {
namespace {

using FieldType = nv::PluginFieldType;

constexpr std::pair<FieldType, DType> number_fields[] = {
    {FieldType::kFLOAT16, DType::f16},  {FieldType::kFLOAT32, DType::f32},
    {FieldType::kFLOAT64, DType::f64},  {FieldType::kINT8, DType::i8},
    {FieldType::kINT16, DType::i16},    {FieldType::kINT32, DType::i32},
    {FieldType::kINT64, DType::i64},    {FieldType::kBF16, DType::bf16},
    {FieldType::kFP8, DType::f8e4m3fn}, {FieldType::kINT4, DType::i4},
    {FieldType::kFP4, DType::f4e2m1}};

std::optional<DType> number_type(FieldType type) {
  for (const auto& [field, dtype] : number_fields) {
    if (field == type) return dtype;
  }
  return std::nullopt;
}

std::span<const nv::PluginField> fields_in(const nv::PluginFieldCollection* all) {
  if (all == nullptr || all->fields == nullptr || all->nbFields < 0) return {};
  return {all->fields, static_cast<size_t>(all->nbFields)};
}

/// Plugins read text up to a zero, and may read one number of a field that has none.
Bytes padded_copy(const void* data, size_t size) {
  const Bytes copy = Bytes::allocate(size + sizeof(int64_t));
  std::memset(copy.mutable_data() + size, 0, sizeof(int64_t));
  if (size > 0) std::memcpy(copy.mutable_data(), data, size);
  return copy.slice(0, size);
}

}  // namespace

size_t size_in_bytes(nv::PluginFieldType type, int64_t length) {
  if (length < 0) fail("a plugin field cannot have the length {}", length);
  if (const std::optional<DType> dtype = number_type(type)) return byte_size(*dtype, length);
  return type == FieldType::kDIMS ? length * sizeof(nv::Dims64) : length;
}

const onnx::Attribute& attribute_named(const Attributes& attributes, std::string_view name) {
  static const onnx::Attribute none;
  const auto found = std::ranges::find(attributes, name, &onnx::Attribute::name);
  return found != attributes.end() ? *found : none;
}

onnx::Attribute bytes_attribute(std::string name, const Bytes& bytes) {
  return {.name = std::move(name),
          .type = onnx::Attribute::Type::tensor,
          .tensors = {{DType::u8, {static_cast<int64_t>(bytes.size())}, bytes}}};
}

int64_t integer_named(const Attributes& attributes, std::string_view name) {
  const Dims& integers = attribute_named(attributes, name).integers;
  if (integers.empty()) fail("the saved plugin lacks its \"{}\". Build the engine again", name);
  return integers[0];
}

Bytes bytes_named(const Attributes& attributes, std::string_view name) {
  const std::vector<Tensor>& tensors = attribute_named(attributes, name).tensors;
  if (tensors.empty()) fail("the saved plugin lacks its \"{}\". Build the engine again", name);
  return padded_copy(tensors[0].bytes.data(), tensors[0].bytes.size());
}

PluginFields::PluginFields(const nv::PluginFieldCollection* fields) {
  for (const nv::PluginField& field : fields_in(fields)) add(field);
}

PluginFields::PluginFields(const Attributes& attributes, const nv::PluginFieldCollection* listed) {
  for (const nv::PluginField& field : fields_in(listed)) {
    const onnx::Attribute& given = attribute_named(attributes, text_or_empty(field.name));
    if (!given.name.empty()) add(given, field.type);
  }
}

void PluginFields::add(const nv::PluginField& field) {
  const std::string name = text_or_empty(field.name);
  const size_t size = field.data != nullptr ? size_in_bytes(field.type, field.length) : 0;
  const Bytes label = storage_.emplace_back(padded_copy(name.data(), name.size()));
  const Bytes values = storage_.emplace_back(padded_copy(field.data, size));
  fields_.emplace_back(label.text().data(), values.data(), field.type, size > 0 ? field.length : 0);
}

void PluginFields::add(const onnx::Attribute& attribute, nv::PluginFieldType wanted) {
  const char* const name = attribute.name.c_str();
  if (!attribute.strings.empty()) {
    std::string text = attribute.strings[0];
    for (const std::string& more : std::span(attribute.strings).subspan(1)) text += '\0' + more;
    return add({name, text.data(), FieldType::kCHAR, static_cast<int32_t>(text.size())});
  }
  Tensor values = Tensor::of_floats({std::ssize(attribute.reals)}, attribute.reals);
  if (!attribute.tensors.empty()) {
    values = attribute.tensors[0];
  } else if (attribute.reals.empty()) {
    Dims integers = attribute.integers;
    const bool is_wide = wanted == FieldType::kINT64;
    for (int64_t& each : integers)
      each = is_wide ? each : std::clamp<int64_t>(each, INT32_MIN, INT32_MAX);
    values = convert(Tensor::of_integers({std::ssize(integers)}, integers),
                     is_wide ? DType::i64 : DType::i32);
  }
  for (const auto& [type, dtype] : number_fields) {
    if (dtype != values.dtype) continue;
    return add({name, values.bytes.data(), type, static_cast<int32_t>(values.size())});
  }
  add({name, values.bytes.data(), FieldType::kUNKNOWN, static_cast<int32_t>(values.bytes.size())});
}

const nv::PluginFieldCollection* PluginFields::collection() {
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  return &collection_;
}

Attributes PluginFields::as_attributes() const {
  Attributes attributes;
  for (size_t i = 0; i < fields_.size(); ++i) {
    const nv::PluginField& field = fields_[i];
    const std::optional<DType> dtype = number_type(field.type);
    if (!dtype || field.length == 0) continue;
    const Scalar value = Tensor{*dtype, {field.length}, storage_[2 * i + 1]}.get(0);
    attributes.push_back(is_float(*dtype) ? real_attribute(field.name, to_double(value))
                                          : attribute(field.name, to_integer(value)));
  }
  return attributes;
}

Attributes PluginFields::save() const {
  Attributes saved = {attribute("fields", std::ssize(fields_))};
  for (size_t i = 0; i < fields_.size(); ++i) {
    const nv::PluginField& field = fields_[i];
    saved.push_back(attribute(fmt::format("field{}_name", i), std::string_view(field.name)));
    saved.push_back(attribute(fmt::format("field{}_type", i),
                              Dims{static_cast<int>(field.type), field.length}));
    saved.push_back(bytes_attribute(fmt::format("field{}", i), storage_[2 * i + 1]));
  }
  return saved;
}

PluginFields PluginFields::restore(const Attributes& saved) {
  PluginFields fields;
  for (int64_t i = 0; i < integer_named(saved, "fields"); ++i) {
    const Bytes values = bytes_named(saved, fmt::format("field{}", i));
    const auto& name = attribute_named(saved, fmt::format("field{}_name", i)).strings;
    const Dims& form = attribute_named(saved, fmt::format("field{}_type", i)).integers;
    if (name.size() != 1 || form.size() != 2 || form[1] > INT32_MAX ||
        size_in_bytes(static_cast<FieldType>(form[0]), form[1]) != values.size()) {
      fail("field {} of the saved plugin is damaged. Build the engine again", i);
    }
    fields.add({name[0].c_str(), values.data(), static_cast<FieldType>(form[0]),
                static_cast<int32_t>(form[1])});
  }
  return fields;
}

}  // namespace quench::tensorrt
