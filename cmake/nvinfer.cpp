// libnvinfer, which only leads to libquench.

extern "C" void* quench_nvinfer_library();

extern "C" __attribute__((visibility("default"))) void* quench_nvinfer() {
  return quench_nvinfer_library();
}
