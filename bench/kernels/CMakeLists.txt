add_executable(product_bench EXCLUDE_FROM_ALL
  products.cpp product_shapes.cpp ${PROJECT_SOURCE_DIR}/tests/cuda/codegen/product_cases.cpp)
target_include_directories(product_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests/cuda/codegen)
target_link_libraries(product_bench PRIVATE quench_cuda quench_cuda_headers)
