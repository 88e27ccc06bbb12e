#include "runtime/nvtx.h"

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <string>

#include "base/log.h"

namespace quench {
namespace {

/// Tools attach to NVTX through this variable.
bool is_watched() {
  static const bool watched = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  return watched;
}

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("Quench");
  return handle;
}

void push(const char* name) {
  nvtxEventAttributes_t event = {};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &event);
}

}  // namespace

NvtxRange::NvtxRange(const char* name) {
  if (is_watched()) push(name);
}

NvtxRange::NvtxRange(std::string_view kind, std::span<const OriginPtr> origins) {
  if (!is_watched()) return;
  constexpr size_t longest = 200;
  std::string name(kind);
  for (const OriginPtr& origin : origins) {
    if (!origin || name.size() > longest) continue;
    name += name.size() == kind.size() ? ": " : ", ";
    name += origin->node.empty() ? origin->tensor : origin->node;
  }
  push(printable(name).c_str());
}

NvtxRange::~NvtxRange() {
  if (is_watched()) nvtxDomainRangePop(domain());
}

}  // namespace quench
