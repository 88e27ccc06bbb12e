#include "import/contrib/options.h"

#include "base/error.h"

namespace quench::importer {
namespace {

constexpr std::string_view remedy = "is not supported. Export the model without it";

}  // namespace

Value plus_input(const OnnxNode& node, Value x, int i) {
  return node.has_input(i) ? add(x, broadcast_to(cast(node.input(i), x->dtype), x->shape)) : x;
}

void refuse_input(const OnnxNode& node, int i) {
  if (node.has_input(i)) fail("input {} {}", i, remedy);
}

void refuse_extras(const OnnxNode& node, int inputs,
                   std::initializer_list<std::string_view> flags) {
  for (int i = inputs; i < std::ssize(node.items()); ++i) refuse_input(node, i);
  for (const std::string_view flag : flags) {
    if (node.integer(flag, 0) > 0) fail("{} {}", flag, remedy);
  }
}

}  // namespace quench::importer
