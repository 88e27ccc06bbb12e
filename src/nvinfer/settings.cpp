#include "nvinfer/settings.h"

namespace quench::nvinfer {
namespace {

using tensorrt::LayerSettings;

void take(const Setting& from, bool& to) { to = from.integer != 0; }
void take(const Setting& from, int64_t& to) { to = from.integer; }
void take(const Setting& from, double& to) { to = from.real; }
void take(const Setting& from, std::string& to) { to = given(from.text, "the text"); }
void take(const Setting& from, Dims& to) { to = from_nv(from.dims); }
void take(const Setting& from, DType& to) { to = tensorrt::from_data_type(from.integer); }
void take(const Setting& from, Scalar& to) {
  to = from.isInteger ? Scalar(from.integer) : Scalar(from.real);
}

void take(const Setting& from, tensorrt::Weights& to) {
  // Programs leave the type of empty weights unset.
  const auto& [type, values, count] = from.weights;
  to = count == 0 ? tensorrt::Weights() : tensorrt::Weights{from_nv(type), values, count};
}

void take(const Setting& from, std::vector<float>& to) {
  const auto* values = static_cast<const float*>(given(from.weights.values, "the list of scales"));
  to.assign(values, values + std::max<int64_t>(from.weights.count, 0));
}

template <typename T>
void take(const Setting& from, std::optional<T>& to) {
  take(from, to.emplace());
}

void put(bool from, Setting& to) { to.put(from); }
void put(int64_t from, Setting& to) { to.put(from); }
void put(double from, Setting& to) { to.put(from); }
void put(const std::string& from, Setting& to) { to.put(from.c_str()); }
void put(const Dims& from, Setting& to) { to.dims = to_nv(from); }
void put(DType from, Setting& to) { to.put(to_nv(from)); }
void put(const tensorrt::Weights& from, Setting& to) {
  to.weights = {to_nv(from.dtype), from.values, from.count};
}
void put(const std::vector<float>& from, Setting& to) {
  to.weights = {nv::DataType::kFLOAT, from.data(), std::ssize(from)};
}

void put(const Scalar& from, Setting& to) {
  to.isInteger = std::holds_alternative<int64_t>(from);
  to.integer = to_integer(from);
  to.real = to_double(from);
}

template <typename T>
bool put_any(const T& from, Setting& to) {
  return put(from, to), true;
}

template <typename T>
bool put_any(const std::optional<T>& from, Setting& to) {
  return from && put_any(*from, to);
}

}  // namespace

void assign_setting(LayerSettings& settings, const Setting& given) {
  std::visit([&](auto field) { take(given, settings.*field); },
             tensorrt::setting_named(given.name));
}

void change_setting(tensorrt::Network& network, tensorrt::LayerId layer, const Setting& given) {
  std::visit(
      [&]<typename T>(T LayerSettings::*field) {
        T value = {};
        take(given, value);
        network.set(layer, field, std::move(value));
      },
      tensorrt::setting_named(given.name));
}

bool read_setting(const LayerSettings& settings, Setting& wanted) {
  return std::visit([&](auto field) { return put_any(settings.*field, wanted); },
                    tensorrt::setting_named(wanted.name));
}

}  // namespace quench::nvinfer
