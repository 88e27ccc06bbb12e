#pragma once

#include <memory>
#include <string>

#include "tensorrt/plugins/plugin.h"

namespace quench::tensorrt {

/// The process's one. From the first call on, the importer finds its plugins.
nv::IPluginRegistry& plugin_registry();

/// Opens the library, whose plugins may register themselves, and registers any that it lists.
/// Throws Error.
void* load_plugin_library(const std::string& path);

/// Null if there is none.
nv::IPluginCreatorInterface* find_creator(const PluginKey& key);
/// Throws Error if there is none.
nv::IPluginCreatorInterface& creator_for(const PluginKey& key);

/// Null for one of another family.
nv::IPluginCreator* as_v2_creator(nv::IPluginCreatorInterface& creator);
/// Throws Error for one of another family.
nv::IPluginCreatorV3One& as_v3_creator(nv::IPluginCreatorInterface& creator);

// For either family.
PluginKey key_of(nv::IPluginCreatorInterface& creator);
const nv::PluginFieldCollection* field_names_of(nv::IPluginCreatorInterface& creator);
std::shared_ptr<Plugin> create_plugin(nv::IPluginCreatorInterface& creator, const std::string& name,
                                      PluginFields& fields);

/// The creators of the standard plugins.
std::vector<nv::IPluginCreator*> standard_creators();

}  // namespace quench::tensorrt
