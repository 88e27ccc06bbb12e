set_source_files_properties(src/runtime/nvtx.cpp
  PROPERTIES COMPILE_OPTIONS "-isystem;${QUENCH_nvtx3_nvToolsExt_h}")
