# In place of libnvinfer. The tests' plugin finds its pretend cuBLAS in the program.
target_sources(nvinfer_tests PRIVATE ${PROJECT_SOURCE_DIR}/cmake/nvinfer.cpp)
target_link_options(nvinfer_tests PRIVATE LINKER:--export-dynamic-symbol=cublas*)
# They make references from null pointers, as programs do.
target_compile_options(nvinfer_tests PRIVATE -fno-delete-null-pointer-checks -fno-sanitize=null)
