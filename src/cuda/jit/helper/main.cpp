// quench-nvrtc: compiles kernels for the process that started it. See cuda/jit/compilers.h.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/jit/compilers.h"

int main(int count, char** arguments) {
  // The NVRTC that a process has loaded is the one that it uses.
  if (count != 2 || dlopen(arguments[1], RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    std::fputs("Quench starts this program while it builds an engine. Use quench itself.\n",
               stderr);
    return EXIT_FAILURE;
  }
  quench::cuda::serve_compilations(STDIN_FILENO);
  std::_Exit(EXIT_SUCCESS);  // The parent waits, and NVRTC is slow to tidy up.
}
