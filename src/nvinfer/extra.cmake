# Programs pass `*pointer` for a reference without looking, so those null tests must stay.
target_compile_options(quench_nvinfer PRIVATE -fno-delete-null-pointer-checks -fno-sanitize=null)
quench_optimise_lightly(quench_nvinfer)
