# A folder with include/ and lib/ for each release of TensorRT, inside the SDK. They differ only in
# NvInferVersion.h. A wheel cannot hold links, so the libraries, which are tiny, are copies.

set(QUENCH_PREFIXES lib/quench)

# Its soname is Quench's own, so that no program finds NVIDIA's library in its place.
add_library(quench_libnvinfer SHARED cmake/nvinfer.cpp)
target_link_libraries(quench_libnvinfer PRIVATE quench_shared)
file(RELATIVE_PATH to_libquench /${QUENCH_PREFIXES}/tensorrt/lib /${CMAKE_INSTALL_LIBDIR})
set_target_properties(quench_libnvinfer PROPERTIES
  OUTPUT_NAME nvinfer_quench
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $ORIGIN/${to_libquench})

# Programs link these by habit. All that they would hold is in the headers, or in libnvinfer.
set(QUENCH_EMPTY_LIBRARIES nvinfer_plugin nvonnxparser nvparsers nvcaffe_parser nvinfer_vc_plugin
  nvinfer_dispatch nvinfer_lean)
add_library(quench_libempty SHARED ${no_sources})
set_target_properties(quench_libempty PROPERTIES NO_SONAME ON)
add_dependencies(quench_libnvinfer quench_libempty)

function(quench_write_release major minor patch build number)
  configure_file(include/tensorrt/NvInferVersion.h.in tensorrt/${major}/NvInferVersion.h @ONLY)
endfunction()
quench_write_release(8 6 1 6 8601)
quench_write_release(10 13 3 9 101303)
quench_write_release(11 1 0 106 110100)

# The other names that programs include, each of which stands for a header of ours.
foreach(pair NvInferLegacyDims:NvInferRuntimeBase NvInferPluginBase:NvInferRuntimePlugin
    NvInferRuntimeCommon:NvInferRuntimePlugin NvUtils:NvInfer)
  string(REPLACE : ";" pair ${pair})
  list(POP_FRONT pair name target)
  file(CONFIGURE OUTPUT tensorrt/aliases/${name}.h CONTENT "#include \"${target}.h\"\n")
endforeach()

# Quench itself is compiled with release 10's, whose Dims are wide.
target_include_directories(quench_tensorrt PUBLIC include/tensorrt ${PROJECT_BINARY_DIR}/tensorrt/10)
# See src/tensorrt/plugins/registry.cpp.
target_link_options(quench_tensorrt INTERFACE LINKER:--export-dynamic-symbol=quench_plugin_registry_1)

# `root` is empty or ends with a slash.
function(quench_install_prefixes root)
  foreach(release 8 10 11)
    set(prefix ${root}${QUENCH_PREFIXES}/tensorrt-${release})
    install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tensorrt/ ${PROJECT_BINARY_DIR}/tensorrt/aliases/
      ${PROJECT_BINARY_DIR}/tensorrt/${release}/
      DESTINATION ${prefix}/include FILES_MATCHING PATTERN *.h)
    install(PROGRAMS $<TARGET_FILE:quench_libnvinfer> DESTINATION ${prefix}/lib)
    install(PROGRAMS $<TARGET_FILE:quench_libnvinfer> DESTINATION ${prefix}/lib RENAME libnvinfer.so)
    foreach(name IN LISTS QUENCH_EMPTY_LIBRARIES)
      install(PROGRAMS $<TARGET_FILE:quench_libempty> DESTINATION ${prefix}/lib RENAME lib${name}.so)
    endforeach()
  endforeach()
endfunction()
