# The shared library, and what `cmake --install` gives: headers, programs and a package config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

quench_sources(no_sources ${PROJECT_SOURCE_DIR}/include "")
add_library(quench_shared SHARED ${no_sources})
set(exports ${CMAKE_CURRENT_LIST_DIR}/sdk_exports.map)
set_target_properties(quench_shared PROPERTIES
  OUTPUT_NAME quench
  EXPORT_NAME quench
  # The public structs gain members from one minor release to the next.
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${exports})
target_link_libraries(quench_shared PRIVATE quench_nvinfer)
target_link_options(quench_shared PRIVATE LINKER:--undefined=quench_nvinfer_library)
target_link_options(quench_shared PRIVATE
  "LINKER:--whole-archive,$<TARGET_FILE:quench_engine>,--no-whole-archive"
  LINKER:--version-script=${exports} LINKER:--no-undefined)
target_compile_features(quench_shared INTERFACE cxx_std_17)

include(cmake/tensorrt.cmake)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/quench)
write_basic_package_version_file(quench-config-version.cmake COMPATIBILITY SameMajorVersion)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME sdk)
install(TARGETS quench_shared EXPORT quench INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS quench trtexec quench-nvrtc)
# The library, too, looks for its helper beside itself.
install(TARGETS quench-nvrtc DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/quench TYPE INCLUDE)
quench_install_prefixes("")
install(FILES LICENSE TYPE DOC)
install(EXPORT quench NAMESPACE quench:: FILE quench-config.cmake DESTINATION ${config_folder})
install(FILES ${PROJECT_BINARY_DIR}/quench-config-version.cmake DESTINATION ${config_folder})
