# The inner loops rely on unrolling and vectorisation, whatever the build type.
set_source_files_properties(
  ${CMAKE_CURRENT_LIST_DIR}/lanes.cpp ${CMAKE_CURRENT_LIST_DIR}/runs.cpp
  ${CMAKE_CURRENT_LIST_DIR}/simd.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
