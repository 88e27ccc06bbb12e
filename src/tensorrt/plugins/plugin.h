#pragma once

#include <quench/quench.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/device_function.h"
#include "tensorrt/plugins/formulas.h"

/// Custom plugins of either family, behind one interface for building and one for running. Lists of
/// types and descriptions have the inputs and then the outputs, and shapes have their batch axis.
namespace quench::tensorrt {

using PluginDesc = nv::quench_abi::Desc64;
using PluginRange = nv::quench_abi::DynamicDesc64;

/// What the registry knows a creator by.
struct PluginKey {
  std::string name;
  std::string version;
  std::string space;

  auto operator<=>(const PluginKey&) const = default;
  std::string text() const;  ///< For messages.
};

/// A plugin while its network is defined and built.
class Plugin {
 public:
  virtual ~Plugin() = default;

  virtual PluginKey key() const = 0;
  virtual bool is_v3() const = 0;
  /// Whether it takes its inputs' first axis as a batch size.
  virtual bool hides_batch() const = 0;
  /// Present for a standard plugin, which is an operator of Quench's own with these attributes.
  virtual std::optional<Attributes> standard_attributes() const { return std::nullopt; }
  virtual std::shared_ptr<Plugin> clone() const = 0;

  virtual int output_count() const = 0;
  virtual std::vector<DType> output_types(std::span<const DType> inputs) = 0;
  /// From the inputs' shapes, and then the values of that many shape inputs. -1 is any size.
  virtual ShapeFormulas output_shapes(std::span<const Dims> inputs, size_t shape_inputs) = 0;
  virtual bool supports(int position, std::vector<PluginRange> all, int inputs) = 0;
  /// Configures a clone, and gives what `restore_v2` or `restore_v3` needs.
  virtual Attributes save(std::vector<PluginRange> all, int inputs) = 0;
};

/// A plugin in an engine.
class LoadedPlugin : public std::enable_shared_from_this<LoadedPlugin> {
 public:
  virtual ~LoadedPlugin() = default;
  /// For one context. One thread calls it at a time.
  virtual std::unique_ptr<DeviceFunction> attach(std::span<const DType> types, int inputs) = 0;
};

// These own the object, which must not be null.
std::shared_ptr<Plugin> adopt_plugin(nv::IPluginV2* plugin);
std::shared_ptr<Plugin> adopt_plugin(nv::IPluginV3* plugin);

std::shared_ptr<LoadedPlugin> restore_v2(nv::IPluginCreator& creator, const std::string& layer,
                                         const Attributes& saved);
std::shared_ptr<LoadedPlugin> restore_v3(nv::IPluginCreatorV3One& creator, const std::string& layer,
                                         const Attributes& saved);

/// For a call that gives 0 when it succeeds.
inline void check_status(int32_t status, std::string_view call) {
  if (status != 0) fail("its {} failed, with the status {}", call, status);
}

template <typename T>
T* check_made(T* made, std::string_view call) {
  if (made == nullptr) fail("its {} gave null", call);
  return made;
}

/// In `descs`, which has the types. False if it had those shapes already.
bool update_shapes(std::vector<PluginDesc>& descs, std::span<const Dims> shapes);
/// With shapes that none equals.
std::vector<PluginDesc> descs_of(std::span<const DType> types);
int checked_output_count(int32_t count);

}  // namespace quench::tensorrt
