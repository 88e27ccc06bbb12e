# Finds the libraries that Quench builds with. None is needed at run time.

find_package(Threads REQUIRED)

set(QUENCH_UNPACKED ${PROJECT_BINARY_DIR}/packages/root/usr)

# Unpacks a package of Debian or Ubuntu inside the build tree. Needs no root.
function(quench_unpack package)
  find_program(QUENCH_APT_GET apt-get)
  set(remedy "Install your system's equivalent of Debian's ${package}, or add its location to "
             "CMAKE_PREFIX_PATH.")
  if(NOT QUENCH_APT_GET)
    message(FATAL_ERROR "A library is missing. " ${remedy})
  endif()

  message(STATUS "Downloading ${package}")
  set(folder ${PROJECT_BINARY_DIR}/packages)
  set(apt ${QUENCH_APT_GET} -qq -o Dir::State::Lists=${folder}/lists -o Dir::Cache=${folder}/cache
      -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
  file(MAKE_DIRECTORY ${folder}/lists/partial ${folder}/cache/archives/partial)
  get_property(updated GLOBAL PROPERTY QUENCH_APT_UPDATED)
  if(NOT updated)
    # One unreachable source fails the update, yet the package may come from another.
    execute_process(COMMAND ${apt} update)
    set_property(GLOBAL PROPERTY QUENCH_APT_UPDATED TRUE)
  endif()
  execute_process(COMMAND ${apt} download ${package}
    WORKING_DIRECTORY ${folder} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not download ${package}. " ${remedy})
  endif()
  file(GLOB archive ${folder}/${package}_*.deb)
  execute_process(COMMAND dpkg -x ${archive} ${folder}/root COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE ${archive})
endfunction()

# Puts `header` on the include path, from the system or else from `package`.
function(quench_require header package)
  string(MAKE_C_IDENTIFIER "QUENCH_${package}" folder)
  find_path(${folder} ${header} PATHS ${QUENCH_UNPACKED}/include)
  if(NOT ${folder})
    quench_unpack(${package})
    find_path(${folder} ${header} PATHS ${QUENCH_UNPACKED}/include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  endif()
  include_directories(SYSTEM ${${folder}})
endfunction()

quench_require(fmt/format.h libfmt-dev)
quench_require(xxhash.h libxxhash-dev)
quench_require(protozero/pbf_reader.hpp libprotozero-dev)
quench_require(hwy/highway.h libhwy-dev)
quench_require(nlohmann/json.hpp nlohmann-json3-dev)
quench_require(CLI/CLI.hpp libcli11-dev)
quench_require(zlib.h zlib1g-dev)
quench_require(minizip/unzip.h libminizip-dev)

# Static where they can be, as a wheel may depend on nothing but glibc.
add_library(quench_minizip INTERFACE)
foreach(library minizip z)
  find_library(QUENCH_${library} NAMES lib${library}.a ${library}
    PATHS ${QUENCH_UNPACKED}/lib/${CMAKE_LIBRARY_ARCHITECTURE} REQUIRED)
  target_link_libraries(quench_minizip INTERFACE ${QUENCH_${library}})
endforeach()

# Debian ships fmt as a shared library only, which a wheel cannot depend on. For the versions whose
# instantiations cmake/fmt.cpp knows, it is compiled once; others are used as headers.
file(STRINGS ${QUENCH_libfmt_dev}/fmt/core.h fmt_known REGEX "#define FMT_VERSION (9|10)....$")
if(fmt_known)
  add_library(quench_fmt STATIC cmake/fmt.cpp)
else()
  add_library(quench_fmt INTERFACE)
  target_compile_definitions(quench_fmt INTERFACE FMT_HEADER_ONLY)
endif()

# CUDA is opened at run time, so only its headers are needed: those of NVIDIA's wheels in the
# Python environment, or else a toolkit's.
find_package(Python 3.10 COMPONENTS Interpreter)
set(wheel_folders "")
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path[1:], sep=';', end='')"
    OUTPUT_VARIABLE wheel_folders)
endif()

add_library(quench_cuda_headers INTERFACE)
function(quench_require_cuda header wheel)
  string(MAKE_C_IDENTIFIER "QUENCH_${header}" folder)
  find_path(${folder} ${header}
    HINTS ${wheel_folders} ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
    PATH_SUFFIXES nvidia/cu13/include nvidia/cudnn_jit/include nvidia/cudnn/include include)
  if(NOT ${folder})
    message(FATAL_ERROR "${header} is missing. Run `pip install --no-deps ${wheel}`, and pass that "
                        "environment's interpreter as -DPython_EXECUTABLE.")
  endif()
  target_include_directories(quench_cuda_headers SYSTEM INTERFACE ${${folder}})
endfunction()

quench_require_cuda(cuda.h nvidia-cuda-runtime)
quench_require_cuda(crt/host_defines.h nvidia-cuda-crt)
quench_require_cuda(nv/target nvidia-cuda-cccl)
quench_require_cuda(nvrtc.h nvidia-cuda-nvrtc)
quench_require_cuda(nvtx3/nvToolsExt.h nvidia-nvtx)
quench_require_cuda(cudnn.h nvidia-cudnn-jit-cu13)
quench_require_cuda(cudnn_frontend.h nvidia-cudnn-frontend)
