# The inner loops rely on unrolling and vectorisation, whatever the build type.
foreach(name conv lanes runs simd tile_runner winograd)
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/${name}.cpp PROPERTIES COMPILE_OPTIONS -O3)
endforeach()
