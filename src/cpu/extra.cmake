# The inner loops rely on unrolling and vectorisation, whatever the build type.
foreach(name ops/conv ops/winograd/step ops/winograd/tiles ops/winograd/weights
             simd/dot_products simd/lanes simd/runs simd/simd tiles/tile_runner)
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/${name}.cpp PROPERTIES COMPILE_OPTIONS -O3)
endforeach()
