#include "engine/plan/plan_precisions.h"

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/error.h"

namespace quench {
namespace {

enum Field : protozero::pbf_tag_type {
  float_precision_field = 1,
  tolerance_field,
  tensor_field,
  generated_scales_field,
  generated_tolerance_field
};
enum TensorField : protozero::pbf_tag_type {
  name_field = 1,
  scale_field,
  arithmetic_field,
  result_field,
  means_field
};

constexpr auto text_type = protozero::pbf_wire_type::length_delimited;

void add_precision(protozero::pbf_writer& writer, protozero::pbf_tag_type field,
                   std::optional<Precision> precision) {
  if (precision) writer.add_string(field, std::string(to_string(*precision)));
}

void read_tensor(protozero::pbf_reader reader, Settings& settings) {
  std::string name;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case protozero::tag_and_type(name_field, text_type):
        name = reader.get_string();
        break;
      case protozero::tag_and_type(scale_field, protozero::pbf_wire_type::fixed32):
        settings.scales[name] = reader.get_float();
        break;
      case protozero::tag_and_type(arithmetic_field, text_type):
        settings.node_precisions[name].arithmetic = parse_precision(reader.get_string());
        break;
      case protozero::tag_and_type(result_field, text_type):
        settings.node_precisions[name].result = parse_precision(reader.get_string());
        break;
      case protozero::tag_and_type(means_field, text_type): {
        const auto means = reader.get_packed_float();
        settings.input_means[name].assign(means.begin(), means.end());
        break;
      }
      default:
        reader.skip();
    }
  }
}

}  // namespace

bool has_precision_choices(const Settings& settings) {
  return is_quantized(settings.precision) || !settings.node_precisions.empty() ||
         settings.tolerance;
}

Bytes pack_precision_choices(const Settings& settings) {
  std::string section;
  protozero::pbf_writer writer(section);
  add_precision(writer, float_precision_field, settings.float_precision);
  if (settings.tolerance) writer.add_double(tolerance_field, *settings.tolerance);
  if (settings.scales.from_generated_inputs) writer.add_bool(generated_scales_field, true);
  if (settings.tolerance_met_on_generated_inputs) writer.add_bool(generated_tolerance_field, true);
  for (const auto& [name, scale] : settings.scales) {
    protozero::pbf_writer tensor(writer, tensor_field);
    tensor.add_string(name_field, name);
    tensor.add_float(scale_field, scale);
  }
  for (const auto& [name, node] : settings.node_precisions) {
    protozero::pbf_writer tensor(writer, tensor_field);
    tensor.add_string(name_field, name);
    add_precision(tensor, arithmetic_field, node.arithmetic);
    add_precision(tensor, result_field, node.result);
  }
  for (const auto& [name, means] : settings.input_means) {
    protozero::pbf_writer tensor(writer, tensor_field);
    tensor.add_string(name_field, name);
    tensor.add_packed_float(means_field, means.begin(), means.end());
  }
  return Bytes::copy_of(section);
}

void unpack_precision_choices(const Bytes& section, Settings& settings) try {
  protozero::pbf_reader reader(section.text().data(), section.size());
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case protozero::tag_and_type(float_precision_field, text_type):
        settings.float_precision = parse_precision(reader.get_string());
        break;
      case protozero::tag_and_type(tolerance_field, protozero::pbf_wire_type::fixed64):
        settings.tolerance = reader.get_double();
        break;
      case protozero::tag_and_type(generated_scales_field, protozero::pbf_wire_type::varint):
        settings.scales.from_generated_inputs = reader.get_bool();
        break;
      case protozero::tag_and_type(generated_tolerance_field, protozero::pbf_wire_type::varint):
        settings.tolerance_met_on_generated_inputs = reader.get_bool();
        break;
      case protozero::tag_and_type(tensor_field, text_type):
        read_tensor(reader.get_message(), settings);
        break;
      default:
        reader.skip();
    }
  }
} catch (const protozero::exception& error) {
  fail("the plan's precision choices are damaged: {}", error.what());
}

}  // namespace quench
