add_executable(gemm_bench EXCLUDE_FROM_ALL
  gemm_bench.cpp gemm_shapes.cpp ${PROJECT_SOURCE_DIR}/tests/cuda/codegen/gemm_cases.cpp)
target_include_directories(gemm_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests/cuda/codegen)
target_link_libraries(gemm_bench PRIVATE quench_cuda quench_cuda_headers)
