# These loop over all of a model's weights, so they are optimised in every kind of build.
set_source_files_properties(src/base/dtype.cpp src/base/hash.cpp src/base/tensor.cpp
  PROPERTIES COMPILE_OPTIONS -O2)
