target_include_directories(quench_runtime SYSTEM PRIVATE ${QUENCH_nvtx3_nvToolsExt_h})
