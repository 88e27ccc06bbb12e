find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

quench_sources(sources ${CMAKE_CURRENT_SOURCE_DIR}/native "")
nanobind_add_module(quench_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN quench
  ${sources})
target_link_libraries(quench_python PRIVATE quench_cli)
quench_unite(quench_python)

# The module shares a process with torch and others, which may need a later C++ library than the
# system's. So it brings its own, and shows none of it: only its entry, and the plugin registry.
target_link_options(quench_python PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
add_dependencies(quench_python quench-nvrtc)
install(TARGETS quench_python quench-nvrtc DESTINATION quenchrt)

# The SDK that `quench prefix` prints. A wheel cannot hold links, so libquench.so is a linker script.
set(sdk quenchrt/sdk)
set(sdk_libraries ${sdk}/${CMAKE_INSTALL_LIBDIR})
install(TARGETS quench_shared EXPORT quench_wheel
  LIBRARY DESTINATION ${sdk_libraries} NAMELINK_SKIP INCLUDES DESTINATION ${sdk}/include)
file(GENERATE OUTPUT libquench.so CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:quench_shared>)\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/libquench.so DESTINATION ${sdk_libraries})
install(TARGETS quench-nvrtc DESTINATION ${sdk_libraries})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/quench DESTINATION ${sdk}/include)
install(EXPORT quench_wheel NAMESPACE quench:: FILE quench-config.cmake
  DESTINATION ${sdk}/${config_folder})
install(FILES ${PROJECT_BINARY_DIR}/quench-config-version.cmake DESTINATION ${sdk}/${config_folder})
quench_install_prefixes(${sdk}/)

# Puts `tensorrt` and `pytrt` on sys.path, behind any other packages of those names.
install(FILES quenchrt.pth DESTINATION .)

# With links to the Python files beside it, this folder of the build tree can go on PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/quenchrt)
set_target_properties(quench_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/quenchrt quenchrt/*)
foreach(name IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/quenchrt/${name} ${package}/${name} SYMBOLIC)
endforeach()
