set_source_files_properties(src/engine/names.cpp
  PROPERTIES COMPILE_DEFINITIONS QUENCH_VERSION="${PROJECT_VERSION}")
