target_compile_definitions(quench_engine PRIVATE QUENCH_VERSION="${PROJECT_VERSION}")
