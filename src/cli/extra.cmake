foreach(file bench/onnxruntime_peer.py profile/page.css profile/page.html profile/page.js)
  quench_embed_text(quench_cli ${CMAKE_CURRENT_LIST_DIR}/${file})
endforeach()
target_link_libraries(quench_cli PRIVATE quench_minizip)
# Flags and reports are slow to optimise, and gain nothing from it.
if(NOT QUENCH_SANITIZE)
  target_compile_options(quench_cli PRIVATE $<$<CONFIG:Release>:-O1>)
endif()
