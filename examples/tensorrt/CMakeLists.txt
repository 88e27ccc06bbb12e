# An ordinary TensorRT project. Configure it with -DTensorRT_ROOT="$(quench prefix --tensorrt 10)".
cmake_minimum_required(VERSION 3.22)
project(swish LANGUAGES CXX CUDA)

find_path(NVINFER_INCLUDE NvInfer.h HINTS ${TensorRT_ROOT}/include REQUIRED)
find_library(NVINFER nvinfer HINTS ${TensorRT_ROOT}/lib REQUIRED)

add_executable(swish main.cpp plugin.cu)
target_include_directories(swish PRIVATE ${NVINFER_INCLUDE} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(swish PRIVATE ${NVINFER})
