#pragma once

#include <memory>

#include "cpu/ops/winograd/geometry.h"

namespace quench::cpu::winograd {

std::unique_ptr<Step> make_step(StepList& steps, const ConvTask& task, const Body& body,
                                const Geometry& geometry);

}  // namespace quench::cpu::winograd
