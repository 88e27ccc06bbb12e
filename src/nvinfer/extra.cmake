# Programs pass `*pointer` for a reference without looking, so those null tests must stay. The code
# only forwards, and gains nothing from more optimising.
target_compile_options(quench_nvinfer PRIVATE -fno-delete-null-pointer-checks
  $<$<AND:$<CONFIG:Release>,$<NOT:$<BOOL:${QUENCH_SANITIZE}>>>:-O1>)
