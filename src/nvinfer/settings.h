#pragma once

#include "nvinfer/objects.h"

// Between the headers' form of a layer's setting and LayerSettings. These throw Error.
namespace quench::nvinfer {

using nv::quench_abi::Setting;

void assign_setting(tensorrt::LayerSettings& settings, const Setting& given);
void change_setting(tensorrt::Network& network, tensorrt::LayerId layer, const Setting& given);
/// Text and lists point into `settings`. False if it has no value.
bool read_setting(const tensorrt::LayerSettings& settings, Setting& wanted);

}  // namespace quench::nvinfer
