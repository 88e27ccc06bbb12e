#pragma once

#include "cpu/ops/step_list.h"

/// Each adds the steps of a region with that task.
namespace quench::cpu {

void add_task(StepList& steps, const MatMulTask& task, const Body& body);
void add_task(StepList& steps, const ConvTask& task, const Body& body);
void add_task(StepList& steps, const AttentionTask& task, const Body& body);
void add_task(StepList& steps, const ScanTask& task, const Body& body);
void add_task(StepList& steps, const SortTask& task, const Body& body);
void add_task(StepList& steps, const NmsTask& task, const Body& body);

}  // namespace quench::cpu
