# Run as a script: writes OUTPUT, a C++ file that holds the text of each of HEADERS in FOLDER.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${FOLDER}/${header} text)
  string(APPEND entries "{\"${header}\", R\"quench_embedded(${text})quench_embedded\"},\n")
endforeach()
list(LENGTH HEADERS count)

file(WRITE ${OUTPUT} "#include \"cuda/codegen/kernel.h\"

std::span<const quench::cuda::Header> quench::cuda::embedded_headers() {
  static const std::array<Header, ${count}> headers = {{\n${entries}}};
  return headers;
}
")
