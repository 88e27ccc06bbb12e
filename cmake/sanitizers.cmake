# Sanitizers, and the coverage that guides libFuzzer. See scripts/sanitize.sh and scripts/fuzz.sh.

set(QUENCH_SANITIZE "" CACHE STRING "As for -fsanitize: address,undefined or thread")
set(QUENCH_UNSANITIZED "" CACHE STRING "Targets to compile as usual all the same")

if(QUENCH_SANITIZE)
  set(is_exempt "$<IN_LIST:$<TARGET_PROPERTY:NAME>,${QUENCH_UNSANITIZED}>")
  # Sanitized code is slow to optimise. These follow the build type's flags, and so override them.
  set(flags -fsanitize=${QUENCH_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1
    -D_GLIBCXX_ASSERTIONS $<IF:$<BOOL:${QUENCH_FUZZ}>,-O1,-O0>)
  add_compile_options("$<$<NOT:${is_exempt}>:${flags}>")
  add_link_options(-fsanitize=${QUENCH_SANITIZE})
endif()
