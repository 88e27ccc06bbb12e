#include "cli/trtexec/trtexec.h"

int main(int argc, char** argv) { return quench::trtexec::run({argv + 1, argv + argc}); }
