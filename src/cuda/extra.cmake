# cuDNN's front end is a vast header, and runs only while a library call is planned.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/libraries/cudnn.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
target_compile_definitions(quench_cuda PRIVATE QUENCH_VERSION="${PROJECT_VERSION}")
