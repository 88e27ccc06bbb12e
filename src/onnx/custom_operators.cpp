#include "onnx/custom_operators.h"

#include <atomic>

namespace quench::onnx {
namespace {

std::atomic<const CustomOperators*> installed_operators = nullptr;

}  // namespace

void set_custom_operators(const CustomOperators& operators) { installed_operators = &operators; }

const CustomOperators* custom_operators() { return installed_operators; }

}  // namespace quench::onnx
