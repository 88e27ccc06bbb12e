# The tests compile generated kernels while they run.
target_compile_definitions(codegen_tests PRIVATE
  QUENCH_CXX="${CMAKE_CXX_COMPILER}" QUENCH_SHIM_CACHE="${CMAKE_CURRENT_BINARY_DIR}/shim-cache")

# NVRTC needs no GPU, so they also compile them for one.
target_sources(codegen_tests PRIVATE
  ${PROJECT_SOURCE_DIR}/src/cuda/jit/nvrtc.cpp ${PROJECT_SOURCE_DIR}/src/cuda/driver/shared_library.cpp)
target_link_libraries(codegen_tests PRIVATE quench_cuda_headers)

# Users' torch may pin CUDA 12. Quench takes the NVRTC that the process has loaded already.
find_program(QUENCH_TEST_PYTHON python3)
cmake_path(GET QUENCH_TEST_PYTHON PARENT_PATH python_folder)
file(GLOB nvrtc_12 ${python_folder}/../lib/python*/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12)
add_test(NAME nvrtc_12 COMMAND codegen_tests --gtest_filter=*KernelsCompile*sm_80)
if(nvrtc_12)
  list(GET nvrtc_12 0 nvrtc_12)
  set_tests_properties(nvrtc_12 PROPERTIES ENVIRONMENT LD_PRELOAD=${nvrtc_12})
else()
  set_tests_properties(nvrtc_12 PROPERTIES DISABLED TRUE)
endif()
