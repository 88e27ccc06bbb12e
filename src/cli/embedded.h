#pragma once

#include <string_view>

/// The text of the files that extra.cmake names.
namespace quench::embedded {

extern const std::string_view onnxruntime_peer_py;
extern const std::string_view page_css;
extern const std::string_view page_html;
extern const std::string_view page_js;
extern const std::string_view pictures_py;

}  // namespace quench::embedded
