cmake_minimum_required(VERSION 3.22)
project(quench VERSION 0.1.0 LANGUAGES CXX)

option(QUENCH_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(QUENCH_PYTHON "Build the Python module" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The few files that gain from -O3 ask for it.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-ffunction-sections -fdata-sections
  -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
add_link_options(LINKER:--gc-sections)

include(cmake/dependencies.cmake)
include(cmake/folders.cmake)

# One library for each folder of src/. A folder uses only those that it names here.
quench_library(base USES quench_fmt Threads::Threads ${CMAKE_DL_LIBS})
quench_library(shape USES quench_base)
quench_library(onnx USES quench_base)
quench_library(ir USES quench_shape)
quench_library(import USES quench_ir quench_onnx)
quench_library(passes USES quench_ir)
quench_library(schedule USES quench_passes)
quench_library(runtime USES quench_schedule)
quench_library(cpu USES quench_runtime)
quench_library(cuda/codegen USES quench_schedule)
quench_library(cuda EXCEPT "/src/cuda/codegen/" USES quench_runtime quench_codegen)
quench_library(engine USES quench_import quench_passes quench_cpu quench_cuda)
quench_library(cli EXCEPT "/main\\.cpp$" USES quench_engine)

target_include_directories(quench_base PUBLIC include src)
target_compile_features(quench_base PUBLIC cxx_std_20)
target_link_libraries(quench_cuda PRIVATE quench_cuda_headers)
quench_embed_kernels(quench_codegen)

add_library(quench::quench ALIAS quench_engine)
add_executable(quench src/cli/main.cpp)
target_link_libraries(quench PRIVATE quench_cli)
add_executable(trtexec src/cli/trtexec/main.cpp)
target_link_libraries(trtexec PRIVATE quench_cli)

include(cmake/sdk.cmake)

if(QUENCH_PYTHON)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  add_subdirectory(python)
endif()

if(QUENCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench/kernels)
endif()
