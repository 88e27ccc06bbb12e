foreach(file bench/onnxruntime_peer.py profile/page.css profile/page.html profile/page.js)
  quench_embed_text(quench_cli ${CMAKE_CURRENT_LIST_DIR}/${file})
endforeach()
target_link_libraries(quench_cli PRIVATE quench_minizip)
# Flags and reports are slow to optimise, and gain nothing from it.
target_compile_options(quench_cli PRIVATE $<$<AND:$<CONFIG:Release>,$<NOT:$<BOOL:${QUENCH_SANITIZE}>>>:-O1>)
