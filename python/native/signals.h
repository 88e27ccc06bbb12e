#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>

#include "base/work.h"

namespace quench::python {

/// Runs Python's signal handlers, and throws what they raise. Call it without the GIL.
inline void check_signals() {
  const nanobind::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

/// Lets Ctrl-C stop the work. Call it without the GIL.
template <typename Work>
void heeding_signals(const Work& work) {
  // Only the main thread runs handlers, so the others need not queue for the GIL.
  const auto poll = [] {
    if (syscall(SYS_gettid) == getpid()) check_signals();  // gettid() needs glibc 2.30.
  };
  run_interruptibly(poll, std::cref(work));
}

}  // namespace quench::python
