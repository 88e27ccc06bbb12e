#pragma once

#include "cuda/codegen/gemm/plan.h"
#include "cuda/codegen/kernel_writer.h"

namespace quench::cuda {

/// Whether the region has plans, and its prologue promises to cost less than a kernel of its own.
bool is_worth_a_prologue(const TacticRequest& request);

/// The `struct Prologue` and the members of PrologueProblems. It must come before all others.
void add_prologue(KernelWriter& writer, const Prologue& prologue, const Gemm& gemm,
                  const GemmPlan& plan);

}  // namespace quench::cuda
