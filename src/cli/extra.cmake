foreach(file bench/onnxruntime_peer.py profile/page.css profile/page.html profile/page.js)
  quench_embed_text(quench_cli ${CMAKE_CURRENT_LIST_DIR}/${file})
endforeach()
