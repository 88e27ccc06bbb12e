#pragma once

#include "base/bytes.h"
#include "engine/settings/settings.h"

/// The section of a plan with its scales and its nodes' precisions. See docs/plans.md.
namespace quench {

/// Whether the engine's precision alone does not say it all.
bool has_precision_choices(const Settings& settings);
Bytes pack_precision_choices(const Settings& settings);
void unpack_precision_choices(const Bytes& section, Settings& settings);

}  // namespace quench
