#pragma once

#include "schedule/schedule.h"

namespace quench {

/// For back ends that honour Buffer::alias.
///
/// A temporary that is also written, whole, to some columns of a wider one becomes those columns.
/// So the part of a concat that has other readers is stored once, and so are the growing concats of
/// a dense block.
void alias_concat_parts(Schedule& schedule);

}  // namespace quench
