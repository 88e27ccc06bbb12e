# The tests compile generated kernels while they run.
target_compile_definitions(codegen_tests PRIVATE
  QUENCH_CXX="${CMAKE_CXX_COMPILER}" QUENCH_SHIM_CACHE="${CMAKE_CURRENT_BINARY_DIR}/shim-cache")
