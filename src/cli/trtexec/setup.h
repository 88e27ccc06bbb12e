#pragma once

#include "base/log.h"
#include "cli/trtexec/options.h"
#include "tensorrt/config.h"
#include "tensorrt/network.h"

/// The network and the builder config that the flags ask for.
namespace quench::trtexec {

tensorrt::Network make_network(const Model& model, const Options& options, const Log& log);
/// It refers to `options` and `log`.
tensorrt::BuilderConfig make_config(const tensorrt::Network& network, const Options& options,
                                    const Log& log);

}  // namespace quench::trtexec
